"""The shrink operator in plain torch, by unfolding one tile at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import isqrt
from typing import NamedTuple

from torch import Tensor

from patchpca.geometry import Crop, PatchGrid, gather, of_batch, spans, tile_numbers
from patchpca.ops.backends import ShrinkCall
from patchpca.rules import Rule
from patchpca.support.precision import no_autocast


def shrink_whole(extended: Tensor, sigma: Tensor, rule: Rule, stride: int, crop: Crop) -> Tensor:
    """`shrink` on an extended image small enough to unfold. Differentiable in everything."""
    grid = PatchGrid(rule.patch_size(extended.shape[1]), stride, extended.shape[2:], crop)
    with no_autocast(extended):
        return rule.denoise(extended, sigma.flatten(1)[..., None], grid)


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
        own = {name: of_batch(getattr(rule, name), self.batch) for name in rule.per_image}
        return replace(rule, **own)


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
