"""What `denoise` and `estimate_noise` do with an array that holds stacks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca import array_types
from patchpca.array_types import Array
from patchpca.arrays.inference import Settings
from patchpca.arrays.sigma_map import as_map
from patchpca.noise.description import Noise, noise_of_planes
from patchpca.stacks import methods
from patchpca.stacks.stack import Target
from patchpca.stacks.stack_axes import StackAxes


def denoise(image: Array, sigma: Any, layout: StackAxes, settings: Settings) -> Array:
    if settings.model is not None:
        raise ValueError(
            "z_axis, time_axis and color='spectral' run the shipped models: omit model"
        )
    if torch.is_grad_enabled() and any(getattr(one, "requires_grad", 0) for one in (image, sigma)):
        raise ValueError(
            "z_axis, time_axis and color='spectral' give no gradient: detach the tensor first"
        )
    arranged, axes, given = layout.arranged(image), layout.axes, None
    if layout.kind == "spectra":
        sigma = _for_each_band(sigma, axes.planes(image).shape)
    if (sigma_map := as_map(layout.arranged_sigma(sigma, image), arranged, axes)) is not None:
        sigma = 1.0
    if sigma is not None:
        given = noise_of_planes(layout.arranged_sigma(sigma, image), axes.planes(arranged).shape)
        given = np.moveaxis(given, layout.along, -1)
    if 0 in image.shape:
        return image.clone() if isinstance(image, Tensor) else image.copy()
    if array_types.is_lazy(image):
        from patchpca.stacks import chunked

        result = chunked.denoise(arranged, layout, given, sigma_map, settings)
        return layout.restored(result).astype(image.dtype).rechunk(image.chunks)

    if isinstance(image, Tensor):
        arranged = arranged.detach().resolve_neg()
    out = array_types.empty_like(image)
    targets = layout.by_stack(axes.planes(layout.arranged(out)))
    for index, stack in layout.stacks(arranged, sigma_map):
        reading = methods.read(layout.kind, stack, None if given is None else given[index])
        keep = tuple(slice(0, size) for size in stack.pixels[:, 0].shape)
        methods.denoise(stack, reading, Target(targets[index], keep), settings)
    if axes.has_alpha:
        axes.alpha(layout.arranged(out))[...] = axes.alpha(arranged)
    return array_types.in_byte_order_of(image, out)


def _for_each_band(sigma: Any, shape: tuple[int, ...]) -> Any:
    """A row of σ as a `Noise`, unless it may as well hold one for each cube of a batch."""
    *batch, bands = shape[:-3]
    if np.shape(sigma) != (bands,) or batch[-1:] == [bands]:
        return sigma
    return Noise(noise_of_planes(sigma, (bands, 1, *shape[-3:]))[:, 0], 1)


def estimate_noise(image: Array, layout: StackAxes) -> Noise:
    image = layout.arranged(image)
    indices, stacks = zip(*layout.stacks(image), strict=True)
    if array_types.is_lazy(image):
        import dask

        readings = dask.compute(
            *(methods.read(layout.kind, one, None, dask.delayed) for one in stacks)
        )
    else:
        readings = tuple(methods.read(layout.kind, one, None) for one in stacks)
    noises = np.empty(layout.axes.planes(image).shape[:-3], object)
    for index, reading in zip(indices, readings, strict=True):
        np.moveaxis(noises, layout.along, -1)[index] = reading.noises
    return Noise(noises, layout.axes.joint)
