"""The shrink operator in plain torch, by unfolding one tile at a time."""

from collections.abc import Iterator
from itertools import product
from math import isqrt
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.geometry import Crop, gather, of_batch, spans, tile_numbers
from patchpca.ops.backends import ShrinkCall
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


def _fixed_patches(q: Tensor, sigma: Tensor, rule: FixedRule) -> tuple[Tensor, Tensor]:
    coefficients = (q.flatten(2) - rule.mean) @ rule.basis
    shrunk = coefficients * wiener_gain(rule.eigenvalues, sigma)
    return F.linear(shrunk, rule.basis, rule.mean), torch.ones_like(sigma).expand(*q.shape[:2], 1)


def _adaptive_residuals(q: Tensor, sigma: Tensor, rule: AdaptiveRule) -> tuple[Tensor, Tensor]:
    # Taking a pixel out first keeps data far from zero accurate, and flat patches exactly flat.
    c = ((q - q[..., :1].detach()) @ (rule.basis - rule.basis.mean(0))).flatten(2)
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
    budget = tile_numbers(x) // (x.shape[1] * p * p)  # in patches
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


def shrink(out: Tensor, call: ShrinkCall) -> None:
    x, rows, cols, sigma, rule, stride, crop = call
    for tile in shrink_tiles(x, rows, cols, rule.patch_size(x.shape[1]), stride, crop):
        extended = gather(x[tile.batch], rows[tile.pixels[0]], cols[tile.pixels[1]])
        out[tile.batch, :, *tile.out] = shrink_whole(
            extended, tile.sigma(sigma), tile.rule(rule), stride, tile.crop
        )
