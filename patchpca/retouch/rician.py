"""Removing the floor that noise leaves in a magnitude image.

The magnitude of a signal A under complex noise of σ has the mean m and the variance ξσ², where
m² + ξσ² = A² + 2σ². ξ rises from 0.43 where there is no signal to 1.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

_STEPS, _FARTHEST = 32, 16  # of the table of ξ, for each σ and in all
_ROUNDS = 6


@cache
def _table() -> Tensor:
    """ξ against m / σ."""
    half = torch.linspace(0, _FARTHEST + 1, 1024, dtype=torch.float64, device="cpu").square() / 4
    bessels = (1 + 2 * half) * torch.special.i0e(half) + 2 * half * torch.special.i1e(half)
    means = math.sqrt(math.pi / 2) * bessels
    places = np.arange(_STEPS * _FARTHEST + 2) / _STEPS
    return torch.from_numpy(np.interp(places, means, 4 * half + 2 - means.square()))


def _variance_share(ratio: Tensor) -> Tensor:
    place = ratio.nan_to_num(_FARTHEST).clamp_(0, _FARTHEST) * _STEPS
    table, below = _table().to(place), place.detach().int()
    return table[below].lerp(table[1:][below], place - below)


def channel_sigma(means: Tensor, variance: Tensor) -> Tensor:
    """σ, from the `variance` of magnitudes (bands, ...) that was measured across all the bands.

    A signal below about σ can hardly be told from none in this way. Starting at none, and stopping
    after a few rounds, takes it for none.
    """
    sigma = (variance / _table()[0].item()).sqrt()
    for _ in range(_ROUNDS):
        sigma = (variance / _variance_share(means / sigma).mean(0)).sqrt()
    return sigma


def without_floor(means: Tensor, sigma: Tensor) -> Tensor:
    """A, from denoised magnitudes."""
    inverse = (sigma / means).where(means > sigma, 1)
    kept = 1 - (2 - _variance_share(1 / inverse.detach())) * inverse.square()
    return means * kept.clamp_min(1e-12).sqrt() * (kept > 0)
