"""Denoising planes tile by tile, so that memory on the CPU or a GPU does not grow with them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.array_types import Array, as_tensor
from patchpca.arrays import inference, rounding, sigma_map
from patchpca.arrays.holes import fill_holes, holes_in
from patchpca.arrays.inference import Reach, Settings
from patchpca.arrays.survey import Findings, Survey
from patchpca.geometry import Span, spans
from patchpca.models.base import Denoiser, Units
from patchpca.noise.description import PlaneNoise
from patchpca.ops import fused
from patchpca.precision import float64_device
from patchpca.retouch import REACH

# Pixels in a tile, without its halo. Its work holds about four copies of it.
CPU_TILE = 2**21
GPU_TILE = 2**24

Indices = list[tuple[int, ...]]


class Planes(NamedTuple):
    """What is to be denoised, and what is known of it. All share the leading axes."""

    pixels: Array  # (..., c, H, W)
    alpha: Array | None  # (..., 1, H, W)
    sigma_map: Array | None  # (..., 1, H, W), which multiplies the noises
    noises: np.ndarray  # a `PlaneNoise` for each plane
    grey: np.ndarray  # whether each repeats one channel
    findings: Findings | None = None  # if None, each tile is surveyed


class Tile(NamedTuple):
    """A denoised part of some planes."""

    indices: Indices
    down: slice
    across: slice
    original: Tensor  # (N, c or 1, h, w), on any device
    result: Tensor | None  # the same as floats, or None if nothing was removed
    holes: Tensor | None = None

    def write(self, out: Array, backend: str, origin: tuple[int, int] = (0, 0)) -> None:
        """Put it into `out` (..., c, H, W), whose first pixel is `origin` in the whole image."""
        origin = origin[0] + self.down.start, origin[1] + self.across.start
        start = 0
        for target in _views(out, self.indices, self.down, self.across):
            own = slice(start, start := start + len(target))
            if self.result is None:
                target.copy_(self.original[own])
                continue
            holes = None if self.holes is None else self.holes[own]
            rounding.write(target, self.original[own], self.result[own], holes, origin, backend)


def may_be_grey(planes: Array, settings: Settings) -> bool:
    """Whether there is a grey model to turn to, for planes that are grey stored as RGB."""
    return planes.shape[-3] > 1 and settings.model is None


def denoised_tiles(planes: Planes, settings: Settings) -> Iterator[Tile]:
    channels, height, width = planes.pixels.shape[-3:]
    budget = CPU_TILE if settings.device.type == "cpu" else GPU_TILE
    together = max(budget // (height * width), 1)
    everything = np.ndindex(planes.grey.shape)
    for (noise, as_grey), run in groupby(everything, lambda i: (planes.noises[i], planes.grey[i])):
        alike = list(run)
        noise = noise.of_channel(0) if as_grey else noise
        noise = replace(noise, sigma=noise.sigma * settings.strength if settings.strength else 0)
        for indices in (alike[span.write] for span in spans(len(alike), together)):
            if noise.sigma == 0:
                for rows, _ in spans(height, budget // width + 1):
                    copied = _stacked(planes.pixels, indices, rows, slice(0, width))
                    yield Tile(indices, rows, slice(0, width), copied, None)
                continue
            model = settings.model_for(1 if as_grey else channels)
            batch = _Batch(planes, indices, model, noise, settings)
            for down, across in _tiles(height, width, budget, inference.reach_of(model, noise)):
                yield from batch.denoised(down, across)


def _tiles(height: int, width: int, pixels: int, reach: Reach | None) -> Iterator[tuple[Span, ...]]:
    if reach is None or height * width <= pixels:
        return product(spans(height, height), spans(width, width))
    # Smaller tiles leave less behind in the allocator, and cost little while their halo is thin.
    pixels = min(max(pixels // 2, (10 * reach.halo) ** 2), pixels)

    def cut(size: int, other: int) -> Iterator[Span]:
        count = math.ceil(size / max(math.isqrt(pixels), pixels // other))
        return spans(size, math.ceil(size / count / reach.period) * reach.period, *reach)

    return product(cut(height, width), cut(width, height))


def _views(array: Array, indices: Indices, down: slice, across: slice) -> list[Tensor]:
    """A part of consecutive planes as (N, c, h, w): one view if they lie along one axis."""
    ends = list(zip(indices[0], indices[-1], strict=True))
    if sum(first != last for first, last in ends) > 1 or len(indices) > 1 + max(
        last - first for first, last in ends
    ):
        return [view for index in indices for view in _views(array, [index], down, across)]
    run = tuple(first if first == last else slice(first, last + 1) for first, last in ends)
    part = array[(*run, slice(None), down, across)]
    part = part if isinstance(part, Tensor) else as_tensor(part)
    return [part if part.ndim == 4 else part[None]]


def _stacked(array: Array, indices: Indices, down: slice, across: slice) -> Tensor:
    views = _views(array, indices, down, across)
    return views[0] if len(views) == 1 else torch.cat(views)


@dataclass(frozen=True)
class _Batch:
    """Planes that share their noise and go through the model together."""

    planes: Planes
    indices: Indices
    model: Denoiser
    noise: PlaneNoise
    settings: Settings

    def denoised(self, down: Span, across: Span) -> Iterator[Tile]:
        original, alpha = self._pixels(down.read, across.read)
        tile, levels = self._shown(original), self._sigma_map(down.read, across.read)
        typical = 1 if levels is None else sigma_map.typical(levels, tile)
        units = self.model.units(tile.detach(), self.noise.sigma * typical)
        if len(self.indices) > 1 and units.rescales:  # each image needs an offset of its own
            for index in self.indices:
                yield from replace(self, indices=[index]).denoised(down, across)
            return

        as_it_is = not units.rescales and fused.reads_in_place(tile, self.settings.backend)
        pixels = seen = tile if as_it_is else inference.to_model(tile, units)
        if self.planes.findings is not None and as_it_is:
            findings = self.planes.findings.within(self.indices, down.read, across.read)
        else:
            findings = Survey(pixels, alpha, self.settings.backend).findings()
        holes = None
        if findings.has(fused.HOLE):
            seen = pixels.to(units.dtype)
            holes = holes_in(seen, alpha)
            seen, pixels = seen.masked_fill(holes, math.nan), self._filled(down, across, units)

        x, result = inference.denoised(self.model, pixels, self.noise, levels, units, self.settings)
        if self.model.allows_retouching and findings.has(fused.FLAT):
            rows, cols = findings.around(fused.FLAT, REACH)
            box = np.s_[..., rows, cols]
            own = x[box]
            parts = own, own if holes is None else seen[box], result[box]
            inference.retouch_flat_parts(*parts, self.noise, units, tile.dtype)
        result = inference.from_model(result, x, tile, units)
        keep = (..., down.keep, across.keep)
        holes = None if holes is None else holes[keep]
        yield Tile(self.indices, down.write, across.write, original[keep], result[keep], holes)

    def _read(self, array: Array, down: slice, across: slice) -> Tensor:
        # Converting pixels to a model's units may take float64.
        return _stacked(array, self.indices, down, across).to(float64_device(self.settings.device))

    def _pixels(self, down: slice, across: slice) -> tuple[Tensor, Tensor | None]:
        alpha = self.planes.alpha
        pixels = self._read(self.planes.pixels, down, across)
        return pixels, None if alpha is None else self._read(alpha, down, across)

    def _sigma_map(self, down: slice, across: slice) -> Tensor | None:
        if self.planes.sigma_map is None:
            return None
        levels = self._read(self.planes.sigma_map, down, across)
        return levels if levels.dtype == torch.float64 else levels.float()

    def _shown(self, pixels: Tensor) -> Tensor:
        """One channel, if the planes are grey. Its gradient goes to all of them."""
        if pixels.shape[1] == self.model.channels:
            return pixels
        first = pixels[:, :1]
        if not pixels.requires_grad:
            return first
        return first + (pixels - first).nan_to_num(0, 0, 0).mean(1, keepdim=True)

    def _filled(self, down: Span, across: Span, units: Units) -> Tensor:
        """The tile with its holes filled, which takes a second halo around the first."""
        reach = inference.reach_of(self.model)
        depth = max(self.planes.pixels.shape[-2:]) if reach is None else reach.halo
        down, across = (
            Span(span.read, slice(max(span.read.start - depth, 0), span.read.stop + depth))
            for span in (down, across)
        )
        pixels, alpha = self._pixels(down.read, across.read)
        wide = inference.to_model(self._shown(pixels), units)
        return fill_holes(wide, holes_in(wide, alpha), depth)[..., down.keep, across.keep]
