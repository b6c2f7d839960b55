"""NumPy arrays and torch tensors, which are denoised at once."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca import array_types
from patchpca.array_types import Array
from patchpca.arrays import tiling
from patchpca.arrays.inference import Settings
from patchpca.arrays.planes import Axes
from patchpca.arrays.survey import Survey, grey_planes
from patchpca.noise.description import noise_of_planes
from patchpca.noise.estimation import estimate_planes
from patchpca.ops import fused
from patchpca.torch_private import transformed


def denoise(
    image: Array, axes: Axes, sigma: Any, sigma_map: Array | None, settings: Settings
) -> Array:
    """`sigma` is what `noise_of_planes` takes, or None to estimate it. A map multiplies it."""
    wants_gradient = False
    if isinstance(image, Tensor):
        asked = any(getattr(given, "requires_grad", False) for given in (image, sigma_map))
        wants_gradient = asked and torch.is_grad_enabled() and image.is_floating_point()
        image = (image if wants_gradient or transformed() else image.detach()).resolve_neg()
    planes = _described(image, axes, sigma, sigma_map, settings)
    with torch.set_grad_enabled(wants_gradient):
        out = array_types.empty_like(image)
        for tile in tiling.denoised_tiles(planes, settings):
            if (whole := _as_whole_result(tile, out, axes)) is not None:
                out = whole
            else:
                tile.write(axes.planes(out), settings.backend)
            del tile  # or it would be held while the next one is computed
        if axes.has_alpha:
            axes.alpha(out)[...] = axes.alpha(image)
    return array_types.in_byte_order_of(image, out)


def _described(
    image: Array, axes: Axes, sigma: Any, sigma_map: Array | None, settings: Settings
) -> tiling.Planes:
    pixels, visibility = axes.planes(image), axes.visibility(image)
    alpha = None if visibility is None else _for_each(visibility[..., None, :, :, :], pixels)
    survey = None
    if isinstance(pixels, Tensor) and fused.reads_in_place(pixels, settings.backend):
        survey = Survey(pixels, alpha, settings.backend)  # first, to share the estimate's wait
    if sigma is None:
        noises = estimate_planes(pixels, visibility)
    else:
        noises = noise_of_planes(sigma, pixels.shape)
    findings = None if survey is None else survey.findings()

    if not tiling.may_be_grey(pixels, settings):
        grey = np.zeros(noises.shape, bool)
    elif findings is None or (alpha is not None and findings.has(fused.HOLE)):
        grey = grey_planes(pixels, alpha)
    else:
        grey = ~(findings.boxes & fused.COLOUR).any((-2, -1))
    sigma_map = None if sigma_map is None else _for_each(sigma_map, pixels)
    return tiling.Planes(pixels, alpha, sigma_map, noises, grey, findings)


def _for_each(channel: Array, pixels: Array) -> Array:
    """A view of `channel` with an entry for each plane of `pixels`."""
    shape = (*pixels.shape[:-3], 1, *pixels.shape[-2:])
    return channel.expand(shape) if isinstance(channel, Tensor) else np.broadcast_to(channel, shape)


def _as_whole_result(tile: tiling.Tile, out: Array, axes: Axes) -> Array | None:
    """The tile's own memory in the place of `out`, if it holds all of that in the same layout."""
    values = tile.result
    if values is None or tile.holes is not None or values.numel() != math.prod(out.shape):
        return None
    target = array_types.as_tensor(axes.planes(out))
    if (target.dtype, target.device) != (values.dtype, values.device):
        return None
    if not (values.is_contiguous() and target.is_contiguous()):
        return None
    return values.view(out.shape) if isinstance(out, Tensor) else values.view(out.shape).numpy()
