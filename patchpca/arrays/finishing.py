"""Finishing a method's result, and putting it into the output in the image's own type."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca import retouch
from patchpca.arrays import progress
from patchpca.arrays.planes import area, extent_of, overlap, with_channels, within
from patchpca.arrays.tile import Tile
from patchpca.ops import fused
from patchpca.support.array_types import as_tensor
from patchpca.support.precision import as_signed
from patchpca.support.torch_private import untraced


def finish(tile: Tile, result: Tensor | None) -> None:
    """`result` is the method's answer to `tile.x`, and may be overwritten. None copies the tile."""
    job, keep = tile.job, with_channels(within(tile.keep, tile.box))
    out = job.out[with_channels(within(tile.keep, job.wanted))]
    out = out if isinstance(out, Tensor) else as_tensor(out)
    if result is None:
        out.copy_(job.read(tile.keep, out.device).pixels.unflatten(0, out.shape[:-3]))
    else:
        values, original = (
            one.unflatten(0, extent_of(tile.box[:-2]))[keep]
            for one in (_in_own_units(tile, _retouched(tile, result)), tile.original.pixels)
        )
        if job.may_replace_out and tile.keep == job.wanted and _can_stand_for(values, out):
            job.out = near = out = values
        else:
            near = (
                out if out.device == values.device else torch.empty_like(out, device=values.device)
            )
            _round(tile, near, original, values)
        _copy_back(tile, as_signed(near), as_signed(original))
        if near is not out:
            out.copy_(near)
    progress.listener.get()(math.prod(extent_of(tile.keep)))


def _retouched(tile: Tile, result: Tensor) -> Tensor:
    x, settings, noises = tile.x, tile.settings, tile.conversion.noises
    colour_noise = None
    if settings.chroma < 1 and x.shape[1] > 1:
        # Each channel counts in units of its own noise, or a strong one's would swamp a weak one.
        gains = 1 if (shape := tile.noise_shape) is None else shape.gains.to(x)[..., None, None]
        colour_noise = x - result
        colour_noise = colour_noise - (colour_noise / gains).mean(1, keepdim=True) * gains
    if settings.retouches and x.shape[1] == 3 and any(noise.limits for noise in noises):
        limits = torch.tensor([noise.limits or (math.nan,) * 2 for noise in noises], dtype=x.dtype)
        limits = limits.to(x.device, non_blocking=x.is_cuda).expand(len(x), 2)
        result = retouch.restore_tone(result, x, limits)
    if colour_noise is not None:
        result = result.add(colour_noise, alpha=1 - settings.chroma)
    result = result.lerp(x, settings.grain) if settings.grain else result
    if settings.retouches:
        _constrain(tile, result)
    if tile.untrusted is not None and tile.untrusted.excess is not None:
        result = result + tile.untrusted.excess
    return result


def _constrain(tile: Tile, result: Tensor) -> None:
    """Copy the constant regions and clamp to the type's range, and keep the total."""
    survey, masked, units = tile.floats.survey, tile.layers["masked"], tile.conversion.units
    if not (flat := survey.has(fused.FLAT) & ~masked[:, None, None]).any():
        return
    untrusted = None if tile.untrusted is None else tile.untrusted.guessed
    if untrusted is not None and masked.any():
        untrusted = untrusted | untrusted.new_tensor(masked.tolist())[:, None, None, None]
    box, sigma = survey.around(flat, retouch.REACH), tile.conversion.largest(tile.floats.sigma)
    ranges: Any = [None]
    if not (dtype := tile.original.pixels.dtype).is_floating_point:
        ends = np.array([[torch.iinfo(dtype).min], [torch.iinfo(dtype).max]], float)
        ranges = ((ends - units.offset) / units.scale).T.tolist()  # for each layer, if they differ
    for index, limits in enumerate(ranges):
        at = with_channels((slice(index, index + 1) if len(ranges) > 1 else slice(None), *box))
        own = sigma.expand_as(result[:, :1])[at] if isinstance(sigma, Tensor) else sigma
        retouch.constrain(
            result[at], tile.x[at], own, None if untrusted is None else untrusted[at], limits
        )


def _in_own_units(tile: Tile, result: Tensor) -> Tensor:
    """As floats that hold as much detail as the image's type."""
    if not (units := tile.conversion.units).rescales:
        return result
    values = units.from_model(result - tile.x, tile.conversion.channels_of(tile.original.pixels))
    if tile.untrusted is None:
        return values
    return units.from_model(result).where(tile.untrusted.guessed, values)


def _can_stand_for(values: Tensor, out: Tensor) -> bool:
    is_alike = (values.shape, values.dtype, values.device) == (out.shape, out.dtype, out.device)
    return is_alike and values.is_contiguous() and out.is_contiguous() and untraced(values)


def _round(tile: Tile, out: Tensor, original: Tensor, values: Tensor) -> None:
    if not untraced(values):
        limits = torch.finfo(out.dtype)  # an overshoot must not become infinite
        out.copy_(values.clamp(limits.min, limits.max) if out.dtype == torch.float16 else values)
        return
    (outer, axes, standalone), layers = tile.job.numbering, len(tile.keep) - 3
    along = len(outer) + axes.index(layers) if layers in axes else 0
    if standalone:  # each layer as if it came alone
        out, original, values = (one.unsqueeze(-4) for one in (out, original, values))
    for index in np.ndindex(out.shape[:-4]):
        *first, row, col = (
            part.start + at for part, at in zip(tile.keep, (*index[:layers], 0, 0, 0), strict=True)
        )
        parts, origin = (
            (out[index], original[index], values[index]),
            (*outer, *(first[axis] for axis in axes), row, col),
        )
        fused.write_out(
            *parts, origin, tile.settings.backend, batch_axis=along, standalone=standalone
        )


def _copy_back(tile: Tile, out: Tensor, original: Tensor) -> None:
    """Untrusted pixels, and layers with no noise, come back bit for bit."""
    leading, keep = extent_of(tile.box[:-2]), within(tile.keep, tile.box)
    if not tile.settings.remove_outliers and len(tile.conversion.noises) > 1:
        is_clean = np.reshape([not noise.sigma for noise in tile.layers["noise"]], leading)
        for index in np.argwhere(is_clean[keep[:-2]]).tolist():
            out[*index] = original[*index]
    if tile.untrusted is None:
        return
    both = tuple(map(overlap, tile.untrusted_area, keep[-2:]))
    mask = tile.untrusted.copied.unflatten(0, leading)[with_channels((*keep[:-2], *both))]
    out, original = (one[area(within(both, keep[-2:]))] for one in (out, original))
    # Channel by channel, since one call would loop over interleaved channels innermost.
    for channel in range(out.shape[-3]):
        own, source, where = (
            one.expand(out.shape).select(-3, channel) for one in (out, original, mask)
        )
        if untraced(out):
            torch.where(where, source, own, out=own)
        else:
            out.select(-3, channel).copy_(source.where(where, own))
