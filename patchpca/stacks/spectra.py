"""Denoising across bands: each principal component of the spectra is denoised as a picture.

No component is dropped, so a small object with a spectrum of its own survives.
"""

import math
from itertools import product

import numpy as np
import torch

from patchpca.arrays import inference
from patchpca.arrays.inference import Settings
from patchpca.arrays.tiling import CPU_TILE
from patchpca.geometry import Span
from patchpca.precision import float64_device
from patchpca.stacks.components import Components
from patchpca.stacks.stack import (
    FILL_DEPTH,
    Shown,
    Stack,
    Target,
    around,
    cut,
    mean_shape,
    strengthened,
    units_for,
)

TILE, SHORTEST_SIDE = 2**24, 256  # numbers in a tile, and pixels along it, without the halo


def denoise(
    stack: Stack, noises: np.ndarray, components: Components, target: Target, settings: Settings
) -> None:
    bands, _, *size = stack.pixels.shape
    reach = inference.reach_of(settings.model_for(1), *noises)
    assert reach is not None
    side = max(math.isqrt(TILE // bands), SHORTEST_SIDE)
    for parts in product(*(cut(part, side) for part in target.keep[1:])):
        box = [
            around(part, length, reach.halo + FILL_DEPTH, reach.period)
            for part, length in zip(parts, size, strict=True)
        ]
        tile = stack.part(slice(None), *(span.read for span in box))
        tile = tile.as_tensors(float64_device(settings.device))
        every = Span(slice(0, bands), slice(0, bands))
        _denoise_tile(tile, noises, components, target.within(every, *box), settings)


def _denoise_tile(
    tile: Stack, noises: np.ndarray, components: Components, target: Target, settings: Settings
) -> None:
    whitened, variance = torch.empty(
        2, *tile.pixels.shape, dtype=torch.float32, device=settings.device
    )
    bands = []
    for index, (noise, scale) in enumerate(zip(noises, components.scales.tolist(), strict=True)):
        layer, noise = tile.part(slice(index, index + 1)), strengthened(noise, settings)
        shown = Shown(layer, [noise], units_for(layer, [noise], settings), settings)
        x, scale = shown.pixels(), scale / shown.units.scale
        whitened[index], variance[index] = x[0] / scale, shown.variance(x)[0] / scale**2
        bands.append((shown, scale))

    # One band may be far brighter than the noise of another, with which it is mixed.
    whitened -= whitened.mean((2, 3), keepdim=True)
    axes, shape = components.axes.to(settings.device), mean_shape(noises, 1).shape(1)
    variance.clamp_max_(torch.finfo(variance.dtype).max)  # so that an axis can take none of it
    removed, model = torch.zeros_like(whitened), settings.model_for(1)
    for some in cut(slice(0, len(axes)), CPU_TILE // whitened[0].numel() + 1):
        planes = torch.tensordot(axes[some], whitened, 1)
        sigma = torch.tensordot(axes[some].square(), variance, 1).sqrt_()
        sigma *= components.levels[some, None, None, None].to(sigma)
        noise = planes - model.on_pixels(planes, sigma, shape, None)[1]
        removed.flatten(1).addmm_(axes[some].T, noise.flatten(1))

    for index, (shown, scale) in enumerate(bands):
        x = shown.pixels()
        own = Target(target.out[index : index + 1], (slice(0, 1), *target.keep[1:]), target.origin)
        shown.write(x, x - scale * removed[components.sources[index]].to(x.device), own)
