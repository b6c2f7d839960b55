"""Finishing a method's result, and putting it into the output in the image's own type."""

import copy
import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca import retouch
from patchpca.arrays import progress
from patchpca.arrays.planes import area, cut, extent_of, overlap, with_channels, within
from patchpca.arrays.tile import Tile
from patchpca.noise.description import CELL
from patchpca.ops import fused
from patchpca.resampling import repeated
from patchpca.retouch import rician
from patchpca.support.precision import as_signed
from patchpca.support.torch_private import untraced

_STRIP = 2**17  # numbers, which stay in the cache on their way through float64


def finish(tile: Tile, result: Tensor | None, bands: int = 1) -> None:
    """`result` is the method's answer to `tile.x`, and may be overwritten. None copies the tile.

    Its layers are those of so many `bands` in turn, whose noise was measured together.
    """
    if not tile.job.is_second_look:
        _finish(tile, result, bands)
        progress.listener.get()(math.prod(extent_of(tile.keep)))
    elif tile.untrusted is not None and tile.untrusted.quiet is not None:
        first = as_signed(tile.out()).clone()
        _finish(tile, result, bands)
        out = as_signed(tile.out())
        out.copy_(out.where(tile.kept(tile.untrusted.quiet).to(out.device), first))


def _finish(tile: Tile, result: Tensor | None, bands: int) -> None:
    if result is None:
        out = tile.out()
        out.copy_(tile.job.read(tile.keep, out.device).pixels.unflatten(0, out.shape[:-3]))
        return
    result = _retouched(tile, result)
    result = _without_floor(tile, result, bands) if tile.settings.rician else result
    is_wide = tile.conversion.units.rescales and result.is_cpu and untraced(result)
    for part in _strips(tile) if is_wide else (tile,):
        _write(part, result)


def _strips(tile: Tile) -> Iterator[Tile]:
    *leading, rows, cols = tile.keep
    row = math.prod(extent_of((*leading, cols))) * tile.original.pixels.shape[1]
    for own in cut(rows, _STRIP // max(row, 1) + 1, fused.DITHER_BOX):
        part = copy.copy(tile)
        part.keep = (*leading, own, cols)
        yield part


def _write(tile: Tile, result: Tensor) -> None:
    job, values = tile.job, _in_own_units(tile, result)
    out = near = tile.out()
    if job.may_replace_out and tile.keep == job.wanted and _can_stand_for(values, out):
        job.out = near = out = values
    else:
        if out.device != values.device:
            near = torch.empty_like(out, device=values.device)
        _round(tile, near, values)
    if tile.untrusted is not None or len(tile.conversion.noises) > 1:
        _copy_back(tile, as_signed(near))
    if near is not out:
        out.copy_(near)


def _retouched(tile: Tile, result: Tensor) -> Tensor:
    x, settings, noises = tile.x, tile.settings, tile.conversion.noises
    retouches, channels = settings.retouches, tile.conversion.channels
    colour_noise = _colour_part(tile, x - result) if settings.chroma < 1 and channels > 1 else None
    if retouches and channels == 3 and any(noise.limits for noise in noises):
        limits = torch.tensor([noise.limits or (math.nan,) * 2 for noise in noises], dtype=x.dtype)
        limits = limits.to(x.device, non_blocking=x.is_cuda).expand(len(x), 2)
        result = retouch.restore_tone(result, x, limits)
    if colour_noise is not None:
        result = result.add(colour_noise, alpha=1 - settings.chroma)
    result = result.lerp(x, settings.grain) if settings.grain else result
    if retouches and any(tile.floats.survey.layers_with(fused.FLAT)):
        _constrain(tile, result)
    if tile.untrusted is not None and tile.untrusted.excess is not None:
        result = result + tile.untrusted.excess
    return result


def _colour_part(tile: Tile, noise: Tensor) -> Tensor:
    """Each channel counts in units of its own noise, or a strong one's would swamp a weak one."""
    if (shape := tile.conversion.noise_shape) is None:
        return noise.sub_(noise.mean(1, keepdim=True))
    gains = shape.gains.to(noise)[..., None, None]
    return noise.sub_((noise / gains).mean(1, keepdim=True) * gains)


def _constrain(tile: Tile, result: Tensor) -> None:
    """Copy the constant regions and clamp to the type's range, and keep the total."""
    survey, masked, units = tile.floats.survey, tile.layers["masked"], tile.conversion.units
    if not np.count_nonzero(flat := survey.has(fused.FLAT) & ~masked[:, None, None]):
        return
    untrusted = None if tile.untrusted is None else tile.untrusted.guessed
    if untrusted is not None and masked.any():
        untrusted = untrusted | untrusted.new_tensor(masked.tolist())[:, None, None, None]
    box, sigma = survey.around(flat, retouch.REACH), tile.conversion.raised(tile.floats.sigma)
    ranges: Any = [None]
    if not (dtype := tile.original.pixels.dtype).is_floating_point:
        ends = np.array([[torch.iinfo(dtype).min], [torch.iinfo(dtype).max]], float)
        ranges = ((ends - units.offset) / units.scale).T.tolist()  # for each layer, if they differ
    for index, limits in enumerate(ranges):
        at = with_channels((slice(index, index + 1) if len(ranges) > 1 else slice(None), *box))
        own = sigma.expand_as(result[:, :1])[at] if isinstance(sigma, Tensor) else sigma
        unknown = None if untrusted is None else untrusted[at]
        retouch.constrain(result[at], tile.x[at], own, unknown, limits)


def _without_floor(tile: Tile, result: Tensor, bands: int) -> Tensor:
    """What was copied, such as a constant region, has no noise and so no floor."""
    units, sigma = tile.conversion.units, tile.floats.sigma_map()
    zero = result.new_tensor(np.reshape(-units.offset / units.scale, (-1, 1, 1, 1)))
    means = result - zero
    if any(noise.spectrum is not None for noise in tile.conversion.noises):  # it was measured
        cells = [
            fused.read_in(one.detach().float()).means.mean(1, True).unflatten(0, (bands, -1))
            for one in (means, sigma)
        ]
        shares = rician.channel_sigma(cells[0], cells[1].square()) / cells[1]
        sigma = sigma * repeated(shares.nan_to_num(1).flatten(0, 1), CELL, *sigma.shape[2:])
    return (rician.without_floor(means, sigma) + zero).where(result != tile.x, result)


def _in_own_units(tile: Tile, result: Tensor) -> Tensor:
    """The part to keep, as floats that hold as much detail as the image's type."""
    if not (units := tile.conversion.units).rescales:
        return tile.kept(result)
    offset, scale = (tile.kept(one.expand(result.shape)) for one in units.tensors(result))
    result, pixels = tile.kept(result), tile.conversion.channels_of(tile.original.pixels)
    values = (result - tile.kept(tile.x)).double().mul_(scale).add_(tile.kept(pixels).double())
    if tile.untrusted is None:
        return values
    return (result * scale + offset).where(tile.kept(tile.untrusted.guessed), values)


def _can_stand_for(values: Tensor, out: Tensor) -> bool:
    if not (out.is_contiguous() and values.is_contiguous() and untraced(values)):
        return False
    return (values.shape, values.dtype, values.device) == (out.shape, out.dtype, out.device)


def _round(tile: Tile, out: Tensor, values: Tensor) -> None:
    if not untraced(values):
        limits = torch.finfo(out.dtype)  # an overshoot must not become infinite
        out.copy_(values.clamp(limits.min, limits.max) if out.dtype == torch.float16 else values)
        return
    (outer, axes, alone), layers = tile.job.numbering, len(tile.keep) - 3
    along = len(outer) + axes.index(layers) if layers in axes else 0
    original, backend = tile.kept(tile.original.pixels), tile.settings.backend
    first, parts = [part.start for part in tile.keep], (out, original, values)
    if alone and out.shape[-4] > 1:  # each layer as if it came alone
        parts = out.unsqueeze(-4), original.unsqueeze(-4), values.unsqueeze(-4)
    for index in product(*map(range, tuple(parts[0].shape)[:-4])):
        origin = *outer, *[first[axis] + (*index, 0)[axis] for axis in axes], *first[-2:]
        own, source, result = [part[index] for part in parts] if index else parts
        fused.write_out(own, source, result, origin, backend, batch_axis=along, standalone=alone)


def _copy_back(tile: Tile, out: Tensor) -> None:
    """Untrusted pixels, and layers with no noise, come back bit for bit."""
    original = as_signed(tile.kept(tile.original.pixels))
    if not tile.settings.remove_outliers and len(tile.conversion.noises) > 1:
        is_clean = torch.tensor([not noise.sigma for noise in tile.noises])
        is_clean = tile.kept(is_clean.view(-1, 1, 1, 1).expand(tile.x.shape))[..., 0, 0, 0]
        for index in is_clean.nonzero().tolist():
            out[*index] = original[*index]
    if tile.untrusted is None:
        return
    keep = within(tile.keep[-2:], tile.box[-2:])
    both = area(within(tuple(map(overlap, tile.untrusted_area, keep)), keep))
    out, original, mask = out[both], original[both], tile.kept(tile.untrusted.copied)[both]
    # Channel by channel, since one call would loop over interleaved channels innermost.
    for channel in range(out.shape[-3]):
        own, source = out.select(-3, channel), original.select(-3, channel)
        where = mask.expand(out.shape).select(-3, channel)
        if untraced(out):
            torch.where(where, source, own, out=own)
        else:
            own.copy_(source.where(where, own))
