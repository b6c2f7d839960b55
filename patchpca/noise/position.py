"""Finding a level of noise that varies with position, as after a correction of vignetting.

The log energy of each block's finest detail is fitted as a function of its brightness plus a smooth
one of its place. Texture can make such a trend too, so the estimator has to confirm it. All of this
runs on the host, from statistics that the estimate has anyway.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from patchpca.noise import estimator, steps
from patchpca.noise.bands import BANDS, RINGS
from patchpca.noise.blocks import Statistics
from patchpca.noise.description import LevelMap
from patchpca.noise.sampling import BLOCK, MOST_BLOCKS, sample_lines
from patchpca.ops.steps import Shape

SHORTEST_SIDE = 192  # a smaller plane has too few blocks to show a trend
_BUMPS, _NODES = 6, 17  # along each side: those of the fit, and those of the map
_KNOTS, _ROUNDS = 8, 4  # of the function of brightness, and of the fit
_TIES = 0.3  # a block with this share of equal neighbours is partly constant, or holds few counts
_TEXTURE = 0.3  # the share of its excess in coarser detail that texture adds to the finest
_AGREEING = 0.75  # the least ratio of the fitted trend and the estimator's, either way round
# The rest are in log energy.
_CHANCE = 0.15  # the scatter of blocks that hold only noise
_USUAL = 0.3  # the size of a term of the fit
_SLIGHT = 0.13  # a trend that is not worth having
_UNEXPLAINED = 0.27  # more scatter about a trend than this comes from the picture
_WHITE = (0.5, 0.1, 0.1)  # how far the rings of white noise may lie from its finest
_COARSER = 0.2  # an excess of coarse detail over fine that gives texture away
# The most that a map may add where the noise is weakest. Sand, once it is even, passes for noise.
_RAISED = 0.5


def level_maps(
    found: Statistics, size: Shape, pooled: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """A `LevelMap` or None for each plane, whose blocks are those of `sample_lines` for `size`.

    Where there is a map, the estimator's `pooled` outputs and `levels` are replaced by those with
    the map divided out.
    """
    maps, bumps = np.full(len(pooled), None), _bumps_at_blocks(*size)
    for plane, heights, share, trust in _trends(found, size):
        own = Statistics(*(part[plane] for part in found))
        usable, trend = np.flatnonzero(~own.values[:, 0].isnan().numpy()), bumps @ heights
        seen = np.flatnonzero(trust)
        order, third = seen[trend[seen].argsort(kind="stable")], len(seen) // 3
        ends = np.array([order[:third], order[-third:]])
        mean = math.log(np.exp(share * trend[usable]).mean())
        luma = own.spectral[:, 0].numpy()[ends]
        # The estimator takes uneven noise for texture if there is no picture, so it is not asked.
        is_doubtful = (np.abs(np.median(_coarseness(luma[1]), 0)) > _WHITE).any()
        if is_doubtful and levels.shape[1] == 1 and _is_textured(luma, trust[ends]):
            continue  # with no chroma to go by, a lawn below a sky looks like uneven noise
        evened = _read(own, share * trend - mean, usable[None])
        if is_doubtful:
            low, high = trend[ends].mean(1)
            quiet, loud = _log_variances(*_read(own, trend, ends), third)
            both = np.vstack([evened[0], pooled[plane]]), np.vstack([evened[1], levels[plane]])
            after, before = _log_variances(*both, len(usable))
            agrees = _AGREEING < 1 + (loud - quiet) / (high - low) < 1 / _AGREEING
            if not agrees or after + share * low - mean > before + _RAISED:
                continue
        nodes = _bumps(np.linspace(0, 1, _NODES))
        logs = (nodes @ heights.reshape(_BUMPS, -1) @ nodes.T).clip(*trend[order[[0, -1]]])
        maps[plane] = LevelMap(np.exp((share * logs - mean) / 2), size)
        (pooled[plane],), (levels[plane],) = evened
    return maps


def _coarseness(spectral: np.ndarray) -> np.ndarray:
    """(N, 3): each block's coarser rings over its finest, which is 0 for white noise."""
    return spectral[:, BANDS:-1] - spectral[:, -1:]


def _is_textured(spectral: np.ndarray, trust: np.ndarray) -> bool:
    """Whether the detail of the loud blocks, in the second row, is coarser than noise would be.

    It is coarser than that of the quiet ones, and than white noise even where it is flattest.
    """
    quiet, loud = np.average(spectral[..., 3] - spectral[..., len(RINGS) - 1], 1, trust)
    flattest = np.quantile(_coarseness(spectral[1])[:, 1], 0.22)
    return bool(min(loud - quiet, flattest) > _COARSER)


def _bumps(places: np.ndarray) -> np.ndarray:
    """(places, bumps): Gaussians that are as wide as they are apart, on a side from 0 to 1."""
    return np.exp(-(((_BUMPS - 1) * places[:, None] - np.arange(_BUMPS)) ** 2) / 2)


@lru_cache(maxsize=16)
def _bumps_at_blocks(height: int, width: int) -> np.ndarray:
    lines = zip(sample_lines(height, width), (height, width), strict=True)
    return np.kron(*(_bumps((own[::BLOCK] + (BLOCK - 1) / 2) / (side - 1)) for own, side in lines))


def _levels(found: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """(planes, N): each block's log noise variance, up to a constant, and how far to trust it.

    Texture shows in that its coarser detail is stronger, against the finest, than that of noise.
    """
    rings = found.spectral.numpy()[..., BANDS + 1 :]
    coarser, fine, finest = rings.transpose(3, 0, 2, 1).astype(float, "C")
    usable = found.shapes.numpy()[:, None, :, 2] < _TIES
    fine = np.where(usable, 0.3 * fine + 0.7 * finest, 0)  # texture reaches the finest the least
    excess = np.where(usable, coarser - fine, np.inf)
    flat = np.take_along_axis(np.sort(excess), usable.sum(2, keepdims=True) // 10, 2)
    excess = np.where(usable, excess - np.minimum(flat, 1e3) - _CHANCE, 0)
    levels, weights = fine - _TEXTURE * excess, usable / (_CHANCE**2 + excess.clip(0) ** 2)
    luma = weights[:, :1] + 1e-30
    levels -= (luma * levels).sum(2, keepdims=True) / luma.sum(2, keepdims=True)
    return (weights * levels).sum(1) / (weights.sum(1) + 1e-30), weights.mean(1)


def _trends(found: Statistics, size: Shape) -> Iterator[tuple[int, np.ndarray, float, np.ndarray]]:
    """Each plane that seems uneven, its bumps' heights, the share to keep, each block's weight."""
    (levels, weights), bumps = _levels(found), _bumps_at_blocks(*size)
    apart = min(math.prod(size) / BLOCK**2, len(bumps))  # the blocks of a small plane overlap
    slight = _SLIGHT * math.sqrt(MOST_BLOCKS / apart)
    # Any trend shows in what nearby blocks have in common, so most planes need no fit.
    pairs = weights[:, 2:] * weights[:, :-2]
    common = (pairs * levels[:, 2:] * levels[:, :-2]).sum(1) > slight**2 / 2 * pairs.sum(1)
    for plane in np.flatnonzero(common & ((weights > 0).sum(1) >= estimator.ENOUGH_BLOCKS)):
        known = np.flatnonzero(weights[plane])
        ranks = found.values.numpy()[plane, known, :-2].sum(1).argsort(kind="stable").argsort()
        hats = 1 - np.abs(ranks[:, None] * ((_KNOTS - 1) / (len(known) - 1)) - np.arange(_KNOTS))
        design, own = np.hstack([bumps[known], hats.clip(0)]), weights[plane, known]
        if fit := _fitted(design, levels[plane, known], own * (apart / len(bumps)), slight):
            heights, share, weights[plane, known] = fit
            yield int(plane), heights, share, weights[plane]


def _fitted(
    design: np.ndarray, levels: np.ndarray, weights: np.ndarray, slight: float
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """By reweighted least squares. The columns of `design` are the bumps, and then the knots."""
    place, brightness = slice(-_KNOTS), slice(-_KNOTS, None)
    prior, trust = np.eye(design.shape[1]) / _USUAL**2, weights
    prior[brightness, brightness] -= 1 / _KNOTS / _USUAL**2  # the mean level is free
    for _ in range(_ROUNDS):
        weighted = design.T * trust
        # NumPy would wake threads of its own for this product, which then slow the kernels down.
        normal = (torch.from_numpy(weighted) @ torch.from_numpy(design)).numpy()
        fit = np.linalg.solve(normal + prior, weighted @ levels)
        # Only the part of the trend counts that brightness could not explain as well.
        shared = normal[brightness, place] @ fit[place]
        alike = np.linalg.solve(normal[brightness, brightness], shared)
        trend, errors = design @ np.append(fit[place], -alike), levels - design @ fit
        spread, scatter = np.sqrt(np.square([trend, errors]) @ weights / weights.sum())
        if (clearness := spread / max(scatter, slight)) <= 1:
            return None
        # A block far above the fit has texture. One below it is better evidence.
        trust = weights / (1 + (errors / np.where(errors > 0, _CHANCE, 3 * _CHANCE)) ** 2)
    share = min(5 * (clearness - 1), 1)  # so that a map fades in
    return (fit[place], share, trust) if scatter < _UNEXPLAINED else None


def _read(
    found: Statistics, trend: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The pooled outputs and the levels of each row of `chosen` blocks, without the `trend`."""
    shift, index = torch.from_numpy(trend).float()[:, None], torch.from_numpy(chosen)
    spectral, local, level, shapes = (part.float() for part in found[:-1])
    energies = spectral - shift[..., None], local - shift[..., None], level - shift
    parts = *energies, shapes, found.values
    rows, means, levels = estimator.features(Statistics(*(part[index] for part in parts)))
    layers = steps.shipped_estimator(levels.shape[1], rows.device).of_blocks
    return steps.network(rows, layers, ~means.isnan()).numpy(), levels.numpy().astype(float)


def _log_variances(pooled: np.ndarray, levels: np.ndarray, blocks: int) -> np.ndarray:
    return steps.prediction(pooled, levels, np.full(len(pooled), blocks)).log_variance
