"""`noise.estimator.features` as one kernel.

A program writes the rows of a few blocks. What they need of their whole plane is little, so each
program works that out for itself.
"""

import triton
import triton.language as tl

from patchpca.kernels.block_statistics import LOCAL, SHAPES, SPECTRAL
from patchpca.kernels.sizes import jit_for_any_size
from patchpca.noise import estimator, sampling

MOST_BLOCKS = tl.constexpr(triton.next_power_of_2(sampling.MOST_BLOCKS))
ROWS = tl.constexpr(32)  # for a program
LOWEST, HIGHEST = (tl.constexpr(limit) for limit in estimator.ENERGY_RANGE)
SLOTS = tl.constexpr(4)  # at least the number of channels


@triton.jit
def _in_order(bits: tl.tensor) -> tl.tensor:
    """From the bits of floats to whole numbers that compare alike, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _medians(x: tl.tensor) -> tl.tensor:
    """Of each row without its NaN, or −∞ if nothing is left. They are found a bit at a time."""
    known = x == x
    count = tl.sum(known.to(tl.int32), 1)
    keys = _in_order(x.to(tl.int32, bitcast=True))
    below = tl.sum((known & (keys < 0)).to(tl.int32), 1)
    found = tl.where(below <= count // 2, 0, -(2**31)).to(tl.int32)
    for bit in range(31):
        trial = found + (2**30 >> bit)
        below = tl.sum((known & (keys < trial[:, None])).to(tl.int32), 1)
        found = tl.where(below <= count // 2, trial, found)
    return tl.where(count > 0, _in_order(found).to(tl.float32, bitcast=True), float("-inf"))


@triton.jit
def _blocks(
    values: tl.tensor, block: tl.tensor, end: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    """Their brightness, lowest value and highest value."""
    values += block * (CHANNELS + 2)
    total = tl.load(values, block < end, float("nan"))
    for c in tl.static_range(1, CHANNELS):
        total += tl.load(values + c, block < end, 0.0)
    low = tl.load(values + CHANNELS, block < end, 0.0)
    return total / CHANNELS, low, tl.load(values + CHANNELS + 1, block < end, 0.0)


@triton.jit
def _bounded(energy: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(energy, LOWEST), HIGHEST) / 3


@triton.jit
def _append(rows: tl.tuple, FIRST: tl.constexpr, columns: tl.tensor, COUNT: tl.constexpr) -> None:
    to, exists, usable = rows
    column = tl.arange(0, columns.shape[1])[None, :]
    tl.store(to + FIRST + column, tl.where(usable, columns, 0.0), exists & (column < COUNT))


@triton.jit
def _columns(of_blocks: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    return tl.load(of_blocks + column, exists & (column < COUNT), 0.0)


@jit_for_any_size()
def block_features_kernel(
    features: tl.tensor, brightnesses: tl.tensor, levels: tl.tensor, spectral: tl.tensor,
    local: tl.tensor, level: tl.tensor, shapes: tl.tensor, values: tl.tensor, count: tl.int32,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    programs = tl.cdiv(count, ROWS)  # for a plane
    plane, part = tl.program_id(0) // programs, tl.program_id(0) % programs
    first, end = plane * count, (plane + 1) * count
    every, slot = first + tl.arange(0, MOST_BLOCKS), tl.arange(0, SLOTS)
    shown = (every[None, :] < end) & (slot[:, None] < CHANNELS)
    medians = _medians(
        tl.load(level + every[None, :] * CHANNELS + slot[:, None], shown, float("nan"))
    )
    top = tl.max(medians)
    medians = tl.where(medians == float("-inf"), top, medians)
    tl.store(levels + plane * CHANNELS + slot, medians, (slot < CHANNELS) & (part == 0))
    others, lows, highs = _blocks(values, every, end, CHANNELS)
    known = others == others
    lowest = tl.min(tl.where(known, lows, float("inf")))
    highest = tl.max(tl.where(known, highs, float("-inf")))

    block = first + part * ROWS + tl.arange(0, ROWS)[:, None]
    exists = block < end
    brightness, low, high = _blocks(values, block, end, CHANNELS)
    tl.store(brightnesses + block, brightness, exists)
    rows = features + block * WIDTH, exists, brightness == brightness
    for c in tl.static_range(CHANNELS):
        energies = _columns(spectral + (block * CHANNELS + c) * SPECTRAL, exists, SPECTRAL)
        _append(rows, c * SPECTRAL, _bounded(energies - top), SPECTRAL)
        cells = _columns(local + (block * CHANNELS + c) * LOCAL, exists, LOCAL)
        median = tl.sum(tl.where(slot == c, medians, 0.0))
        _append(rows, CHANNELS * SPECTRAL + c * LOCAL, _bounded(cells - median), LOCAL)
    GAPS: tl.constexpr = CHANNELS * (SPECTRAL + LOCAL)
    gaps = low - lowest, highest - high, brightness - lowest, highest - brightness
    for i in tl.static_range(4):
        gap = tl.where(
            gaps[i] > 0, 2 * tl.log(tl.where(gaps[i] > 0, gaps[i], 1.0)) - top - 2, LOWEST
        )
        _append(rows, GAPS + i, _bounded(gap), 1)
    _append(rows, GAPS + 4, _bounded(medians - top)[None, :], CHANNELS)
    _append(rows, GAPS + 4 + CHANNELS, _columns(shapes + block * SHAPES, exists, SHAPES), SHAPES)
    darker = tl.sum((brightness > others[None, :]).to(tl.int32), 1, keep_dims=True)
    rank = 2 * darker / tl.maximum(tl.sum(known.to(tl.int32)), 1) - 1
    _append(rows, WIDTH - 2, rank, 1)
    _append(rows, WIDTH - 1, rank * rank, 1)
