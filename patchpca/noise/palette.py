"""Telling pixel art, label maps and other pictures of a few exact colours from noise.

Their statistics can be those of sparse photon counts, but their colours are not.
"""

import numpy as np
from torch import Tensor

from patchpca.noise.sampling import BLOCK


def may_be_drawn(low: np.ndarray, high: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For each plane, whether most blocks span all its values. Calmer drawings need no help."""
    return 2 * (high - low == np.diff(limits)).sum(1) > (low == low).sum(1)


def are_drawn(blocks: Tensor) -> list[bool]:
    """For each plane, from a few hundred pixels of its `blocks` (planes, N, C, BLOCK, BLOCK)."""
    pixels = blocks.flatten(3)[..., :: min(blocks.shape[1], BLOCK**2) | 1]
    samples = pixels.mT.flatten(1, 2).cpu().numpy()
    if samples.shape[2] == 1:
        return _are_uneven(np.sort(samples[..., 0])).tolist()
    return list(map(_is_palette, samples))


@np.errstate(all="ignore")
def _are_uneven(ranked: np.ndarray) -> np.ndarray:
    """Whether the common greys lie in steps that differ more than those of rounded counts can."""
    run = ranked.shape[1] // 40
    common = ranked[:, run:] == ranked[:, :-run]
    steps = np.diff(ranked)[:, run:-run]
    counted = (steps > 0) & common[:, : -run - 1] & common[:, run + 1 :]
    return np.where(counted, steps, 0).max(1) > 2.5 * np.where(counted, steps, np.inf).min(1)


def _is_palette(pixels: np.ndarray) -> bool:
    colours, counts = np.unique(pixels[np.isfinite(pixels).all(1)], return_counts=True, axis=0)
    if 2 * (counts == 1).sum() >= len(counts):
        return False
    steps = colours[:, None] - colours
    # Noise moves one channel at a time, or in a tinted grey picture all of them the same way.
    has_neighbour = ((steps != 0).sum(2) == 1).any(1)
    return has_neighbour.mean() < 0.5 and ((steps > 0).any(2) & (steps < 0).any(2)).any()
