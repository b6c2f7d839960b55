"""The form in which the pipeline holds an image, and the boxes by which it names its parts."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from patchpca.support.array_types import Array

# A slice along each leading axis, then the rows and the columns. A box holds all channels.
Box = tuple[slice, ...]


class Planes(NamedTuple):
    """A plane is (c, H, W): channels that are denoised together.

    The last of the leading axes runs through the layers, which are a volume's slices, a video's
    frames, a spectrum's bands or the pictures of a batch.
    """

    pixels: Array  # (..., layers, c, H, W)
    visible: Array | None = None  # (..., layers, 1 or c, H, W), 0 where a pixel is no part of it
    sigma_map: Array | None = None  # (..., layers, 1, H, W), which multiplies each layer's noise

    @property
    def extent(self) -> tuple[int, ...]:
        """The length of each axis of a box."""
        *leading, _, height, width = self.pixels.shape
        return (*leading, height, width)

    def map(self, function: Callable[[Array], Array]) -> "Planes":
        pixels, visible, sigma_map = self
        return Planes(
            function(pixels),
            None if visible is None else function(visible),
            None if sigma_map is None else function(sigma_map),
        )

    def at(self, index: Any) -> "Planes":
        return self.map(lambda one: one[index])

    def part(self, box: Box) -> "Planes":
        return self.at(with_channels(box))


def with_channels(box: Box) -> tuple[slice, ...]:
    return (*box[:-2], slice(None), *box[-2:])


def area(box: Box) -> tuple[Any, ...]:
    """The index of these rows and columns in every plane."""
    return (..., *box)


@lru_cache
def whole_box(extent: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in extent)


def extent_of(box: Box) -> tuple[int, ...]:
    return tuple([part.stop - part.start for part in box])


def within(box: Box, outer: Box) -> Box:
    """`box`, counted from the start of `outer`."""
    pairs = zip(box, outer, strict=True)
    return tuple(slice(part.start - own.start, part.stop - own.start) for part, own in pairs)


def placed(box: Box, outer: Box) -> Box:
    """The inverse of `within`."""
    pairs = zip(box, outer, strict=True)
    return tuple(slice(part.start + own.start, part.stop + own.start) for part, own in pairs)


def cut(part: slice, longest: int, period: int = 1) -> list[slice]:
    """Parts of about equal length, which is a multiple of `period`."""
    size = part.stop - part.start
    step = math.ceil(size / math.ceil(size / longest) / period) * period
    return [slice(at, min(at + step, part.stop)) for at in range(part.start, part.stop, step)]


def widened(part: slice, margin: int, period: int, bounds: slice) -> slice:
    """`part` and `margin` around it, out to the lines of a grid that starts where `bounds` do."""
    start = part.start - margin
    stop = part.stop + margin
    start, stop = start - (start - bounds.start) % period, stop + (bounds.start - stop) % period
    return overlap(slice(start, stop), bounds)


def overlap(part: slice, other: slice) -> slice:
    start = max(part.start, other.start)
    return slice(start, max(min(part.stop, other.stop), start))
