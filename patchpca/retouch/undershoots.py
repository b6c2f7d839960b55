"""Keeping the total of sparse counts in an unsigned type.

Denoising leaves a faint negative ring around a lone photon. Saturating that at zero would add to
the total, so the pixels nearby give up as much as the ring gains.
"""

import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.ops.dispatch import Step
from patchpca.ops.steps.regions import OFFSET_KERNELS, SPARSE_COUNTS
from patchpca.resampling import reduced, repeated

# Under stronger noise, in counts, the dark parts of an image hold next to nothing of its total.
STRONGEST_NOISE = 2.0
SPARSE = 0.1  # counts a pixel
_AROUND = 2  # cells to each side
UNDERSHOOT_REACH = (2 * _AROUND + 1) * CELL


def _offset_undershoots(x: Tensor, result: Tensor, zero: float, count: float) -> None:
    """Take from `result` (N, c, H, W) what saturating at `zero` will add where `x` is sparse.

    One count is `count` high.
    """
    sparse = _mean_around(reduced(x, CELL) - zero) < SPARSE * count
    if sparse.is_cpu and not sparse.any():
        return
    above = (result - zero).relu_()
    supply = reduced(above, CELL)
    owed = (supply - (reduced(result, CELL) - zero)).relu_() * sparse
    given = _mean_around((owed / _mean_around(supply)).nan_to_num_(0, 0, 0)).clamp_max_(1)
    result.addcmul_(above, repeated(given, CELL, *x.shape[2:]), value=-1)


offset_undershoots = Step(
    "offset of undershoots",
    _offset_undershoots,
    OFFSET_KERNELS,
    SPARSE_COUNTS,
    lambda x, result, zero, count: (x, result, zero, SPARSE * count),
)


def _mean_around(cells: Tensor) -> Tensor:
    side = 2 * _AROUND + 1
    padded = F.pad(cells, (_AROUND,) * 4, mode="replicate")
    return padded.unfold(2, side, 1).sum(4).unfold(3, side, 1).sum(4) / side**2
