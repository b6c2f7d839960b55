"""Guessing pixels from the known ones around them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.ops import fused
from patchpca.resampling import repeated

_STEPS = (1, 2, 4, 5)  # cells, by which the known ones are spread in turn
FILL_REACH = (sum(_STEPS) + 1) * CELL
# A pixel's eight neighbours.
_DOWN, _ACROSS = (0, 1, 1, 1, 0, -1, -1, -1), (1, 1, 0, -1, -1, -1, 0, 1)
_WEIGHTS = (4, 1) * 4


def filled(x: Tensor, unknown: Tensor) -> Tensor:
    """`x` with guesses for its `unknown` pixels (N, 1 or c, H, W). It may be overwritten.

    Those that lie deeper than `FILL_REACH` stay as they are.
    """
    deep = fill_rim(x, unknown)
    if not deep.view(torch.uint8).amax():
        return x
    cells, reached = (repeated(one, CELL, *x.shape[2:]) for one in _spread_cells(x, unknown))
    return cells.where(deep & reached, x)


def fill_rim(x: Tensor, unknown: Tensor) -> Tensor:
    """Guess, in place, the unknown pixels that have a known neighbour. Returns the others."""
    deep = _all_around(unknown)
    rim = unknown ^ deep
    layer, row, col = rim.view(torch.uint8).amax(1).nonzero().T
    rows = (row[:, None] + row.new_tensor(_DOWN)).clamp(0, x.shape[2] - 1)
    cols = (col[:, None] + col.new_tensor(_ACROSS)).clamp(0, x.shape[3] - 1)
    at, around = (layer, slice(None), row, col), (layer[:, None], slice(None), rows, cols)
    weights = ~unknown[around] * x.new_tensor(_WEIGHTS)[:, None]
    guesses = (weights * x[around].where(weights > 0, 0)).sum(1) / weights.sum(1).clamp_min(1)
    if unknown.shape[1] > 1:
        # What the guess misses in a pixel's known channels, it misses in any that vary with them.
        known, varying = ~unknown[at], (x[around] - guesses[:, None]).where(weights > 0, 0)
        unit = varying.detach().abs().amax((1, 2), keepdim=True)
        varying = (varying.detach() / unit).nan_to_num(0)
        missed = (varying * (x[at] - guesses).where(known, 0)[:, None]).sum(2, keepdim=True)
        energy = (varying.square() * known[:, None]).sum((1, 2))[:, None]
        guesses = guesses + (varying * missed).sum(1) / (energy + 1)
    x[at] = guesses.where(rim[at], x[at])
    return deep


def _all_around(mask: Tensor) -> Tensor:
    """Where `mask` holds for a pixel and for its eight neighbours."""
    padded = F.pad(mask.view(torch.uint8), (1,) * 4, value=1)
    rows = padded[..., :-2, :] & padded[..., 1:-1, :] & padded[..., 2:, :]
    return (rows[..., :-2] & rows[..., 1:-1] & rows[..., 2:]).view(torch.bool)


def _spread_cells(x: Tensor, unknown: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each cell's known pixels, or of the nearest ones, and where there are any."""
    share = 1 - fused.read_in(unknown.view(torch.uint8)).means
    cells = fused.read_in(x.detach().masked_fill(unknown, 0)).means / share.clamp_min(CELL**-2)
    known = share > 0
    for step in _STEPS:
        count = _ring_sum(known.to(torch.uint8), step)
        cells = cells.where(known, _ring_sum(cells, step).div_(count.clamp_min(1)))
        known = count > 0
    return cells.to(x.dtype), known


def _ring_sum(x: Tensor, step: int) -> Tensor:
    """Each pixel plus its eight neighbours `step` away."""
    x = F.pad(x, (step,) * 4)
    x = (x[..., : -2 * step] + x[..., step:-step]).add_(x[..., 2 * step :])
    return (x[..., : -2 * step, :] + x[..., step:-step, :]).add_(x[..., 2 * step :, :])
