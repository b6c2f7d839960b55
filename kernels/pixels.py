"""The passes on each side of the rule, on pixels of the caller's own type and layout.

bfloat16 pixels come as their bits, with BFLOAT set, since the interpreter rounds that type wrongly.
"""

import triton
import triton.language as tl

from patchpca.kernels.coarse import enlarged
from patchpca.kernels.sizes import jit_for_any_size
from patchpca.ops.backends.torch_eager import fused

BOX = tl.constexpr(fused.SURVEY_BOX)
EVEN_SIDE, EVEN_STEP = tl.constexpr(fused.EVEN_SIDE), tl.constexpr(fused.EVEN_STEP)
HOLE, COLOUR, EVEN = (tl.constexpr(bit) for bit in (fused.HOLE, fused.COLOUR, fused.EVEN))
LARGEST_VALUE = tl.constexpr(fused.LARGEST_VALUE)
DITHER_LEVELS, DITHER_FADE = tl.constexpr(fused.DITHER_LEVELS), tl.constexpr(fused.DITHER_FADE)
DITHER_SHIFT = tl.constexpr(33 - fused.DITHER_LEVELS.bit_length())
KEPT_SHARE, KEPT_CHANGE = tl.constexpr(fused.KEPT_SHARE), tl.constexpr(fused.KEPT_CHANGE)
# The last two kernels cut an image into strips of at most this many rows, and lay them end to end.
STRIP_ROWS = tl.constexpr(4)
LANES = tl.constexpr(256)  # columns for a program


@triton.jit
def values_at(at: tl.tensor, shown: tl.tensor, BFLOAT: tl.constexpr) -> tl.tensor:
    stored = tl.load(at, shown, 0)
    if BFLOAT:
        stored = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@jit_for_any_size()
def survey_kernel(
    findings: tl.tensor, pixels: tl.tensor, channels: tl.int32, height: tl.int32, width: tl.int32,
    batch_stride: tl.int64, channel_stride: tl.int64, row_stride: tl.int64, col_stride: tl.int64,
    down: tl.int32, across: tl.int32, BFLOAT: tl.constexpr,
) -> None:  # fmt: skip
    box = tl.program_id(0)
    top, left = box // across % down * BOX, box % across * BOX
    pixels += box // across // down * batch_stride
    y, x = top + tl.arange(0, BOX)[:, None], left + tl.arange(0, BOX)[None, :]
    at, shown = y * row_stride + x * col_stride, (y < height) & (x < width)
    corners = tl.arange(0, BOX // EVEN_STEP) * EVEN_STEP
    square_y, square_x = top + corners[:, None], left + corners[None, :]
    square_at = square_y * row_stride + square_x * col_stride
    fits = (square_y + EVEN_SIDE <= height) & (square_x + EVEN_SIDE <= width)

    first = values_at(pixels + at, shown, BFLOAT)
    holes, colours, evens, c = 0, 0, 0, 0
    while c < channels:
        values = values_at(pixels + at, shown, BFLOAT)
        holes |= tl.max(tl.where(tl.abs(values) < LARGEST_VALUE, 0, HOLE))
        differs = (values != first) & ((values == values) | (first == first))
        colours |= tl.max(tl.where(differs, COLOUR, 0))
        corner, even = values_at(pixels + square_at, fits, BFLOAT), fits
        for row in range(EVEN_SIDE):
            still = even  # a square that has failed reads no more
            for col in tl.static_range(EVEN_SIDE):
                step = row * row_stride + col * col_stride
                even &= values_at(pixels + step + square_at, still, BFLOAT) == corner
        evens |= tl.max(tl.where(even, EVEN, 0))
        pixels += channel_stride
        c += 1
    tl.store(findings + box, tl.cast(holes | colours | evens, tl.uint8))


@triton.jit
def strip_place(programs: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The image, and the strip and the column of each lane. `programs` take one image."""
    start = (tl.program_id(0) % programs).to(tl.int64) * LANES
    ahead = (start % width).to(tl.int32) + tl.arange(0, LANES)
    strip = (start // width).to(tl.int32) + ahead // width
    return (tl.program_id(0) // programs).to(tl.int64), strip, ahead % width


@triton.jit
def _variance_at(brightness: tl.tensor, curve: tl.tensor, knots: tl.tensor) -> tl.tensor:
    variance = tl.full(brightness.shape, 0.0, tl.float32) + tl.load(curve + knots)
    k = 1
    while k < knots:
        start, stop = tl.load(curve + k - 1), tl.load(curve + k)
        low, high = tl.load(curve + knots + k - 1), tl.load(curve + knots + k)
        between = low + (brightness - start) / tl.where(stop > start, stop - start, 1.0) * (
            high - low
        )
        variance = tl.where(
            brightness >= stop, high, tl.where(brightness >= start, between, variance)
        )
        k += 1
    return variance


@jit_for_any_size()
def read_in_kernel(
    means: tl.tensor, planar: tl.tensor, levels: tl.tensor, pixels: tl.tensor, channels: tl.int32,
    height: tl.int32, width: tl.int32, batch_stride: tl.int64, channel_stride: tl.int64,
    row_stride: tl.int64, col_stride: tl.int64, change: tl.tensor, change_height: tl.int32,
    change_width: tl.int32, change_scale: tl.int32, curve: tl.tensor, knots: tl.int32,
    has_planar: tl.int32, scale: tl.int32, programs: tl.int32, BFLOAT: tl.constexpr,
) -> None:  # fmt: skip
    image, strip, x = strip_place(programs, tl.cdiv(width, scale) * scale)
    row = tl.arange(0, STRIP_ROWS)[:, None]
    y, columns = strip[None, :] * scale + row, x[None, :]
    shown = (row < scale) & (y < height) & (columns < width)
    pixels += image * batch_stride + y * row_stride + columns * col_stride
    down, across = tl.maximum(height // scale, 1), tl.maximum(width // scale, 1)
    writes_block = (x % scale == 0) & (x // scale < across) & (strip < down)
    block, blocks = strip.to(tl.int64) * across + x // scale, down.to(tl.int64) * across
    count = (tl.minimum(scale, height) * tl.minimum(scale, width)).to(tl.float32)
    lane = tl.arange(0, LANES)

    brightness, c = tl.zeros([LANES], tl.float32), 0
    while c < channels:
        plane = image * channels + c
        values = values_at(pixels + c * channel_stride, shown, BFLOAT)
        if change_scale > 0:
            coarse = change, change_height, change_width, change_scale
            values += tl.where(shown, enlarged(coarse, plane, y, columns), 0.0)
        tl.store(planar + (plane * height + y) * width + columns, values, shown & (has_planar > 0))
        total = tl.sum(values, 0)
        total += tl.gather(total, lane ^ 1, 0)
        if scale == 4:
            total += tl.gather(total, lane ^ 2, 0)
        tl.store(means + plane * blocks + block, total / count, writes_block)
        brightness += total / count
        c += 1
    if knots > 0:
        variance = _variance_at(brightness / channels, curve, knots)
        tl.store(levels + image * blocks + block, tl.sqrt(variance), writes_block)


@triton.jit
def _dithered(
    result: tl.tensor, original: tl.tensor, phase: tl.tensor, FADES: tl.constexpr
) -> tl.tensor:
    level = (phase >> DITHER_SHIFT & (DITHER_LEVELS - 1)).to(tl.float32)
    spread, whole = (level + 0.5) * (1 / DITHER_LEVELS) - 0.5, tl.floor(result)
    if FADES:
        spread *= tl.maximum(1 - tl.abs(whole) * (1 / DITHER_FADE), 0.0)
    kept = tl.abs(result - original) <= tl.minimum(tl.abs(original) * KEPT_SHARE, KEPT_CHANGE)
    return tl.where(kept, original, whole + tl.where(result - whole > spread + 0.5, 1.0, 0.0))


@jit_for_any_size()
def write_out_kernel(
    out: tl.tensor, channels: tl.int32, height: tl.int32, width: tl.int32, batch_stride: tl.int64,
    channel_stride: tl.int64, row_stride: tl.int64, col_stride: tl.int64, original: tl.tensor,
    original_batch: tl.int64, original_channel: tl.int64, original_row: tl.int64,
    original_col: tl.int64, result: tl.tensor, result_batch: tl.int64, result_channel: tl.int64,
    result_row: tl.int64, result_col: tl.int64, phase: tl.int64, row_step: tl.int64,
    col_step: tl.int64, programs: tl.int32, BFLOAT: tl.constexpr, LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
) -> None:  # fmt: skip
    image, strip, x = strip_place(programs, width)
    y, x = strip[None, :] * STRIP_ROWS + tl.arange(0, STRIP_ROWS)[:, None], x[None, :]
    shown = y < height
    out += image * batch_stride + y * row_stride + x * col_stride
    original += image * original_batch + y * original_row + x * original_col
    result += image * result_batch + y * result_row + x * result_col
    phases = (phase + y * row_step + x * col_step).to(tl.int32)
    kind: tl.constexpr = out.dtype.element_ty
    c = 0
    while c < channels:
        values = tl.load(result + c * result_channel, shown, 0.0)
        if BFLOAT:
            bits = values.to(tl.int32, bitcast=True)
            values = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        elif kind != tl.float32:
            if kind != tl.float16:
                before = values_at(original + c * original_channel, shown, False)
                values = _dithered(values, before, phases, HIGHEST < 256)
            values = tl.where(values < LOWEST, LOWEST, tl.where(values > HIGHEST, HIGHEST, values))
        tl.store(out + c * channel_stride, values.to(kind), shown)
        c += 1
