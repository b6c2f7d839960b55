"""Bands of PATCH rows in a program's work area: the pixels under a row of patches, and their sums.

A band is stored column by column with the channels innermost, so a patch is one run of numbers.
Moving a band down a row only moves its start by CHANNELS numbers, because each column's new row
takes the place of the next column's oldest row.
"""

import triton
import triton.language as tl

from patchpca.kernels.tiles import pixel_offsets, reciprocal

THREADS = tl.constexpr(256)


@triton.jit
def read_row(
    to: tl.tensor, x: tl.tensor, channel_stride: tl.tensor, source: tl.tuple, y: tl.tensor,
    left: tl.tensor, CHANNELS: tl.constexpr, PATCH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Copy row y of the extended image into the band of pixels."""
    for first in range(0, WIDTH, THREADS):
        column = first + tl.arange(0, THREADS)
        at, shown = pixel_offsets(source, y, left + column)
        for c in range(CHANNELS):
            pixels = tl.load(x + at + c * channel_stride, shown, 0.0)
            tl.store(to + column * (PATCH * CHANNELS) + c, pixels, column < WIDTH)


@triton.jit
def overlap_add(
    sums: tl.tensor, denoised: tl.tensor, begun: tl.tensor, CHANNELS: tl.constexpr,
    PATCH: tl.constexpr, STRIDE: tl.constexpr, PATCHES: tl.constexpr, PITCH: tl.constexpr,
) -> None:  # fmt: skip
    """Add a row of patches to the sums, in the columns that have all their patches in this tile."""
    COLUMN: tl.constexpr = PATCH * CHANNELS
    CELL: tl.constexpr = STRIDE * COLUMN
    REACH: tl.constexpr = (PATCH - 1) // STRIDE
    WIDTH: tl.constexpr = min(triton.next_power_of_2(CELL), 32)
    PARTS: tl.constexpr = 2  # more loads at a time would not fit the registers
    sums += REACH * CELL
    for part in range(PARTS * ((CELL + WIDTH - 1) // WIDTH)):
        patch = part % PARTS * (PATCHES // PARTS) + tl.arange(0, PATCHES // PARTS)[:, None]
        at = part // PARTS * WIDTH + tl.arange(0, WIDTH)[None, :]
        # The last REACH cells read past the end of the row. Nothing uses their sums.
        in_old_rows = begun & (at < CELL) & (at % COLUMN < COLUMN - STRIDE * CHANNELS)
        total = tl.load(sums + patch * CELL + at, in_old_rows, 0.0)
        for back in tl.static_range(REACH + 1):
            term = denoised + patch * PITCH + at + ((REACH - back) * PITCH + back * CELL)
            if (back + 1) * STRIDE > PATCH:
                total += tl.load(term, at < (PATCH - back * STRIDE) * COLUMN, 0.0)
            else:
                total += tl.load(term)
        tl.store(sums + patch * CELL + at, total, at < CELL)


@triton.jit
def _covering(
    pixel: tl.tensor, size: tl.tensor, PATCH: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """How many patches reach a pixel, along an axis of `size` pixels."""
    first = tl.maximum(pixel + (STRIDE - PATCH), 0) // STRIDE
    return tl.maximum(tl.minimum(pixel, size - PATCH) // STRIDE - first + 1, 1)


@triton.jit
def write_row(
    out: tl.tensor, sums: tl.tensor, source: tl.tuple, crop: tl.tuple, y: tl.tensor,
    origin: tl.tensor, CHANNELS: tl.constexpr, PATCH: tl.constexpr,
    STRIDE: tl.constexpr, PATCHES: tl.constexpr,
) -> None:  # fmt: skip
    """Average row y of the sums, which has all its patches now."""
    top, left, height, width = crop
    out += (y - top).to(tl.int64) * width
    for first in range((PATCH - 1) // STRIDE * STRIDE, PATCHES * STRIDE, THREADS):
        column = first + tl.arange(0, THREADS)
        x = origin * STRIDE + column
        owned = (column < PATCHES * STRIDE) & (x >= left) & (x < left + width)
        count = _covering(y, source[2], PATCH, STRIDE) * _covering(x, source[3], PATCH, STRIDE)
        share = reciprocal(count.to(tl.float32))
        for c in range(CHANNELS):
            total = tl.load(sums + column * (PATCH * CHANNELS) + c, owned, 0.0)
            tl.store(out + c * (height.to(tl.int64) * width) + (x - left), total * share, owned)
