"""The separable rule, with its fused reads and writes. A program marches down a tile.

With up to three channels, everything that a step hands on stays in registers, and the weights stay
in shared memory. With more, the program loops over the channels and keeps them in a work area.

Addresses are worked out where they are used, and `disable_licm` keeps the compiler from moving that
out of the loops. There are too few registers to hold them.
"""

import triton
import triton.language as tl

from patchpca.kernels.cells import (
    CELL,
    HALF,
    patch_sigmas,
    read_cells,
    source_rows,
    squared_levels,
    write_cells,
)
from patchpca.kernels.separable_rule import (
    FEATURES,
    add_energies,
    analyse,
    analysis_weights,
    hidden_features,
    layer_weights,
    sigma_factors,
    synthesis_weights,
    synthesise,
)
from patchpca.kernels.sizes import jit_for_any_size

MOST_IN_REGISTERS = tl.constexpr(3)  # channels
# A channel's work area, in rows of cells: two of pixels, one unfinished result, and two groups.
UNFINISHED, GROUPS, WORK_ROWS = (tl.constexpr(rows) for rows in (2, 3, 7))


@triton.jit
def _row_of(colours: tl.tuple, c: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    matrices, image, stride = colours
    return matrices + image.to(tl.int64) * stride + c * CHANNELS


@triton.jit
def _combined(
    factors: tl.tensor, parts: tl.tuple, STEP: tl.constexpr, FIRST: tl.constexpr
) -> tl.tensor:
    """Σ factors[i] · parts[FIRST + i · STEP]."""
    total = tl.load(factors) * parts[FIRST]
    for i in tl.static_range(1, len(parts) // STEP):
        total += tl.load(factors + i) * parts[FIRST + i * STEP]
    return total


@triton.jit
def _march_in_registers(
    reading: tl.tuple, weights: tl.tuple, noise: tl.tuple, target: tl.tuple, kept: tl.tensor,
    start: tl.tensor, steps: tl.tensor, CHANNELS: tl.constexpr, PATCHES: tl.constexpr,
) -> None:  # fmt: skip
    source, coarse, levels, rows, row_count = reading
    mix, unmix, rule, layers = weights
    forward: tl.tuple = ()
    backward: tl.tuple = ()
    for group in tl.static_range(2 * CHANNELS):
        forward += (analysis_weights(rule, group),)
        backward += (synthesis_weights(rule, group, CHANNELS),)

    y = source_rows(rows, row_count, start - 1)
    upper = read_cells(source, coarse, y, 0, CHANNELS)
    upper_squares, unfinished = squared_levels(levels, y, source[3]), upper
    for step in tl.range(steps, disable_licm=True):
        row = start - 1 + step
        # This skips rows below the image. It also keeps Triton 3.6 from giving each product its own
        # tensor memory for the whole loop, which is more than sm_100 has.
        if (row + 1) * CELL < row_count:
            y = source_rows(rows, row_count, row + 1)
            lower = read_cells(source, coarse, y, 0, CHANNELS)
            squares = squared_levels(levels, y, source[3])
            inverse_sigma, finite = sigma_factors(patch_sigmas(noise, row, upper_squares + squares))

            coefficients: tl.tuple = ()
            pooled = tl.zeros([PATCHES, FEATURES], tl.float32)
            for c in tl.static_range(CHANNELS):
                above = _combined(_row_of(mix, c, CHANNELS), upper, 1, 0)
                below = _combined(_row_of(mix, c, CHANNELS), lower, 1, 0)
                for odd in tl.static_range(2):
                    folded = above - below if odd else above + below
                    found = analyse(folded, row, forward[2 * c + odd][0], odd == 0)
                    pooled = add_energies(pooled, found, forward[2 * c + odd][1], inverse_sigma)
                    coefficients += (found,)
            features = hidden_features(pooled, layers, finite)
            removed: tl.tuple = ()
            for group in tl.static_range(2 * CHANNELS):
                removed += (
                    synthesise(coefficients[group], row, backward[group], inverse_sigma, features),
                )

            finished: tl.tuple = ()
            begun: tl.tuple = ()
            for c in tl.static_range(CHANNELS):
                sums = _combined(_row_of(unmix, c, CHANNELS), removed, 2, 0)
                differences = _combined(_row_of(unmix, c, CHANNELS), removed, 2, 1)
                finished += (unfinished[c] - (sums + differences),)
                begun += (kept * lower[c] - (sums - differences),)
            write_cells(target, row, 0, finished)
            upper, upper_squares, unfinished = lower, squares, begun


@triton.jit
def _combined_pair(
    factors: tl.tensor, first: tl.tensor, second: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    """Two rows of cells in the work area, each summed over the channels with these factors."""
    WORK: tl.constexpr = WORK_ROWS * first.numel
    one, other = tl.zeros(first.shape, tl.float32), tl.zeros(first.shape, tl.float32)
    for c in range(CHANNELS):
        factor = tl.load(factors + c)
        one += factor * tl.load(first + c * WORK)
        other += factor * tl.load(second + c * WORK)
    return one, other


@triton.jit
def _march_in_memory(
    reading: tl.tuple, weights: tl.tuple, noise: tl.tuple, target: tl.tuple, kept: tl.tensor,
    start: tl.tensor, steps: tl.tensor, work: tl.tensor, CHANNELS: tl.constexpr,
    PATCHES: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = PATCHES * CELL
    ROW: tl.constexpr = CELL * WIDTH
    WORK: tl.constexpr = WORK_ROWS * ROW
    work += tl.program_id(0).to(tl.int64) * (CHANNELS * WORK)
    source, coarse, levels, rows, row_count = reading
    mix, unmix, rule, layers = weights
    cells = work + tl.arange(0, CELL)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    patches = tl.arange(0, PATCHES)[:, None] * HALF + tl.arange(0, HALF)[None, :]
    patches = work + GROUPS * ROW + patches
    upper_squares = tl.zeros([WIDTH], tl.float32)
    for step in tl.range(-1, steps, disable_licm=True):
        row = start - 1 + step
        upper, lower = cells + (row & 1) * ROW, cells + (~row & 1) * ROW
        y = source_rows(rows, row_count, row + 1)
        for c in range(CHANNELS):
            tl.store(lower + c * WORK, read_cells(source, coarse, y, c, 1)[0])
        squares = squared_levels(levels, y, source[3])
        tl.debug_barrier()
        if step >= 0:
            inverse_sigma, finite = sigma_factors(patch_sigmas(noise, row, upper_squares + squares))
            pooled = tl.zeros([PATCHES, FEATURES], tl.float32)
            for c in tl.range(CHANNELS, disable_licm=True):
                above, below = _combined_pair(_row_of(mix, c, CHANNELS), upper, lower, CHANNELS)
                for odd in tl.static_range(2):
                    atoms, pooling = analysis_weights(rule, 2 * c + odd)
                    found = analyse(above + (1 - 2 * odd) * below, row, atoms, odd == 0)
                    pooled = add_energies(pooled, found, pooling, inverse_sigma)
                    tl.store(patches + c * WORK + odd * 2 * ROW, found)
            features = hidden_features(pooled, layers, finite)
            tl.debug_barrier()
            for group in tl.range(2 * CHANNELS, disable_licm=True):
                at = group // 2 * WORK + group % 2 * 2 * ROW
                backward = synthesis_weights(rule, group, CHANNELS)
                removed = synthesise(tl.load(patches + at), row, backward, inverse_sigma, features)
                tl.debug_barrier()
                tl.store(cells + GROUPS * ROW + at, removed)
            tl.debug_barrier()
            for c in tl.range(CHANNELS, disable_licm=True):
                groups, unfinished = cells + GROUPS * ROW, cells + UNFINISHED * ROW + c * WORK
                sums, differences = _combined_pair(
                    _row_of(unmix, c, CHANNELS), groups, groups + 2 * ROW, CHANNELS
                )
                finished = tl.load(unfinished, step > 0, 0.0) - (sums + differences)
                write_cells(target, row, c, (finished,))
                tl.debug_barrier()
                tl.store(unfinished, kept * tl.load(lower + c * WORK) - (sums - differences))
            tl.debug_barrier()
        upper_squares = squares


@jit_for_any_size()
def shrink_separable_kernel(
    out: tl.tensor, x: tl.tensor, rows: tl.tensor, cols: tl.tensor, sigmas: tl.tensor,
    batch_stride: tl.int64, channel_stride: tl.int64, row_stride: tl.int64, col_stride: tl.int64,
    sigma_batch_stride: tl.int64, sigma_row_stride: tl.int64, sigma_col_stride: tl.int64,
    row_count: tl.int32, col_count: tl.int32, height: tl.int32, width: tl.int32, top: tl.int32,
    left: tl.int32, out_height: tl.int32, out_width: tl.int32, down: tl.int32, across: tl.int32,
    tile_rows: tl.int32, steps: tl.int32, first_tile: tl.int32, work: tl.tensor,
    mix: tl.tensor, unmix: tl.tensor, analysis: tl.tensor, synthesis: tl.tensor,
    profile: tl.tensor, pool: tl.tensor, hidden: tl.tensor, hidden_bias: tl.tensor,
    head: tl.tensor, head_bias: tl.tensor, mix_stride: tl.int32, unmix_stride: tl.int32,
    profile_stride: tl.int32, hidden_bias_stride: tl.int32,
    change: tl.tensor, change_height: tl.int32, change_width: tl.int32, change_scale: tl.int32,
    levels: tl.tensor, levels_stride: tl.int64, levels_height: tl.int32, levels_width: tl.int32,
    levels_shift: tl.int32, noisy: tl.tensor, feedback: tl.tensor, has_feedback: tl.int32,
    change_only: tl.int32, CHANNELS: tl.constexpr, PATCHES: tl.constexpr,
) -> None:  # fmt: skip
    """A part of the fusion that is absent has sizes of zero, so that one kernel serves all."""
    tile = first_tile + tl.program_id(0)
    image = tile // across // down
    start = top // CELL + tile // across % down * tile_rows
    origin = left // CELL - 1 + tile % across * (PATCHES - 2)

    columns = tl.load(
        cols + tl.minimum(origin * CELL + tl.arange(0, PATCHES * CELL)[None, :], col_count - 1)
    )
    strides = batch_stride, channel_stride, row_stride, col_stride
    reading = (
        (x, image, CHANNELS, columns, height, width, strides),
        (change, change_height, change_width, change_scale),
        (levels, image, levels_stride, levels_height, levels_width, levels_shift),
        rows,
        row_count,
    )
    profile += image.to(tl.int64) * profile_stride
    hidden_bias += image.to(tl.int64) * hidden_bias_stride
    weights = (
        (mix, image, mix_stride),
        (unmix, image, unmix_stride),
        (analysis, synthesis, profile, pool, head, head_bias),
        (layer_weights(hidden, hidden_bias, 0), layer_weights(hidden, hidden_bias, 1)),
    )
    sigma_strides = sigma_batch_stride, sigma_row_stride, sigma_col_stride
    noise = sigmas, image, sigma_strides, origin, row_count, col_count, levels_height
    crop = top, left, out_height, out_width
    target = out, noisy, feedback, has_feedback, image, CHANNELS, origin, start, crop
    kept = tl.where(change_only > 0, 0.0, 1.0)  # how much of the image is in the result
    if CHANNELS <= MOST_IN_REGISTERS:
        _march_in_registers(reading, weights, noise, target, kept, start, steps, CHANNELS, PATCHES)
    else:
        _march_in_memory(
            reading, weights, noise, target, kept, start, steps, work, CHANNELS, PATCHES
        )
