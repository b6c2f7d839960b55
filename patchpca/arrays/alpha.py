"""Telling alpha from a fourth channel of data, such as a latent's, a Bayer plane or counts."""

from typing import Any

import numpy as np
from torch import Tensor

from patchpca.noise.sampling import mosaic_of
from patchpca.support.array_types import Array, move_axis

_OPAQUE = (1, 255, 65535)
_IMAGES, _BLOCKS = 4, 64  # that are looked at
# In noise, at least a fifth of the pixels that differ from a neighbour are peaks or pits. Masks
# and gradients have next to none.
_NOISY = 0.05
_RINGING, _FAINT = 1e-3, 0.05  # as shares of opaque
_ADVICE = "pass channel_axis to denoise all four channels, or color=True for RGBA"


def channel_sample(image: Array, channel_axis: Any) -> Array:
    """(..., 4, h, w), in the same kind of array."""
    image = move_axis(image, channel_axis, image.ndim - 3)
    some = tuple(slice(None, None, -(-size // _IMAGES)) for size in image.shape[:-3])
    return mosaic_of(image[some], _BLOCKS)


def check(sample: Array, advice: str = _ADVICE) -> None:
    """Refuse a `channel_sample` whose last channel is noisy, unless it is a rough matte."""
    x = sample.detach().cpu().double().numpy() if isinstance(sample, Tensor) else np.asarray(sample)
    if (alpha := x[..., 3, :, :]).min() == alpha.max():
        return
    centre = x[..., 1:-1, 1:-1]
    around = x[..., :-2, 1:-1], x[..., 2:, 1:-1], x[..., 1:-1, :-2], x[..., 1:-1, 2:]
    low, high = np.minimum.reduce(around), np.maximum.reduce(around)
    masks = (centre > high) | (centre < low), (centre < high) | (centre > low)
    peaks, varying = (np.count_nonzero(mask, (-2, -1)).reshape(-1, 4).sum(0) for mask in masks)
    is_matte = alpha.min() >= 0 and alpha.max() in _OPAQUE and 2 * peaks[3] < peaks[:3].mean()
    # Resampling rings past 0 and past opaque, and a network's matte falls just short of them.
    opaque = min(_OPAQUE, key=lambda value: abs(value - float(alpha.max())))
    top, bottom, own = (part[..., 3, :, :] / opaque for part in (high, low, centre))
    solid = (np.abs(top - 1) < _RINGING) & (bottom > 1 - _FAINT)
    is_matte |= 2 * np.count_nonzero(solid) > np.count_nonzero(np.abs(own) > _FAINT)
    if peaks[3] > _NOISY * varying[3] and not is_matte:
        raise ValueError(f"the fourth channel is noisy, so it may be data and not alpha: {advice}")
