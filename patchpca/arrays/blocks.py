"""Sampled blocks as energies by colour axis and frequency, less those that would mislead."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.sampling import BLOCK
from patchpca.precision import no_autocast

# The frequencies of a block's cosine transform: how high each is, and which half it is in.
# Whatever the correlation of stationary noise, the halves are uncorrelated. So blocks chosen for
# being flat in one half give an unbiased measure of the other.
_DOWN, _ACROSS = np.divmod(np.arange(BLOCK**2), BLOCK)
RADIUS = np.hypot(_DOWN, _ACROSS)
HALVES = np.array([[0], [1]]) == (_DOWN + _ACROSS) % 2

# More pixels than this at a channel's extreme value mean clipping.
_CLIPPED_PIXELS = 4
# In typical block ranges. It keeps the square of an outlier finite.
_FURTHEST = 1e12


class Blocks(NamedTuple):
    energy: np.ndarray  # (c, frequencies, count): squared coefficients over unit²
    brightness: np.ndarray  # (count,)
    unit: float
    partly_constant: int  # blocks left out for having both detail and a constant line


@cache
def cosines(size: int) -> np.ndarray:
    """The orthonormal cosine transform. On three channels, it gives luma and two chroma axes."""
    index = np.arange(size)
    waves = np.cos(math.pi * index[:, None] * (index + 0.5) / size)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)


def usable_blocks(samples: np.ndarray) -> Blocks:
    """`samples` is (c, block rows, block columns, count), and is overwritten."""
    channels, height, width, _ = samples.shape
    pixels = samples.reshape(channels, height * width, -1)
    low, high = pixels.min(1), pixels.max(1)
    present = np.ones(pixels.shape[2])
    if not _is_number(np.stack([low, high])).all():
        pixels, present = _patched(pixels)
        low, high = pixels.min(1), pixels.max(1)

    lined = _has_constant_line(pixels.reshape(channels, height, width, -1))
    varies = (low < high).any(0)
    usable = varies & ~lined
    partly_constant = int((varies & lined).sum())
    if not usable.any():
        return Blocks(np.empty((channels, height * width, 0)), np.empty(0), 0.0, partly_constant)
    unclipped = usable & ~_is_clipped(pixels, low, high)
    # Few photons also put many pixels at the lowest value, and that is the noise itself.
    if 4 * unclipped.sum() >= usable.sum():
        usable = unclipped

    unit = float(np.median((high - low).max(0)[usable]))
    means = pixels.mean(1, keepdims=True)
    pixels -= means
    with np.errstate(over="ignore"):
        pixels /= unit * np.sqrt(present, dtype=pixels.dtype)
    centred = pixels.clip(-_FURTHEST, _FURTHEST, out=pixels).astype(np.float32, copy=False)
    if not usable.all():
        centred = centred.compress(usable, 2)
    energy = _energy(torch.from_numpy(centred), height, width)
    return Blocks(energy, means.mean((0, 1), np.float64)[usable], unit, partly_constant)


def _is_number(values: np.ndarray) -> np.ndarray:
    """Finite, and small enough to sum over a block."""
    return np.abs(values) < np.finfo(values.dtype).max / 256


def _patched(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The most complete blocks, with their mean in their holes, and the share that was present."""
    known = _is_number(pixels)
    present = known.mean((0, 1))
    means = np.where(known, pixels, 0).sum(1, keepdims=True) / known.sum(1, keepdims=True).clip(1)
    patched = np.where(known, pixels, means.astype(pixels.dtype))
    if not present.any():
        return patched, present + 1
    kept = present >= np.quantile(present[present > 0], 0.75, method="lower")
    return patched.compress(kept, 2), present[kept]


def _has_constant_line(blocks: np.ndarray) -> np.ndarray:
    """Noise leaves no whole row or column of a block equal."""
    lined = np.zeros(blocks.shape[3], bool)
    for lines in (blocks, blocks.swapaxes(1, 2)):
        if lines.shape[1] == BLOCK:
            lined |= (lines == lines[:, :1]).all(1).all(0).any(0)
    return lined


def _is_clipped(pixels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    clipped = np.zeros(pixels.shape[2], bool)
    for channel, lows, highs in zip(pixels, low, high, strict=True):
        if lows.min() < highs.max():
            extreme = (channel == lows.min()) | (channel == highs.max())
            clipped |= extreme.sum(0, np.uint8) > _CLIPPED_PIXELS
    return clipped


def _energy(centred: Tensor, height: int, width: int) -> np.ndarray:
    # In torch, because NumPy's product leaves threads spinning that slow the kernels after it.
    colour = torch.from_numpy(cosines(len(centred))).float()
    space = torch.from_numpy(np.kron(cosines(height), cosines(width))).float()
    with no_autocast(centred):
        return (space @ (colour @ centred.flatten(1)).view_as(centred)).square_().numpy()


def half_sums(energy: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each block's energy under `weights` (c, 64), for each half of the frequencies: (2, count)."""
    rows = energy.reshape(weights.size, -1)
    chosen = (np.flatnonzero(weights * half) for half in HALVES)
    factors = weights.astype(energy.dtype).ravel()
    return np.stack([np.einsum("k,kn->n", factors[which], rows[which]) for which in chosen])


def flattest(roughness: np.ndarray, count: int) -> np.ndarray:
    """For each half, the blocks to measure it on: the flattest in the other. (2, count)."""
    return np.argsort(roughness[::-1], axis=1)[:, :count]
