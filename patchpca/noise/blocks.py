"""Sampled blocks as energies by colour axis and frequency, less those that would mislead."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.dct import dct_matrix
from patchpca.noise.sampling import BLOCK
from patchpca.precision import no_autocast

# The frequencies of a block's cosine transform: how high each is, and which half it is in.
# Whatever the correlation of stationary noise, the halves are uncorrelated. So blocks chosen for
# being flat in one half give an unbiased measure of the other.
_DOWN, _ACROSS = np.divmod(np.arange(BLOCK**2), BLOCK)
RADIUS = np.hypot(_DOWN, _ACROSS)
HALVES = np.array([[0], [1]]) == (_DOWN + _ACROSS) % 2

# More pixels than this at a channel's extreme value mean clipping.
_CLIPPED_PIXELS = 4
# In typical block ranges. A smaller step is rounding between equal pixels.
TIE = 1e-6
# In typical block ranges. It keeps the square of an outlier finite.
_FURTHEST = 1e12
# Of the steps between neighbours in Gaussian noise, 12% are under this share of their RMS. In
# print and line art, where strong edges lie between quiet pixels, more are.
_QUIET_STEP, _PRINTED = 0.15, 0.17
# Speckle has such steps too, but only a stroke's go on along it with this correlation.
_ALONG_STROKES = 0.15


class Blocks(NamedTuple):
    energy: np.ndarray  # (c, frequencies, count): squared coefficients over unit²
    brightness: np.ndarray  # (count,)
    unit: float
    partly_constant: int  # blocks left out for having both detail and a constant line
    luma: np.ndarray  # (rows, columns, count): centred, over unit

    def steps(self) -> np.ndarray:
        """The size of every difference between neighbours."""
        return np.abs(np.concatenate([np.diff(self.luma, axis=axis).ravel() for axis in (0, 1)]))

    def are_printed(self, chosen: np.ndarray) -> bool:
        """Whether these blocks' energy is in strokes, as on a page of text, and not in noise."""
        luma = self.luma.take(chosen.ravel(), 2)
        steps = np.diff(np.concatenate([luma, luma.swapaxes(0, 1)], 2), axis=1)
        squares = np.square(steps)
        power = squares.mean((0, 1)) + TIE**2
        untied = squares > TIE**2  # ties say nothing: clipping and few photons make them
        quiet = untied & (squares < _QUIET_STEP**2 * power)
        shares = quiet.sum((0, 1), np.uint8) / untied.sum((0, 1), np.uint8).clip(1)
        if shares.mean() <= _PRINTED:
            return False
        return bool(((steps[1:] * steps[:-1]).mean((0, 1)) / power).mean() > _ALONG_STROKES)


def usable_blocks(samples: np.ndarray) -> Blocks:
    """`samples` is (c, block rows, block columns, count), and is overwritten."""
    channels, height, width, _ = samples.shape
    pixels = samples.reshape(channels, height * width, -1)
    low, high = pixels.min(1), pixels.max(1)
    present = np.ones(pixels.shape[2])
    if _is_number(np.stack([low, high])).all():
        lined = _has_constant_line(samples)
    else:
        lined = _has_constant_line(np.where(_is_number(samples), samples, np.nan))
        pixels, present, kept = _patched(pixels)
        low, high, lined = pixels.min(1), pixels.max(1), lined[kept]
    if height * width == BLOCK**2 and all(map(_has_two_tones, pixels, low, high)):
        lined[:] = True
    varies = (low < high).any(0)
    usable = varies & ~lined
    partly_constant = int((varies & lined).sum())
    if not usable.any():
        energy, luma = np.empty((channels, height * width, 0)), np.empty((height, width, 0))
        return Blocks(energy, np.empty(0), 0.0, partly_constant, luma)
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
    brightness = means.mean((0, 1), np.float64)[usable]
    luma = centred.mean(0).reshape(height, width, -1)
    return Blocks(energy, brightness, unit, partly_constant, luma)


def _is_number(values: np.ndarray) -> np.ndarray:
    """Finite, and small enough to sum over a block."""
    return np.abs(values) < np.finfo(values.dtype).max / 256


def _patched(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The most complete blocks with their mean in their holes, the share present, and which."""
    known = _is_number(pixels)
    present = known.mean((0, 1))
    means = np.where(known, pixels, 0).sum(1, keepdims=True) / known.sum(1, keepdims=True).clip(1)
    patched = np.where(known, pixels, means.astype(pixels.dtype))
    if not present.any():
        return patched, present + 1, present == 0
    kept = present >= np.quantile(present[present > 0], 0.75, method="lower")
    return patched.compress(kept, 2), present[kept], kept


def _has_constant_line(blocks: np.ndarray) -> np.ndarray:
    """Noise leaves no whole row or column of a block equal."""
    lined = np.zeros(blocks.shape[3], bool)
    for lines in (blocks, blocks.swapaxes(1, 2)):
        if lines.shape[1] == BLOCK:
            lined |= (lines == lines[:, :1]).all(1).all(0).any(0)
    return lined


def _has_two_tones(channel: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether no block has a third value, as in a dither or a barcode."""
    return all(((pixel == low) | (pixel == high)).all() for pixel in channel)


def _is_clipped(pixels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    clipped = np.zeros(pixels.shape[2], bool)
    for channel, lows, highs in zip(pixels, low, high, strict=True):
        if lows.min() < highs.max():
            extreme = (channel == lows.min()) | (channel == highs.max())
            clipped |= extreme.sum(0, np.uint8) > _CLIPPED_PIXELS
    return clipped


def _energy(centred: Tensor, height: int, width: int) -> np.ndarray:
    # In torch, because NumPy's product leaves threads spinning that slow the kernels after it.
    colour = torch.from_numpy(dct_matrix(len(centred))).float()
    space = torch.from_numpy(np.kron(dct_matrix(height), dct_matrix(width))).float()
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
