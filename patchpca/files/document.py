"""What every format is read into and written from. Pixels are decoded only when asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import numpy as np

MAX_MEGAPIXELS = 1000.0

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
    axes_and_shape: Callable[[], tuple[str, tuple[int, ...]]]
    metadata: Metadata = field(default_factory=Metadata)
    original: Any = None  # what the format's own writer needs to keep everything else

    @property
    def full_size(self) -> list[Raster]:
        return [raster for raster in self.rasters if raster.scale == 1]

    @property
    def planes(self) -> int:
        return sum(prod(raster.shape[:-3]) for raster in self.full_size)


@dataclass(frozen=True)
class ReadOptions:
    axes: str | None = None  # for NumPy and Zarr arrays
    max_megapixels: float = MAX_MEGAPIXELS

    def check_size(self, shape: tuple[int, ...]) -> None:
        """Refuse (..., H, W, S) before memory is set aside. Every four samples count as a pixel."""
        megapixels = prod(shape[:-1]) * max(1, shape[-1] / 4) / 1e6
        if megapixels > self.max_megapixels:
            raise ValueError(
                f"it has {megapixels:,.6g} megapixels, over the limit of {self.max_megapixels:,g}; "
                "--max-megapixels raises the limit"
            )


def squeezed(axes: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Without the axes of length 1, other than Y and X."""
    sizes = {axis: size for axis, size in zip(axes, shape, strict=True) if size > 1 or axis in "YX"}
    return "".join(sizes), tuple(sizes.values())


def photo(
    format: str,
    shape: tuple[int, ...],
    decode: Callable[[], np.ndarray],
    metadata: Metadata,
    original: Any = None,
    bits: int = 8,
    cmyk: bool = False,
) -> Document:
    """A picture or an animation, (T, H, W, S). Two or four samples include alpha, unless CMYK."""

    def load() -> np.ndarray:
        try:
            return decode().reshape(shape)
        except (OSError, RuntimeError) as error:
            raise ValueError(f"it is truncated or damaged ({error})") from error

    color: Color = "cmyk" if cmyk else "rgb" if shape[-1] > 2 else "gray"
    alpha = tuple(range(COLOR_SAMPLES[color], shape[-1]))
    raster = Raster(shape, np.dtype(np.uint16 if bits > 8 else np.uint8), load, color, alpha)
    return Document(format, [raster], lambda: squeezed("TYXS", shape), metadata, original)
