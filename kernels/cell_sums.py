"""Blocks of pixels, the sums of their cells, and `retouch.cells.around`.

Cells are kept as (planes, quantities, down, across).
"""

import triton
import triton.language as tl

from patchpca.noise import description

CELL = tl.constexpr(description.CELL)
ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(128)  # of a program's block of pixels
# `around` takes this many cells across and down, with those of the block in their middle.
WIDE, TALL = tl.constexpr(64), tl.constexpr(8)
ASIDE = tl.constexpr((WIDE.value - COLUMNS.value // CELL.value) // 2)
ABOVE = tl.constexpr((TALL.value - ROWS.value // CELL.value) // 2)


@triton.jit
def corner(height: tl.tensor, width: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """The plane of this program's block, and its first row and column."""
    down, across, block = tl.cdiv(height, rows), tl.cdiv(width, columns), tl.program_id(0)
    plane = (block // across // down).to(tl.int64)
    return plane, block // across % down * rows, block % across * columns


@triton.jit
def block_of(height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The place of this program's pixels, as the functions below take it."""
    plane, top, left = corner(height, width, ROWS, COLUMNS)
    y, x = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    return plane, y, x, height, width


@triton.jit
def moved(place: tl.tuple, down: tl.constexpr, across: tl.constexpr) -> tl.tuple:
    return place[0], place[1] + down, place[2] + across, place[3], place[4]


@triton.jit
def inside(place: tl.tuple) -> tl.tensor:
    _, y, x, height, width = place
    return (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit
def contiguous_at(place: tl.tuple) -> tl.tensor:
    plane, y, x, height, width = place
    return (plane * height + y) * width + x


@triton.jit
def pixels_at(image: tl.tuple, place: tl.tuple) -> tl.tensor:
    """`image` is the address, the channels and the four strides."""
    data, channels, batch_stride, channel_stride, row_stride, col_stride = image
    data += place[0] // channels * batch_stride + place[0] % channels * channel_stride
    return data + place[1] * row_stride + place[2] * col_stride


@triton.jit
def pixels_of(image: tl.tuple, place: tl.tuple) -> tl.tensor:
    return tl.load(pixels_at(image, place), inside(place), float("nan"))


@triton.jit
def cells_at(place: tl.tuple, quantity: tl.tensor, quantities: tl.constexpr) -> tl.tensor:
    plane, y, x, height, width = place
    row = (plane * quantities + quantity) * tl.cdiv(height, CELL) + y // CELL
    return row * tl.cdiv(width, CELL) + x // CELL


@triton.jit
def store_sums(cells: tl.tensor, values: tl.tuple, height: tl.tensor, width: tl.tensor) -> None:
    """Each of `values` is a quantity, which must be zero outside the image."""
    plane, top, left = corner(height, width, ROWS, COLUMNS)
    y = top + tl.arange(0, ROWS // CELL)[:, None] * CELL
    place = plane, y, left + tl.arange(0, COLUMNS // CELL)[None, :] * CELL, height, width
    for i in tl.static_range(len(values)):
        split = tl.reshape(values[i], [ROWS // CELL, CELL, COLUMNS // CELL, CELL])
        sums = tl.sum(tl.sum(split, 3), 1)
        tl.store(cells + cells_at(place, i, len(values)), sums, inside(place))


@triton.jit
def around(
    cells: tl.tensor, quantity: tl.constexpr, quantities: tl.constexpr, place: tl.tuple,
    REACH: tl.constexpr, MAXIMUM: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Merges the cells of the block and next to it with all within REACH, for `of_cells`."""
    tl.static_assert(REACH < ASIDE)
    plane, top, left = corner(place[3], place[4], ROWS, COLUMNS)
    down, across = tl.cdiv(place[3], CELL), tl.cdiv(place[4], CELL)
    index = tl.arange(0, TALL * WIDE)
    y, x = top // CELL - ABOVE + index // WIDE, left // CELL - ASIDE + index % WIDE
    cells += ((plane * quantities + quantity) * down + y) * across + x
    beyond: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    columns, shown = tl.full([TALL * WIDE], beyond, tl.float32), (x >= 0) & (x < across)
    merged = columns
    for step in range(-REACH, REACH + 1):
        more = tl.load(cells + step * across, shown & (y + step >= 0) & (y + step < down), beyond)
        columns = tl.maximum(columns, more) if MAXIMUM else columns + more
    for step in range(-REACH, REACH + 1):
        more = tl.gather(columns, (index + step) & (TALL * WIDE - 1), 0)
        merged = tl.maximum(merged, more) if MAXIMUM else merged + more
    return merged


@triton.jit
def of_cells(merged: tl.tensor, down: tl.constexpr = 0, across: tl.constexpr = 0) -> tl.tensor:
    """Each pixel of the block gets the value at the pixel so far from it."""
    index = tl.arange(0, ROWS * COLUMNS)
    y, x = index // COLUMNS + (ABOVE * CELL + down), index % COLUMNS + (ASIDE * CELL + across)
    return tl.reshape(tl.gather(merged, y // CELL * WIDE + x // CELL, 0), [ROWS, COLUMNS])
