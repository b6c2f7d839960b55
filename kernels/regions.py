"""`retouch.regions.constant_regions` as two kernels, with masks of one bit a pixel.

The first packs which pixels equal their neighbours into words of 64. The second takes a window of
256×256 pixels, finds the regions there by shifting and combining words, and restores the middle
of it. No pixel outside the window has a say in that. A cell's bit is that of its first pixel.
"""

import triton
import triton.language as tl

from patchpca.kernels.sizes import jit_for_any_size
from patchpca.retouch import regions

WORD, WINDOW, SIDE = tl.constexpr(64), tl.constexpr(256), tl.constexpr(112)
WORDS = tl.constexpr(WINDOW.value // WORD.value)  # in a row of the window
MARGIN = tl.constexpr((WINDOW.value - SIDE.value) // 2)
REACH = tl.constexpr(regions.REGION_REACH)
PACKED = tl.constexpr(16)  # words for a program of the first kernel
CELL, SQUARE, LARGE = (tl.constexpr(it) for it in (regions.CELL, regions.SQUARE, regions.LARGE))
SHAPES = tl.constexpr(len(regions.LARGE))
SPECK, LONELY_SPECK = tl.constexpr(regions.SPECK), tl.constexpr(regions.LONELY_SPECK)
SPREAD = tl.constexpr(regions.SPREAD * regions.CELL)


@triton.jit
def _packed(mask: tl.tensor) -> tl.tensor:
    return tl.sum(mask.to(tl.int64) << tl.arange(0, WORD)[None, :].to(tl.int64), 1)


@jit_for_any_size()
def flatness_kernel(
    masks: tl.tensor, x: tl.tensor, channels: tl.int32, height: tl.int32, width: tl.int32,
    batch_stride: tl.int64, channel_stride: tl.int64, row_stride: tl.int64, programs: tl.int32,
) -> None:  # fmt: skip
    """For each word: equal to the pixel on the right, equal to the one below, and not a hole."""
    plane, across = (tl.program_id(0) // programs).to(tl.int64), tl.cdiv(width, WORD)
    word = tl.program_id(0) % programs * PACKED + tl.arange(0, PACKED)
    y = (word // across)[:, None]
    column = (word % across * WORD)[:, None] + tl.arange(0, WORD)[None, :]
    x += plane // channels * batch_stride + plane % channels * channel_stride
    x += y * row_stride + column
    own = tl.load(x, (y < height) & (column < width), float("nan"))
    right = tl.load(x + 1, (y < height) & (column + 1 < width), float("nan"))
    below = tl.load(x + row_stride, (y + 1 < height) & (column < width), float("nan"))
    masks += 3 * (plane * height * across + word)
    tl.store(masks, _packed(own == right), word < height * across)
    tl.store(masks + 1, _packed(own == below), word < height * across)
    tl.store(masks + 2, _packed(own == own), word < height * across)


@triton.jit
def _joined(first: tl.tensor, second: tl.tensor, start: tl.tensor) -> tl.tensor:
    """The 64 bits of two neighbouring words that follow bit `start` modulo 64."""
    shift = (start & (WORD - 1)).to(tl.int64)
    moved = first.to(tl.uint64, bitcast=True) >> shift.to(tl.uint64)
    return moved.to(tl.int64, bitcast=True) | (second << 1 << (shift ^ (WORD - 1)))


@triton.jit
def _at(mask: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tensor:
    """Each pixel gets the bit that lies this far from it. Bits wrap around the window's edges."""
    bits = tl.zeros([], tl.int32) + across  # which may be a constant
    word = tl.arange(0, WINDOW * WORDS) + down * WORDS + (bits >> 6)
    first = tl.gather(mask, word & (WINDOW * WORDS - 1), 0)
    return _joined(first, tl.gather(mask, (word + 1) & (WINDOW * WORDS - 1), 0), bits)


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
def _starts(flatness: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """1 at the first pixel of each constant rectangle."""
    return _all_in(flatness[0], HEIGHT, WIDTH - 1, 1) & _all_in(flatness[1], HEIGHT - 1, 1, 1)


@triton.jit
def _far_from(specks: tl.tensor) -> tl.tensor:
    return _at(_all_in(~specks, 2 * SPREAD + CELL, 2 * SPREAD + CELL, 1), -SPREAD, -SPREAD)


@triton.jit
def _near_large(squares: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    starts = _all_in(squares, DOWN, ACROSS, CELL)
    return ~_at(_all_in(~starts, DOWN + 3, ACROSS + 3, -CELL), CELL, CELL)


@triton.jit
def _trusted_cells(flatness: tl.tuple, squares: tl.tensor) -> tl.tensor:
    wide, tall = _starts(flatness, SPECK, 2 * SPECK + 1), _starts(flatness, 2 * SPECK + 1, SPECK)
    ring = wide & _at(wide, SPECK + 1, 0) & tall & _at(tall, 0, SPECK + 1)
    specks = _at(ring, -SPECK, -SPECK) & ~flatness[0] & flatness[2]
    lonely, apart = specks, (2 * LONELY_SPECK + 1 - SQUARE) // 2
    for i in range(9):
        if i != 4:
            lonely &= _at(squares, i // 3 * apart - LONELY_SPECK, i % 3 * apart - LONELY_SPECK)
    large = tl.zeros_like(squares)
    for i in tl.static_range(SHAPES):
        large |= _near_large(squares, LARGE[i][0], LARGE[i][1])
    return _far_from(specks) | (large & _far_from(lonely))


@triton.jit
def _bits(mask: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    word = tl.gather(mask, row * WORDS + column // WORD, 0)
    return (word >> (column % WORD).to(tl.int64) & 1) != 0


@jit_for_any_size()
def restore_regions_kernel(
    result: tl.tensor, x: tl.tensor, masks: tl.tensor, channels: tl.int32, height: tl.int32,
    width: tl.int32, batch_stride: tl.int64, channel_stride: tl.int64, row_stride: tl.int64,
) -> None:  # fmt: skip
    """`result` and `x` have the same strides."""
    tl.static_assert(MARGIN >= REACH and MARGIN % CELL == 0 and SIDE % CELL == 0)
    down, across, words = tl.cdiv(height, SIDE), tl.cdiv(width, SIDE), tl.cdiv(width, WORD)
    plane = (tl.program_id(0) // across // down).to(tl.int64)
    top = tl.program_id(0) // across % down * SIDE - MARGIN
    left = tl.program_id(0) % across * SIDE - MARGIN
    index = tl.arange(0, WINDOW * WORDS)
    y, word = top + index // WORDS, (left >> 6) + index % WORDS
    masks += 3 * ((plane * height + y) * words + word)
    shown = (y >= 0) & (y < height)
    flatness: tl.tuple = ()
    for i in tl.static_range(3):
        first = tl.load(masks + i, shown & (word >= 0) & (word < words), 0)
        second = tl.load(masks + 3 + i, shown & (word >= -1) & (word + 1 < words), 0)
        flatness += (_joined(first, second, left),)

    squares = _starts(flatness, SQUARE, SQUARE)
    if tl.max((squares != 0).to(tl.int32)) > 0:
        inside, trusted = ~_all_in(~squares, SQUARE, SQUARE, -1), _trusted_cells(flatness, squares)
        start = plane // channels * batch_stride + plane % channels * channel_stride
        for first_row in range(0, SIDE, 8):
            row, column = index // 128 + first_row + MARGIN, index % 128 + MARGIN
            kept = _bits(inside, row, column) & _bits(trusted, row & -CELL, column & -CELL)
            kept &= column < MARGIN + SIDE
            at = start + (top + row) * row_stride + (left + column)
            tl.store(result + at, tl.load(x + at, kept), kept)
