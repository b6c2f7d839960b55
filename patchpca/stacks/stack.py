"""A stack of layers, which are slices, frames or bands, and its way to floats and back."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from patchpca.array_types import Array, as_tensor
from patchpca.arrays import inference, rounding, sigma_map
from patchpca.arrays.holes import fill_holes, holes_in
from patchpca.arrays.inference import Settings
from patchpca.arrays.survey import Survey
from patchpca.geometry import Span, spans
from patchpca.models.base import Units
from patchpca.noise.bands import white_spectrum
from patchpca.noise.description import CELL, PlaneNoise
from patchpca.ops import fused
from patchpca.resampling import repeated

FILL_DEPTH = 16  # pixels, to which a hole's surroundings are spread into it
# A pixel of this many σ is a hole: float32 cannot hold its noise, and rounding it spoils others.
WILDEST = 2**26
_LARGEST_SIGMA = 1e15  # whose square leaves room for sums in float32
CPU = torch.device("cpu")


@contextmanager
def plain_torch(device: torch.device = CPU) -> Iterator[None]:
    """Without the caller's gradients, autocast and default device."""
    with torch.no_grad(), ExitStack() as modes:  # which cost time, so only those that are needed
        for kind in filter(torch.is_autocast_enabled, {"cpu", device.type}):
            modes.enter_context(torch.autocast(kind, enabled=False))
        if not torch.empty(0).is_cpu:
            modes.enter_context(CPU)
        yield


class Stack(NamedTuple):
    pixels: Array  # (layers, c, H, W)
    alpha: Array | None = None  # (layers, 1, H, W)
    sigma_map: Array | None = None  # (layers, 1, H, W), which multiplies the noises

    def part(
        self, layers: slice, down: slice = slice(None), across: slice = slice(None)
    ) -> "Stack":
        return Stack(*(None if one is None else one[layers, :, down, across] for one in self))

    def as_tensors(self, device: torch.device) -> "Stack":
        return Stack(*(None if one is None else as_tensor(one).to(device) for one in self))


class Target(NamedTuple):
    """The part of a stack that is wanted, where the stack may itself be a chunk of a larger one."""

    out: Array  # (layers, c, h, w), for that part alone
    keep: tuple[slice, ...]  # its layers, rows and columns in the stack
    origin: tuple[int, ...] = (0, 0, 0)  # where the stack starts in the whole one

    def within(self, *parts: Span) -> "Target":
        """The target of a tile, in the stack that the tile reads."""
        layers, down, across = (
            slice(part.write.start - own.start, part.write.stop - own.start)
            for part, own in zip(parts, self.keep, strict=True)
        )
        origin = tuple(at + part.read.start for at, part in zip(self.origin, parts, strict=True))
        return Target(self.out[layers, :, down, across], tuple(one.keep for one in parts), origin)


def cut(wanted: slice, longest: int) -> Iterator[slice]:
    """Parts of about equal length."""
    size = wanted.stop - wanted.start
    for part, _ in spans(size, math.ceil(size / math.ceil(size / longest))):
        yield slice(wanted.start + part.start, wanted.start + part.stop)


def around(part: slice, size: int, halo: int, period: int) -> Span:
    """`part` with what it reads, which reaches `halo` beyond the grid lines that enclose it."""
    start, stop = part.start // period * period, -(-part.stop // period) * period
    halo = -(-halo // period) * period
    return Span(part, slice(max(start - halo, 0), min(stop + halo, size)))


def strengthened(noise: PlaneNoise, settings: Settings) -> PlaneNoise:
    return replace(noise, sigma=noise.sigma * settings.strength if settings.strength else 0)


def mean_shape(noises: Sequence[PlaneNoise] | np.ndarray, channels: int) -> PlaneNoise:
    """Noise of unit σ, with the mean spectrum and gains of the layers that have any noise."""
    noisy = [noise for noise in noises if noise.sigma > 0]
    if all(noise.spectrum is None and noise.gains is None for noise in noisy):
        return PlaneNoise(1.0)
    white, equal = white_spectrum(channels).numpy(), np.ones(channels)
    spectra = [white if noise.spectrum is None else noise.spectrum for noise in noisy]
    gains = [equal if noise.gains is None else noise.gains for noise in noisy]
    return PlaneNoise(1.0, np.mean(spectra, 0), np.mean(gains, 0))


def _typical(tile: Stack, sigma: float) -> float:
    if tile.sigma_map is None:
        return sigma
    return sigma * sigma_map.typical(tile.sigma_map.cpu(), tile.pixels)


def units_for(tile: Stack, noises: Sequence[PlaneNoise], settings: Settings) -> Units:
    sigma = _typical(tile, max(noise.sigma for noise in noises) or 1)
    return replace(settings, quality="fast").model_for(1).units(tile.pixels, sigma)


class Shown:
    """A tile of tensors as a model sees it: finite float32, in `units`."""

    def __init__(
        self, tile: Stack, noises: Sequence[PlaneNoise], units: Units, settings: Settings
    ) -> None:
        """`noises` has an entry for each layer, to which `settings.strength` has been applied."""
        self.tile, self.noises, self.units, self.settings = tile, noises, units, settings
        x = inference.to_model(tile.pixels, units)
        findings = Survey(x, tile.alpha, settings.backend).findings()
        self.has_flat_parts = findings.has(fused.FLAT)
        self.holes = holes_in(x, tile.alpha) if findings.has(fused.HOLE) else None
        limit = WILDEST * _typical(tile, max(noise.sigma for noise in noises)) / units.scale
        if limit and not all(abs(end.item()) < limit for end in x.aminmax()):
            self.holes = holes_in(x, tile.alpha) | (x.abs() > limit)
        self._filled = None if self.holes is None else fill_holes(x, self.holes, FILL_DEPTH)

    def pixels(self, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
        """Converted anew each time, since most types take less memory than float32 does."""
        if self._filled is None:
            return inference.to_model(self.tile.pixels, self.units, layout)
        return self._filled.contiguous(memory_format=layout)

    def variance(self, x: Tensor, box: Sequence[slice] = ()) -> Tensor:
        """(layers, 1, H, W): that of the noise at each of the `pixels`, or of a `box` of them."""
        variance = torch.empty_like(x[:, :1])
        for layers, noise in self._alike(slice(0, len(x))):
            level = x.new_full((), min(noise.sigma / self.units.scale, _LARGEST_SIGMA))
            if noise.curve is not None:
                knots = noise.curve.in_units(*self.units[:2]).knots().to(x).contiguous()
                cells = fused.read_in(x[layers], CELL, curve=knots, backend=self.settings.backend)
                level = level * cast(Tensor, cells.levels)
                level = repeated(level, CELL, *x.shape[2:])
            if self.tile.sigma_map is not None:
                own = self.tile.sigma_map[layers, :, *box]
                level = (own if own.dtype == torch.float64 else own.float()) * level
                level.clamp_max_(_LARGEST_SIGMA)
            variance[layers] = level.square_()
        return variance

    def write(self, x: Tensor, result: Tensor, target: Target) -> None:
        """Finish the `result` of the `pixels` as `denoise` does, and store what is wanted of it."""
        wanted, down, across = target.keep
        box, origin = (
            (..., down, across),
            (target.origin[1] + down.start, target.origin[2] + across.start),
        )
        for layers, noise in self._alike(wanted):
            out = as_tensor(target.out[layers.start - wanted.start : layers.stop - wanted.start])
            original, own = self.tile.pixels[layers], x[layers]
            if noise.sigma == 0:
                out.copy_(original[box])
                continue
            holes = None if self.holes is None else self.holes[layers]
            done = inference.adjusted(own, result[layers], noise, self.units, self.settings)
            if self.has_flat_parts:
                seen = own if holes is None else own.masked_fill(holes, math.nan)
                inference.retouch_flat_parts(own, seen, done, noise, self.units, original.dtype)
            done = inference.from_model(done, own, original, self.units)
            holes = None if holes is None else holes[box]
            rounding.write(out, original[box], done[box], holes, origin, self.settings.backend)

    def _alike(self, layers: slice) -> Iterator[tuple[slice, PlaneNoise]]:
        start = layers.start
        for noise, run in groupby(self.noises[layers]):
            yield slice(start, start := start + len(list(run))), noise
