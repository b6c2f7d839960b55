"""Holes: pixels that are not finite, or not visible, and must not affect their neighbours."""

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.precision import LARGEST_VALUE


def holes_in(x: Tensor, alpha: Tensor | None) -> Tensor:
    """Where `x` is NaN, infinite or enormous, or `alpha` is 0."""
    holes = ~(x.abs() < LARGEST_VALUE)
    return holes if alpha is None else holes | (alpha == 0)


def fill_holes(x: Tensor, holes: Tensor, reach: int) -> Tensor:
    """Spread the other pixels `reach` deep into the holes, looking no further than that."""
    x, known = x.masked_fill(holes, 0), ~holes
    done = 0
    while done < reach and not known.all():
        step = min(done + 1, reach - done)
        count = _ring_sum(known.to(torch.uint8), step)
        x = torch.where(known, x, _ring_sum(x, step).div_(count.clamp_min(1)))
        known = count > 0
        done += step
    return x


def _ring_sum(x: Tensor, step: int) -> Tensor:
    """Each pixel plus its eight neighbours `step` away."""
    x = F.pad(x, (step,) * 4)
    x = (x[..., : -2 * step] + x[..., step:-step]).add_(x[..., 2 * step :])
    return (x[..., : -2 * step, :] + x[..., step:-step, :]).add_(x[..., 2 * step :, :])
