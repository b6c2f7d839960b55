"""The shrink operator on tensor cores.

A program marches a row of PATCHES patches down a tile. Positions are counted in cells of
STRIDE × STRIDE extended pixels, and patch (i, j) starts at cell (i, j). The overlap sums live in
registers, as a ring of SLOTS rows (the patch size, rounded up to a power of two) by SPAN columns.
A patch is SLOTS² numbers, row by row.
"""

import triton
import triton.language as tl

from patchpca.kernels.source import source_offset
from patchpca.rules import adaptive

ENERGY_FLOOR = tl.constexpr(adaptive.ENERGY_FLOOR)
ENERGY_LIMIT = tl.constexpr(adaptive.SCORE_LIMIT**2)
FEATURES = tl.constexpr(adaptive.FEATURES)
OWN_SHARE = tl.constexpr(adaptive.OWN_SHARE)
SMALLEST_NOISE = tl.constexpr(adaptive.SMALLEST_NOISE)


@triton.jit
def _zero(row: tl.tensor) -> tl.tensor:
    """0, as rows stay under 2³⁰. The compiler cannot know, so it works what this is added to out
    anew for each row, rather than keep it all in registers and spill."""
    return row >> 30


@triton.jit
def _tile(
    program: tl.tensor,
    tiling: tl.tuple,
    crop: tl.tuple,
    PATCH: tl.constexpr,
    STRIDE: tl.constexpr,
    PATCHES: tl.constexpr,
) -> tl.tuple:
    """This program's image, first patch row, first and last cell rows, and first patch column."""
    REACH: tl.constexpr = (PATCH - 1) // STRIDE
    down, across, tile_rows = tiling
    top, left, height, _ = crop
    start = top // STRIDE + program // across % down * tile_rows
    end = tl.minimum(start + tile_rows, (top + height + STRIDE - 1) // STRIDE)
    origin = left // STRIDE + program % across * (PATCHES - REACH) - REACH
    return (
        (program // across // down).to(tl.int64),
        tl.maximum(start - REACH, 0),
        start,
        end,
        origin,
    )


@triton.jit
def _pixels(source: tl.tuple, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """Offsets of extended pixels within a channel, and whether they show the image."""
    rows, cols, row_count, col_count, height, width, row_stride, col_stride = source
    row = source_offset(rows, y, row_count, height, row_stride)
    col = source_offset(cols, x, col_count, width, col_stride)
    return row + col, (row >= 0) & (col >= 0)


@triton.jit
def _patch_sigma(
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
def _cover(
    row: tl.tensor,
    PATCH: tl.constexpr,
    STRIDE: tl.constexpr,
    PATCHES: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> tl.tuple:
    """The patches over each column of the ring, as (OVERLAPS, SPAN): which, where, and if any."""
    back, x = tl.arange(0, OVERLAPS)[:, None], tl.arange(0, SPAN)[None, :]
    x += _zero(row)
    patch, dx = x // STRIDE - back, x % STRIDE + back * STRIDE
    covers = (dx < PATCH) & (patch >= 0) & (patch < PATCHES)
    return tl.where(covers, patch, 0), tl.where(covers, dx, 0), covers


@triton.jit
def _overlap_add(values: tl.tensor, dy: tl.tensor, cover: tl.tuple) -> tl.tensor:
    """Sum patches (PATCHES, SLOTS²) along the row. Slot i of the ring takes their row dy[i]."""
    patch, dx, covers = cover
    index = (dy[None, :, None] * dy.shape[0] + dx[:, None, :]) * values.shape[0] + patch[:, None, :]
    flat = tl.reshape(tl.trans(values), [values.numel])
    terms = tl.reshape(tl.gather(flat, tl.reshape(index, [index.numel]), 0), index.shape)
    return tl.sum(tl.where(covers[:, None, :], terms, 0.0), 0)


@triton.jit
def _overlap_weight(
    weight: tl.tensor, dy: tl.tensor, cover: tl.tuple, PATCH: tl.constexpr
) -> tl.tensor:
    patch, _, covers = cover
    terms = tl.reshape(tl.gather(weight, tl.reshape(patch, [patch.numel]), 0), patch.shape)
    return tl.where(dy[:, None] < PATCH, tl.sum(tl.where(covers, terms, 0.0), 0)[None, :], 0.0)


@triton.jit
def _finished(
    crop: tl.tuple,
    y: tl.tensor,
    x: tl.tensor,
    origin: tl.tensor,
    PATCH: tl.constexpr,
    STRIDE: tl.constexpr,
    PATCHES: tl.constexpr,
) -> tl.tuple:
    """Offsets of extended pixels in a channel of the result, and whether this tile owns them."""
    top, left, height, width = crop
    cell = x - origin * STRIDE
    owned = (cell >= (PATCH - 1) // STRIDE * STRIDE) & (cell < PATCHES * STRIDE)
    inside = (y >= top) & (y < top + height) & (x >= left) & (x < left + width)
    return (y - top).to(tl.int64) * width + (x - left), owned & inside


@triton.jit
def shrink_fixed_kernel(
    out: tl.tensor, x: tl.tensor, batch_stride: tl.tensor, channel_stride: tl.tensor,
    source: tl.tuple, noise: tl.tuple, crop: tl.tuple, tiling: tl.tuple, mean: tl.tensor,
    eigenvalues: tl.tensor, basis: tl.tensor, components: tl.tensor, CHANNELS: tl.constexpr,
    PATCH: tl.constexpr, STRIDE: tl.constexpr, PATCHES: tl.constexpr, SLOTS: tl.constexpr,
    SPAN: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """The paper's gain for one channel of the result. Three tf32 products make a float32 one."""
    STEP: tl.constexpr = 32 if SLOTS <= 8 else 16
    NUMBERS: tl.constexpr = CHANNELS * PATCH * PATCH
    channel = tl.program_id(0) % CHANNELS
    image, row, start, end, origin = _tile(
        tl.program_id(0) // CHANNELS, tiling, crop, PATCH, STRIDE, PATCHES
    )
    x += image * batch_stride
    out += (image * CHANNELS + channel) * crop[2] * crop[3]
    col = origin + tl.arange(0, PATCHES)
    padded = tl.arange(0, SLOTS * SLOTS)
    in_patch = (padded // SLOTS < PATCH) & (padded % SLOTS < PATCH)
    own_number = (channel * PATCH + padded // SLOTS) * PATCH + padded % SLOTS

    sums = tl.zeros([SLOTS, SPAN], tl.float32)
    totals = tl.zeros([SLOTS, SPAN], tl.float32)
    while row < end:
        sigma, exists = _patch_sigma(noise, source, image, row, col, PATCH, STRIDE)
        values = tl.zeros([PATCHES, SLOTS * SLOTS], tl.float32)
        first = 0
        while first < components:
            j = first + tl.arange(0, STEP)
            kept = j < components
            coefficients = tl.zeros([PATCHES, STEP], tl.float32)
            for base in range(0, NUMBERS, 16):
                number = base + tl.arange(0, 16)
                real = number < NUMBERS
                at, shown = _pixels(
                    source,
                    (row * STRIDE + number // PATCH % PATCH)[None, :],
                    col[:, None] * STRIDE + (number % PATCH)[None, :],
                )
                at += ((number // (PATCH * PATCH)).to(tl.int64) * channel_stride)[None, :]
                patches = tl.load(x + at, shown & real[None, :], other=0.0)
                patches -= tl.load(mean + number, real, other=0.0)[None, :]
                axes = tl.load(
                    basis + number[:, None] * components + j[None, :],
                    real[:, None] & kept[None, :],
                    other=0.0,
                )
                coefficients = tl.dot(patches, axes, coefficients, input_precision="tf32x3")
            eigenvalue = tl.load(eigenvalues + j, kept, other=0.0)[None, :]
            total = eigenvalue + (sigma * sigma)[:, None]
            gain = tl.where(sigma[:, None] == 0, 1.0, eigenvalue / tl.where(total == 0, 1.0, total))
            back = tl.load(
                basis + own_number[None, :] * components + j[:, None],
                in_patch[None, :] & kept[:, None],
                other=0.0,
            )
            values = tl.dot(gain * coefficients, back, values, input_precision="tf32x3")
            first += STEP
        values = tl.where(
            exists[:, None], values + tl.load(mean + own_number, in_patch, other=0.0)[None, :], 0.0
        )

        dy = (tl.arange(0, SLOTS) - row * STRIDE) & (SLOTS - 1)
        cover = _cover(row, PATCH, STRIDE, PATCHES, SPAN, OVERLAPS)
        sums += _overlap_add(values, dy, cover)
        totals += _overlap_weight(exists.to(tl.float32), dy, cover, PATCH)
        done = dy[:, None] < STRIDE
        to, owned = _finished(
            crop,
            row * STRIDE + dy[:, None],
            origin * STRIDE + tl.arange(0, SPAN)[None, :],
            origin,
            PATCH,
            STRIDE,
            PATCHES,
        )
        owned = owned & done & (row >= start)
        tl.store(out + to, sums / tl.where(owned, totals, 1.0), owned)
        sums, totals = tl.where(done, 0.0, sums), tl.where(done, 0.0, totals)
        row += 1


@triton.jit
def _tf32(x: tl.tensor) -> tl.tensor:
    """Round to tf32. Left alone, the tensor cores would cut the low bits off."""
    # Rounding would carry a NaN's bits into its sign.
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True) + 0x1000, 0x7FFFFFFF)
    return (bits & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(_tf32(a), _tf32(b), input_precision="tf32")


@triton.jit
def _mixed(parts: tl.tuple, factors: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Σ factors[i · STEP] · parts[i]."""
    total = tl.load(factors) * parts[0]
    for i in tl.static_range(1, len(parts)):
        total += tl.load(factors + i * STEP) * parts[i]
    return total


@triton.jit
def _energy(coefficients: tl.tensor, inverse_sigma: tl.tensor, profile: tl.tensor) -> tl.tensor:
    z = (
        coefficients
        * inverse_sigma[:, None]
        * (1 / tl.maximum(tl.load(profile), SMALLEST_NOISE))[None, :]
    )
    z = tl.minimum(tl.abs(z), ENERGY_LIMIT**0.5)
    return z * z


@triton.jit
def shrink_adaptive_kernel(
    out: tl.tensor, x: tl.tensor, batch_stride: tl.tensor, channel_stride: tl.tensor,
    source: tl.tuple, noise: tl.tuple, crop: tl.tuple, tiling: tl.tuple, mix: tl.tensor,
    basis: tl.tensor, profile: tl.tensor, pool: tl.tensor, hidden: tl.tensor,
    hidden_bias: tl.tensor, head: tl.tensor, head_bias: tl.tensor, profile_stride: tl.tensor,
    CHANNELS: tl.constexpr, PATCH: tl.constexpr, STRIDE: tl.constexpr, PATCHES: tl.constexpr,
    SLOTS: tl.constexpr, SPAN: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """The adaptive rule in tf32, on centred patches, with the result as a residual."""
    N: tl.constexpr = PATCH * PATCH
    image, row, start, end, origin = _tile(tl.program_id(0), tiling, crop, PATCH, STRIDE, PATCHES)
    x += image * batch_stride
    profile += image * profile_stride
    channel_stride = tl.cast(channel_stride, tl.int64)
    n, f = tl.arange(0, N), tl.arange(0, FEATURES)

    sums: tl.tuple = ()
    for _ in tl.static_range(CHANNELS):
        sums += (tl.zeros([SLOTS, SPAN], tl.float32),)
    totals = tl.zeros([SLOTS, SPAN], tl.float32)
    while row < end:
        col = origin + tl.arange(0, PATCHES) + _zero(row)
        sigma, exists = _patch_sigma(noise, source, image, row, col, PATCH, STRIDE)
        inverse_sigma = 1 / tl.where(sigma < SMALLEST_NOISE, SMALLEST_NOISE, sigma)
        finite = tl.where(sigma == float("inf"), 0.0, tl.where(sigma == sigma, 1.0, sigma))[:, None]

        at, shown = _pixels(
            source,
            (row * STRIDE + n // PATCH)[None, :],
            col[:, None] * STRIDE + (n % PATCH)[None, :],
        )
        centre_at, centre_shown = _pixels(
            source, row * STRIDE + PATCH // 2, col * STRIDE + PATCH // 2
        )
        centred: tl.tuple = ()
        for c in tl.static_range(CHANNELS):
            centre = tl.load(x + c * channel_stride + centre_at, centre_shown, other=0.0)
            centred += (tl.load(x + c * channel_stride + at, shown, other=0.0) - centre[:, None],)
        axes = tl.load(basis + n[:, None] * N + n[None, :])
        coefficients: tl.tuple = ()
        pooled = tl.full([PATCHES, FEATURES], ENERGY_FLOOR, tl.float32)
        for c in tl.static_range(CHANNELS):
            coefficients += (_dot(_mixed(centred, mix + c * CHANNELS, 1), axes),)
            energy = _energy(coefficients[c], inverse_sigma, profile + c * N + n)
            pooled += _dot(energy, tl.load(pool + (c * N + n[:, None]) * FEATURES + f[None, :]))
        features = tl.log(pooled)
        inner = _dot(features, tl.load(hidden + f[:, None] * FEATURES + f[None, :]))
        features += tl.maximum(inner + tl.load(hidden_bias + f)[None, :], 0.0)

        dy = (tl.arange(0, SLOTS) - row * STRIDE) & (SLOTS - 1)
        cover = _cover(row, PATCH, STRIDE, PATCHES, SPAN, OVERLAPS)
        added: tl.tuple = ()
        for c in tl.static_range(CHANNELS):
            root = _dot(
                features, tl.load(head + f[:, None] * (CHANNELS * N) + (c * N + n[None, :]))
            )
            root = (root + tl.load(head_bias + c * N + n)[None, :]) * finite
            energy = _energy(coefficients[c], inverse_sigma, profile + c * N + n)
            removed = 1 / (1 + root * root + OWN_SHARE * energy)
            if c == 0:
                weight = tl.where(exists, tl.sum(tl.where(n[None, :] == 0, removed, 0.0), 1), 0.0)
            back = tl.load(basis + n[None, :] * N + n[:, None])
            residual = _dot(removed * weight[:, None] * coefficients[c], back)
            added += (sums[c] + _overlap_add(residual, dy, cover),)
        totals += _overlap_weight(weight, dy, cover, PATCH)

        done = dy[:, None] < STRIDE
        y, across = row * STRIDE + dy[:, None], origin * STRIDE + tl.arange(0, SPAN)[None, :]
        to, owned = _finished(crop, y, across, origin, PATCH, STRIDE, PATCHES)
        owned = owned & done & (row >= start)
        noisy_at, noisy_shown = _pixels(source, y, across)
        cleared: tl.tuple = ()
        for c in tl.static_range(CHANNELS):
            noisy = tl.load(x + c * channel_stride + noisy_at, owned & noisy_shown, other=0.0)
            result = noisy - _mixed(added, mix + c, CHANNELS) / tl.where(owned, totals, 1.0)
            tl.store(out + (image * CHANNELS + c) * crop[2] * crop[3] + to, result, owned)
            cleared += (tl.where(done, 0.0, added[c]),)
        sums, totals = cleared, tl.where(done, 0.0, totals)
        row += 1
