"""`noise.blocks.statistics` as one kernel. A program takes a block, in all of its channels."""

import math

import triton
import triton.language as tl

from patchpca.kernels.sizes import jit_for_any_size
from patchpca.noise import blocks as plain
from patchpca.support import precision

BLOCK, CELL = tl.constexpr(plain.BLOCK), tl.constexpr(plain.CELL)
PIXELS, CELLS = tl.constexpr(plain.BLOCK**2), tl.constexpr(plain.BLOCK // plain.CELL)
GROUPS = tl.constexpr(plain.BLOCK**2 // 4)  # of 2×2 coefficients
BANDS, RINGS = tl.constexpr(plain.BANDS), tl.constexpr(plain.SPECTRAL - plain.BANDS)
SPECTRAL, LOCAL, SHAPES = (tl.constexpr(n) for n in (plain.SPECTRAL, plain.LOCAL, plain.SHAPES))
CELL_RANKS = tl.constexpr(plain.CELL_RANKS)
FLOOR, CELL_FLOOR = tl.constexpr(plain.FLOOR), tl.constexpr(plain.CELL_FLOOR)
CONSTANT_CELL = tl.constexpr(math.log(2 * plain.CELL_FLOOR))
LARGEST_VALUE = tl.constexpr(precision.LARGEST_VALUE)


@triton.jit
def _places() -> tl.tuple:
    return tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]


@triton.jit
def _squared_transform(x: tl.tensor, side: tl.tensor) -> tl.tensor:
    down, across = _places()
    columns = tl.dot(tl.load(side + down * BLOCK + across), x, input_precision="ieee")
    coefficients = tl.dot(columns, tl.load(side + across * BLOCK + down), input_precision="ieee")
    return coefficients * coefficients


@triton.jit
def _sums_of_squares(x: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """The sum of each square of SIDE × SIDE numbers of a block, as one row."""
    COUNT: tl.constexpr = BLOCK // SIDE
    return tl.reshape(
        tl.sum(tl.sum(tl.reshape(x, [COUNT, SIDE, COUNT, SIDE]), 3), 1), [COUNT * COUNT]
    )


@triton.jit
def _store_spectral(to: tl.tensor, axis: tl.tensor, matrices: tl.tuple, unit: tl.tensor) -> None:
    whole, bands, rings = matrices
    squares = _squared_transform(axis, whole)
    down, across = _places()
    band, ring, group = tl.arange(0, BLOCK), tl.arange(0, RINGS), tl.arange(0, GROUPS)
    at = tl.arange(0, PIXELS)[:, None] * (BANDS + GROUPS) + band[None, :]
    shares = tl.load(bands + at, band[None, :] < BANDS, 0.0)
    energies = tl.sum(tl.reshape(squares, [PIXELS])[:, None] * shares, 0)
    tl.store(to + band, tl.log(energies + FLOOR) + unit, band < BANDS)
    groups = _sums_of_squares(tl.where(down + across > 0, squares, 0.0), 2)
    groups = tl.log(groups / tl.where(group > 0, 4.0, 3.0) + FLOOR)
    typical = tl.sum(groups[:, None] * tl.load(rings + group[:, None] * RINGS + ring[None, :]), 0)
    tl.store(to + BANDS + ring, typical + unit)


@triton.jit
def _store_local(
    to: tl.tensor, cells: tl.tensor, cellwise: tl.tensor, unit: tl.tensor
) -> tl.tensor:
    """Returns the level."""
    squares = _squared_transform(cells, cellwise)
    down, across = _places()
    order = down % CELL + across % CELL
    fine = _sums_of_squares(tl.where(order > 1, squares, 0.0), CELL) / (CELL * CELL - 3)
    slopes = _sums_of_squares(tl.where(order == 1, squares, 0.0), CELL) / 2
    tl.store(to + (LOCAL - 1), tl.sum(tl.log(slopes + FLOOR)) / (CELLS * CELLS) + unit)
    before = (fine[None, :] < fine[:, None]) | ((fine[None, :] == fine[:, None]) & (across < down))
    rank, logs = tl.sum(before.to(tl.int32), 1), tl.log(fine + CELL_FLOOR)
    ranked: tl.tuple = ()
    for i in tl.static_range(LOCAL - 1):
        ranked += (tl.sum(tl.where(rank == CELL_RANKS[i], logs, 0.0)),)
        tl.store(to + i, ranked[i] + unit)
    middle = ranked[(LOCAL - 1) // 2]
    return tl.where(middle > CONSTANT_CELL, middle, ranked[LOCAL - 2]) + unit


@triton.jit
def _skew_and_kurtosis(axis: tl.tensor) -> tl.tuple:
    cells = tl.reshape(axis, [CELLS, CELL, CELLS, CELL])
    totals = tl.sum(tl.sum(cells, 3, keep_dims=True), 1, keep_dims=True)
    residual = tl.reshape(cells - totals / (CELL * CELL), [PIXELS])
    squares = residual * residual
    variance = tl.sum(squares) / PIXELS + FLOOR
    skew = tl.sum(squares * residual) / PIXELS / (variance * tl.sqrt(variance))
    asinh = tl.log(tl.abs(skew) + tl.sqrt(skew * skew + 1))
    kurtosis = tl.sum(squares * squares) / PIXELS / (variance * variance)
    return tl.where(skew < 0, -asinh, asinh), tl.log(kurtosis / 3 + 0.1)


@jit_for_any_size()
def block_statistics_kernel(
    spectral: tl.tensor, local: tl.tensor, level: tl.tensor, shapes: tl.tensor, values: tl.tensor,
    blocks: tl.tensor, colours: tl.tensor, whole: tl.tensor, cellwise: tl.tensor, bands: tl.tensor,
    rings: tl.tensor, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    down, across = _places()
    blocks += block * (CHANNELS * PIXELS)
    at, corner = down * BLOCK + across, down // CELL * CELL * BLOCK + across // CELL * CELL
    pixels: tl.tuple = ()
    lows: tl.tuple = ()
    ranges: tl.tuple = ()
    low, high, widest, holes = float("inf"), float("-inf"), 0.0, 0
    for c in tl.static_range(CHANNELS):
        x = tl.load(blocks + c * PIXELS + at)
        is_known = tl.abs(x) < LARGEST_VALUE
        holes += tl.sum(tl.where(is_known, 0, 1))
        x = tl.where(is_known, x, 0.0)
        least, most = tl.min(x), tl.max(x)
        pixels += (x,)
        lows += (least,)
        ranges += (most - least,)
        low, high = tl.minimum(low, least), tl.maximum(high, most)
        widest = tl.maximum(widest, most - least)
    # Added to every result, so that a block that is constant or has a hole gets only NaN.
    spoilt = tl.where((widest > 0) & (holes == 0), 0.0, float("nan"))
    widest = tl.where(widest > 0, widest, 1.0)

    values += block * (CHANNELS + 2)
    centred: tl.tuple = ()
    like_neighbour, lowest, highest = 0, 0, 0
    for c in tl.static_range(CHANNELS):
        varies, place = ranges[c] > 0, block * CHANNELS + c
        unit = tl.where(varies, ranges[c], widest)
        own = (pixels[c] - lows[c]) / unit
        mean = tl.sum(own) / PIXELS
        centred += ((own - mean) * (ranges[c] / widest),)
        tl.store(values + c, lows[c] + mean * ranges[c] + spoilt)
        cells = tl.where(holes == 0, pixels[c] - tl.load(blocks + c * PIXELS + corner), 0.0) / unit
        own_unit = tl.where(varies, 2 * tl.log(unit), float("-inf")) + spoilt
        found = _store_local(local + place * LOCAL, cells, cellwise, own_unit)
        tl.store(level + place, tl.where(varies, found, float("nan")))
        previous = tl.load(blocks + c * PIXELS + at - 1, at > 0, float("nan"))
        like_neighbour += tl.sum((pixels[c] == previous).to(tl.int32))
        lowest += tl.sum((pixels[c] == low).to(tl.int32))
        highest += tl.sum((pixels[c] == high).to(tl.int32))
    tl.store(values + CHANNELS, low + spoilt)
    tl.store(values + CHANNELS + 1, high + spoilt)

    shapes += block * SHAPES
    tl.store(shapes + 2, like_neighbour / (CHANNELS * (PIXELS - 1)) + spoilt)
    tl.store(shapes + 3, lowest / (CHANNELS * PIXELS) + spoilt)
    tl.store(shapes + 4, highest / (CHANNELS * PIXELS) + spoilt)
    for c in tl.static_range(CHANNELS):
        axis = tl.load(colours + c * CHANNELS) * centred[0]
        for other in tl.static_range(1, CHANNELS):
            axis += tl.load(colours + c * CHANNELS + other) * centred[other]
        to = spectral + (block * CHANNELS + c) * SPECTRAL
        _store_spectral(to, axis, (whole, bands, rings), 2 * tl.log(widest) + spoilt)
        if c == 0:
            skew, kurtosis = _skew_and_kurtosis(axis)
            tl.store(shapes, skew + spoilt)
            tl.store(shapes + 1, kurtosis + spoilt)
