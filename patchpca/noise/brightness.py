"""How the variance of noise changes with brightness."""

import numpy as np

from patchpca.noise.blocks import RADIUS, Blocks, flattest, half_sums
from patchpca.noise.description import Curve

_BINS = 10
_FEWEST_IN_BIN = 32
_FLAT_SHARE = 0.2
_FEWEST_FLAT = 12
# Frequencies from these radii up are mostly noise, in luma and in chroma.
_FINE_LUMA, _FINE_CHROMA = 4, 2
# The power of a bin's excess of coarse luma that is taken for texture in its fine luma too.
_TEXTURE_LEAK = 0.15
_STIFFNESS = 0.08
# A curve whose logarithm varies less than this, as an RMS, is chance and texture.
_LEAST_VARIATION = 0.15
# The curve stays within this logarithm of its typical value.
_WIDEST = 6


def brightness_curve(blocks: Blocks, roughness: np.ndarray) -> Curve | None:
    """A curve with a mean of 1 over the blocks, or None if the noise is the same throughout."""
    # On a page of text, every block that is darker than the paper is full of strokes.
    bins = [
        members
        for members in _bins(blocks.brightness)
        if not blocks.are_printed(_flat_members(roughness, members))
    ]
    knots = np.array([blocks.brightness[members[len(members) // 2]] for members in bins])
    if len(bins) < 3 or not np.diff(knots).all():
        return None
    counts = np.array([len(members) for members in bins])
    coarse, *fine = _flat_energies(blocks.energy, roughness, bins)

    # Texture only ever adds, and to coarse luma most. Trust the bins that show least of it.
    texture = coarse - fine[0] - (coarse - fine[0]).min()
    trust = np.maximum(np.sqrt(counts / counts.mean()) * np.exp(-texture), 1e-3)
    fine[0] -= _TEXTURE_LEAK * texture
    levels = np.mean(fine, axis=0)
    levels = (levels - np.average(levels, weights=trust * counts)).clip(-_WIDEST, _WIDEST)
    excess = (levels - _smoothed(knots, levels, trust)).clip(0, 1)
    levels = _smoothed(knots, levels, trust * np.exp(-6 * excess))

    if np.cov(levels, fweights=counts) < _LEAST_VARIATION**2:
        return None
    knots, variance = _extended(knots, np.exp(levels), blocks.brightness.max())
    return Curve(knots, variance / np.interp(blocks.brightness, knots, variance).mean())


def _bins(brightness: np.ndarray) -> list[np.ndarray]:
    """Block indices by brightness. Half by rank and half by value, so rare highlights count."""
    order = np.argsort(brightness)
    ranks = np.arange(len(order)) / len(order)
    position = (ranks + np.interp(brightness[order], brightness[order[[0, -1]]], (0, 1))) / 2
    bins = np.split(order, np.searchsorted(position, np.arange(1, _BINS) / _BINS))
    return [members for members in bins if len(members) >= _FEWEST_IN_BIN]


def _flat_members(roughness: np.ndarray, members: np.ndarray) -> np.ndarray:
    count = max(int(_FLAT_SHARE * len(members)), _FEWEST_FLAT)
    return members[flattest(roughness[:, members], count)]


def _flat_energies(energy: np.ndarray, roughness: np.ndarray, bins: list[np.ndarray]) -> np.ndarray:
    """Log energies of each bin's flat blocks: coarse luma, fine luma and any fine chroma."""
    luma = np.arange(len(energy))[:, None] == 0
    bands = [luma & (RADIUS > 0) & (RADIUS < 3), luma & (RADIUS >= _FINE_LUMA)]
    if len(energy) > 1:
        bands.append(~luma & (RADIUS >= _FINE_CHROMA))
    sums = np.stack([half_sums(energy, band) for band in bands])
    means = []
    for members in bins:
        chosen = _flat_members(roughness, members)
        means.append(sums[:, [[0], [1]], chosen].mean((1, 2), np.float64))
    return np.log(np.transpose(means) + 1e-12)


def _smoothed(knots: np.ndarray, levels: np.ndarray, trust: np.ndarray) -> np.ndarray:
    """Log variances, drawn towards a straight line in the variance, as photon counts follow."""
    variance = np.exp(levels)
    steps = np.maximum(np.diff(knots) / (knots[-1] - knots[0]), 1e-3)
    slopes = np.diff(np.eye(len(knots)), axis=0) / steps[:, None]
    bends = np.diff(slopes, axis=0) / variance[1:-1, None]
    fidelity = np.sqrt(trust / trust.mean())
    system = np.vstack([np.diag(fidelity / variance), np.sqrt(_STIFFNESS) * bends])
    fitted = np.linalg.lstsq(system, np.append(fidelity, np.zeros(len(bends))))[0]
    return np.log(np.maximum(fitted, variance.min()))


def _extended(
    knots: np.ndarray, variance: np.ndarray, brightest: float
) -> tuple[np.ndarray, np.ndarray]:
    """Carry a rising curve on to the brightest block, no more steeply than it has risen."""
    slope = ((variance[-1] - variance[:-1]) / (knots[-1] - knots[:-1])).min()
    if slope <= 0 or brightest <= knots[-1]:
        return knots, variance
    # Bounded, since one hot pixel can make a block as bright as it likes.
    end = min(brightest, knots[-1] + 30 * (knots[-1] - knots[0]))
    return np.append(knots, end), np.append(variance, variance[-1] + slope * (end - knots[-1]))
