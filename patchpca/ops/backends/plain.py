"""The "torch" backend: any device, dtype and size, tile by tile, with no compiler."""

from collections.abc import Iterator
from itertools import product
from math import isqrt
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.geometry import Crop, gather, spans
from patchpca.precision import no_autocast
from patchpca.rules import (
    ENERGY_FLOOR,
    OWN_SHARE,
    SCORE_LIMIT,
    SMALLEST_NOISE,
    AdaptiveRule,
    FixedRule,
    Rule,
    wiener_gain,
)

_FFT_SIZES = sorted(base << shift for base in (4, 5, 6, 7) for shift in range(28))


def unavailable() -> None:
    return None


def refuses_stencil(x: Tensor, side: int) -> None:
    return None


def refuses_shrink(x: Tensor, rule: Rule) -> None:
    return None


def loses_to_fft(x: Tensor, side: int) -> bool:
    return False


def _tile_numbers(x: Tensor) -> int:
    """About how many numbers a tile's intermediate may hold: cache-sized, or GPU-filling."""
    return 1 << 20 if x.is_cpu else 1 << 25


def of_batch(tensor: Tensor, batch: slice) -> Tensor:
    """The part of an (N or 1, ...) operand that belongs to these images."""
    return tensor if len(tensor) == 1 else tensor[batch]


def _fft_tiles(
    x: Tensor, rows: Tensor, cols: Tensor, side: int, per_pixel: int
) -> tuple[tuple[int, int], Iterator[tuple[slice, slice, slice, Tensor]]]:
    """The FFT size, and each tile's images, output rows, output columns and input spectrum."""
    halo = side - 1
    longest = max(isqrt(_tile_numbers(x) // x.shape[1] ** 2), 2 * side)
    steps = []
    for size in (len(rows) - halo, len(cols) - halo):
        even_step = -(-size // -(-size // (longest - halo)))
        steps.append(next(n for n in _FFT_SIZES if n >= even_step + halo) - halo)
    shape = steps[0] + halo, steps[1] + halo
    images = max(_tile_numbers(x) // (shape[0] * shape[1] * per_pixel), 1)

    def tiles() -> Iterator[tuple[slice, slice, slice, Tensor]]:
        for (batch, _), (ys, _), (xs, _) in product(
            spans(len(x), images),
            spans(len(rows) - halo, steps[0]),
            spans(len(cols) - halo, steps[1]),
        ):
            tile = gather(
                x[batch], rows[ys.start : ys.stop + halo], cols[xs.start : xs.stop + halo]
            )
            yield batch, ys, xs, torch.fft.rfft2(tile, s=shape)

    return shape, tiles()


def stencil(out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor) -> None:
    # An FFT rather than conv2d, which rounds to tf32 on GPUs and costs k² a pixel.
    channels, side = taps.shape[2:4]
    shape, tiles = _fft_tiles(x, rows, cols, side, channels * (channels if len(taps) > 1 else 1))
    responses_of = None
    for batch, ys, xs, spectrum in tiles:
        if responses_of is None or (len(taps) > 1 and batch != responses_of):
            responses = torch.fft.rfft2(of_batch(taps, batch), s=shape).conj_physical()
            responses_of = batch
        mixed = responses[:, :, 0] * spectrum[:, :1]
        for c in range(1, channels):
            mixed.addcmul_(responses[:, :, c], spectrum[:, c : c + 1])
        tile = torch.fft.irfft2(mixed, s=shape)[..., : ys.stop - ys.start, : xs.stop - xs.start]
        torch.add(tile, of_batch(bias, batch)[..., None, None], out=out[batch, :, ys, xs])


def stencil_taps_grad(x: Tensor, rows: Tensor, cols: Tensor, grad: Tensor) -> Tensor:
    """Each image's correlation of `grad` with the extended `x`, as (N, C, C, k, k)."""
    n, channels = x.shape[:2]
    side = len(rows) - grad.shape[2] + 1
    total = x.new_zeros((n, channels, channels, side, side))
    shape, tiles = _fft_tiles(x, rows, cols, side, channels**2)
    for batch, ys, xs, spectrum in tiles:
        weights = torch.fft.rfft2(grad[batch, :, ys, xs], s=shape).conj_physical()
        lags = torch.fft.irfft2(weights[:, :, None] * spectrum[:, None], s=shape)
        total[batch] += lags[..., :side, :side]
    return total


def _fixed_patches(q: Tensor, sigma: Tensor, rule: FixedRule) -> tuple[Tensor, Tensor]:
    coefficients = (q.flatten(2) - rule.mean) @ rule.basis
    shrunk = coefficients * wiener_gain(rule.eigenvalues, sigma)
    return F.linear(shrunk, rule.basis, rule.mean), torch.ones_like(sigma).expand(*q.shape[:2], 1)


def _adaptive_residuals(q: Tensor, sigma: Tensor, rule: AdaptiveRule) -> tuple[Tensor, Tensor]:
    c = ((q - q[..., :1].detach()) @ rule.basis).flatten(2)
    scale = 1 / sigma.clamp_min(SMALLEST_NOISE) / rule.profile[:, None].clamp_min(SMALLEST_NOISE)
    energy = F.hardtanh(c * scale, -SCORE_LIMIT, SCORE_LIMIT).square()
    f = torch.log(ENERGY_FLOOR + energy @ rule.pool)
    h = f + F.linear(f, rule.hidden.T, rule.hidden_bias).relu()
    finite = ~sigma.isinf()
    t = (h * finite) @ rule.head + rule.head_bias * finite
    total = torch.addcmul(energy * OWN_SHARE + 1, t, t)
    weight = 1 / total[..., :1]
    return ((c / total * weight).view(q.shape) @ rule.basis.T).flatten(2), weight


def shrink_whole(extended: Tensor, sigma: Tensor, rule: Rule, stride: int, crop: Crop) -> Tensor:
    """`shrink` on an extended image small enough to unfold. Differentiable in everything."""
    p = rule.patch_size(extended.shape[1])
    window = (
        ...,
        slice(crop.top, crop.top + crop.height),
        slice(crop.left, crop.left + crop.width),
    )

    def unfold(image: Tensor) -> Tensor:
        windows = image.unfold(2, p, stride).unfold(3, p, stride).permute(0, 2, 3, 1, 4, 5)
        return windows.reshape(len(image), -1, image.shape[1], p * p)

    def average(weighted: Tensor, weight: Tensor) -> Tensor:
        total, count = (
            F.fold(patches.mT, extended.shape[2:], p, stride=stride)[window]
            for patches in (weighted, weight.expand(-1, -1, p * p))
        )
        return total / count

    sigma = sigma.flatten(1)[..., None]
    with no_autocast(extended):
        if isinstance(rule, FixedRule):
            return average(*_fixed_patches(unfold(extended), sigma, rule))
        rotated = torch.einsum("dc,nchw->ndhw", rule.mix, extended)
        residual = average(*_adaptive_residuals(unfold(rotated), sigma, rule))
        return extended[window] - torch.einsum("dc,ndhw->nchw", rule.mix, residual)


class ShrinkTile(NamedTuple):
    batch: slice
    out: tuple[slice, slice]
    pixels: tuple[slice, slice]  # of `rows` and `cols`
    patches: tuple[slice, slice]
    crop: Crop

    def sigma(self, sigma: Tensor) -> Tensor:
        """The tile's part of σ, which is (N or 1, gh, gw) or (N or 1, 1, 1)."""
        sigma = of_batch(sigma, self.batch)
        return sigma if sigma.shape[1:] == (1, 1) else sigma[:, *self.patches]

    def rule(self, rule: Rule) -> Rule:
        if isinstance(rule, FixedRule):
            return rule
        return rule._replace(profile=of_batch(rule.profile, self.batch))


def shrink_tiles(
    x: Tensor, rows: Tensor, cols: Tensor, p: int, stride: int, crop: Crop
) -> Iterator[ShrinkTile]:
    budget = _tile_numbers(x) // (x.shape[1] * p * p)  # in patches
    step = max(isqrt(budget) * stride, 2 * p)

    def along(lead: int, size: int, extent: int) -> list[tuple[slice, slice, slice, int]]:
        last_patch = (extent - p) // stride
        cuts = []
        for out, _ in spans(size, step):
            first = max(-((p - 1 - lead - out.start) // stride), 0)
            last = min((lead + out.stop - 1) // stride, last_patch)
            pixels = slice(first * stride, last * stride + p)
            cuts.append((out, pixels, slice(first, last + 1), lead + out.start - pixels.start))
        return cuts

    images = max(budget * stride**2 // (min(step + p, len(rows)) * min(step + p, len(cols))), 1)
    for (batch, _), down, across in product(
        spans(len(x), images),
        along(crop.top, crop.height, len(rows)),
        along(crop.left, crop.width, len(cols)),
    ):
        out, pixels, patches, leads = zip(down, across, strict=True)
        sizes = (part.stop - part.start for part in out)
        yield ShrinkTile(batch, out, pixels, patches, Crop(*leads, *sizes))


def shrink(
    out: Tensor,
    x: Tensor,
    rows: Tensor,
    cols: Tensor,
    sigma: Tensor,
    rule: Rule,
    stride: int,
    crop: Crop,
) -> None:
    for tile in shrink_tiles(x, rows, cols, rule.patch_size(x.shape[1]), stride, crop):
        extended = gather(x[tile.batch], rows[tile.pixels[0]], cols[tile.pixels[1]])
        out[tile.batch, :, *tile.out] = shrink_whole(
            extended, tile.sigma(sigma), tile.rule(rule), stride, tile.crop
        )
