"""Estimating noise from the flattest of a plane's sampled blocks."""

import numpy as np
from torch import Tensor

from patchpca.arrays.kinds import Array
from patchpca.arrays.noise import PlaneNoise
from patchpca.arrays.sampling import sample_blocks


def estimate_planes(planes: Array) -> np.ndarray:
    """A `PlaneNoise` for each of `planes` (..., c, H, W)."""
    noises = np.empty(planes.shape[:-3], object)
    for index in np.ndindex(noises.shape):
        noises[index] = estimate(sample_blocks(planes[index]))
    return noises


def estimate(blocks: Tensor) -> PlaneNoise:
    detail = np.diff(np.diff(blocks.numpy(), axis=1), axis=2) / 2
    detail = np.abs(detail[np.isfinite(detail)])
    return PlaneNoise(float(np.median(detail)) / 0.6745 if detail.size else 0.0)
