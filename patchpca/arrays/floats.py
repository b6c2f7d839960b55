"""Pixels of any type and their noise, as a model sees them."""

import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.planes import Box, Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.survey import Survey
from patchpca.models.base import Sigma, Units
from patchpca.noise.bands import NoiseShape
from patchpca.noise.description import CELL, PlaneNoise, knots_of_curves, levels_of_cells, shape_of
from patchpca.ops import fused
from patchpca.resampling import repeated
from patchpca.support.torch_private import untraced


class Floats(NamedTuple):
    read: fused.ReadIn
    survey: Survey
    sigma: Sigma  # a number, (N, 1, 1, 1) or a map. `read.levels` multiply it.

    def sigma_map(self) -> Tensor:
        """(N, 1, H, W): each pixel's σ."""
        x, levels = self.read.planar, self.read.levels
        levels = x.new_ones(()) if levels is None else repeated(levels, CELL, *x.shape[2:])
        return (levels * self.sigma).expand_as(x[:, :1])


class Conversion:
    """From tensors (N, c, h, w) to `Floats`, in the same way for any part of some layers."""

    def __init__(
        self,
        planes: Planes,
        noises: list[PlaneNoise],
        settings: Settings,
        units: Units | None = None,
        shares_units: bool = False,
        as_grey: bool = False,
    ) -> None:
        self.settings, self.as_grey, self.device = settings, as_grey, planes.pixels.device
        noises = noises[:1] if len(set(noises)) == 1 else noises
        noises = [noise.of_channel(0) for noise in noises] if as_grey else noises
        pixels = self.channels_of(planes.pixels)
        count, self.channels, _, _ = pixels.shape
        self.model = model = settings.model_for(self.channels)
        if units is None:
            typical, strength = _typical(planes), settings.strength or 1
            sigmas = [noise.sigma * typical * strength for noise in noises]
            units = model.units(
                pixels, [max(sigmas)] if shares_units else sigmas * (count // len(sigmas))
            )
        if units.rescales:
            each = np.broadcast(np.array(noises), *units[:2])
            noises = [noise.in_units(offset, scale) for noise, offset, scale in each]
        self.units, self.noises = units, noises  # one for all the layers, or one for each

        curves = [noise.curve for noise in noises]
        if not model.adapts_to_noise:  # under one σ a prior is a filter, and many times faster
            curves = [curve if curve and curve.is_uneven() else None for curve in curves]
        self.knots = None if (knots := knots_of_curves(curves)) is None else self._on_device(knots)
        self.cells: Tensor | None = None  # the factor on σ that each cell has for its position

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def over(self, box: Box) -> Self:
        """For the part of the layers that lies in `box`."""
        if (cells := levels_of_cells([noise.level_map for noise in self.noises], box[-2:])) is None:
            return self
        placed = copy.copy(self)
        placed.cells = self._on_device(cells)
        return placed

    @property
    def noise_shape(self) -> NoiseShape | None:
        return shape_of(self.noises, self.channels, max(self.settings.chroma, 1))

    def to_remove(self, sigma: Sigma) -> Sigma:
        strength = self.settings.strength
        return sigma if strength == 1 else strength and strength * sigma

    def denoised(self, floats: Floats) -> Tensor:
        """Each layer alone, by the model."""
        return self.model.on_read(floats.read, self.to_remove(floats.sigma), self.noise_shape)

    def channels_of(self, pixels: Tensor) -> Tensor:
        """One channel, if the planes are grey. Its gradient goes to all of them."""
        if not self.as_grey:
            return pixels
        first = pixels[:, :1]
        if not pixels.requires_grad:
            return first
        return first + (pixels - first).nan_to_num(0, 0, 0).mean(1, keepdim=True)

    def __call__(self, planes: Planes, survey: Survey | None = None) -> Floats:
        """`survey` is one of the pixels as they are, if that has been started already."""
        pixels = self.channels_of(planes.pixels)
        rescales = self.units.rescales
        survey = None if rescales or self.as_grey else survey
        if rescales or not fused.reads_in_place(pixels, self.settings.backend):
            pixels = self.units.to_model(pixels)
        read, survey = self.surveyed(pixels) if survey is None else (self.read_in(pixels), survey)
        sigma = self._for_each([noise.sigma for noise in self.noises])
        if (levels := planes.sigma_map) is not None:
            levels = levels if levels.dtype == torch.float64 else levels.float()
            levels = levels if levels.is_cpu else levels.abs()  # these have not been checked
            sigma = levels if isinstance(sigma, float) and sigma == 1 else levels * sigma
            sigma = sigma.to(self.units.dtype)
        return Floats(read, survey, sigma)

    def raised(self, sigma: Sigma) -> Sigma:
        """The σ of `Floats`, raised halfway to its largest value, which is only extrapolated."""
        return sigma * self._for_each([noise.largest_level**0.5 for noise in self.noises])

    def _for_each(self, values: list[float]) -> Sigma:
        if len(set(values)) == 1:
            return float(values[0])
        each = torch.from_numpy(np.reshape(values, (-1, 1, 1, 1)))
        return self._on_device(each.to(self.units.dtype))

    def surveyed(self, pixels: Tensor) -> tuple[fused.ReadIn, Survey]:
        read = self.read_in(pixels, survey=True)
        return read, Survey(read.findings, pixels.shape[2:])

    def read_in(self, pixels: Tensor, survey: bool = False) -> fused.ReadIn:
        is_plain = untraced(pixels)
        plain = pixels if is_plain else pixels.detach()
        read = fused.read_in(plain, CELL, None, self.knots, self.settings.backend, survey)
        if self.cells is not None:
            cells = self.cells.expand_as(read.means[:, :1])
            levels = cells.contiguous() if read.levels is None else read.levels.mul_(cells)
            read = read._replace(levels=levels)
        if is_plain and self.units.dtype == torch.float32:
            return read
        return read._replace(planar=pixels.to(self.units.dtype).contiguous())


def _typical(planes: Planes) -> float:
    """A value of the σ map by which to choose the units."""
    levels, pixels = planes.sigma_map, planes.pixels
    if levels is None or (not levels.is_cpu and pixels.itemsize <= 4):  # not worth a GPU's wait
        return 1
    glance = levels[..., :: levels.shape[2] // 32 + 1, :: levels.shape[3] // 32 + 1]
    glance = glance.detach().double()
    return glance[(glance > 0) & glance.isfinite()].median().nan_to_num(1).item()
