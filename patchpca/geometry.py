"""Borders, patch grids and tiles, as index arithmetic that every backend shares."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.support.torch_private import reuse_key, runs_eagerly

BORDERS = ("reflect", "circular", "valid")


def _source_indices(size: int, start: int, stop: int, border: str, device: torch.device) -> Tensor:
    index = torch.arange(start, stop, dtype=torch.int32, device=device)
    if border == "circular" or (border == "reflect" and size == 1):
        return index % size
    if border == "reflect":
        return size - 1 - (index % (2 * size - 2) - (size - 1)).abs()
    return index


# A CUDA graph is captured on a stream of its own, once the calls before it have finished. So it may
# borrow any stream's indices. It keeps only their address, so those that it borrows stay for good.
_of_any_stream: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()
_in_graphs: dict[tuple[Any, ...], Tensor] = {}


@lru_cache(maxsize=256)
def _shared_indices(wanted: tuple[Any, ...], _stream: int) -> Tensor:
    with torch.inference_mode(False):
        indices = _of_any_stream[wanted] = _source_indices(*wanted)
    return indices


def source_indices(x: Tensor, dim: int, start: int, stop: int, border: str) -> Tensor:
    """Which pixel of `x` along `dim` each position in [start, stop) of the extended image shows.

    Under any border but "reflect" and "circular" the positions are returned as they are, and the
    operators read those outside the image as zero.
    """
    wanted = x.shape[dim], start, stop, border, x.device
    if (key := reuse_key(x)) is not None:
        return _shared_indices(wanted, key)
    if runs_eagerly(x) and (borrowed := _of_any_stream.get(wanted)) is not None:
        return _in_graphs.setdefault(wanted, borrowed)
    return _source_indices(*wanted)


def gather(x: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """The extended image that `rows` and `cols` describe."""
    height, width = x.shape[2:]
    inside_rows, inside_cols = rows.clamp(0, height - 1), cols.clamp(0, width - 1)
    inside = (rows == inside_rows)[:, None] & (cols == inside_cols)
    return torch.where(inside, x[:, :, inside_rows[:, None], inside_cols], 0)


def scatter_add(into: Tensor, extended: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """The adjoint of `gather`, added to `into` in place."""
    height, width = into.shape[2:]
    inside_rows, inside_cols = rows.clamp(0, height - 1), cols.clamp(0, width - 1)
    inside = (rows == inside_rows)[:, None] & (cols == inside_cols)
    extended = torch.where(inside, extended, 0)
    narrow = extended.new_zeros(*extended.shape[:3], width).index_add(3, inside_cols, extended)
    return into.index_add_(2, inside_rows, narrow)


class Axis(NamedTuple):
    """A regular grid of patches along one axis of an extended image."""

    lead: int  # extended pixels before the first output pixel
    size: int  # output pixels
    patches: int

    def extent(self, patch_size: int, stride: int) -> int:
        return (self.patches - 1) * stride + patch_size


def covering_axis(size: int, patch_size: int, stride: int, offset: int = 0) -> Axis:
    """Every patch that touches the image, on the grid on which one starts at pixel `offset`."""
    lead = (patch_size - 1 + offset) // stride * stride - offset
    return Axis(lead, size, (lead + size - 1) // stride + 1)


class Crop(NamedTuple):
    """The part of an extended image that an operator returns."""

    top: int
    left: int
    height: int
    width: int


class PatchGrid(NamedTuple):
    """The patches of an extended image that is small enough to unfold."""

    size: int
    stride: int
    extent: tuple[int, ...]  # the extended image's height and width
    crop: Crop

    def unfold(self, image: Tensor) -> Tensor:
        """(N, C, *extent) as (N, patches, C, p²)."""
        windows = image.unfold(2, self.size, self.stride).unfold(3, self.size, self.stride)
        return windows.permute(0, 2, 3, 1, 4, 5).flatten(4).flatten(1, 2).contiguous()

    def average(self, weighted: Tensor, weight: Tensor) -> Tensor:
        """The cropped mean of patches (N, patches, C·p²) that have been multiplied by `weight`.

        `weight` is (N, patches, 1), or (N, patches, p²) with a weight for each pixel.
        """
        return self.total(weighted) / self.total(weight.expand(-1, -1, self.size**2))

    def total(self, patches: Tensor) -> Tensor:
        """The cropped sum of patches (N, patches, C·p²)."""
        return self.cropped(F.fold(patches.mT, self.extent, self.size, stride=self.stride))

    def cropped(self, image: Tensor) -> Tensor:
        top, left, height, width = self.crop
        return image[..., top : top + height, left : left + width]


class Span(NamedTuple):
    """One tile along one axis."""

    write: slice  # what it produces
    read: slice  # what it needs for that

    @property
    def keep(self) -> slice:
        """`write`, counted from the start of `read`."""
        return slice(self.write.start - self.read.start, self.write.stop - self.read.start)


def spans(size: int, step: int, halo: int = 0, period: int = 1) -> Iterator[Span]:
    """Cut [0, size) into tiles of `step` that read `halo` further, from a multiple of `period`."""
    for start in range(0, size, step):
        stop = min(start + step, size)
        first = max(start - halo, 0) // period * period
        yield Span(slice(start, stop), slice(first, min(stop + halo, size)))


def tile_numbers(x: Tensor) -> int:
    """About how many numbers a tile's intermediate may hold: cache-sized, or GPU-filling."""
    return 1 << 20 if x.is_cpu else 1 << 25


def of_batch(tensor: Tensor, batch: slice) -> Tensor:
    """The part of an (N or 1, ...) operand that belongs to these images."""
    return tensor if len(tensor) == 1 else tensor[batch]
