"""Estimating noise from the flattest of a plane's sampled blocks.

The constants were tuned for PSNR on clean photos under simulated white, photon, blurred, JPEG and
camera noise, the last with demosaicking, sharpening and a camera's own noise reduction.
"""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from patchpca.array_types import Array
from patchpca.dct import dct_matrix
from patchpca.noise.blocks import (
    HALVES,
    RADIUS,
    TIE,
    Blocks,
    flattest,
    half_sums,
    usable_blocks,
)
from patchpca.noise.brightness import brightness_curve
from patchpca.noise.description import PlaneNoise
from patchpca.noise.grey import is_grey
from patchpca.noise.sampling import BLOCK, sample_blocks

# Fewer blocks than this show a level, but no spectrum.
_FEWEST_BLOCKS = 128
# The spectrum is read at two depths of flatness. Noise is the same at both and texture is not, so
# their ratio to this power carries the reading on to where there would be no texture.
_FLATTEST_SHARE, _FLAT_SHARE, _TEXTURE_POWER = 0.06, 0.3, 1.6
_FEWEST_FLAT = 24
# The widest ratios between bands of a spectrum that still counts as white.
_WHITE_CHROMA, _WHITE_GREY, _WHITE_LUMA = 1.5, 2.2, 4.0
# Noise in luma is at most this many times the coarsest chroma, or this many times its own floor.
_LUMA_OVER_CHROMA, _LUMA_OVER_FLOOR = 2.5, 4.0
# Cameras and codecs clean flat areas most, so those understate correlated noise by about this.
_UNDERSTATED_GREY, _UNDERSTATED_LUMA, _UNDERSTATED_CHROMA = 1.3, 1.7, 2.7
# A small picture with more equal neighbours than this is an icon or pixel art.
_MOST_TIES = 0.6
# The lower quartile of all steps, in σ, if half of them lie on blank paper.
_QUARTILE = 0.95

_RING = np.minimum(RADIUS.round(), BLOCK).astype(int)
_FINE, _MIDDLE = RADIUS >= 6, (RADIUS >= 2.5) & (RADIUS < 4.5)


def estimate_planes(planes: Array) -> np.ndarray:
    """A `PlaneNoise` for each of `planes` (..., c, H, W)."""
    noises = np.empty(planes.shape[:-3], object)
    for index in np.ndindex(noises.shape):
        noises[index] = estimate(sample_blocks(planes[index]))
    return noises


def estimate(samples: Tensor) -> PlaneNoise:
    """The noise in `samples` (c, block rows, block columns, count), which are overwritten."""
    channels = len(samples)
    if channels > 1 and is_grey(samples.flatten(1, 2)):
        grey = estimate(samples[:1])
        shape = np.ones((1, 1, 1, 1)) if grey.autocovariance is None else grey.autocovariance
        return replace(grey, autocovariance=np.tile(shape, (channels, channels, 1, 1)))

    blocks = usable_blocks(samples.numpy())
    _, frequencies, count = blocks.energy.shape
    # Drawings, text and clean skies: what is left after their constant lines is detail.
    looks_clean = blocks.partly_constant > count
    if not count or frequencies < BLOCK**2:
        return PlaneNoise(0.0 if looks_clean else _rough_level(blocks, *samples.shape[1:3]))

    coarse_first = (RADIUS > 0) / np.maximum(RADIUS, 1.5)
    roughness = half_sums(blocks.energy, np.tile(coarse_first, (channels, 1)))
    if blocks.are_printed(flattest(roughness, max(int(_FLAT_SHARE * count), _FEWEST_FLAT))):
        return PlaneNoise(0.0 if looks_clean else _level_between_strokes(blocks))
    if count < _FEWEST_BLOCKS:
        return PlaneNoise(0.0 if looks_clean else _rough_level(blocks, BLOCK, BLOCK))
    curve = brightness_curve(blocks, roughness)
    levels = np.ones(count) if curve is None else np.interp(blocks.brightness, *curve)
    spectrum = _flat_spectrum(blocks.energy, roughness, levels)

    white = _white_variance(spectrum)
    if white is not None:
        return PlaneNoise(blocks.unit * math.sqrt(white), None, curve)
    if looks_clean:
        return PlaneNoise(0.0)
    autocovariance = _colour_covariance(spectrum)
    if autocovariance is None:
        autocovariance = _autocovariance(_noise_spectrum(spectrum))
    centre = autocovariance.shape[2] // 2
    variance = np.trace(autocovariance[:, :, centre, centre]) / channels
    return PlaneNoise(blocks.unit * math.sqrt(variance), autocovariance / variance, curve)


def _rough_level(blocks: Blocks, height: int, width: int) -> float:
    """σ from the upper frequencies of a typical block, in chroma if there is any."""
    if not blocks.energy.size or height * width < 4:
        return 0.0
    if (blocks.steps() <= TIE).mean() > _MOST_TIES:
        return 0.0
    place = np.add.outer(np.arange(height), np.arange(width)).ravel()
    upper = blocks.energy[min(len(blocks.energy) - 1, 1) :, 2 * place > place.max()]
    # The median of a mean of n squared normals lies this far below 1.
    median_share = (1 - 2 / (9 * upper[..., 0].size)) ** 3
    return blocks.unit * math.sqrt(np.median(upper.mean((0, 1))) / median_share)


def _level_between_strokes(blocks: Blocks) -> float:
    """σ from the smallest steps, for a picture with no flat block. It errs on the low side."""
    steps = blocks.steps()
    return blocks.unit * float(np.quantile(steps[steps > TIE], 0.25)) / _QUARTILE


def _ring_means(spectrum: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(_RING, axis) for axis in spectrum]) / np.bincount(_RING)


def _flat_spectrum(energy: np.ndarray, roughness: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The variance (c, 64) of each coefficient where there is least besides noise."""
    order = flattest(roughness / levels, len(levels))

    def reading(share: float) -> np.ndarray:
        chosen = order[:, : max(int(share * len(levels)), _FEWEST_FLAT)]
        weights = np.zeros(order.shape, energy.dtype)
        np.put_along_axis(weights, chosen, 1 / (levels[chosen] * chosen.shape[1]), 1)
        return (np.einsum("ckn,hn->chk", energy, weights) * HALVES).sum(1, np.float64) + 1e-12

    flat = reading(_FLAT_SHARE)
    ratio = _ring_means(reading(_FLATTEST_SHARE)) / _ring_means(flat)
    return flat * np.minimum(ratio, 1)[:, _RING] ** _TEXTURE_POWER


def _white_variance(spectrum: np.ndarray) -> float | None:
    """None unless the spectrum is level, but for what texture would add to luma."""
    fine, middle = spectrum[:, _FINE].mean(1), spectrum[:, _MIDDLE].mean(1)
    if len(spectrum) == 1:
        return fine[0] if 1 / _WHITE_GREY < middle[0] / fine[0] < _WHITE_GREY else None
    chroma = np.append(fine[1:], middle[1:])
    level = chroma.max() < _WHITE_CHROMA * chroma.min()
    if level and 1 / _WHITE_CHROMA < fine[0] / chroma.mean() < _WHITE_LUMA:
        return fine[1:].mean()
    return None


def _colour_covariance(spectrum: np.ndarray) -> np.ndarray | None:
    """(c, c, 1, 1) for noise that is white along each colour axis, at a level of its own."""
    fine, middle = spectrum[:, _FINE].mean(1), spectrum[:, _MIDDLE].mean(1)
    if (np.abs(np.log(middle / fine)) > math.log(_WHITE_CHROMA)).any():
        return None
    colour = dct_matrix(len(spectrum))
    return (colour.T * fine @ colour)[..., None, None]


def _noise_spectrum(measured: np.ndarray) -> np.ndarray:
    """Cut back what is shaped like texture, and fill in the frequency that blocks cannot show."""
    rings = _ring_means(measured)
    kept = rings.copy()
    # Noise levels off towards low frequencies, where a picture's spectrum keeps rising.
    rise = np.maximum(rings[:, 2] / rings[:, 3], 1)
    kept[:, 1] = np.minimum(rings[:, 1], rings[:, 2] * rise**1.5)
    if len(measured) > 1:
        limit = max(_LUMA_OVER_CHROMA * kept[1:, 1].mean(), _LUMA_OVER_FLOOR * rings[0, 6:].mean())
        kept[0] = np.minimum(kept[0], limit)
    spectrum = measured * (kept / rings)[:, _RING]
    spectrum[:, 0] = kept[:, 1] * np.clip(kept[:, 1] / kept[:, 2], 1, 4) ** 0.8
    spectrum[0] *= _UNDERSTATED_LUMA if len(measured) > 1 else _UNDERSTATED_GREY
    spectrum[1:] *= _UNDERSTATED_CHROMA
    return spectrum


def _autocovariance(spectrum: np.ndarray) -> np.ndarray:
    """(c, c, 15, 15), taking each colour axis's variances as samples of its power spectrum."""
    lags = np.arange(1 - BLOCK, BLOCK)
    waves = np.cos(math.pi * np.outer(lags, np.arange(BLOCK + 1)) / BLOCK) / BLOCK
    waves[:, [0, -1]] /= 2
    waves[:, -2] += waves[:, -1]  # the highest frequency stands in for Nyquist's
    by_axis = waves[:, :-1] @ spectrum.reshape(-1, BLOCK, BLOCK) @ waves[:, :-1].T
    colour = dct_matrix(len(spectrum))
    return np.einsum("ka,kb,kij->abij", colour, colour, by_axis)
