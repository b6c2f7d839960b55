"""Measuring noise on pixels that show nothing else. It takes no network and no guess."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import numpy as np
from torch import Tensor

from patchpca.noise.bands import BANDS, LAGS, RINGS, colour_axes, ring_weights
from patchpca.noise.description import PlaneNoise
from patchpca.noise.estimation import CLEAN_GAIN
from patchpca.support.array_types import Array

SHORTEST_SIDE, FEWEST_PIXELS = 16, 32 * 32
_PIECE, _MOST_PIECES = 128, 64  # a large sample is read in pieces with at most this side
_HOT = 15  # a hot pixel's distance from the median, over the median distance
# A surface of the first degree is the ground, such as a sky's gradient. What a surface of the
# second degree fits beyond that is so broad that it may be a picture.
_GROUND, _BROAD = 2, 6
_MOST_PICTURE = 0.3  # a share of the variance, and of the pieces, above which they are not blank


def measured(pixels: Array, visible: Array | None = None) -> PlaneNoise:
    """The one noise of `pixels` (layers, c, H, W), apart from those where `visible` is 0."""
    height, width = pixels.shape[-2:]
    pieces = np.array(list(_pieces(pixels, visible))) if height * width else np.empty(0)
    if min(height, width) < SHORTEST_SIDE or np.isfinite(pieces).all(1).sum() < FEWEST_PIXELS:
        raise ValueError(
            f"the sample of {width}×{height} is too small: it needs {SHORTEST_SIDE} pixels a side "
            f"and {FEWEST_PIXELS:,} that are not missing, and 96×96 is good"
        )
    residuals, known, unit = _about_the_ground(pieces)
    levels = np.sqrt(np.square(residuals).sum((0, 2, 3)) / known.sum())
    if not levels.any():
        return PlaneNoise(0.0)
    overall = math.sqrt(np.mean(levels**2))
    gains = np.where(levels > 0, levels, CLEAN_GAIN * levels[levels > 0].min()) / overall
    residuals /= overall * gains[:, None, None]
    is_blank = _picture_shares(residuals, known) < _MOST_PICTURE
    if np.mean(~is_blank) > _MOST_PICTURE:
        raise ValueError(
            "the sample is not blank, or is too small for such coarse noise: choose a part with "
            "no edge or object in it, or a larger one"
        )
    power = _power(residuals[is_blank], known[is_blank])
    variance = power.mean()
    power /= variance
    lags = np.arange(LAGS) - LAGS // 2
    autocovariance = np.fft.ifft2(power).real[:, lags[:, None], lags]
    radii = np.hypot(*np.ix_(*map(np.fft.fftfreq, power.shape[1:])))
    rings, spectrum = ring_weights(radii.ravel()), np.zeros((len(power), BANDS))
    spectrum[:, : len(RINGS)] = power.reshape(len(power), -1) @ rings / rings.sum(0)
    sigma = unit * overall * math.sqrt(variance)
    return PlaneNoise(
        sigma, spectrum, gains if len(gains) > 1 else None, autocovariance=autocovariance
    )


def _pieces(pixels: Array, visible: Array | None) -> Iterator[np.ndarray]:
    """(c, h, w), spread over the sample, with NaN in the holes. A lazy array reads only these."""
    sides = [size // math.ceil(size / _PIECE) for size in pixels.shape[2:]]
    counts = (
        len(pixels),
        *(size // side for size, side in zip(pixels.shape[2:], sides, strict=True)),
    )
    total = math.prod(counts)
    for index in np.linspace(0, total - 1, min(total, _MOST_PIECES)).round().astype(int):
        layer, *places = map(int, np.unravel_index(index, counts))
        box = [slice(at * side, (at + 1) * side) for at, side in zip(places, sides, strict=True)]
        piece = doubles(pixels[layer, :, *box])
        yield (
            piece if visible is None else np.where(doubles(visible[layer, :, *box]), piece, np.nan)
        )


def doubles(part: Array) -> np.ndarray:
    return (
        part.detach().cpu().double().numpy() if isinstance(part, Tensor) else np.array(part, float)
    )


@lru_cache(maxsize=4)
def _surfaces(height: int, width: int, degree: int) -> np.ndarray:
    """(terms, h · w): the polynomials up to `degree`."""
    down, across = (
        np.polynomial.legendre.legvander(np.linspace(-1, 1, size), degree).T
        for size in (height, width)
    )
    orders = [pair for pair in product(range(degree + 1), repeat=2) if sum(pair) <= degree]
    return np.array([np.outer(down[i], across[j]).ravel() for i, j in orders])


def _without_surface(piece: np.ndarray, known: np.ndarray, degree: int) -> np.ndarray:
    """What is left of the `known` pixels of `piece` (c, h, w) by the best fit, and 0 elsewhere."""
    terms = _surfaces(*known.shape, degree) * known.ravel()
    values = np.where(known, piece, 0).reshape(len(piece), -1)
    fit = np.linalg.lstsq(terms @ terms.T, terms @ values.T, rcond=None)[0]
    return (values - fit.T @ terms).reshape(piece.shape)


def _about_the_ground(pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The pieces that have pixels, which of those are neither missing nor hot, and their unit."""
    residuals, masks = [], []
    for piece in pieces:
        if (known := np.isfinite(piece).all(0)).any():
            piece = piece - np.median(piece[:, known], 1)[:, None, None]
            usual = np.median(np.abs(piece[:, known]), 1)[:, None, None]  # 0 for sparse counts
            known &= ~((np.abs(piece) > _HOT * usual) & (usual > 0)).any(0)
            residuals.append(np.where(known, piece, 0))
            masks.append(known)
    unit = float(np.abs(residuals).max()) or 1.0  # or squares may leave the range of floats
    pairs = zip(residuals, masks, strict=True)
    flat = np.array([_without_surface(piece / unit, known, _GROUND) for piece, known in pairs])
    return np.where(np.abs(flat) > 1e-9, flat, 0), np.array(masks), unit


def _picture_shares(residuals: np.ndarray, known: np.ndarray) -> np.ndarray:
    """How much of each piece's variance noise would not explain.

    A picture shows in broad shapes, or in parts that vary more than the others do for their finest
    detail. Their variance alone says nothing, since photon noise follows the brightness.
    """
    shares = np.zeros(len(residuals))
    for index, (piece, mask) in enumerate(zip(residuals, known, strict=True)):
        if not (total := np.square(piece).sum()):
            continue
        broad = 1 - np.square(_without_surface(piece, mask, _BROAD)).sum() / total
        parts = [part for row in np.array_split(piece, 4, 1) for part in np.array_split(row, 4, 2)]
        whole = np.array([np.square(part).sum() for part in parts])
        fine = np.array([np.square(np.diff(np.diff(part, axis=1))).sum() for part in parts])
        usual = np.median(whole[fine > 0] / fine[fine > 0]) if fine.any() else 0
        shares[index] = 1 - (1 - broad) * min(usual * fine.sum() / total, 1)
    return shares


def _power(residuals: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(c, h, w): the mean periodogram along each colour axis, which is 1 for unit white noise."""
    (height, width), size = known.shape[1:], [side + LAGS for side in known.shape[1:]]
    # Without a taper, the cut edges of smooth noise would count as fine noise.
    window = np.outer(*(np.sin(np.pi * (np.arange(n) + 0.5) / n) ** 0.5 for n in (height, width)))
    axes, power = colour_axes(residuals.shape[1]).double().numpy(), np.zeros(())
    for piece in residuals:
        power = power + np.abs(np.fft.fft2(np.tensordot(axes, piece, 1) * window, size)) ** 2
    power[power.mean((1, 2)) < 1e-12 * power.mean()] = 0  # the chroma of grey
    return power / np.square(window * known).sum()
