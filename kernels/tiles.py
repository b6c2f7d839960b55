"""What both shrink kernels share.

A program marches a row of PATCHES patches down a tile. Positions are counted in cells of
STRIDE × STRIDE extended pixels, and patch (i, j) starts at cell (i, j).
"""

import triton
import triton.language as tl

from patchpca.kernels.source import source_offset

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # which cannot run inline PTX


@triton.jit
def locate_tile(
    index: tl.tensor,
    tiling: tl.tuple,
    crop: tl.tuple,
    PATCH: tl.constexpr,
    STRIDE: tl.constexpr,
    PATCHES: tl.constexpr,
) -> tl.tuple:
    """A tile's image, first patch row, range of cell rows, and first patch column."""
    REACH: tl.constexpr = (PATCH - 1) // STRIDE
    down, across, tile_rows = tiling
    top, left, height, _ = crop
    start = top // STRIDE + index // across % down * tile_rows
    end = tl.minimum(start + tile_rows, (top + height + STRIDE - 1) // STRIDE)
    origin = left // STRIDE + index % across * (PATCHES - REACH) - REACH
    return (
        (index // across // down).to(tl.int64),
        tl.maximum(start - REACH, 0),
        start,
        end,
        origin,
    )


@triton.jit
def pixel_offsets(source: tl.tuple, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """Offsets of extended pixels within a channel, and whether they show the image."""
    rows, cols, row_count, col_count, height, width, row_stride, col_stride = source
    row = source_offset(rows, y, row_count, height, row_stride)
    col = source_offset(cols, x, col_count, width, col_stride)
    return row + col, (row >= 0) & (col >= 0)


@triton.jit
def patch_sigma(
    noise: tl.tuple,
    source: tl.tuple,
    image: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    PATCH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """Each patch's σ, and whether the patch exists."""
    sigma, batch_stride, row_stride, col_stride = noise
    exists = (row * STRIDE + PATCH <= source[2]) & (col >= 0) & (col * STRIDE + PATCH <= source[3])
    at = image * batch_stride + row.to(tl.int64) * row_stride + col.to(tl.int64) * col_stride
    return tl.abs(tl.load(sigma + at, exists, other=1.0)), exists


@triton.jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to tf32. Left alone, the tensor cores would cut the low bits off."""
    # A NaN is set apart, since the carry from its low bits could turn it into zero.
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True) + 0x1000, 0x7FFFFFFF)
    return (bits & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1/x in one instruction, where a division takes several."""
    if INTERPRETED:
        return 1 / x
    return tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
    )
