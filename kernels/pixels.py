"""The passes on each side of the rule, on pixels of the caller's own type and layout.

bfloat16 pixels come as their bits, with BFLOAT set, since the interpreter rounds that type wrongly.
"""

import triton
import triton.language as tl

from patchpca.kernels.coarse import enlarged
from patchpca.kernels.sizes import jit_for_any_size
from patchpca.ops.backends.torch_eager import fused

BOX = tl.constexpr(fused.SURVEY_BOX)
FLAT_SIDE, FLAT_STEP = tl.constexpr(fused.FLAT_SIDE), tl.constexpr(fused.FLAT_STEP)
HOLE, COLOUR, FLAT = (tl.constexpr(bit) for bit in (fused.HOLE, fused.COLOUR, fused.FLAT))
LARGEST_VALUE = tl.constexpr(fused.LARGEST_VALUE)
SPREADS, WILD_SHARE = tl.constexpr(fused.SPREADS), tl.constexpr(fused.WILD_SHARE)
FINDING_BITS, DROPPED_BITS = tl.constexpr(fused.FINDING_BITS), tl.constexpr(fused.DROPPED_BITS)
ROUNDING_UP = tl.constexpr(2**fused.DROPPED_BITS - 1)
DITHER_LEVELS, DITHER_FADE = tl.constexpr(fused.DITHER_LEVELS), tl.constexpr(fused.DITHER_FADE)
DITHER_SHIFT = tl.constexpr(33 - fused.DITHER_LEVELS.bit_length())
DITHER_BOX, DITHER_TURNS = tl.constexpr(fused.DITHER_BOX), tl.constexpr(fused.DITHER_TURNS)
KEPT_SHARE, KEPT_CHANGE = tl.constexpr(fused.KEPT_SHARE), tl.constexpr(fused.KEPT_CHANGE)
# The kernels cut an image into strips of at most this many rows, with a lane for each column.
STRIP_ROWS = tl.constexpr(4)
LANES = tl.constexpr(256)  # columns for a program


@triton.jit
def values_at(at: tl.tensor, shown: tl.tensor, BFLOAT: tl.constexpr) -> tl.tensor:
    stored = tl.load(at, shown, 0)
    if BFLOAT:
        stored = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@triton.jit
def _has_flat_square(
    image: tl.tuple, top: tl.tensor, left: tl.tensor, BFLOAT: tl.constexpr
) -> tl.tensor:
    """For the box that starts at this pixel, which has just been read and so is in the cache."""
    pixels, channels, height, width, channel_stride, row_stride, col_stride = image
    square = tl.arange(0, (BOX // FLAT_STEP) * (BOX // FLAT_STEP))
    y, x = top + square // (BOX // FLAT_STEP) * FLAT_STEP, left + square * FLAT_STEP % BOX
    at, fits = y * row_stride + x * col_stride, (y + FLAT_SIDE <= height) & (x + FLAT_SIDE <= width)
    found, c = tl.zeros_like(fits), 0
    while c < channels:
        flat = fits & ~found
        corner = values_at(pixels + at, flat, BFLOAT)
        for row in range(FLAT_SIDE):
            still = flat  # a square that has failed reads no more
            for col in tl.static_range(FLAT_SIDE):
                step = row * row_stride + col * col_stride
                flat &= values_at(pixels + step + at, still, BFLOAT) == corner
        found |= flat
        pixels += channel_stride
        c += 1
    return tl.max(found.to(tl.int32))


@triton.jit
def _prominence(
    plane: tl.tuple, y: tl.tensor, x: tl.tensor, shown: tl.tensor, BFLOAT: tl.constexpr
) -> tl.tensor:
    pixels, height, width, row_stride, col_stride = plane
    value = tl.zeros(shown.shape, tl.float32)
    highest, lowest = value - LARGEST_VALUE, value + LARGEST_VALUE
    high, low = highest, lowest
    for dy in range(-1, 2):  # the addresses of all nine neighbours would not fit in registers
        row = tl.maximum(height - 1 - tl.abs(height - 1 - tl.abs(y + dy)), 0)
        for dx in tl.static_range(-1, 2):
            col = tl.maximum(width - 1 - tl.abs(width - 1 - tl.abs(x + dx)), 0)
            near = values_at(pixels + row * row_stride + col * col_stride, shown, BFLOAT)
            near = tl.where(tl.abs(near) < LARGEST_VALUE, near, 0.0)
            is_centre = (dy == 0) & (dx == 0)
            value = tl.where(is_centre, near, value)
            up = tl.where(is_centre, -LARGEST_VALUE, near)
            down = tl.where(is_centre, LARGEST_VALUE, near)
            high, highest = tl.maximum(high, tl.minimum(highest, up)), tl.maximum(highest, up)
            low, lowest = tl.minimum(low, tl.maximum(lowest, down)), tl.minimum(lowest, down)
    beyond = tl.maximum(value - high, low - value)
    return tl.maximum(beyond - SPREADS * (high - low), tl.abs(value) * WILD_SHARE)


@triton.jit
def strip_place(programs: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The image, strip and column of each lane. `programs` take an image's strips end to end."""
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
    means: tl.tensor, planar: tl.tensor, levels: tl.tensor, findings: tl.tensor, pixels: tl.tensor,
    channels: tl.int32, height: tl.int32, width: tl.int32, batch_stride: tl.int64,
    channel_stride: tl.int64, row_stride: tl.int64, col_stride: tl.int64, change: tl.tensor,
    change_height: tl.int32, change_width: tl.int32, change_scale: tl.int32, curve: tl.tensor,
    curve_stride: tl.int64, knots: tl.int32, has_means: tl.int32, has_planar: tl.int32,
    has_findings: tl.int32, scale: tl.int32, programs: tl.int32, BFLOAT: tl.constexpr,
) -> None:  # fmt: skip
    image, strip, x = strip_place(programs, tl.cdiv(width, scale) * scale)
    lane, row, rounds = tl.arange(0, LANES), tl.arange(0, STRIP_ROWS)[:, None], 1
    box, boxes_across = tl.program_id(0) % programs, tl.cdiv(width, BOX)
    top, left = box // boxes_across * BOX, box % boxes_across * BOX
    if has_findings > 0:  # a program takes a box, a few strips at a time
        strip, x = top // STRIP_ROWS + lane // BOX, left + lane % BOX
        rounds = tl.cdiv(tl.minimum(height - top, BOX), STRIP_ROWS * (LANES // BOX))
    pixels += image * batch_stride
    down, across = tl.maximum(height // scale, 1), tl.maximum(width // scale, 1)
    count = (tl.minimum(scale, height) * tl.minimum(scale, width)).to(tl.float32)
    blocks, found = down.to(tl.int64) * across, tl.zeros([STRIP_ROWS, LANES], tl.int32)
    most = tl.zeros(found.shape, tl.float32)

    while rounds > 0:
        y, columns = strip[None, :] * scale + row, x[None, :]
        shown = (row < scale) & (y < height) & (columns < width)
        at = pixels + y * row_stride + columns * col_stride
        writes_block = (x % scale == 0) & (x // scale < across) & (strip < down) & (has_means > 0)
        block = strip.to(tl.int64) * across + x // scale
        brightness, first, c = tl.zeros([LANES], tl.float32), tl.zeros(found.shape, tl.float32), 0
        while c < channels:
            plane = image * channels + c
            values = values_at(at + c * channel_stride, shown, BFLOAT)
            first = tl.where(c == 0, values, first)
            differs = (values != first) & ((values == values) | (first == first))
            found |= tl.where(tl.abs(values) < LARGEST_VALUE, 0, HOLE) | tl.where(
                differs, COLOUR, 0
            )
            if has_findings * has_means > 0:
                own = pixels + c * channel_stride, height, width, row_stride, col_stride
                most = tl.maximum(most, _prominence(own, y, columns, shown, BFLOAT))
            if change_scale > 0:
                coarse = change, change_height, change_width, change_scale
                values += tl.where(shown, enlarged(coarse, plane, y, columns), 0.0)
            to = planar + (plane * height + y) * width + columns
            tl.store(to, values, shown & (has_planar > 0))
            if has_means > 0:
                total = tl.sum(values, 0)
                total += tl.gather(total, lane ^ 1, 0)
                if scale == 4:
                    total += tl.gather(total, lane ^ 2, 0)
                tl.store(means + plane * blocks + block, total / count, writes_block)
                brightness += total / count
            c += 1
        if knots > 0:
            variance = _variance_at(brightness / channels, curve + image * curve_stride, knots)
            tl.store(levels + image * blocks + block, tl.sqrt(variance), writes_block)
        strip += LANES // BOX
        rounds -= 1

    if has_findings > 0:
        whole = pixels, channels, height, width, channel_stride, row_stride, col_stride
        bits = tl.max(found & HOLE) | tl.max(found & COLOUR)
        bits |= FLAT * _has_flat_square(whole, top, left, BFLOAT)
        tallest = tl.max(most).to(tl.int32, bitcast=True) + ROUNDING_UP
        bits |= tallest >> DROPPED_BITS << FINDING_BITS
        tl.store(findings + tl.program_id(0), bits.to(tl.int16))


@triton.jit
def _box_shift(
    first: tl.tensor, shown: tl.tensor, channels: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """What a box adds to its pixels' phases, from the result at its `first` pixel."""
    total, c = tl.zeros(first.shape, tl.float32), 0
    while c < channels:
        total += tl.load(first + c * stride, shown, 0.0)
        c += 1
    part = total * DITHER_TURNS - tl.floor(total * DITHER_TURNS)
    return (
        tl.where((part >= 0) & (part < 1), part * DITHER_LEVELS, 0.0).to(tl.int32) << DITHER_SHIFT
    )


@triton.jit
def _dithered(
    result: tl.tensor, original: tl.tensor, phase: tl.tensor, FADES: tl.constexpr
) -> tl.tensor:
    level = (phase >> DITHER_SHIFT & (DITHER_LEVELS - 1)).to(tl.float32)
    spread, whole = (level + 0.5) * (1 / DITHER_LEVELS) - 0.5, tl.floor(result)
    if FADES:
        spread *= tl.maximum(1 - tl.abs(whole) * (1 / DITHER_FADE), 0.0)
    MOST: tl.constexpr = KEPT_CHANGE if FADES else KEPT_SHARE
    kept = tl.abs(result - original) <= tl.minimum(tl.abs(original) * KEPT_SHARE, MOST)
    return tl.where(kept, original, whole + tl.where(result - whole > spread + 0.5, 1.0, 0.0))


@jit_for_any_size()
def write_out_kernel(
    out: tl.tensor, channels: tl.int32, height: tl.int32, width: tl.int32, batch_stride: tl.int64,
    channel_stride: tl.int64, row_stride: tl.int64, col_stride: tl.int64, original: tl.tensor,
    original_batch: tl.int64, original_channel: tl.int64, original_row: tl.int64,
    original_col: tl.int64, result: tl.tensor, result_batch: tl.int64, result_channel: tl.int64,
    result_row: tl.int64, result_col: tl.int64, lowest: tl.int32, highest: tl.int32,
    phase: tl.int64, image_step: tl.int64, row_step: tl.int64, col_step: tl.int64,
    standalone: tl.int32, programs: tl.int32, BFLOAT: tl.constexpr,
) -> None:  # fmt: skip
    image, strip, x = strip_place(programs, width)
    top, x = strip[None, :] * STRIP_ROWS, x[None, :]
    y = top + tl.arange(0, STRIP_ROWS)[:, None]
    shown = y < height
    out += image * batch_stride + y * row_stride + x * col_stride
    original += image * original_batch + y * original_row + x * original_col
    result += image * result_batch
    phases = (phase + image * image_step + y * row_step + x * col_step).to(tl.int32)
    if standalone > 0:
        first = result + (top - top % DITHER_BOX) * result_row + (x - x % DITHER_BOX) * result_col
        phases += _box_shift(first, top < height, channels, result_channel)
    result += y * result_row + x * result_col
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
                values = _dithered(values, before, phases, kind == tl.uint8)
            low, high = lowest.to(tl.float32), highest.to(tl.float32)
            values = tl.where(values < low, low, tl.where(values > high, high, values))
        tl.store(out + c * channel_stride, values.to(kind), shown)
        c += 1
