"""`retouch.regions.classify` as four kernels.

The first packs which pixels equal their neighbours into words of 64. The second takes a window of
256×256 pixels, finds the constant shapes there by shifting and combining words, and reports on the
middle of it. The third finds the ground and counts its frayed pixels, and the fourth decides.
"""

import triton
import triton.language as tl

from patchpca.kernels.cell_sums import (
    CELL,
    around,
    block_of,
    cells_at,
    contiguous_at,
    corner,
    inside,
    moved,
    of_cells,
    pixels_at,
    pixels_of,
    store_sums,
)
from patchpca.kernels.sizes import jit_for_any_size
from patchpca.retouch import regions

WORD, WINDOW, SIDE = tl.constexpr(64), tl.constexpr(256), tl.constexpr(128)
WORDS = tl.constexpr(WINDOW.value // WORD.value)  # in a row of the window
MARGIN = tl.constexpr((WINDOW.value - SIDE.value) // 2)
PACKED = tl.constexpr(32)  # words for a program of the first kernel
SQUARE, LARGE, SHAPES = map(tl.constexpr, (regions.SQUARE, regions.LARGE, len(regions.LARGE)))
SPECK, LONELY_SPECK = tl.constexpr(regions.SPECK), tl.constexpr(regions.LONELY_SPECK)
NEAR, BESIDE = tl.constexpr(regions.NEAR), tl.constexpr(regions.BESIDE)
MANY_SPECKS, FRAYING = tl.constexpr(regions.MANY_SPECKS), tl.constexpr(regions.FRAYING)
SMALL_STEP, TINY_STEP = tl.constexpr(regions.SMALL_STEP), tl.constexpr(regions.TINY_STEP)
IN_LARGE = tl.constexpr(2)  # what the second kernel says of a pixel, or 1 if only in a square
IF_INTACT = tl.constexpr(3)  # the third one's class for ground that is a region unless it is frayed
GROUND, REGION = tl.constexpr(regions.GROUND), tl.constexpr(regions.REGION)


@triton.jit
def _packed(mask: tl.tensor) -> tl.tensor:
    return tl.sum(mask.to(tl.int64) << tl.arange(0, WORD)[None, :].to(tl.int64), 1, keep_dims=True)


@jit_for_any_size()
def flatness_kernel(
    masks: tl.tensor, x: tl.tensor, channels: tl.int32, height: tl.int32, width: tl.int32,
    x_n: tl.int64, x_c: tl.int64, x_y: tl.int64, x_x: tl.int64,
) -> None:  # fmt: skip
    """For each word: equal to the pixel on the right, equal to the one below, and not a hole."""
    plane, top, left = corner(height, width, PACKED, WORD)
    y, image = top + tl.arange(0, PACKED)[:, None], (x, channels, x_n, x_c, x_y, x_x)
    place = plane, y, left + tl.arange(0, WORD)[None, :], height, width
    own = pixels_of(image, place)
    masks += 3 * ((plane * height + y) * tl.cdiv(width, WORD) + left // WORD)
    tl.store(masks, _packed(own == pixels_of(image, moved(place, 0, 1))), y < height)
    tl.store(masks + 1, _packed(own == pixels_of(image, moved(place, 1, 0))), y < height)
    tl.store(masks + 2, _packed(own == own), y < height)


@triton.jit
def _at(mask: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tensor:
    """Each pixel gets the bit that lies this far from it. Bits wrap around the window's edges."""
    bits = tl.full([], 0, tl.int32) + across  # which may be a constant
    word = tl.arange(0, WINDOW * WORDS) + down * WORDS + (bits >> 6)
    first = tl.gather(mask, word & (WINDOW * WORDS - 1), 0).to(tl.uint64, bitcast=True)
    second = tl.gather(mask, (word + 1) & (WINDOW * WORDS - 1), 0)
    shift = (bits & (WORD - 1)).to(tl.int64)
    lower = (first >> shift.to(tl.uint64)).to(tl.int64, bitcast=True)
    return lower | (second << 1 << (shift ^ (WORD - 1)))


@triton.jit
def _all_in(mask: tl.tensor, height: tl.tensor, width: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """1 where height × width ones start, STEP pixels apart."""
    tall, wide = tl.full([], 1, tl.int32), tl.full([], 1, tl.int32)
    while (tall < height) | (wide < width):
        across = tl.minimum(wide, -wide + width)
        down = tl.where(across > 0, 0, tl.minimum(tall, -tall + height))
        mask &= _at(mask, down * STEP, across * STEP)
        tall, wide = tall + down, wide + across
    return mask


@triton.jit
def _in_large(squares: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Those of the `squares` that make up such a rectangle, overlapping by one pixel."""
    tl.static_assert(HEIGHT <= MARGIN + 1 and WIDTH <= MARGIN + 1)
    starts = _all_in(squares, HEIGHT // (SQUARE - 1), WIDTH // (SQUARE - 1), SQUARE - 1)
    return ~_all_in(~starts, HEIGHT // (SQUARE - 1), WIDTH // (SQUARE - 1), 1 - SQUARE)


@triton.jit
def _bits(mask: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Those from this pixel of the window's middle on."""
    word = tl.gather(mask, (row + MARGIN) * WORDS + (column + MARGIN) // WORD, 0)
    return (word >> ((column + MARGIN) % WORD).to(tl.int64)).to(tl.int32)


@triton.jit
def _specks(flatness: tl.tuple, SIZE: tl.constexpr, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """How many of them the cell at each place holds."""
    smallest, may_differ = flatness
    wide = _all_in(smallest, SIZE // 2 - 1, SIZE - 1, 1)
    tall = _all_in(smallest, SIZE - 1, SIZE // 2 - 1, 1)
    rings = wide & _at(wide, SIZE // 2 + 1, 0) & tall & _at(tall, 0, SIZE // 2 + 1)
    specks = _at(rings, -(SIZE // 2), -(SIZE // 2)) & may_differ
    count = tl.zeros_like(row)
    for down in range(CELL):
        bits = _bits(specks, row + down, column)
        for across in tl.static_range(CELL):
            count += bits >> across & 1
    return count.to(tl.float32)


@jit_for_any_size()
def shapes_kernel(
    shapes: tl.tensor, cells: tl.tensor, masks: tl.tensor, x: tl.tensor, channels: tl.int32,
    height: tl.int32, width: tl.int32, x_n: tl.int64, x_c: tl.int64, x_y: tl.int64, x_x: tl.int64,
) -> None:  # fmt: skip
    """For each cell: the value of a square there, its negative, the specks and the lonely ones."""
    tl.static_assert((SIDE // CELL) ** 2 == WINDOW * WORDS and MARGIN == WORD)
    plane, top, left = corner(height, width, SIDE, SIDE)
    index, words = tl.arange(0, WINDOW * WORDS), tl.cdiv(width, WORD)
    window = plane, top - MARGIN + index // WORDS, left // WORD - 1 + index % WORDS, height, words
    masks, shown = masks + 3 * contiguous_at(window), inside(window)
    as_right = tl.load(masks, shown, 0)
    # Constant shapes are made of these overlapping 2×2 squares, marked at their corners.
    smallest = as_right & _at(as_right, 1, 0) & tl.load(masks + 1, shown, 0)
    flatness = smallest, ~as_right & tl.load(masks + 2, shown, 0)

    squares, large = _all_in(smallest, SQUARE - 1, SQUARE - 1, 1), tl.zeros_like(smallest)
    if tl.max((squares != 0).to(tl.int32)) > 0:
        for i in tl.static_range(SHAPES):
            large |= _in_large(squares, LARGE[i][0], LARGE[i][1])
        squares = ~_all_in(~squares, SQUARE, SQUARE, -1)
        large = ~_all_in(~large, SQUARE, SQUARE, -1)
    for first in range(0, SIDE * SIDE, WINDOW * WORDS):
        y, column = (first + index) // SIDE, index % SIDE
        found = (_bits(squares, y, column) & 1) + (_bits(large, y, column) & 1)
        pixels = plane, top + y, left + column, height, width
        tl.store(shapes + contiguous_at(pixels), found.to(tl.uint8), inside(pixels))

    row, column = index * CELL // SIDE * CELL, index * CELL % SIDE
    place = plane, top + row, left + column, height, width
    value = pixels_of((x, channels, x_n, x_c, x_y, x_x), place)
    in_square = (_bits(squares, row, column) & 1) != 0
    quantities = (
        tl.where(in_square, value, float("-inf")),
        tl.where(in_square, -value, float("-inf")),
        _specks(flatness, SPECK, row, column),
        _specks(flatness, LONELY_SPECK, row, column),
    )
    for i in tl.static_range(4):
        tl.store(cells + cells_at(place, i, 4), quantities[i], inside(place))


@triton.jit
def _ground(
    shapes: tl.tensor, ends: tl.tuple, image: tl.tuple, place: tl.tuple, down: tl.constexpr,
    across: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Whether the pixel so far from each is ground, its value, and its shapes."""
    there = moved(place, down, across)
    own, shape = pixels_of(image, there), tl.load(shapes + contiguous_at(there), inside(there), 0)
    at_end = (own == of_cells(ends[0], down, across)) | (-own == of_cells(ends[1], down, across))
    return (shape != 0) | at_end, own, shape


@jit_for_any_size()
def fraying_kernel(
    fraying: tl.tensor, classes: tl.tensor, shapes: tl.tensor, cells: tl.tensor, x: tl.tensor,
    channels: tl.int32, height: tl.int32, width: tl.int32, x_n: tl.int64, x_c: tl.int64,
    x_y: tl.int64, x_x: tl.int64, sigma: tl.float32, levels: tl.tensor, levels_n: tl.int64,
    levels_c: tl.int64, levels_y: tl.int64, levels_x: tl.int64,
) -> None:  # fmt: skip
    """If `sigma` is negative, `levels` holds it."""
    image, place = (x, channels, x_n, x_c, x_y, x_x), block_of(height, width)
    ends = around(cells, 0, 4, place, NEAR, True), around(cells, 1, 4, place, NEAR, True)
    ground, own, shape = _ground(shapes, ends, image, place, 0, 0)
    at = pixels_at((levels, channels, levels_n, levels_c, levels_y, levels_x), place)
    level = tl.load(at, inside(place) & (sigma < 0), sigma)
    frayed = tl.zeros_like(ground)
    for down in tl.static_range(2):
        before = _ground(shapes, ends, image, place, -down, down - 1)
        after = _ground(shapes, ends, image, place, down, 1 - down)
        step, small = tl.abs(own - after[1]), level * SMALL_STEP
        single = (before[0] != ground) & (tl.abs(own - before[1]) < small) & (step < small)
        frayed |= (after[0] != ground) & (single | (step < level * TINY_STEP))
    excess = frayed.to(tl.float32) * FRAYING - (ground & (shape == 0)).to(tl.float32)
    store_sums(fraying, (excess,), height, width)

    few = of_cells(around(cells, 2, 4, place, NEAR)) < MANY_SPECKS
    few_lonely = of_cells(around(cells, 3, 4, place, NEAR)) < MANY_SPECKS
    trusted = few_lonely & (few | (shape == IN_LARGE))
    found = tl.where(trusted, tl.where(shape != 0, REGION, IF_INTACT), GROUND)
    tl.store(classes + contiguous_at(place), tl.where(ground, found, 0).to(tl.uint8), inside(place))


@triton.jit
def decided(classes: tl.tensor, fraying: tl.tensor, place: tl.tuple) -> tl.tensor:
    """The classes of the block, from what the third kernel has left."""
    found = tl.load(classes + contiguous_at(place), inside(place), 0).to(tl.int32)
    intact = of_cells(around(fraying, 0, 1, place, BESIDE)) <= 0
    return tl.where(found == IF_INTACT, tl.where(intact, REGION, GROUND), found)


@jit_for_any_size()
def classes_kernel(
    out: tl.tensor, classes: tl.tensor, fraying: tl.tensor, height: tl.int32, width: tl.int32
) -> None:
    place = block_of(height, width)
    found = decided(classes, fraying, place)
    tl.store(out + contiguous_at(place), found.to(tl.uint8), inside(place))
