"""Keeping the total of photon counts that lie on a constant ground.

Denoising spreads a faint spot over its surroundings. Where those are a constant region, which is
copied, that light would be lost, so it goes back to the nearby pixels that denoising has changed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.description import CELL, PlaneNoise
from patchpca.resampling import reduced, repeated
from patchpca.retouch.regions import restore_regions

_AROUND = 6  # cells to each side
SPILL_REACH = (2 * _AROUND + 1) * CELL


def may_spill(noise: PlaneNoise, channels: int) -> bool:
    """Whether the noise is that of counts. Other noise has no faint spots on a noiseless ground."""
    return channels == 1 and noise.curve is not None and noise.curve.is_uneven()


def restore_regions_and_spills(result: Tensor, x: Tensor, seen: Tensor) -> None:
    """`restore_regions`, without a change to the total."""
    before = _cell_means(result)
    restore_regions(result, x, seen)
    spilled = before - _cell_means(result)
    with torch.no_grad():
        changes = (result - seen).abs_().nan_to_num_(0, 0, 0)
        shares = (spilled / _sum_around(_cell_means(changes))).nan_to_num_(0, 0, 0)
        changes *= repeated(_sum_around(shares).clamp_(-1, 1), CELL, *x.shape[2:])
    result += changes


def _cell_means(x: Tensor) -> Tensor:
    height, width = x.shape[2:]
    return reduced(F.pad(x.detach(), (0, -width % CELL, 0, -height % CELL)), CELL)


def _sum_around(cells: Tensor) -> Tensor:
    side = 2 * _AROUND + 1
    return F.pad(cells, (_AROUND,) * 4).unfold(2, side, 1).sum(4).unfold(3, side, 1).sum(4)
