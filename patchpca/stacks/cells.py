"""The sample from which bands are read: small cells, on a grid that spans the image or volume."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.planes import Planes
from patchpca.noise.blocks import largest_value
from patchpca.noise.description import PlaneNoise
from patchpca.noise.sampling import BLOCK, MOST_BLOCKS, mosaic_of
from patchpca.stacks.samples import find_outliers
from patchpca.support.array_types import Array, as_tensor
from patchpca.support.precision import LARGEST_VALUE, as_signed

FEWEST_BANDS = 5  # that say more about each other than each one shows alone
_RARE = 0.05
_CELL_PIXELS = 125
_MOST_CELLS, _MOST_NUMBERS = 2048, 2**24
_FEWEST_ALONG = 4  # cells along a side, below which its last pixels are too many to leave out
# The blocks that show a band as a picture come from this many slices, and hold this many numbers.
_SLICES, _BLOCK_NUMBERS, _FEWEST_BLOCKS = 8, 2**20, 8


class Grid(NamedTuple):
    extent: tuple[int, ...]  # of the image: its slices, rows and columns
    counts: tuple[int, ...]  # of the cells along each
    sides: tuple[int, ...]

    @classmethod
    def over(cls, bands: int, *extent: int) -> "Grid":
        sides, left = np.array(extent), float(_CELL_PIXELS)
        for done, axis in enumerate(np.argsort(extent)):  # the long axes make up for short ones
            side = max(round(left ** (1 / (3 - done))), 1)
            if extent[axis] < _FEWEST_ALONG * side:
                side = extent[axis] // max(round(extent[axis] / side), 1)
            sides[axis], left = side, left / side
        counts = extent // sides
        while counts.prod() > max(min(_MOST_CELLS, _MOST_NUMBERS // bands // sides.prod()), 1):
            counts[counts.argmax()] -= counts.max() // 16 + 1
        return cls(extent, tuple(counts.tolist()), tuple(sides.tolist()))

    def lines(self) -> list[np.ndarray]:
        """The slices, the rows and the columns that the cells lie on."""
        lines = []
        for size, count, side in zip(*self, strict=True):
            step = side if count == size // side else size / count
            starts = size / 2 + (np.arange(count) - (count - 1) / 2) * step - side / 2
            lines.append((starts.astype(int)[:, None] + np.arange(side)).ravel())
        return lines

    def cells(self, pixels: Tensor) -> Tensor:
        """A sample (n, slices, rows, columns) as (cells, n, pixels)."""
        shape = [size for pair in zip(self.counts, self.sides, strict=True) for size in pair]
        apart = pixels.view(-1, *shape).permute(1, 3, 5, 0, 2, 4, 6)
        return apart.reshape(math.prod(self.counts), len(pixels), -1)


def _taken(array: Array, lines: np.ndarray, axis: int) -> Array:
    after = (slice(None),) * (-1 - axis)
    if lines[-1] - lines[0] == len(lines) - 1:
        return array[..., int(lines[0]) : int(lines[-1]) + 1, *after]
    if isinstance(array, Tensor):
        return as_signed(array)[..., lines.tolist(), *after].view(array.dtype)
    return array[..., lines, *after]


def samples_of(planes: Planes, grid: Grid, bands: int) -> list[Planes]:
    """The cells side by side, and a mosaic of the blocks that a picture's noise is read from."""
    cells = blocks = Planes(*planes[:2])
    depth, slices = grid.extent[0], min(grid.extent[0], _SLICES)
    for axis, lines in zip((-4, -2, -1), grid.lines(), strict=True):
        if axis != -4 or depth > 1:
            cells = Planes(*(one if one is None else _taken(one, lines, axis) for one in cells))
    if depth > 1:
        spread = (2 * np.arange(slices) + 1) * depth // (2 * slices)
        blocks = blocks.map(lambda one: _taken(one, spread, -4))
    count = min(max(_BLOCK_NUMBERS // bands // BLOCK**2, _FEWEST_BLOCKS), MOST_BLOCKS)
    return [cells, blocks.map(lambda one: mosaic_of(one, count // slices))]


def floats_of(sample: Planes, bands: int) -> Tensor:
    """(bands, slices, rows, columns) on the CPU, in exact floats, with NaN in the holes."""
    pixels, visible, _ = sample.map(lambda one: as_tensor(one).cpu())
    is_narrow = pixels.itemsize < 4 or pixels.dtype == torch.float32
    exact = torch.float32 if is_narrow else torch.float64
    floats = pixels.to(exact, memory_format=torch.contiguous_format, copy=True)
    largest = largest_value(floats)
    if not (-largest < floats.amin() and floats.amax() < largest):
        floats.masked_fill_(floats.abs() >= largest, math.nan)
    if visible is not None:
        floats.masked_fill_(visible == 0, math.nan)
    return floats.view(bands, -1, *floats.shape[-2:])


def mask_value(pixels: Tensor) -> float | None:
    """The value that some of `floats_of` a sample have in every band, and few others in any.

    Sparse counts, whose zeros are no mask, have it everywhere.
    """
    glance = pixels.flatten(1)[:, :: pixels[0].numel() // 2048 | 1]
    is_still = (glance == glance[0]).all(0)
    if len(pixels) < FEWEST_BANDS or not is_still.any():
        return None
    value = glance[0, is_still].mode()[0].item()
    return value if (glance[:, ~is_still] == value).float().mean() < _RARE else None


class Sample(NamedTuple):
    """Each band as (value − offset) / unit, in float32, with NaN for the untrusted pixels."""

    pixels: Tensor  # (bands, slices, rows, columns): the cells side by side
    blocks: Tensor  # (bands, 1, rows, columns): a mosaic
    offsets: Tensor  # (bands,)
    units: Tensor  # (bands,)

    @classmethod
    def of(cls, pixels: Tensor, blocks: Tensor) -> "Sample":
        """From `floats_of` the samples, which it overwrites."""
        glance = pixels.flatten(1)[:, :: pixels[0].numel() // 251 | 1].double()
        offsets = glance.nanmedian(1)[0].nan_to_num()
        distances = (glance - offsets[:, None]).abs()
        units = distances.where(distances > 0, math.nan).nanmedian(1)[0].nan_to_num(1)
        for part in (pixels, blocks):
            part.sub_(offsets.to(part).view(-1, 1, 1, 1)).div_(units.to(part).view(-1, 1, 1, 1))
            part.clamp_(-LARGEST_VALUE / 2, LARGEST_VALUE / 2)
        return cls(pixels.float(), blocks.flatten(1, 2)[:, None].float(), offsets, units)

    def in_own_units(self, band: int, noise: PlaneNoise) -> PlaneNoise:
        offset, unit = self.offsets[band].item(), self.units[band].item()
        return noise.in_units(-offset / unit, 1 / unit)

    def of_bands(self, bands: Tensor) -> "Sample":
        return self if len(bands) == len(self.units) else Sample(*(part[bands] for part in self))


def hide_outliers(part: Tensor, sigmas: Tensor) -> None:
    """Put NaN in their place in a part of a `Sample`, given each band's σ in its units."""
    sigmas = sigmas.where(sigmas > 0, math.inf).float().view(-1, 1, 1, 1)
    scaled = (part / sigmas).clamp_(-LARGEST_VALUE / 2, LARGEST_VALUE / 2)
    if (found := find_outliers(scaled[:, :, None])) is not None:
        part[found[0]] = part[found[0]].masked_fill_(found[1][:, 0], math.nan)
