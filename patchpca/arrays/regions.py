"""Pixels that carry no noise: holes that are not finite, constant regions and repeated channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.arrays.kinds import Array, as_tensor
from patchpca.geometry import spans

# Beyond this a sum over a patch could overflow float32. Such values mark missing data.
LARGEST_VALUE = 1e30
# A constant region is a union of constant squares, one pixel wider than a JPEG block.
CONSTANT_REACH = 8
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


def constant_regions(x: Tensor) -> Tensor | None:
    """Where each channel of `x` (N, c, H, W) is constant; None if nowhere."""
    if min(x.shape[2:]) <= CONSTANT_REACH:
        return None
    # Every such square holds 3 × 3 points of this lattice, which is quick to search.
    lattice = x[..., ::3, ::3].contiguous()
    if not _constant_squares(lattice, (1,)).any():
        return None
    inside = _constant_squares(x, _DOUBLINGS)
    if not inside.any():
        return None
    inside = F.pad(inside, (CONSTANT_REACH,) * 4)
    for step in (1, *_DOUBLINGS):
        inside = inside[..., step:] | inside[..., :-step]
        inside = inside[..., step:, :] | inside[..., :-step, :]
    return inside


def _constant_squares(x: Tensor, steps: tuple[int, ...]) -> Tensor:
    """At each top-left corner, whether the square of side 2 + sum(steps) is constant."""
    across = x[..., 1:] == x[..., :-1]
    same = across[..., 1:, :] & across[..., :-1, :] & (x[..., 1:, 1:] == x[..., :-1, 1:])
    for step in steps:
        same = same[..., step:] & same[..., :-step]
        same = same[..., step:, :] & same[..., :-step, :]
    return same


def is_grey(plane: Array) -> bool:
    """Whether the channels of `plane` (c, H, W) are copies of one."""
    _, height, width = plane.shape
    glance = plane[:, :: height // 8 + 1, :: width // 8 + 1]
    bands = (plane[:, span.write] for span in spans(height, 2**20 // width + 1))
    return _repeats(as_tensor(glance)) and all(_repeats(as_tensor(band)) for band in bands)


def _repeats(x: Tensor) -> bool:
    return bool(((x[1:] == x[:1]) | (x[1:].isnan() & x[:1].isnan())).all())
