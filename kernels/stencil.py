"""The stencil in float32 multiply-adds, blocked in registers.

A lane owns ROWS pixels of one column in OUTPUTS channels. Triton cannot slice a tensor, so the
rows are tuples of 1-D tensors, which the compiler keeps in separate registers.
"""

import triton.language as tl

from patchpca.kernels.sizes import jit_for_any_size
from patchpca.kernels.source import source_offset


@jit_for_any_size()
def stencil_kernel(
    out: tl.tensor, x: tl.tensor, rows: tl.tensor, cols: tl.tensor, taps: tl.tensor,
    bias: tl.tensor, height: tl.int32, width: tl.int32, batch_stride: tl.int64,
    channel_stride: tl.int64, row_stride: tl.int64, col_stride: tl.int64, out_height: tl.int32,
    out_width: tl.int32, taps_stride: tl.int64, bias_stride: tl.int64, blocks: tl.int32,
    CHANNELS: tl.constexpr, SIDE: tl.constexpr, CHUNK: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    GROUPS: tl.constexpr = CHANNELS // OUTPUTS
    first_channel = tl.program_id(0) % GROUPS * OUTPUTS
    block = tl.program_id(0) // GROUPS % blocks
    image = (tl.program_id(0) // GROUPS // blocks).to(tl.int64)
    # Lanes run along the rows and on into the next band, so narrow images waste none.
    lane = block.to(tl.int64) * LANES + tl.arange(0, LANES)
    top, left = (lane // out_width).to(tl.int32) * ROWS, (lane % out_width).to(tl.int32)
    x += image * batch_stride
    taps += image * taps_stride + first_channel * (CHANNELS * SIDE * SIDE)

    sums: tl.tuple = ()
    for _ in tl.static_range(OUTPUTS * ROWS):
        sums += (tl.zeros([LANES], tl.float32),)
    for first_tap in range(0, SIDE, CHUNK):
        starts: tl.tuple = ()
        for r in tl.static_range(ROWS + CHUNK - 1):
            starts += (
                source_offset(
                    rows, top + (first_tap + r), out_height + SIDE - 1, height, row_stride
                ),
            )
        for step in range(CHANNELS * SIDE):
            channel, dx = step // SIDE, step % SIDE
            col = source_offset(cols, left + dx, out_width + SIDE - 1, width, col_stride)
            column = x + (tl.cast(channel, tl.int64) * channel_stride + col)
            run: tl.tuple = ()
            for r in tl.static_range(ROWS + CHUNK - 1):
                run += (tl.load(column + starts[r], (starts[r] >= 0) & (col >= 0), other=0.0),)
            tap_column = taps + ((channel * SIDE + first_tap) * SIDE + dx)
            for dy in tl.static_range(CHUNK):
                updated: tl.tuple = ()
                for o in tl.static_range(OUTPUTS):
                    tap_at = tap_column + (o * CHANNELS * SIDE + dy) * SIDE
                    if SIDE % CHUNK == 0:
                        tap = tl.load(tap_at)
                    else:
                        tap = tl.load(tap_at, first_tap + dy < SIDE, other=0.0)
                    for r in tl.static_range(ROWS):
                        updated += (sums[o * ROWS + r] + tap * run[r + dy],)
                sums = updated

    for o in tl.static_range(OUTPUTS):
        offset = tl.load(bias + image * bias_stride + first_channel + o)
        first_row = (image * CHANNELS + first_channel + o) * out_height + top
        for r in tl.static_range(ROWS):
            tl.store(
                out + (first_row + r) * out_width + left,
                sums[o * ROWS + r] + offset,
                top + r < out_height,
            )
