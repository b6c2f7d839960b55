"""An image with what the caller says about it: its axes, its hidden pixels and its `sigma`."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays import alpha, complex_parts
from patchpca.arrays.axes import Axes
from patchpca.arrays.planes import Planes
from patchpca.noise.description import Noise, noise_of_planes
from patchpca.support import array_types
from patchpca.support.array_types import Array
from patchpca.support.torch_private import transformed

_MOST_CHANNELS = 4

# An array's index, and the length, along each axis of a larger whole.
Place = tuple[tuple[int, int], ...]


class Numbering(NamedTuple):
    """How `fused.write_out` counts planes, so that no arrangement of them changes the dither."""

    outer: list[int]  # the array's own index along the axes of a larger whole
    axes: list[int]  # the leading axes of `Planes` that count, in the array's order
    standalone: bool


class Source(NamedTuple):
    image: Array
    axes: Axes
    visible: Array | None = None  # with the axes of `image`, and all its channels or one
    given: np.ndarray | None = None  # a `PlaneNoise` for each layer, or None to estimate them
    sigma_map: Array | None = None  # which multiplies those
    wants_gradient: bool = False
    place: Place = ()
    complex_image: Array | None = None  # of which `image` holds the parts

    @classmethod
    def of(cls, image: Array, axes: Axes, sigma: Any = None, visible: Array = None) -> "Source":
        if array_types.is_complex(image):
            if _is_for_each_band(sigma, axes.arranged(image), axes):
                sigma = np.repeat(sigma.tolist() if isinstance(sigma, Tensor) else sigma, 2)
            return cls.of(*complex_parts.split(image, axes), sigma)._replace(complex_image=image)
        given, sigma_map = _given_noise(sigma, axes.arranged(image), axes)
        gradient = False
        if isinstance(image, Tensor):
            if image.requires_grad or getattr(sigma_map, "requires_grad", False):
                gradient = torch.is_grad_enabled() and image.is_floating_point()
            image = (image if gradient or transformed() else image.detach()).resolve_neg()
        source = cls(image, axes, visible, given, sigma_map, gradient)
        if axes.guessed_alpha and not (array_types.is_lazy(image) or 0 in image.shape):
            alpha.check(source.alpha_sample())
        return source

    def alpha_sample(self) -> Array:
        """For `alpha.check`, which a Dask array gets once it is read."""
        return alpha.channel_sample(self.axes.arranged(self.image), self.axes.channel)

    def numbering(self, extent: tuple[int, ...]) -> Numbering:
        return _numbering(self.axes, self.place, extent)

    def planes(self) -> Planes:
        axes, visible = self.axes, None
        pixels = axes.grouped(image := axes.arranged(self.image))
        if self.visible is not None:
            visible = axes.grouped(axes.arranged(self.visible))
        elif axes.has_alpha:
            visible = axes.alpha(image)[..., None, :, :, :]

        def laid_out(one: Array) -> Array:
            if one is not pixels:
                *leading, _, height, width = pixels.shape
                one = array_types.broadcast(one, (*leading, one.shape[-3], height, width))
            return axes.layered(one)

        return Planes(pixels, visible, self.sigma_map).map(laid_out)


@lru_cache
def _numbering(axes: Axes, place: Place, extent: tuple[int, ...]) -> Numbering:
    *others, layers = range(len(extent) - 2)
    others.insert(axes.along, layers)
    outer = [(index, length) for index, length in place if length > 1]
    lengths = (*extent[:-2], *(length for _, length in outer))
    if axes.kind == "pictures" and max(lengths) <= _MOST_CHANNELS:
        return Numbering([], [], True)  # it may be one frame of many that come in separate calls
    counted = [axis for axis in others if extent[axis] > 1]
    return Numbering([index for index, _ in outer], counted, False)


def _is_for_each_band(sigma: Any, image: Array, axes: Axes) -> bool:
    """A row holds a σ for each band, unless it may as well hold one for each cube of a batch."""
    *batch, groups = axes.grouped_shape(image.shape)[:-3]
    has_bands = axes.kind == "series" or (axes.kind == "spectra" and batch[-1:] != [groups])
    return has_bands and np.shape(sigma) == (groups,)


def _given_noise(sigma: Any, image: Array, axes: Axes) -> tuple[np.ndarray | None, Array | None]:
    if sigma is None:
        return None, None
    shape, sigma_map = axes.grouped_shape(image.shape), None
    if not isinstance(sigma, (float, int, Noise)):
        sigma, sigma_map = _from_array(sigma, image, axes)
    noises = noise_of_planes(sigma, shape)
    return array_types.move_axis(noises, axes.along, len(shape) - 4), sigma_map


def _from_array(sigma: Any, image: Array, axes: Axes) -> tuple[Any, Array | None]:
    """What `noise_of_planes` takes, and the map that multiplies it."""
    shape = axes.grouped_shape(image.shape)
    if _is_for_each_band(sigma, image, axes):
        return Noise(noise_of_planes(sigma, (shape[-4], 1, *shape[-3:]))[:, 0], 1), None
    # A map that has all of the image's axes, or all but its channels, is arranged as the image is.
    spare = image.ndim - getattr(sigma, "ndim", 0)
    if axes.moved is not None and spare in (0, axes.channel is not None):
        channel_comes_first = bool(spare) and (axes.channel or 0) % image.ndim <= axes.moved
        sigma = array_types.move_axis(sigma, axes.moved - channel_comes_first, 0)
    sigma_map = _as_map(sigma, image, axes)
    return sigma if sigma_map is None else 1.0, sigma_map


def _as_map(sigma: Any, image: Array, axes: Axes) -> Array | None:
    """`sigma` as (*batch or 1s, 1, 1, H or 1, W or 1), or None if it gives each image one number.

    Where a shape could be read both ways, it is one number for each image. A tensor that requires
    a gradient always becomes a map, since only a map stays a tensor.
    """
    if not (isinstance(sigma, Tensor) or array_types.is_lazy(sigma)):
        sigma = np.asarray(sigma)
    *batch, _, _, height, width = axes.grouped_shape(image.shape)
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
        check_sigma(sigma)
    if array_types.is_lazy(image) and not array_types.is_lazy(sigma):
        import dask.array as da

        sigma = sigma.detach().cpu().double().numpy() if isinstance(sigma, Tensor) else sigma
        sigma = da.from_array(sigma, name=False)
    return sigma[(None,) * (len(batch) + 2 - sigma.ndim)][..., None, None, :, :]


def _fits(shape: tuple[int, ...], batch: list[int]) -> bool:
    pairs = zip(reversed(shape), reversed(batch), strict=False)
    return len(shape) <= len(batch) and all(size in (1, wanted) for size, wanted in pairs)


def check_sigma(sigma: Array) -> None:
    """Those on a GPU are not looked at, since that would stall it."""
    if isinstance(sigma, Tensor) and not (sigma.is_cpu and sigma.dtype.is_signed):
        return
    if 0 not in sigma.shape and not (lowest := sigma.min().item()) >= 0:
        raise ValueError(f"sigma must be zero or more, and it holds {lowest}")
