"""A tile, and preparing it for a method: finite floats in a model's units, and their noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays import untrusted
from patchpca.arrays.floats import Conversion, Floats
from patchpca.arrays.planes import (
    Box,
    Planes,
    area,
    extent_of,
    overlap,
    placed,
    whole_box,
    widened,
    with_channels,
    within,
)
from patchpca.arrays.settings import Settings
from patchpca.arrays.source import Numbering
from patchpca.arrays.survey import Survey, grey_planes
from patchpca.models.base import Sigma
from patchpca.noise.description import CELL, PlaneNoise
from patchpca.ops import fused
from patchpca.resampling import repeated
from patchpca.support.array_types import Array, as_tensor
from patchpca.support.precision import float64_device
from patchpca.support.torch_private import untraced

LARGEST_SIGMA = 1e15  # whose square leaves room for sums in float32


@dataclass
class Job:
    """Planes to denoise, which may be a chunk of an array. Boxes are counted in that array."""

    planes: Planes
    held: Box  # what the planes show
    out: Array  # (..., layers, c, h, w)
    wanted: Box  # what that is for
    settings: Settings
    extent: tuple[int, ...]  # of the whole array
    numbering: Numbering
    may_replace_out: bool = False  # by a result that is laid out as it is, which saves a copy
    is_whole: bool = False  # an array in memory, whose planes have not been looked at for grey
    survey: Survey | None = None  # of all the planes, if it has been started already
    wants_second_look: bool = False  # at the tile in hand, for its `Untrusted.quiet` pixels
    is_second_look: bool = False

    @property
    def plane(self) -> Box:
        return whole_box(self.extent[-2:])

    def widened(self, box: Box, margin: int, period: int) -> Box:
        sides = zip(box[-2:], self.plane, strict=True)
        return (*box[:-2], *(widened(part, margin, period, whole) for part, whole in sides))

    def read(self, box: Box, device: torch.device) -> Planes:
        """As tensors (N, c, h, w)."""
        part = self.planes if box == self.held else self.planes.part(within(box, self.held))
        return part.map(lambda one: _as_layers(_tensor(one), device))


def _as_layers(planes: Tensor, device: torch.device) -> Tensor:
    planes = planes if planes.device == device else planes.to(device)
    return planes if planes.ndim == 4 else planes.flatten(0, -4)


def _tensor(array: Array) -> Tensor:
    """Unlike `as_tensor`, it keeps a gradient."""
    return array if isinstance(array, Tensor) else as_tensor(array)


class Tile:
    """A `box` of a job, of which the part to `keep` is wanted. It holds nothing until `read_in`."""

    def __init__(self, job: Job, keep: Box, box: Box, layers: np.ndarray) -> None:
        self.job, self.keep, self.box, self.settings = job, keep, box, job.settings
        self.layers = layers.ravel()  # what the method found out about each one
        self.noises: list[PlaneNoise] = self.layers["noise"].tolist()
        self.device = float64_device(self.settings.device)  # changing units may take float64
        self.untrusted: untrusted.Untrusted | None = None

    @property
    def changes_nothing(self) -> bool:
        is_noisy = self.settings.strength and any(noise.sigma for noise in self.noises)
        return not (is_noisy or self.settings.remove_outliers)

    def split(self, labels: np.ndarray) -> Iterator["Tile"]:
        """A tile for each run of layers that have the same label."""
        leading = extent_of(self.box[:-2])
        for index in np.ndindex(leading[:-1]):
            layers, stop = self.layers.reshape(leading)[index], 0
            for _, run in groupby(labels.reshape(leading)[index]):
                own = slice(stop, stop := stop + len(list(run)))
                part = placed((*(slice(at, at + 1) for at in index), own), self.box[:-2])
                keep = (*part[:-1], overlap(part[-1], self.keep[-3]), *self.keep[-2:])
                yield Tile(self.job, keep, (*part, *self.box[-2:]), layers[own])

    def prepare(self, **options: Any) -> Tensor:
        """(N, c, h, w): its finite floats. The `options` are those of `Conversion`."""
        self.read_in(**options)
        self.fill_untrusted()
        return self.x

    def read_in(self, **options: Any) -> None:
        """The first half of `prepare`, which does not wait for a GPU."""
        self.original = self.job.read(self.box, self.device)
        conversion = Conversion(self.original, self.noises, self.settings, **options)
        self.conversion = conversion.over(self.box)
        self.floats = self.conversion(self.original, self.job.survey if self.is_all else None)

    def fill_untrusted(self) -> bool:
        """The second half, which puts guesses in their place. True if there may be any."""
        survey, masked = self.floats.survey, self.layers["masked"]
        if any(masked.tolist()) or self._may_have_others():
            boxes: np.ndarray | None = np.ones_like(survey.has(fused.HOLE))
        else:
            boxes = untrusted.doubtful_boxes(self.floats, self.conversion)
        if boxes is None:
            return False
        self.untrusted_area = inner = survey.around(boxes, 1)
        box = (*self.box[:-2], *placed(inner, self.box[-2:]))
        reach = untrusted.reach(bool(masked.any()), self.original.sigma_map is not None)
        wide = self.job.widened(box, reach, untrusted.SQUARE)
        planes = self.original if wide == self.box else self.job.read(wide, self.device)
        wider = self.conversion.over(wide)
        floats = self.floats if wide == self.box else wider(planes)
        again = self.job.is_second_look
        floats, found = untrusted.set_aside(floats, planes.visible, wider, masked, again)
        self.job.wants_second_look |= found.quiet is not None
        if wide == self.box:
            self.floats, self.untrusted = floats._replace(survey=survey), found
            return True

        def pasted(part: Any, ground: Any = None) -> Any:
            if ground is None:
                ground = part.new_zeros(*part.shape[:2], *self.x.shape[2:])
            ground[area(inner)] = part[area(within(box[-2:], wide[-2:]))]
            return ground

        parts: list[Any] = [None if one is None else pasted(one) for one in found]
        self.untrusted = untrusted.Untrusted(*parts)
        is_own = untraced(self.x) and self.x.data_ptr() != self.original.pixels.data_ptr()
        read = self.conversion.read_in(
            pasted(floats.read.planar, self.x if is_own else self.x.clone())
        )
        sigma = self.floats.sigma
        if found.excess is not None and isinstance(sigma, Tensor):
            sigma = pasted(floats.sigma, sigma.clone())
        self.floats = Floats(read, survey, sigma)
        return True

    def _may_have_others(self) -> bool:
        """Whether there may be untrusted pixels of the kinds that the survey does not see."""
        _, visible, sigma_map = self.original
        if self.settings.remove_outliers or (visible is not None and not visible.bool().all()):
            return True
        if sigma_map is not None and not self.is_all:
            wide = self.job.widened(self.box, untrusted.MAP_REACH, untrusted.SQUARE)
            sigma_map = self.job.read(wide, self.device).sigma_map
        return sigma_map is not None and untrusted.is_steep(sigma_map.float().abs())

    def grey_layers(self) -> list[bool]:
        """Which layers repeat one channel, if there is a grey model to turn to."""
        if self.settings.model is not None or self.conversion.channels == 1:
            return [False] * len(self.noises)
        grey = self.layers["grey"].tolist()
        if self.original.visible is not None and any(grey):
            coloured = (~grey_planes(self.original)).ravel().tolist()
        else:
            coloured = self.floats.survey.layers_with(fused.COLOUR)
        return [may_be and not differs for may_be, differs in zip(grey, coloured, strict=True)]

    def kept(self, planes: Tensor) -> Tensor:
        """The part to keep of (N, c, h, w), with the leading axes of the array."""
        if len(self.box) > 3:
            planes = torch.unflatten(planes, 0, extent_of(self.box[:-2]))
        if self.keep == self.box:
            return planes
        return planes[with_channels(within(self.keep, self.box))]

    def out(self) -> Tensor:
        """Where the part to keep goes."""
        out, wanted = self.job.out, self.job.wanted
        out = out if self.keep == wanted else out[with_channels(within(self.keep, wanted))]
        return _tensor(out)

    @property
    def is_all(self) -> bool:
        return self.box == self.job.held

    @property
    def x(self) -> Tensor:
        return self.floats.read.planar

    def sigma(self) -> Sigma:
        """That of `floats`, for the noise that is to be removed."""
        return self.conversion.to_remove(self.floats.sigma)

    def variance(self) -> Tensor:
        """(N, 1, h, w): that of the noise that is to be removed from each pixel."""
        return self.enlarged(self.coarse_variance()).contiguous()

    def coarse_variance(self) -> Tensor:
        """The same for each layer, each cell or each pixel: as few numbers as will hold it."""
        sigma, levels = self.sigma(), self.floats.read.levels
        if isinstance(sigma, Tensor) and sigma.shape[2:] != (1, 1):
            levels = self.floats._replace(sigma=sigma).sigma_map()
        else:
            levels = (self.x.new_ones(len(self.x), 1, 1, 1) if levels is None else levels) * sigma
        return levels.clamp_max(LARGEST_SIGMA).square_()

    def enlarged(self, coarse: Tensor) -> Tensor:
        """What is laid out as `coarse_variance` is, for each pixel."""
        size = self.x.shape[2:]
        if coarse.shape[2:] in ((1, 1), size):
            return coarse.expand(-1, -1, *size)
        return repeated(coarse, CELL, *size)
