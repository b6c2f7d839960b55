"""The three steps of `retouch.tone.restore_tone`, on contiguous RGB images."""

import triton
import triton.language as tl

from patchpca.kernels.coarse import enlarged
from patchpca.kernels.pixels import LANES, STRIP_ROWS, strip_place
from patchpca.kernels.sizes import jit_for_any_size
from patchpca.retouch import tone

CELL, NEIGHBOURS = tl.constexpr(tone.CELL), tl.constexpr(tone.NEIGHBOURS)
INPUTS, HIDDEN = tl.constexpr(tone.INPUTS), tl.constexpr(tone.HIDDEN)
STATISTICS = tl.constexpr(18)  # of a cell: six for each colour
PADDED = tl.constexpr(32)  # the width of every layer here
CELLS = tl.constexpr(32)  # for a program of the network


@triton.jit
def _limits(limits: tl.tensor, plane: tl.tensor) -> tl.tuple:
    return tl.load(limits + plane // 3 * 2), tl.load(limits + plane // 3 * 2 + 1)


@jit_for_any_size()
def cell_statistics_kernel(
    cells: tl.tensor, noisy: tl.tensor, denoised: tl.tensor, limits: tl.tensor, height: tl.int32,
    width: tl.int32, programs: tl.int32,
) -> None:  # fmt: skip
    tl.static_assert(CELL == STRIP_ROWS)
    down, across = tl.cdiv(height, CELL), tl.cdiv(width, CELL)
    plane, strip, x = strip_place(programs, across * CELL)
    # A last, partial cell is filled out with its edge.
    y = tl.minimum(strip[None, :] * CELL + tl.arange(0, CELL)[:, None], height - 1)
    at = (plane * height + y) * width + tl.minimum(x, width - 1)[None, :]
    before, after = tl.load(noisy + at), tl.load(denoised + at)
    low, high = _limits(limits, plane)
    removed = (before - after) / (high - low)
    parts = (
        (before == low).to(tl.float32),
        (before == high).to(tl.float32),
        removed * removed,
        removed * removed * removed,
        removed,
        (after - low) / (high - low),
    )
    count = down.to(tl.int64) * across
    cell = (tl.program_id(0) % programs).to(tl.int64) * (LANES // CELL) + tl.arange(
        0, LANES // CELL
    )
    cells += (plane // 3 * STATISTICS + plane % 3) * count + cell
    for i in tl.static_range(len(parts)):
        total = tl.sum(tl.reshape(tl.sum(parts[i], 0), [LANES // CELL, CELL]), 1)
        tl.store(cells + 3 * i * count, total / (CELL * CELL), cell < count)


@triton.jit
def _layer(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, IN: tl.constexpr, OUT: tl.constexpr
) -> tl.tensor:
    row, col = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    matrix = tl.load(weight + row * IN + col, (row < OUT) & (col < IN), 0.0)
    return tl.dot(matrix, x, input_precision="ieee") + tl.load(bias + row, row < OUT, 0.0)


@triton.jit
def _sum_of(rows: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(rows, values, 0.0), 0, keep_dims=True)


@triton.jit
def _neighbour(
    i: tl.tensor, y: tl.tensor, x: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tensor:
    above, beside = i // NEIGHBOURS, i % NEIGHBOURS.value
    row = tl.minimum(tl.maximum(y + above - NEIGHBOURS // 2, 0), down - 1)
    column = tl.minimum(tl.maximum(x + beside - NEIGHBOURS // 2, 0), across - 1)
    return row * across + column


@triton.jit
def _inputs(
    cells: tl.tensor, y: tl.tensor, x: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tuple:
    """The network's inputs, one to a row as in `tone_shift`, and the scale of its outputs."""
    n, count = tl.arange(0, PADDED)[:, None], down.to(tl.int64) * across
    is_own, is_share, is_distance = n < 6, (n >= 6) & (n < 12), (n >= 12) & (n < 18)
    is_third, is_coarse, is_sigma = (n >= 18) & (n < 21), n == 21, (n >= 22) & (n < 25)
    is_mean = (n >= 25) & (n < INPUTS)
    is_spare = (n >= INPUTS) & (n < INPUTS + 3)  # these hold each colour's part of the coarse noise
    colour = tl.where(n < 21, n, n - 1) % 3
    own_plane = tl.where(is_own, n, 15 + colour)
    own = tl.load(cells + own_plane * count + (y * across + x), is_own | is_distance | is_mean, 0.0)
    near_plane = tl.where(is_share, n - 6, tl.where(is_third, 9, 12) + colour)
    around, variance = tl.zeros([PADDED, CELLS], tl.float32), tl.zeros([PADDED, CELLS], tl.float32)
    for i in range(NEIGHBOURS * NEIGHBOURS):
        at = _neighbour(i, y, x, down, across)
        near = tl.load(cells + near_plane * count + at, is_share | is_third | is_spare, 0.0)
        around += tl.where(is_spare, near * near, near)
        variance += tl.load(cells + (6 + colour) * count + at, is_third | is_sigma, 0.0)
    around /= NEIGHBOURS * NEIGHBOURS

    sigma = tl.sqrt(variance / (NEIGHBOURS * NEIGHBOURS) + 1e-8)
    overall = _sum_of(is_sigma, sigma) / 3
    distance = tl.log(tl.maximum(tl.where(n < 15, own, 1 - own), 0.0) / overall + 0.1)
    h = tl.where(is_distance, tl.minimum(distance, 3.0) / 2, 3 * (own + around))
    h = tl.where(is_third, tl.minimum(tl.maximum(around / (sigma * sigma * sigma), -3.0), 3.0), h)
    h = tl.where(is_coarse, 4 * tl.sqrt(_sum_of(is_spare, around) / 3) / overall - 1, h)
    h = tl.where(is_sigma, sigma / overall - 1, tl.where(is_mean, 2 * own - 1, h))
    return h, overall * tl.minimum(30 * _sum_of(is_share, around), 1.0)


@triton.jit
def _is_clipped(
    cells: tl.tensor, y: tl.tensor, x: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tensor:
    """Whether any pixel lies at a limit in one of these cells or their neighbours."""
    n = tl.arange(0, 8)[:, None]
    cells += n * (down.to(tl.int64) * across)
    shares = tl.zeros([8, CELLS], tl.float32)
    for i in range(NEIGHBOURS * NEIGHBOURS):
        shares += tl.load(cells + _neighbour(i, y, x, down, across), n < 6, 0.0)
    return tl.max(shares) > 0


@jit_for_any_size()
def tone_shift_kernel(
    shift: tl.tensor, cells: tl.tensor, down: tl.int32, across: tl.int32, programs: tl.int32,
    first: tl.tensor, first_bias: tl.tensor, second: tl.tensor, second_bias: tl.tensor,
    last: tl.tensor, last_bias: tl.tensor,
) -> None:  # fmt: skip
    image, count = (tl.program_id(0) // programs).to(tl.int64), down * across
    cell = tl.program_id(0) % programs * CELLS + tl.arange(0, CELLS)[None, :]
    y, x = tl.minimum(cell // across, down - 1), cell % across
    cells += image * STATISTICS * count
    h = tl.zeros([PADDED, CELLS], tl.float32)
    if _is_clipped(cells, y, x, down, across):
        h, scale = _inputs(cells, y, x, down, across)
        h = tl.maximum(_layer(h, first, first_bias, INPUTS, HIDDEN), 0.0)
        h = tl.maximum(_layer(h, second, second_bias, HIDDEN, HIDDEN), 0.0)
        h = _layer(h, last, last_bias, HIDDEN, 3) * scale
    n = tl.arange(0, PADDED)[:, None]
    tl.store(shift + (image * 3 + n) * count + cell, h, (n < 3) & (cell < count))


@jit_for_any_size()
def shifted_kernel(
    denoised: tl.tensor, shift: tl.tensor, limits: tl.tensor, height: tl.int32, width: tl.int32,
    programs: tl.int32,
) -> None:  # fmt: skip
    plane, strip, x = strip_place(programs, width)
    y, x = strip[None, :] * STRIP_ROWS + tl.arange(0, STRIP_ROWS)[:, None], x[None, :]
    coarse = shift, tl.cdiv(height, CELL), tl.cdiv(width, CELL), tl.full([], CELL, tl.int32)
    change, at = enlarged(coarse, plane, y, x), denoised + (plane * height + y) * width + x
    moves = (y < height) & (change != 0)
    low, high = _limits(limits, plane)
    before = tl.load(at, moves, 0.0)
    moved = tl.maximum(before + change * (high - low), tl.minimum(before, low))
    tl.store(at, tl.minimum(moved, tl.maximum(before, high)), moves)
