"""Denoising planes tile by tile, so that memory on the CPU or a GPU does not grow with them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, product

import numpy as np
import torch
from torch import Tensor

from patchpca.array_types import Array, as_tensor
from patchpca.arrays import inference, regions
from patchpca.arrays.inference import Reach, Settings
from patchpca.geometry import Span, spans
from patchpca.models.base import Denoiser, Units
from patchpca.noise.description import PlaneNoise
from patchpca.noise.grey import is_grey
from patchpca.precision import float64_device

# Pixels in a tile, without its halo. Its work holds about five copies of it.
CPU_TILE = 2**21
GPU_TILE = 2**24


def may_be_grey(planes: Array, settings: Settings) -> bool:
    """Whether there is a grey model to turn to, for planes that are grey stored as RGB."""
    return planes.shape[-3] > 1 and settings.model is None


def grey_planes(planes: Array) -> np.ndarray:
    """Which of `planes` (..., c, H, W) repeat one channel."""
    batch = planes.shape[:-3]
    return np.reshape([is_grey(planes[index]) for index in np.ndindex(batch)], batch)


def denoised_tiles(
    planes: Array, noises: np.ndarray, grey: np.ndarray, settings: Settings
) -> Iterator[tuple[tuple[int | slice, ...], Tensor]]:
    """Yield an index into `planes` (..., c, H, W) and the values that belong there, until done.

    `noises` and `grey` have one entry for each plane. The values, (c or 1, h, w), may lie on any
    device, and the planes' type can hold them.
    """
    channels, height, width = planes.shape[-3:]
    budget = CPU_TILE if settings.device.type == "cpu" else GPU_TILE
    together = max(budget // (height * width), 1)
    for (noise, as_grey), run in groupby(np.ndindex(grey.shape), lambda i: (noises[i], grey[i])):
        alike = list(run)
        noise = noise.of_channel(0) if as_grey else noise
        if noise.sigma == 0 or settings.strength == 0:
            for index, rows in product(alike, spans(height, budget // width + 1)):
                place = (*index, slice(None), rows.write)
                yield place, as_tensor(planes[place]).clone()
            continue
        noise = replace(noise, sigma=noise.sigma * settings.strength)
        model = settings.model_for(1 if as_grey else channels)
        for batch in (alike[span.write] for span in spans(len(alike), together)):
            sources = [planes[index][: model.channels] for index in batch]
            for down, across in _tiles(height, width, budget, inference.reach_of(model)):
                tiles = _denoise_tile(sources, down, across, model, noise, settings.device)
                for index, values in zip(batch, tiles, strict=True):
                    yield (*index, slice(None), down.write, across.write), values


def _tiles(height: int, width: int, pixels: int, reach: Reach | None) -> Iterator[tuple[Span, ...]]:
    if reach is None or height * width <= pixels:
        return product(spans(height, height), spans(width, width))

    def cut(size: int, other: int) -> Iterator[Span]:
        count = math.ceil(size / max(math.isqrt(pixels), pixels // other))
        return spans(size, math.ceil(size / count / reach.period) * reach.period, *reach)

    return product(cut(height, width), cut(width, height))


def _read(sources: list[Array], down: Span, across: Span, device: torch.device) -> Tensor:
    device = float64_device(device)  # converting pixels to a model's units may take float64
    tiles = [as_tensor(source[:, down.read, across.read]).to(device) for source in sources]
    return tiles[0][None] if len(tiles) == 1 else torch.stack(tiles)


def _denoise_tile(
    sources: list[Array],
    down: Span,
    across: Span,
    model: Denoiser,
    noise: PlaneNoise,
    device: torch.device,
) -> Tensor:
    """(N, c, h, w) for the part of each source (c, H, W) that the spans write."""
    tile = _read(sources, down, across, device)
    units = model.units(tile, noise.sigma)
    if len(sources) > 1 and units.rescales:  # each image needs an offset of its own
        alone = [_denoise_tile([one], down, across, model, noise, device) for one in sources]
        return torch.cat(alone)
    x = inference.to_model(tile, units)
    holes = regions.holes_in(x) if tile.is_floating_point() and regions.may_have_holes(x) else None
    finite = x if holes is None else _filled(sources, down, across, model, units, device)
    result = inference.denoised(model, finite, noise, units, device)
    if model.allows_retouching:
        regions.keep_constant_regions(x, result)
    result = inference.from_model(result, x, tile, units)
    if holes is not None:
        result = torch.where(holes, tile, result)
    return result[..., down.keep, across.keep]


def _filled(
    sources: list[Array],
    down: Span,
    across: Span,
    model: Denoiser,
    units: Units,
    device: torch.device,
) -> Tensor:
    """The tile with its holes filled, which takes a second halo around the first."""
    reach = inference.reach_of(model)
    depth = max(sources[0].shape) if reach is None else reach.halo
    down, across = (
        Span(span.read, slice(max(span.read.start - depth, 0), span.read.stop + depth))
        for span in (down, across)
    )
    wide = inference.to_model(_read(sources, down, across, device), units)
    return regions.fill_holes(wide, regions.holes_in(wide), depth)[..., down.keep, across.keep]


def write(out: Array, values: Tensor) -> None:
    """Copy a tile's values into `out` (c, h, w), a view of the result."""
    target = as_tensor(out)
    if values.device != target.device:
        values = values.to(target.dtype).to(target.device)
    values = values.expand(target.shape)
    if target.stride(2) == 1:
        target.copy_(values)
        return
    # Into interleaved channels, one copy would loop over the few channels innermost.
    for channel, source in zip(target, values, strict=True):
        channel.copy_(source)
