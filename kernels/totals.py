"""`retouch.totals.constrain`, after the first three kernels of the regions."""

import triton
import triton.language as tl

from patchpca.kernels.cell_sums import (
    around,
    block_of,
    inside,
    of_cells,
    pixels_at,
    pixels_of,
    store_sums,
)
from patchpca.kernels.regions import REGION, decided
from patchpca.kernels.sizes import jit_for_any_size
from patchpca.retouch import totals

AROUND = tl.constexpr(totals.AROUND)
MOST_SPILLS, SPOTS_GROUND = tl.constexpr(totals.MOST_SPILLS), tl.constexpr(totals.SPOTS_GROUND)
QUANTITIES = tl.constexpr(6)  # that are summed for each cell


@triton.jit
def _clamped(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def _changes(x: tl.tensor, held: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """What each pixel has lost, and how far it may go up and down."""
    lost = tl.where(tl.abs(x - held) < float("inf"), x - held, 0.0)
    up, down = tl.where(held < high, high - held, 0.0), tl.where(held > low, held - low, 0.0)
    return lost, tl.minimum(tl.abs(lost), up), tl.minimum(tl.abs(lost), down)


@jit_for_any_size()
def hold_kernel(
    result: tl.tensor, result_n: tl.int64, result_c: tl.int64, result_y: tl.int64,
    result_x: tl.int64, x: tl.tensor, channels: tl.int32, height: tl.int32, width: tl.int32,
    x_n: tl.int64, x_c: tl.int64, x_y: tl.int64, x_x: tl.int64, low: tl.float32, high: tl.float32,
    cells: tl.tensor, classes: tl.tensor, fraying: tl.tensor,
) -> None:  # fmt: skip
    place = block_of(height, width)
    at = pixels_at((result, channels, result_n, result_c, result_y, result_x), place)
    before = tl.load(at, inside(place), 0.0)
    own = pixels_of((x, channels, x_n, x_c, x_y, x_x), place)
    kind = decided(classes, fraying, place)
    held = tl.where(kind == REGION, own, _clamped(before, low, high))
    tl.store(at, held, inside(place) & (held != before))
    lost, up, down = _changes(own, held, low, high)
    ground = (kind == REGION).to(tl.float32)
    others = (own == own).to(tl.float32) - ground
    spill = tl.where(kind > 0, before - held, 0.0)
    store_sums(cells, (spill, lost, ground, others, up, down), height, width)


@jit_for_any_size()
def give_back_kernel(
    result: tl.tensor, result_n: tl.int64, result_c: tl.int64, result_y: tl.int64,
    result_x: tl.int64, x: tl.tensor, channels: tl.int32, height: tl.int32, width: tl.int32,
    x_n: tl.int64, x_c: tl.int64, x_y: tl.int64, x_x: tl.int64, low: tl.float32, high: tl.float32,
    cells: tl.tensor,
) -> None:  # fmt: skip
    place = block_of(height, width)
    sums: tl.tuple = ()
    for quantity in tl.static_range(QUANTITIES):
        sums += (around(cells, quantity, QUANTITIES, place, AROUND),)
    spill, lost, ground, others, room_up, room_down = sums
    bound = spill * MOST_SPILLS
    bounded = _clamped(lost, tl.minimum(bound, 0.0), tl.maximum(bound, 0.0))
    owed = tl.where(ground > 0, tl.where(ground > others * SPOTS_GROUND, lost, bounded), spill)
    room = tl.where(owed > 0, room_up, room_down)
    shares = of_cells(_clamped(owed / tl.where(room > 0, room, float("inf")), -1.0, 1.0))
    if tl.max(tl.abs(shares)) > 0:
        at = pixels_at((result, channels, result_n, result_c, result_y, result_x), place)
        held = tl.load(at, inside(place), 0.0)
        own = pixels_of((x, channels, x_n, x_c, x_y, x_x), place)
        _, up, down = _changes(own, held, low, high)
        given = shares * tl.where(shares > 0, up, down)
        tl.store(at, _clamped(held + given, low, high), given != 0)
