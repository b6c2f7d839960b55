"""Telling a map of σ from one σ for each image of a batch, and checking it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca import array_types
from patchpca.array_types import Array
from patchpca.arrays.planes import Axes
from patchpca.noise.description import Noise


def as_map(sigma: Any, image: Array, axes: Axes) -> Array | None:
    """`sigma` as (*batch or 1s, 1, 1, H or 1, W or 1), or None if it gives each image one number.

    Where a shape could be read both ways, it is one number for each image. A tensor that requires
    a gradient always becomes a map, since only a map stays a tensor.
    """
    if sigma is None or isinstance(sigma, Noise):
        return None
    if not (isinstance(sigma, Tensor) or array_types.is_lazy(sigma)):
        sigma = np.asarray(sigma)
    *batch, _, _, height, width = axes.planes(image).shape
    shape = per_image = tuple(sigma.shape)
    while len(per_image) > len(batch) and per_image[-1] == 1:  # as in (N, 1, 1, 1)
        per_image = per_image[:-1]
    if _fits(per_image, batch):
        if not (isinstance(sigma, Tensor) and sigma.requires_grad and isinstance(image, Tensor)):
            return None
        sigma = sigma.reshape(*per_image, 1, 1)
    else:
        if axes.channel is not None and len(shape) == image.ndim and shape[axes.channel] == 1:
            sigma = sigma.squeeze(axes.channel)
        if tuple(sigma.shape[-2:]) != (height, width) or not _fits(sigma.shape[:-2], batch):
            raise ValueError(
                f"sigma has shape {shape}. Give one number, one for each image of the batch "
                f"{tuple(batch)}, or a map shaped like one channel: {(*batch, height, width)}"
            )
    array_types.check_image(sigma, "sigma")
    if not array_types.is_lazy(image) and array_types.is_lazy(sigma):
        sigma = sigma.compute()
    if not array_types.is_lazy(sigma):
        check_values(sigma)
    return sigma[(None,) * (len(batch) + 2 - sigma.ndim)][..., None, None, :, :]


def _fits(shape: tuple[int, ...], batch: list[int]) -> bool:
    pairs = zip(reversed(shape), reversed(batch), strict=False)
    return len(shape) <= len(batch) and all(size in (1, wanted) for size, wanted in pairs)


def check_values(sigma: Array) -> None:
    """Those on a GPU are not looked at, since that would stall it."""
    if isinstance(sigma, Tensor) and not (sigma.is_cpu and sigma.dtype.is_signed):
        return
    if 0 not in sigma.shape and not (lowest := sigma.min().item()) >= 0:
        raise ValueError(f"sigma must be zero or more, and it holds {lowest}")


def typical(sigma: Tensor, pixels: Tensor) -> float:
    """A σ by which to choose the units for a tile of `pixels` that has this map."""
    if not sigma.is_cpu and (pixels.itemsize < 4 or pixels.dtype == torch.float32):
        return 1.0  # not worth stalling a GPU for: any but an extreme σ leaves these as they are
    return sigma.detach().nan_to_num(posinf=0).max().item() or 1.0
