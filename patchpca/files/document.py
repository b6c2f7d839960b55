"""What every format is read into and written from. Pixels are decoded only when asked for."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

MAX_MEGAPIXELS = 1000.0
ARRAY_FORMATS = ("NumPy", "Zarr", "NIfTI", "MRC", "FITS")  # which hold no photo's metadata
TRAILER = "data after its end"
_DECODER_COPIES = 4
_MOST_CODES = 12  # that are printed for one file

Color = Literal["gray", "rgb", "cmyk", "separate"]
COLOR_SAMPLES: dict[Color, int] = {"gray": 1, "rgb": 3, "cmyk": 4, "separate": 0}
_COLOR_NAMES = {"gray": "grey", "rgb": "colour", "cmyk": "CMYK"}
_PLANE_NAMES = {"Z": "slices", "T": "frames", "C": "bands"}


class Along(NamedTuple):
    """The axis of a raster whose planes are denoised together."""

    letter: str  # Z for a volume, T for frames or C for spectral bands
    axis: int
    series: int | None = None  # the axis of a volume's series, which is denoised together too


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
    scaling: Any = None  # the `Scaling` of values that are stored as integers
    scale: float = 1.0  # below 1 for a reduced copy of another raster
    along: Along | None = None

    @property
    def has_bands(self) -> bool:
        """Whether a pixel has several samples that are neither colour nor alpha."""
        return self.color in ("gray", "separate") and self.shape[-1] > 1 and not self.alpha

    @property
    def sample_type(self) -> str:
        return f"{self.largest.bit_length()}-bit" if self.largest else self.dtype.name

    @property
    def summary(self) -> str:
        others = max(self.shape[-1] - COLOR_SAMPLES[self.color] - len(self.alpha), 0)
        parts = [_COLOR_NAMES[self.color]] if self.color != "separate" else []
        parts += [f"{others} separate channel" + "s" * (others > 1)] * bool(others)
        bits = self.largest.bit_length() if self.largest else 8 * self.dtype.itemsize
        kind = {"i": " signed", "f": " float", "c": " complex"}.get(self.dtype.kind, "")
        return f"{bits}-bit{kind}{',' * (self.color == 'separate')} {' with '.join(parts)}"

    def groups(self) -> Iterator[tuple[str, slice]]:
        """Runs of samples that are "color", "alpha" or "separate". CMY is RGB's negative."""

        def role(sample: int) -> str:
            if sample in self.alpha:
                return "alpha"
            return "color" if sample < 3 and self.color in ("rgb", "cmyk") else "separate"

        for name, run in groupby(range(self.shape[-1]), role):
            samples = list(run)
            yield name, slice(samples[0], samples[-1] + 1)

    def visible(self, pixels: Any, samples: slice) -> Any:
        """Where these samples of its `pixels` have data and are not transparent. None for all."""
        masks = [pixels[..., first, None] != 0 for first in self.alpha[:1]]
        masks += [] if self.nodata is None else [pixels[..., samples] != self.nodata]
        return masks[0] & masks[-1] if masks else None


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
    lossy_bytes: int = 0  # the size of the coded pixels, if their coding was lossy
    subsampling: str = "444"  # of the chroma in that coding
    quality: int | None = None  # that the user asks of a lossy output
    cicp: tuple[int, int] | None = None  # colour primaries and transfer curve, as H.273 numbers


@dataclass(frozen=True)
class Document:
    format: str
    rasters: list[Raster]
    # The axis letters and the shape of the one array that the full-size rasters make up.
    axes_and_shape: Callable[[], tuple[str, tuple[int, ...]]]
    metadata: Metadata = field(default_factory=Metadata)
    original: Any = None  # what the format's own writer needs to keep everything else
    # Parts of the file, by name. Only its own format holds the first two kinds, of which the user
    # is told that the first was copied. No output holds the third.
    copied: tuple[str, ...] = ()
    own_metadata: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    cropped: "Document | None" = None  # as it is shown, if the file hides its margins
    hint: str = ""  # for the user, where the file may have been meant otherwise

    @property
    def full_size(self) -> list[Raster]:
        return [raster for raster in self.rasters if raster.scale == 1]

    @property
    def planes(self) -> int:
        return sum(prod(raster.shape[:-3]) for raster in self.full_size)

    def for_format(self, format: str | None) -> "Document":
        return self.cropped if self.cropped and format != self.format else self

    def left_out(self, format: str) -> str:
        names = self.dropped + (self.own_metadata + self.copied) * (format != self.format)
        if format in ARRAY_FORMATS:
            metadata = self.metadata
            carried = {"ICC profile": metadata.icc, "EXIF": metadata.exif, "XMP": metadata.xmp}
            names += tuple(name for name, body in carried.items() if body)
        return listed(names)

    def summary(self, format: str) -> str:
        """How the file was read, and what an output in `format` does not have denoised."""
        first = self.full_size[0]
        sides = first.shape[-3:-1] if self.metadata.orientation > 4 else first.shape[-2:-4:-1]
        kinds = dict.fromkeys(raster.summary for raster in self.full_size)
        parts = [self.format, "×".join(map(str, sides)), " and ".join(kinds)]
        if first.along:
            count = first.shape[first.along.axis]
            planes = f"{count} {_PLANE_NAMES[first.along.letter]}"
            if first.along.series is not None:
                planes = f"{first.shape[first.along.series]} volumes of {planes}"
            parts.append(f"{planes} denoised together")
        elif self.planes > 1:
            parts.append(f"{self.planes} {'frames' if self.metadata.durations else 'images'}")
        parts += ["alpha copied"] * any(raster.alpha for raster in self.full_size)
        parts += [f"{name} copied" for name in self.copied if format == self.format]
        parts += [f"{self.left_out(format)} left out"] * bool(self.left_out(format))
        return ", ".join(parts) + (f" ({self.hint})" if self.hint else "")


@dataclass(frozen=True)
class ReadOptions:
    axes: str | None = None  # for arrays and stacks; a photo names its own
    max_megapixels: float = MAX_MEGAPIXELS
    along: str | None = None  # the letter of the axis whose planes are denoised together
    frames: slice | None = None  # the part of a video that is wanted

    def check_size(self, shape: tuple[int, ...]) -> None:
        """Refuse (..., H, W, S) before memory is set aside. Every four samples count as a pixel."""
        megapixels = prod(shape[:-1]) * max(1, shape[-1] / 4) / 1e6
        if megapixels > self.max_megapixels:
            raise ValueError(
                f"it has {megapixels:,.6g} megapixels, over the limit of {self.max_megapixels:,g}; "
                "--max-megapixels raises the limit"
            )


def quoted(kind: str | bytes) -> str:
    """The name, for `listed`, of a tag or a part of which only its own code is known."""
    return f"'{kind.decode('latin-1') if isinstance(kind, bytes) else kind}'"


def listed(names: Iterable[str]) -> str:
    unique = dict.fromkeys(names)
    codes = [name for name in unique if name.startswith("'")]
    shown = " ".join(codes[:_MOST_CODES]) + " and more" * (len(codes) > _MOST_CODES)
    return " and ".join([n for n in unique if n not in codes] + [f"metadata {shown}"] * bool(codes))


def squeezed(axes: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Without the axes of length 1, other than Y and X."""
    sizes = {axis: size for axis, size in zip(axes, shape, strict=True) if size > 1 or axis in "YX"}
    return "".join(sizes), tuple(sizes.values())


@contextmanager
def decoding(size: int) -> Iterator[None]:
    """Name the cause when a decoder fails on `size` bytes of pixels."""
    try:
        yield
    except NotImplementedError as error:
        raise ValueError(f"it is stored in a way that cannot be read ({error})") from error
    except (OSError, RuntimeError, ValueError) as error:
        # Decoders report a lack of memory as they report damage. Then this raises MemoryError.
        np.empty(_DECODER_COPIES * size, np.uint8)
        raise ValueError(f"it is truncated or damaged ({error})") from error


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
        with decoding(prod(shape) * dtype.itemsize):
            return decode().reshape(shape)

    color: Color = "cmyk" if cmyk else "rgb" if shape[-1] > 2 else "gray"
    alpha = tuple(range(COLOR_SAMPLES[color], shape[-1]))
    dtype = np.dtype(np.uint16 if bits > 8 else np.uint8)
    raster = Raster(
        shape, dtype, load, color, alpha, largest=2**bits - 1 if 8 < bits < 16 else None
    )
    return Document(format, [raster], lambda: squeezed("TYXS", shape), metadata, original)
