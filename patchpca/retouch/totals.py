"""Holding a result to its constant regions and to its type's range, without changing its total.

Denoising spreads a spot over the ground around it, and leaves a ring below zero around a lone
photon. Copying the ground would lose that light, and clamping the ring would add some. So the
difference, or *spill*, goes back to the pixels nearby, in proportion to how much each has changed.

Light also spreads beyond the pixels nearby, so beside a region they get what they have lost in all.
That is held to a few times the spill, or it would undo the correction of tone. Where regions are
most of the surroundings, the rest is taken for spots, and there is no such bound.
"""

import math

import torch
from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.ops.dispatch import Step
from patchpca.ops.steps.regions import CONSTRAIN_KERNELS, RESULTS
from patchpca.resampling import repeated
from patchpca.retouch.cells import sums_around
from patchpca.retouch.regions import REGION, REGION_REACH, classify

AROUND = 6  # cells to each side
MOST_SPILLS = 4
SPOTS_GROUND = 1.5  # spots have more than this many pixels of regions for each other one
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
    sigma = sigma.detach().to(x) if isinstance(sigma, Tensor) else sigma
    constrain_step(result, x, sigma, *map(float, limits or (-math.inf, math.inf)))


def _constrain(result: Tensor, x: Tensor, sigma: Tensor | float, low: float, high: float) -> None:
    classes = classify(x.detach(), sigma)
    regions = classes == REGION
    held = x.where(regions, result.clone().clamp(low, high))
    with torch.no_grad():
        spill, lost = (result - held).where(classes > 0, 0), (x - held).nan_to_num(0, 0, 0)
        up, down = (lost.abs().fmin(room).relu() for room in (high - held, held - low))
        parts = spill, lost, regions, ~(regions | x.isnan()), up, down
        spill, lost, ground, others, rise, fall = (sums_around(part, AROUND) for part in parts)
        bounded = lost.clamp(MOST_SPILLS * spill.clamp_max(0), MOST_SPILLS * spill.clamp_min(0))
        owed = lost.where(ground > SPOTS_GROUND * others, bounded).where(ground > 0, spill)
        shares = (owed / rise.where(owed > 0, fall)).nan_to_num().clamp(-1, 1)
        shares = repeated(shares, CELL, *x.shape[2:])
        given = shares * up.where(shares > 0, down)
    result.copy_(held.where(given == 0, (held + given).clamp(low, high)))


constrain_step = Step("giving back", _constrain, CONSTRAIN_KERNELS, RESULTS)
