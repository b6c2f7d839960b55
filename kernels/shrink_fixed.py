"""The paper's gain with a dense basis, which is padded to D numbers by M components.

Triton cannot slice or shift a tensor, so each program passes a row of patches from one stage to the
next through a work area in memory. It is small enough to stay in the cache.
"""

import triton
import triton.language as tl

from patchpca.kernels.band import overlap_add, read_row, write_row
from patchpca.kernels.sizes import jit_for_any_size
from patchpca.kernels.split_basis import STEP, by_steps, product
from patchpca.kernels.tiles import INTERPRETED, locate_tile, patch_sigma, reciprocal

SMALLEST_VARIANCE = tl.constexpr(2.0**-126)

# The interpreter takes any `tl.condition` for true.
_condition = (lambda test, disable_licm: test) if INTERPRETED else tl.condition


@triton.jit
def _shrink(
    coefficients: tl.tensor, eigenvalues: tl.tensor, sigma: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Apply λ/(λ+σ²), which is 1 at σ = 0, and 0 for a patch that does not exist."""
    variance = tl.where(sigma * sigma < SMALLEST_VARIANCE, SMALLEST_VARIANCE, sigma * sigma)
    variance = tl.where((sigma == 0) | ~exists, float("inf"), variance)[:, None]
    least = (sigma == 0).to(tl.float32)[:, None]
    return coefficients * (eigenvalues * reciprocal(eigenvalues + variance) + least)


@jit_for_any_size("work", "analysis", "synthesis", "vectors")
def shrink_fixed_kernel(
    out: tl.tensor, x: tl.tensor, rows: tl.tensor, cols: tl.tensor, sigmas: tl.tensor,
    batch_stride: tl.int64, channel_stride: tl.int64, row_stride: tl.int64, col_stride: tl.int64,
    sigma_batch_stride: tl.int64, sigma_row_stride: tl.int64, sigma_col_stride: tl.int64,
    row_count: tl.int32, col_count: tl.int32, height: tl.int32, width: tl.int32, top: tl.int32,
    left: tl.int32, out_height: tl.int32, out_width: tl.int32, down: tl.int32, across: tl.int32,
    tile_rows: tl.int32, first_tile: tl.int32, d: tl.int32, m: tl.int32, band_size: tl.int32,
    bands: tl.tensor, work: tl.tensor, analysis: tl.tensor, synthesis: tl.tensor,
    vectors: tl.tensor, CHANNELS: tl.constexpr, PATCH: tl.constexpr, STRIDE: tl.constexpr,
    PATCHES: tl.constexpr, D: tl.constexpr, M: tl.constexpr, BLOCK: tl.constexpr,
    SPARE: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    NUMBERS: tl.constexpr = CHANNELS * PATCH * PATCH
    PITCH: tl.constexpr = triton.next_power_of_2(D)  # makes addresses cheaper
    source = rows, cols, row_count, col_count, height, width, row_stride, col_stride
    noise = sigmas, sigma_batch_stride, sigma_row_stride, sigma_col_stride
    crop = top, left, out_height, out_width
    image, row, start, end, origin = locate_tile(
        first_tile + tl.program_id(0), (down, across, tile_rows), crop, PATCH, STRIDE, PATCHES
    )
    x += image * batch_stride
    out += image * CHANNELS * out_height * out_width
    denoised = work + tl.program_id(0) * (PATCHES * (PITCH + M))
    shrunk = denoised + PATCHES * PITCH
    band = bands + tl.program_id(0) * (2 * band_size)

    patch = tl.arange(0, PATCHES)
    first_row, unread = row, row * STRIDE
    first_y = tl.maximum(start * STRIDE, top)
    # Moving addresses out of this loop would keep them all in registers, and some would spill.
    while _condition(row < end, disable_licm=True):
        sums = band + band_size
        if row * STRIDE + PATCH <= row_count:
            while unread < row * STRIDE + PATCH:
                read_row(
                    band + (unread - row * STRIDE) * CHANNELS, x, channel_stride, source, unread,
                    origin * STRIDE, CHANNELS, PATCH, (PATCHES - 1) * STRIDE + PATCH,
                )  # fmt: skip
                unread += 1
            tl.debug_barrier()

            patches = band + patch * (STRIDE * PATCH * CHANNELS)
            for first in tl.static_range(0, max(M - SPARE, 1), BLOCK):
                blocks = product(
                    patches, vectors, analysis, d, first, M, D, NUMBERS, BLOCK, SPARE, AT_ONCE
                )
                sigma, exists = patch_sigma(
                    noise, source, image, row, origin + patch, PATCH, STRIDE
                )
                for i in tl.static_range(len(blocks)):
                    j = first + i * BLOCK + tl.arange(0, blocks[i].shape[1])[None, :]
                    kept = _shrink(blocks[i], tl.load(vectors + D + j), sigma, exists)
                    if first + (i + 1) * BLOCK >= M:  # the mean's coefficient is 1
                        kept = tl.where(j == M - 1, exists.to(tl.float32)[:, None], kept)
                    tl.store(shrunk + by_steps(patch[:, None], j, PATCHES), kept)
            tl.debug_barrier()

            for first in tl.static_range(0, max(D - SPARE, 1), BLOCK):
                blocks = product(
                    shrunk + patch * STEP, None, synthesis, m, first, D, M, M, BLOCK, SPARE, AT_ONCE
                )
                for i in tl.static_range(len(blocks)):
                    place = first + i * BLOCK + tl.arange(0, blocks[i].shape[1])[None, :]
                    tl.store(denoised + (patch.to(tl.int64)[:, None] * PITCH + place), blocks[i])
            tl.debug_barrier()
            overlap_add(sums, denoised, row > first_row, CHANNELS, PATCH, STRIDE, PATCHES, PITCH)
            tl.debug_barrier()

        for phase in range(STRIDE):
            y = row * STRIDE + phase
            if y >= first_y and y < top + out_height:
                write_row(
                    out, sums + phase * CHANNELS, source, crop, y, origin, CHANNELS, PATCH,
                    STRIDE, PATCHES,
                )  # fmt: skip
        band += STRIDE * CHANNELS
        row += 1
