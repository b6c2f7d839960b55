"""A complex image as a real one, in which each channel is followed by its imaginary part."""

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.axes import Axes
from patchpca.support.array_types import Array, is_lazy


def _channel(axes: Axes, count: int) -> int:
    """Where the channels are among `count` axes that have not been arranged."""
    channel = (axes.channel or 0) % count
    return channel - (axes.moved is not None and channel <= axes.moved)


def split(image: Array, axes: Axes) -> tuple[Array, Axes]:
    if axes.channel is None:
        image, axes = image[..., None], axes._replace(channel=image.ndim)
    axis, shape = _channel(axes, image.ndim), list(image.shape)
    shape[axis] *= 2
    stack = torch.stack if isinstance(image, Tensor) else np.stack
    return stack([image.real, image.imag], axis + 1).reshape(shape), axes


def parts_of(parts: Array, axes: Axes, like: Array) -> list[Array]:
    """The real and the imaginary one. `split` made `axes` from the image that they are `like`."""
    before = (slice(None),) * _channel(axes, parts.ndim)
    return [parts[*before, start::2].reshape(like.shape) for start in (0, 1)]


def joined(parts: Array, axes: Axes, like: Array) -> Array:
    real, imaginary = parts_of(parts, axes, like)
    if isinstance(parts, Tensor):
        return torch.complex(real, imaginary)
    # Unlike real + 1j * imaginary, this keeps an infinite part out of the other.
    pairs: Array = np.stack([real, imaginary], -1).astype(like.real.dtype)
    pairs = pairs.rechunk((*like.chunks, 2)) if is_lazy(like) else np.ascontiguousarray(pairs)
    return pairs.view(like.dtype)[..., 0]
