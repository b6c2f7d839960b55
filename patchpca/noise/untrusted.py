"""Keeping holes and hot pixels out of the estimate. Blocks are (planes, N, C, BLOCK, BLOCK)."""

import math

import numpy as np
from torch import Tensor

from patchpca.noise.blocks import Statistics, largest_value
from patchpca.noise.estimator import known_median
from patchpca.noise.filling import fill_rim

# The log of a block's finest energy over that of its flattest cells, above which it has spikes, and
# above which they are too tall to be read as single photons.
_SPIKY, _TALL = 1.5, 5.0
_FALLING = 0.8  # an edge loses more log energy than this over the last octave, and a spike less
_OUTLYING = 8  # times the median distance of a block's pixels from their neighbours
# Beside a mask, the pixels lie within this factor of each other, and of this many, fewer than one
# has the lowest value.
_GAP, _VARIED = 4, 8


def clues(found: Statistics) -> tuple[Tensor, ...]:
    """Luma's middle band, the equal neighbours, each axis's finest band and the flattest cells."""
    bands = found.spectral
    return bands[:, :, 0, 4:5], found.shapes[..., 2:3], bands[..., 6], found.local[..., 0]


def are_hot(means: np.ndarray, low: np.ndarray, high: np.ndarray, columns: list) -> np.ndarray:
    """Whether each block has hot pixels, rather than edges, exact counts or photons.

    All are (planes, N), and the `columns` are those of its `clues`.
    """
    middle, equal, *rest = columns
    axes, flattest = np.reshape(rest, (2, -1, *means.shape))
    # The channels' mean energy. Luma's alone is more if they share their noise.
    finest = axes.max(0) + np.log(np.exp(axes - axes.max(0)).mean(0))
    spikes = finest - flattest.max(0)
    is_spiky = (spikes > _SPIKY) & (middle - axes[0] < _FALLING) & (equal < 0.5)
    if not is_spiky.any():
        return is_spiky
    height, contrast = high - low, (np.fmax.reduce(means, 1) - np.fmin.reduce(means, 1))[:, None]
    # Photons of this height would give the brightest block a variance of height × contrast.
    roughest = np.exp(np.fmax.reduce(finest, 1) / 2)[:, None]
    is_too_smooth, saturates = 2 * roughest < height**0.5 * contrast**0.5, high == high[:, ::-1]
    return is_spiky & (is_too_smooth | saturates | (height > contrast) & (spikes > _TALL))


def may_be_masked(
    means: np.ndarray, low: np.ndarray, high: np.ndarray, equal: np.ndarray
) -> np.ndarray:
    """Whether each block has runs of zeros, and other pixels that lie nearer to its highest."""
    return (low == 0) & (equal > 0) & (high * (1 - equal) < 2 * means)


def _masked(blocks: Tensor) -> Tensor:
    """Zeros that lie far below the other pixels of their block, unless those are exact counts."""
    pixels = blocks.flatten(2)
    is_zero = pixels == 0
    lowest = pixels.masked_fill(is_zero, math.inf).amin(2, keepdim=True)
    is_apart = _GAP * lowest > pixels.amax(2, keepdim=True)
    varies = _VARIED * (pixels == lowest).sum(2, True) < (~is_zero).sum(2, True)
    return (is_zero & is_apart & varies).view(blocks.shape)


def _outliers(blocks: Tensor) -> Tensor:
    """The pixels that are far from the median of their four neighbours."""
    a, b, c, d = (blocks.roll(step, axis) for step in (1, -1) for axis in (3, 4))
    middle = a.maximum(b).minimum(c.maximum(d)) + a.minimum(b).maximum(c.minimum(d))
    distance = (blocks - middle / 2).abs()
    typical = known_median(distance.flatten(3)[..., ::7])[..., None, None]  # a few are enough
    return (distance > _OUTLYING * typical) & (typical > 0)


def repair(
    blocks: Tensor, log_ceilings: np.ndarray, is_hot: np.ndarray, is_masked: np.ndarray
) -> np.ndarray:
    """Guess each untrusted pixel from its trusted neighbours, or else blank its block.

    A pixel is untrusted if it is missing, above its plane's ceiling, an outlier in a plane that
    `is_hot`, or under the mask of one that `is_masked`. Returns the share of trusted pixels in the
    blocks that each plane has left.
    """
    ceilings = blocks.new_tensor(log_ceilings).exp().clamp_max(largest_value(blocks))
    trusted = blocks.abs() < ceilings.view(-1, 1, 1, 1, 1)
    if is_hot.any():
        trusted &= ~(_outliers(blocks) & trusted.new_tensor(is_hot).view(-1, 1, 1, 1, 1))
    if is_masked.any():
        trusted &= ~(_masked(blocks) & trusted.new_tensor(is_masked).view(-1, 1, 1, 1, 1))
    if trusted.all():
        return np.ones(len(blocks))
    counts, size = trusted.flatten(2).count_nonzero(2), blocks[0, 0].numel()
    mixed, whole = (counts > 0) & (counts < size), counts == size
    pixels, known = blocks[mixed], trusted[mixed]
    whole[mixed] = ~fill_rim(pixels, ~known).flatten(1).any(1)
    blocks[mixed] = pixels
    blocks[~whole] = 0
    return ((counts * whole).sum(1) / (size * whole.sum(1))).nan_to_num(1).cpu().numpy()
