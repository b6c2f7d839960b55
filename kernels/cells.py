"""The separable rule's way through an image. Its patches are 2×2 cells of 4×4 pixels.

A row of cells is a (4, WIDTH) tensor for each channel, and a patch starts at each of its cells. Odd
rows of cells are held upside down, so adding two of them adds each pixel of a patch to its mirror
image. The first and the last cell of a row only complete the patches of the others.
"""

import triton
import triton.language as tl

from patchpca.kernels.coarse import enlarged
from patchpca.rules.separable import SEPARABLE_STRIDE

CELL = tl.constexpr(SEPARABLE_STRIDE)
HALF = tl.constexpr(2 * CELL.value**2)  # numbers in a folded patch


@triton.jit
def _upright(held: tl.tensor, row: tl.tensor) -> tl.tensor:
    """From the rows of a cell as they are held to the rows of the image, or back."""
    return held ^ ((row & 1) * (CELL - 1))


@triton.jit
def source_rows(rows: tl.tensor, count: tl.tensor, row: tl.tensor) -> tl.tensor:
    """(4, 1): the rows of the input that this row of cells shows."""
    first = tl.minimum(row * CELL, count - CELL)
    return tl.load(rows + first + _upright(tl.arange(0, CELL)[:, None], row))


@triton.jit
def read_cells(
    source: tl.tuple, coarse: tl.tuple, y: tl.tensor, first: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """A row of cells in COUNT channels from `first` on, with the coarse change added."""
    pixels, image, channels, x, height, width, strides = source
    batch_stride, channel_stride, row_stride, col_stride = strides
    shown = (y >= 0) & (y < height) & ((x >= 0) & (x < width))
    pixels += image * batch_stride + first * channel_stride + y * row_stride + x * col_stride
    cells: tl.tuple = ()
    for c in tl.static_range(COUNT):
        cells += (tl.load(pixels + c * channel_stride, shown, 0.0),)
    if coarse[3] > 0:
        changed: tl.tuple = ()
        for c in tl.static_range(COUNT):
            changed += (
                cells[c] + enlarged(coarse, image.to(tl.int64) * channels + first + c, y, x),
            )
        cells = changed
    return cells


@triton.jit
def squared_levels(levels: tl.tuple, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """(WIDTH,): summed down each column of a row of cells."""
    values, image, batch_stride, height, width, shift = levels
    total = tl.zeros([x.numel], tl.float32)
    if height > 0:
        line = (
            values + image * batch_stride + tl.minimum(y >> shift, height - 1).to(tl.int64) * width
        )
        level = tl.load(line + tl.minimum(x >> shift, width - 1))
        total = tl.sum(level * level, 0)
    return total


@triton.jit
def _gathered(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """In one dimension, Triton gathers through shared memory and not with many shuffles."""
    flat = tl.gather(tl.reshape(values, [values.numel]), tl.reshape(index, [index.numel]), 0)
    return tl.reshape(flat, index.shape)


@triton.jit
def patch_sigmas(noise: tl.tuple, row: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """(PATCHES,). `squares` are the squared levels, summed down the patches' columns."""
    PATCHES: tl.constexpr = squares.numel // CELL
    sigmas, image, strides, origin, row_count, col_count, has_levels = noise
    sigmas += image * strides[0] + tl.minimum(row, row_count // CELL - 2) * strides[1]
    col = tl.minimum(origin + tl.arange(0, PATCHES), col_count // CELL - 2)
    sigma = tl.abs(tl.load(sigmas + col * strides[2]))
    if has_levels > 0:
        x = tl.arange(0, PATCHES)[None, :] * CELL + tl.arange(0, 2 * CELL)[:, None]
        sigma *= tl.sqrt(tl.sum(_gathered(squares, x & (squares.numel - 1)), 0) * (0.5 / HALF))
    return sigma


@triton.jit
def as_patches(cells: tl.tensor, row: tl.tensor, CENTRED: tl.constexpr) -> tl.tensor:
    """(PATCHES, 32): each cell and the next, in the order of `read_place`."""
    PATCHES: tl.constexpr = cells.shape[1] // CELL
    n, first = tl.arange(0, HALF)[None, :], tl.arange(0, PATCHES)[:, None] * (HALF // 2)
    columns = tl.trans(cells)  # a patch is then one run of numbers
    patches = _gathered(columns, (first + _upright(n, row)) & (cells.numel - 1))
    if CENTRED:
        patches -= _gathered(columns, first + (HALF // 2 - 1))
    return patches


@triton.jit
def read_place(n: tl.tensor) -> tl.tuple:
    """The row and the column of number n in a folded patch."""
    return n % CELL, n // CELL


@triton.jit
def written_place(n: tl.tensor) -> tl.tuple:
    """The same on the way back. This order leaves each thread with one column of a cell."""
    return n // 8 % 2 * 2 + n % 2, n // 16 * 4 + n // 2 % 4


@triton.jit
def overlap_sum(patches: tl.tensor, row: tl.tensor) -> tl.tensor:
    """From (PATCHES, 32), in the order of `written_place`, to a row of cells."""
    PATCHES: tl.constexpr = patches.shape[0]
    WIDTH: tl.constexpr = PATCHES * CELL
    side = tl.arange(0, 2)[:, None, None]  # a patch's left cell or its right one
    y, x = tl.arange(0, CELL)[None, :, None], tl.arange(0, WIDTH)[None, None, :]
    cells = tl.permute(tl.reshape(patches, [PATCHES, 2, 2, CELL, 2]), (1, 2, 4, 0, 3))
    index = (side * CELL + _upright(y, row)) * WIDTH + ((x - side * CELL) & (WIDTH - 1))
    return tl.sum(_gathered(cells, index), 0)


@triton.jit
def write_cells(target: tl.tuple, row: tl.tensor, first: tl.tensor, cells: tl.tuple) -> None:
    """Store a finished row of cells in the channels from `first` on, with the feedback."""
    WIDTH: tl.constexpr = cells[0].shape[1]
    out, noisy, feedback, has_feedback, image, channels, origin, start, crop = target
    top, left, height, width = crop
    down, column = _upright(tl.arange(0, CELL)[:, None], row), tl.arange(0, WIDTH)[None, :]
    first_y, first_x = row * CELL - top, origin * CELL - left
    y, x = first_y + down, first_x + column
    inner = (column >= CELL) & (column < WIDTH - CELL)
    owned = (row >= start) & (y >= 0) & (y < height) & (inner & (x >= 0) & (x < width))
    plane = height.to(tl.int64) * width
    corner = (
        (image.to(tl.int64) * channels + first) * plane + first_y.to(tl.int64) * width + first_x
    )
    at = down.to(tl.int64) * width + column
    out, noisy = out + corner, noisy + corner
    if has_feedback > 0:
        share = tl.load(feedback)
        mixed: tl.tuple = ()
        for c in tl.static_range(len(cells)):
            mixed += (cells[c] + share * (tl.load(noisy + c * plane + at, owned) - cells[c]),)
        cells = mixed
    for c in tl.static_range(len(cells)):
        tl.store(out + c * plane + at, cells[c], owned)
