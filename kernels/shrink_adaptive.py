"""The adaptive rule on tensor cores.

The overlap sums live in registers, as a ring of SLOTS rows (the patch size, rounded up to a power
of two) by SPAN columns. A patch is SLOTS² numbers, row by row.
"""

import triton
import triton.language as tl

from patchpca.kernels.sizes import jit_for_any_size
from patchpca.kernels.tiles import locate_tile, patch_sigma, pixel_offsets, to_tf32
from patchpca.rules import adaptive

ENERGY_FLOOR = tl.constexpr(adaptive.ENERGY_FLOOR)
ENERGY_LIMIT = tl.constexpr(adaptive.SCORE_LIMIT**2)
FEATURES = tl.constexpr(adaptive.FEATURES)
OWN_SHARE = tl.constexpr(adaptive.OWN_SHARE)
SMALLEST_NOISE = tl.constexpr(adaptive.SMALLEST_NOISE)


@triton.jit
def _opaque_zero(row: tl.tensor) -> tl.tensor:
    """Always 0, because a row number stays below 2³⁰, but the compiler cannot know that.

    Adding it to an index makes the index depend on the row. The compiler then computes the index
    again for each row. Otherwise it would keep every index in registers, and run out of them.
    """
    return row >> 30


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
    x += _opaque_zero(row)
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
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(to_tf32(a), to_tf32(b), input_precision="tf32")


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


@jit_for_any_size("mix", "basis", "profile", "pool", "hidden", "hidden_bias", "head", "head_bias")
def shrink_adaptive_kernel(
    out: tl.tensor, x: tl.tensor, rows: tl.tensor, cols: tl.tensor, sigmas: tl.tensor,
    batch_stride: tl.int64, channel_stride: tl.int64, row_stride: tl.int64, col_stride: tl.int64,
    sigma_batch_stride: tl.int64, sigma_row_stride: tl.int64, sigma_col_stride: tl.int64,
    row_count: tl.int32, col_count: tl.int32, height: tl.int32, width: tl.int32, top: tl.int32,
    left: tl.int32, out_height: tl.int32, out_width: tl.int32, down: tl.int32, across: tl.int32,
    tile_rows: tl.int32, mix: tl.tensor, basis: tl.tensor, profile: tl.tensor, pool: tl.tensor,
    hidden: tl.tensor, hidden_bias: tl.tensor, head: tl.tensor, head_bias: tl.tensor,
    profile_stride: tl.int32,
    CHANNELS: tl.constexpr, PATCH: tl.constexpr, STRIDE: tl.constexpr, PATCHES: tl.constexpr,
    SLOTS: tl.constexpr, SPAN: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """The adaptive rule in tf32, on centred patches, with the result as a residual."""
    N: tl.constexpr = PATCH * PATCH
    source = rows, cols, row_count, col_count, height, width, row_stride, col_stride
    noise = sigmas, sigma_batch_stride, sigma_row_stride, sigma_col_stride
    crop = top, left, out_height, out_width
    image, row, start, end, origin = locate_tile(
        tl.program_id(0), (down, across, tile_rows), crop, PATCH, STRIDE, PATCHES
    )
    x += image * batch_stride
    profile += image * profile_stride
    n, f = tl.arange(0, N), tl.arange(0, FEATURES)

    sums: tl.tuple = ()
    for _ in tl.static_range(CHANNELS):
        sums += (tl.zeros([SLOTS, SPAN], tl.float32),)
    totals = tl.zeros([SLOTS, SPAN], tl.float32)
    while row < end:
        col = origin + tl.arange(0, PATCHES) + _opaque_zero(row)
        sigma, exists = patch_sigma(noise, source, image, row, col, PATCH, STRIDE)
        inverse_sigma = 1 / tl.where(sigma < SMALLEST_NOISE, SMALLEST_NOISE, sigma)
        finite = tl.where(sigma == float("inf"), 0.0, tl.where(sigma == sigma, 1.0, sigma))[:, None]

        at, shown = pixel_offsets(
            source,
            (row * STRIDE + n // PATCH)[None, :],
            col[:, None] * STRIDE + (n % PATCH)[None, :],
        )
        centre_at, centre_shown = pixel_offsets(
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
        y, column = row * STRIDE + dy[:, None], origin * STRIDE + tl.arange(0, SPAN)[None, :]
        to, owned = _finished(crop, y, column, origin, PATCH, STRIDE, PATCHES)
        owned = owned & done & (row >= start)
        noisy_at, noisy_shown = pixel_offsets(source, y, column)
        cleared: tl.tuple = ()
        for c in tl.static_range(CHANNELS):
            noisy = tl.load(x + c * channel_stride + noisy_at, owned & noisy_shown, other=0.0)
            result = noisy - _mixed(added, mix + c, CHANNELS) / tl.where(owned, totals, 1.0)
            tl.store(out + (image * CHANNELS + c) * crop[2] * crop[3] + to, result, owned)
            cleared += (tl.where(done, 0.0, added[c]),)
        sums, totals = cleared, tl.where(done, 0.0, totals)
        row += 1
