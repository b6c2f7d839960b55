"""Holding a result to its constant regions and to its type's range, without changing its total.

Denoising spreads a spot over the ground around it, and leaves a ring below zero around a lone
photon. Copying the ground would lose that light, and clamping the ring would add some. So the
difference, or *spill*, goes back to the pixels nearby, in proportion to how much each has changed.

A spot's light may spread further than that, or into other slices. So where regions outvote the
other pixels, these are taken for spots, and get back all that they have lost.
"""

import math

import torch
from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.ops.dispatch import Step
from patchpca.ops.steps.regions import CONSTRAIN_KERNELS, SPOTS
from patchpca.resampling import repeated
from patchpca.retouch.cells import sums_around
from patchpca.retouch.regions import REGION, REGION_REACH, classify, like

AROUND = 6  # cells to each side
REGION_VOTES, OTHER_VOTES = 2, 3  # so regions win with more than three fifths of the pixels
RESULT_REACH = (AROUND + 1) * CELL
REACH = REGION_REACH + RESULT_REACH


def constrain(
    result: Tensor,
    x: Tensor,
    sigma: Tensor | float,
    untrusted: Tensor | None = None,
    limits: tuple[float, float] | None = None,
) -> None:
    """Copy the regions of `x` (N, c, H, W) into `result`, clamp it, and give the spill back.

    `sigma` and `untrusted` broadcast to `x`. Pixels that are untrusted or NaN take no part. This
    looks `REACH` pixels far in `x`, and `RESULT_REACH` in `result`. Further than `REACH` from a
    constant square, it only clamps. What it gives back has no gradient.
    """
    x = x if untrusted is None else x.masked_fill(untrusted, math.nan)
    constrain_step(result, x, like(x, sigma), *map(float, limits or (-math.inf, math.inf)))


def _constrain(result: Tensor, x: Tensor, sigma: Tensor | float, low: float, high: float) -> None:
    classes = classify(x.detach(), sigma)
    regions = classes == REGION
    held = x.where(regions, result.clone().clamp(low, high))
    with torch.no_grad():
        spill, lost = (result - held).where(classes > 0, 0), (x - held).nan_to_num(0, 0, 0)
        up, down = (lost.abs().fmin(room).relu() for room in (high - held, held - low))
        votes = (REGION_VOTES + OTHER_VOTES) * regions - OTHER_VOTES * ~x.isnan()
        spill, lost, votes, *rooms = (
            sums_around(it, AROUND) for it in (spill, lost, votes, up, down)
        )
        owed = lost.where(votes > 0, spill)
        shares = (owed / torch.where(owed > 0, *rooms)).nan_to_num().clamp(-1, 1)
        shares = repeated(shares, CELL, *x.shape[2:])
        given = shares * up.where(shares > 0, down)
    result.copy_(held.where(given == 0, (held + given).clamp(low, high)))


constrain_step = Step("giving back", _constrain, CONSTRAIN_KERNELS, SPOTS)
