"""Between the pixels of a `Source` and its noise: measuring a sample, and each pixel's σ."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca import resampling
from patchpca.arrays import complex_parts
from patchpca.arrays.axes import read_axes
from patchpca.arrays.source import Source
from patchpca.noise.description import CELL, Noise, PlaneNoise
from patchpca.noise.measuring import doubles, measured
from patchpca.support.array_types import Array, check_image


def source_of(image: Array, noise: Noise | None, *layout: Any) -> Source:
    """`layout` holds the arguments of `read_axes`."""
    check_image(image, may_be_complex=True)
    return Source.of(image, read_axes(image, *layout), noise)


def noise_of_sample(source: Source) -> Noise:
    """Slices and frames share one noise, which then suits any number of them."""
    planes, axes = source.planes(), source.axes
    if axes.kind in ("pictures", "spectra"):
        planes, noises = planes.at(np.s_[..., None, :, :, :]), np.empty(planes.extent[:-2], object)
    else:
        noises = np.empty((*planes.extent[:-3], 1), object)
    for place, index in enumerate(np.ndindex(planes.extent[:-3])):
        noises.flat[place] = measured(*planes.at(index)[:2])
    if not any(noise.sigma for noise in noises.flat):
        raise ValueError("the sample has no noise: choose a part that is not clipped or masked")
    noises = np.moveaxis(noises, -1, axes.along)
    while noises.ndim > 1 and len(noises) == 1:
        noises = noises[0]
    return Noise(noises, axes.joint)


def sigma_map_of(source: Source) -> Array:
    """Floats in the shape of an image whose noise is given. Alpha gets 0."""
    image, axes, planes = source.image, source.axes, source.planes()
    assert source.given is not None
    result = np.zeros(image.shape, np.float64 if image.dtype.itemsize > 4 else np.float32)
    layered = axes.planes(result)
    for index, noise in np.ndenumerate(source.given):
        layered[index] = _sigmas(noise, planes.pixels[index])
    if source.complex_image is not None:
        result = np.hypot(*complex_parts.parts_of(result, axes, source.complex_image)) / 2**0.5
    if isinstance(image, Tensor):
        return torch.from_numpy(result).to(image.device)
    return result


def _sigmas(noise: PlaneNoise, pixels: Array) -> np.ndarray:
    channels, *size = pixels.shape
    sigmas = np.reshape([noise.of_channel(index).sigma for index in range(channels)], (-1, 1, 1))
    if noise.level_map is not None:
        sigmas = sigmas * noise.level_map.at(*map(np.arange, size))
    if noise.curve is not None and noise.sigma:
        means = resampling.reduced(torch.from_numpy(doubles(pixels))[None], CELL)
        levels = resampling.levels_of(means, torch.from_numpy(noise.curve.knots()))
        levels = levels.where(means.isfinite().all(1, keepdim=True), 1)
        sigmas = sigmas * resampling.repeated(levels, CELL, *size)[0].numpy()
    return sigmas
