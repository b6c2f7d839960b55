"""What the pipeline asks of a way to denoise: pictures, a volume, video or spectra."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from patchpca.arrays.finishing import finish
from patchpca.arrays.planes import Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import Tile
from patchpca.models.base import Denoiser
from patchpca.noise.description import CELL
from patchpca.noise.estimation import estimate_mosaics, estimate_planes
from patchpca.noise.fullest import fullest_of_chunks, has_gaps
from patchpca.noise.sampling import mosaic_of
from patchpca.ops.fused import DITHER_BOX
from patchpca.support.array_types import is_lazy

# What every method finds out about each layer.
LAYER_FIELDS = [
    ("noise", object),  # a `PlaneNoise`
    ("grey", bool),  # whether it may be grey that is stored as RGB
    ("masked", bool),  # whether its constant regions are a mask, and no part of the picture
]


class Reach(NamedTuple):
    """What a tile needs along one axis to give the same result as the whole image."""

    halo: int
    period: int


class Group(NamedTuple):
    """Layers whose noise is read together."""

    samples: list[Planes]  # in memory, from `Method.samples`
    leaders: int  # layers at the start of the samples that belong to the group before
    given: np.ndarray | None  # a `PlaneNoise` for each layer, or None to estimate them
    size: tuple[int, ...]  # the layers' height and width
    has_map: bool
    are_mosaics: bool = False  # or else the `picture_samples` are the layers themselves
    shape: tuple[int, ...] = ()  # that of the `fields` that are wanted

    def picture_noises(self, sample: Planes, spare: Planes | None = None) -> np.ndarray:
        if self.are_mosaics:
            return estimate_mosaics(
                sample.pixels, self.size, sample.visible, spare and spare.pixels
            )
        return estimate_planes(sample.pixels, sample.visible)


def picture_samples(planes: Planes) -> list[Planes]:
    """For `Group.picture_noises`. In memory, sampling can wait until a layer is asked for."""
    if not is_lazy(planes.pixels):
        return [planes]
    spare = [Planes(fullest_of_chunks(*planes[:2]))] if has_gaps(planes.extent[-2:]) else []
    return [Planes(*planes[:2]).map(mosaic_of), *spare]


def reach_of(model: Denoiser) -> Reach | None:
    """None if opposite edges of the image affect each other, so that it cannot be tiled."""
    if model.halo is None:
        return None
    # Brightness is read in cells, and an outlier is told by its neighbours.
    return Reach(model.halo + CELL + 1, math.lcm(model.period, DITHER_BOX))


class Method(ABC):
    """It gets a tile's finite floats and their noise, returns floats, and states its halo."""

    fields: ClassVar[Any] = np.dtype(LAYER_FIELDS)
    joins_layers: ClassVar[bool] = True
    # Bands lie along the axis before the layers, and are never cut.
    joins_bands: ClassVar[bool] = False
    # The layers in a `Group`, or None for all, and how many layers before it it looks at.
    group_size: ClassVar[int | None] = None
    leaders: ClassVar[int] = 0

    @abstractmethod
    def samples(self, planes: Planes, estimates: bool) -> list[Planes]:
        """The pixels that `analyse` needs, in the same kind of array and with the same layers."""

    @abstractmethod
    def analyse(self, group: Group) -> np.ndarray:
        """The `fields` of each layer of `group`."""

    def runs(self, layers: np.ndarray) -> Iterator[tuple[slice, "Method"]]:
        """The stretches of analysed `layers` that are denoised apart, and how each one is."""
        yield slice(0, layers.shape[-1]), self

    @abstractmethod
    def reach(self, channels: int, settings: Settings) -> tuple[Reach | None, Reach | None]:
        """Along the layers, and along the rows and columns. None for what cannot be cut."""

    @abstractmethod
    def largest_tile(self, shape: tuple[int, ...], settings: Settings) -> tuple[int, int]:
        """The most layers, and pixels in each, for planes of `shape`. The halo comes on top."""

    @abstractmethod
    def denoise_tile(self, tile: Tile) -> None:
        """Have `tile` prepared, denoise its floats, and hand the result to `finish`."""

    def fill(self, tile: Tile) -> None:
        """Write the tile's part of the output."""
        if tile.changes_nothing:
            finish(tile, None)
        else:
            self.denoise_tile(tile)
