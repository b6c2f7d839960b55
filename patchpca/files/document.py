"""What every format is read into and written from. Pixels are decoded only when asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import numpy as np

from patchpca.files.limits import MAX_MEGAPIXELS

Color = Literal["gray", "rgb", "cmyk", "separate"]
COLOR_SAMPLES: dict[Color, int] = {"gray": 1, "rgb": 3, "cmyk": 4, "separate": 0}


@dataclass(frozen=True)
class Raster:
    """A 2-D image or a stack of them, as (..., H, W, S). The colour samples come first."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], Any]  # gives a NumPy array, or a Dask array for Zarr
    color: Color
    alpha: tuple[int, ...] = ()  # the samples that are coverage, not light
    premultiplied: bool = False
    inverted: bool = False  # 0 is white
    largest: int | None = None  # where the samples have fewer bits than their type
    nodata: float | None = None  # marks pixels that were not measured
    scale: float = 1.0  # below 1 for a reduced copy of another raster


@dataclass(frozen=True)
class Metadata:
    """What travels from one format to another."""

    icc: bytes | None = None
    exif: bytes | None = None  # from its byte-order mark on
    xmp: bytes | None = None
    dpi: tuple[float, float] | None = None
    orientation: int = 1  # as `exif` has it
    durations: tuple[int, ...] = ()  # of an animation's frames, in milliseconds
    plays: int = 0  # 0 is for ever
    lossy: bool = False


@dataclass(frozen=True)
class Document:
    format: str
    rasters: list[Raster]
    # The axis letters and the shape of the one array that the full-size rasters make up.
    layout: Callable[[], tuple[str, tuple[int, ...]]]
    metadata: Metadata = field(default_factory=Metadata)
    original: Any = None  # what the format's own writer needs to keep everything else

    @property
    def full_size(self) -> list[Raster]:
        return [raster for raster in self.rasters if raster.scale == 1]

    @property
    def planes(self) -> int:
        return sum(prod(raster.shape[:-3]) for raster in self.full_size)


@dataclass(frozen=True)
class Reading:
    """How to read a file."""

    axes: str | None = None  # for NumPy and Zarr arrays
    max_megapixels: float = MAX_MEGAPIXELS
