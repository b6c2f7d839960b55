"""Denoising across slices: passes of `shrink` on slabs, cut along z and along y in turn."""

import math
from functools import cache
from itertools import pairwise, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca import array_types, reference
from patchpca.arrays import tiling
from patchpca.arrays.holes import fill_holes
from patchpca.arrays.inference import Settings
from patchpca.arrays.survey import Survey, grey_planes
from patchpca.geometry import Span
from patchpca.models import conditioning
from patchpca.models.adaptive import AdaptivePatchPCA
from patchpca.models.cascade import Pass
from patchpca.models.slabs import CUTS, SLAB, VOLUME_MODEL, Round, halo_of, rounds_of
from patchpca.noise.bands import band_shares, colour_axes
from patchpca.noise.description import PlaneNoise
from patchpca.ops import fused
from patchpca.ops.backends import Fusion, Levels
from patchpca.precision import float64_device
from patchpca.retouch import RESULT_REACH, constant_regions
from patchpca.retouch.regions import REGION_REACH
from patchpca.retouch.tone import TONE_REACH
from patchpca.rules.separable import ADAPTIVE_PATCH, mirrored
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

# Numbers in a tile and its most slices, without the halo. Its work holds about six copies of it.
TILE, TILE_DEPTH = 2**23, 128


@cache
def _passes(device: torch.device) -> list[Pass]:
    return list(AdaptivePatchPCA.load(VOLUME_MODEL).to(device).passes())


@cache
def _band_shares(index: int) -> Tensor:
    """(m, BANDS) for a pass. Noise may be correlated within a slice, and not between slices."""
    one = _passes(torch.device("cpu"))[index]
    if CUTS[index].axis == 0:
        return conditioning.shares_of(one).repeat(SLAB, 1)
    down = F.pad(one.rule.mix[0], (0, ADAPTIVE_PATCH - SLAB))
    across = mirrored(one.rule.analysis)  # type: ignore[union-attr]
    shares = band_shares(torch.einsum("cy,jx->cjyx", down, across).flatten(0, 1), 1)
    return shares.unflatten(0, (SLAB, 1, -1)).expand(-1, ADAPTIVE_PATCH, -1, -1).flatten(0, 2)


def _removed(
    noisy: Tensor, variance: Tensor, spectrum: Tensor | None, run: Round, backend: str
) -> Tensor:
    """The noise of one channel (D, H, W), whose `spectrum` is None if it is white."""
    if run.swaps:
        if spectrum is not None:  # stripes along the rows become stripes along the columns
            spectrum = torch.cat([spectrum[:-2], spectrum[-2:].flip(0)])
        swapped = noisy.mT.contiguous(), variance.mT.contiguous(), spectrum
        return _removed(*swapped, run._replace(swaps=False), backend).mT
    x, unit = noisy, noisy.new_ones((1, 1, 1, 1))
    for index, (one, way) in enumerate(zip(_passes(x.device), run.cuts, strict=False)):
        if spectrum is not None:
            one = conditioning.with_variances(one, (_band_shares(index) @ spectrum)[None].to(x))
        if one.feedback is not None:
            x.lerp_(noisy, one.feedback)
        layers, places = way.layers(x.shape[way.axis], x.device)
        slabs = variance.movedim(way.axis, 0).index_select(0, layers).unflatten(0, (-1, SLAB))
        sigma, (_, stride, offset) = slabs.mean(1, keepdim=True).sqrt_(), way.grid
        torch.index_select(x.movedim(way.axis, 0), 0, layers, out=slabs.flatten(0, 1))
        if backend == "reference":
            slabs = reference.denoise(slabs, sigma, one.rule, stride, "reflect", offset)
        else:
            fusion = Fusion(levels=Levels(sigma, 0))
            slabs = fused.shrink(slabs, unit, one.rule, offset, fusion, backend)
        x = slabs.flatten(0, 1).index_select(0, places).movedim(0, way.axis)
    return noisy - x


def _denoised(x: Tensor, variance: Tensor, noise: PlaneNoise, settings: Settings) -> Tensor:
    """(D, c, H, W), one colour axis at a time."""
    channels = x.shape[1]
    shape = noise.shape(channels, max(settings.chroma, 1))
    gains = x.new_ones(channels, device="cpu") if shape is None else shape.gains[0].float()
    result, rounds = x.clone(), rounds_of(settings.quality)
    for index, axis in enumerate(colour_axes(channels)):
        spectrum = None if shape is None else shape.to_remove()[0, index].float()
        if spectrum is not None and not spectrum.any():
            continue
        along = x[:, 0] if channels == 1 else torch.einsum("c,dchw->dhw", (axis / gains).to(x), x)
        back = (axis * gains / len(rounds)).to(x)[:, None, None]
        for run in rounds:
            removed = _removed(along, variance[:, 0], spectrum, run, settings.backend)
            result.addcmul_(removed[:, None], back, value=-1)
    return result


def denoise(
    stack: Stack, noises: np.ndarray, links: np.ndarray, target: Target, settings: Settings
) -> None:
    """`noises` and `links` are those of the whole volume."""
    follows = links["like_noise"] & links["related"] & links["like_shading"]
    follows &= links["repeated"] == 0
    first, (depth, channels, *sizes) = target.origin[0], stack.pixels.shape
    wanted, *box = target.keep
    whole = [Span(part, slice(0, size)) for part, size in zip(box, sizes, strict=True)]
    for start, stop in pairwise([*np.flatnonzero(~follows).tolist(), len(follows)]):
        part = slice(max(start - first, wanted.start), min(stop - first, wanted.stop))
        if part.start >= part.stop:
            continue
        if min(stop - start, *sizes) < SLAB or not settings.strength:
            for index in range(part.start, part.stop):
                one = slice(index, index + 1)
                alone = target.within(Span(one, one), *whole)
                _denoise_slice(stack.part(one), noises[first + index], alone, settings)
            continue
        # The slabs of a run are counted from its own first slice.
        begin = start - first if start >= first else (start - first) % SLAB
        run = slice(begin, min(stop - first, depth))
        own, sparse = noises[first:][run], links["sparse"][first:][run]
        shape = mean_shape(noises[start:stop], channels)
        within = target.within(Span(part, run), *whole)
        _denoise_run(stack.part(run), own, sparse, shape, within, settings)


def _denoise_slice(layer: Stack, noise: PlaneNoise, target: Target, settings: Settings) -> None:
    grey = np.zeros(1, bool)
    has_colour_noise = noise.spectrum is None or noise.spectrum[1:].any()
    if tiling.may_be_grey(layer.pixels, settings) and not has_colour_noise:
        grey = grey_planes(layer.pixels, layer.alpha)
    out = array_types.empty_like(layer.pixels)
    for tile in tiling.denoised_tiles(tiling.Planes(*layer, np.array([noise]), grey), settings):
        tile.write(out, settings.backend, (target.origin[1], target.origin[2]))
    target.out[...] = out[..., target.keep[1], target.keep[2]]


def _denoise_run(
    stack: Stack,
    noises: np.ndarray,
    sparse: np.ndarray,
    shape: PlaneNoise,
    target: Target,
    settings: Settings,
) -> None:
    depth, channels, *size = stack.pixels.shape
    stronger = {noise: strengthened(noise, settings) for noise in set(noises)}
    halos = [halo_of(settings.quality, axis) for axis in range(3)]
    side = math.isqrt(TILE // channels // min(depth, TILE_DEPTH))
    device = float64_device(settings.device)

    def spans_of(parts: tuple[slice, ...], margin: int) -> list[Span]:
        margins = (0, margin, margin)
        return [
            around(part, length, halo + more, SLAB)
            for part, length, halo, more in zip(parts, (depth, *size), halos, margins, strict=True)
        ]

    def tile_at(spans: list[Span]) -> Stack:
        return stack.part(*(span.read for span in spans)).as_tensors(device)

    # Retouching needs the result around a pixel only for clipped noise and flat parts.
    is_clipped = any(noise.limits for noise in stronger)
    retouched = RESULT_REACH + TONE_REACH * is_clipped
    for parts in product(*map(cut, target.keep, (TILE_DEPTH, side, side))):
        inner = spans_of(parts, retouched)
        outer = spans_of(parts, retouched + FILL_DEPTH + REGION_REACH)
        tile = tile_at(outer)
        findings = Survey(tile.pixels, tile.alpha, settings.backend).findings()
        if not is_clipped and not findings.has(fused.HOLE | fused.FLAT):
            # Most tiles have nothing to fill or to retouch, and need only the passes' own halo.
            inner = outer = spans_of(parts, 0)
            tile = tile_at(outer)
        own = [stronger[noise] for noise in noises[outer[0].read]]
        shown = Shown(tile, own, units_for(tile, own, settings), settings)
        box = [
            Span(near.read, far.read).keep for near, far in zip(inner[1:], outer[1:], strict=True)
        ]
        _denoise_tile(shown, box, sparse[outer[0].read], shape, target.within(*outer))
        del shown  # or it would be held while the next tile is read


def _denoise_tile(
    shown: Shown, box: list[slice], sparse: np.ndarray, shape: PlaneNoise, target: Target
) -> None:
    """Only the rows and columns of `box` go through the passes."""
    x, device, inner = shown.pixels(), shown.settings.device, (..., box[0], box[1])
    seen, masked = x[inner], None
    if shown.has_flat_parts:
        # A mask's edge is no part of the volume, and would keep the noise beside it. The zeros of
        # sparse counts are no mask, and filling them from the photons around would add light.
        near = [
            around(part, size, FILL_DEPTH, 1) for part, size in zip(box, x.shape[2:], strict=True)
        ]
        sigma = x.new_tensor([noise.largest_sigma / shown.units.scale for noise in shown.noises])
        masked = constant_regions(x, sigma.view(-1, 1, 1, 1))[..., near[0].read, near[1].read]
        masked[np.flatnonzero(sparse).tolist()] = False
        seen = fill_holes(x[..., near[0].read, near[1].read], masked, FILL_DEPTH)
        seen, masked = (one[..., near[0].keep, near[1].keep] for one in (seen, masked))
    seen = seen.contiguous()
    variance = shown.variance(seen, box).to(device)
    result = _denoised(seen.to(device), variance, shape, shown.settings).to(x.device)
    del seen, variance
    if masked is not None:
        result = x[inner].where(masked, result)
    if result.shape != x.shape:
        result, part = x.clone(), result
        result[inner] = part
    shown.write(x, result, target)
