"""Pixels that carry no noise: holes that are not finite, and constant regions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.precision import LARGEST_VALUE

# A constant region is a union of constant squares, one pixel wider than a JPEG block.
_SQUARE = 9
_DOUBLINGS = (1, 2, 4)


def holes_in(x: Tensor) -> Tensor:
    """Where `x` is NaN, infinite or enormous."""
    return ~(x.abs() < LARGEST_VALUE)


def may_have_holes(x: Tensor) -> bool:
    return not abs(x.sum().item()) < LARGEST_VALUE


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


def keep_constant_regions(x: Tensor, result: Tensor) -> None:
    """Put back into `result` each constant region of each channel of `x` (N, c, H, W)."""
    if min(x.shape[2:]) < _SQUARE:
        return
    # Every constant square lies across one of these pairs of rows, which are quick to search.
    # Clipped noise often gives a run in one row, and hardly ever the same in two.
    apart = _SQUARE - 1
    upper, lower = x[..., :-1:apart, :], x[..., 1::apart, :]
    crossed = _constant_runs(upper)
    if crossed.max():
        crossed &= _constant_runs(lower) & _equal(upper, lower)[..., : crossed.shape[3]]
    crossed = crossed.amax((0, 1))
    if not crossed.max():
        return
    rows, cols = (crossed.amax(axis).nonzero()[[0, -1], 0].tolist() for axis in (1, 0))
    top, bottom = max((rows[0] - 1) * apart, 0), rows[1] * apart + _SQUARE
    box = (..., slice(top, bottom), slice(cols[0], cols[1] + _SQUARE))
    x, result = x[box], result[box]

    runs = _constant_runs(x)
    starts = x[..., : runs.shape[3]]
    inside = runs[..., 1:, :] & runs[..., :-1, :] & _equal(starts[..., 1:, :], starts[..., :-1, :])
    for step in _DOUBLINGS:
        inside = inside[..., step:, :] & inside[..., :-step, :]
    inside = F.pad(inside, (_SQUARE - 1,) * 4)
    for step in (1, *_DOUBLINGS):
        inside = inside[..., step:] | inside[..., :-step]
        inside = inside[..., step:, :] | inside[..., :-step, :]
    torch.where(inside.view(torch.bool), x, result, out=result)


def _constant_runs(x: Tensor) -> Tensor:
    """1 at each pixel that starts a row of a square's width of equal ones."""
    same = _equal(x[..., 1:], x[..., :-1])
    for step in _DOUBLINGS:
        same = same[..., step:] & same[..., :-step]
    return same


def _equal(a: Tensor, b: Tensor) -> Tensor:
    """As contiguous bytes, on which torch's logic is vectorised."""
    return torch.eq(a, b, out=a.new_empty(a.shape, dtype=torch.bool)).view(torch.uint8)
