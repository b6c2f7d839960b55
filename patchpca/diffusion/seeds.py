"""The noise of a seed, and the seeds whose layout matches a picture."""

import heapq
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.diffusion.inputs import check_prior
from patchpca.diffusion.latents import fitted_reference, is_latent
from patchpca.diffusion.layout import layout_filter
from patchpca.diffusion.spectrum import DCT, mix
from patchpca.models.fixed import PatchPCA
from patchpca.ops import checks
from patchpca.support.precision import no_autocast

_BATCH_NUMBERS = 1 << 18  # a batch stays in a core's cache
_NEGLIGIBLE = 1e-6  # of a layout's variance
# A featureless picture's means on a grid of this side deviate by less than this share of white.
_FEATURE_CELLS, _LEAST_CONTRAST = 8, 0.02


def noise(seeds: int | Iterable[int], shape: Sequence[int]) -> Tensor:
    """The noise (N, C, H, W) of each seed, as diffusers draws it with a CPU generator.

    Seed s is `torch.randn(shape, generator=torch.Generator().manual_seed(s))`, for `shape`
    (C, H, W). A generator on a GPU makes other noise of the same seed.
    """
    # A 0-d tensor or array is one seed, though its type is iterable.
    if getattr(seeds, "ndim", None) == 0:
        seeds = operator.index(seeds)  # type: ignore[arg-type]
    listed = list(seeds) if isinstance(seeds, Iterable) else [seeds]
    out = torch.empty(len(listed), *_checked_shape(shape), dtype=torch.float32, device="cpu")
    generator = torch.Generator()
    for seed, row in zip(listed, out.unbind(), strict=True):
        row.normal_(generator=generator.manual_seed(_checked_seed(seed)))
    return out


def search(
    reference: Tensor,
    prior: PatchPCA,
    seeds: Iterable[int],
    shape: Sequence[int],
    top: int = 8,
    *,
    sigma: float | None = None,
) -> list[tuple[int, float]]:
    """The `top` seeds whose layouts match `reference`, as (seed, score) with the best first.

    The score is the correlation of `preview(noise(seed, shape), prior)` and the reference, over
    pixels and channels, so brightness does not count. Latents hold brightness in their channel
    means, which are left out. Memory does not grow with the number of seeds.

    Args:
        reference: one picture in the prior's units, cropped and resized to the noise, or the
            result of `encode`.
        seeds: any iterable, such as `range(10_000)`.
        shape: the noise's (C, H, W).
        sigma: as for `preview`.
    """
    channels, height, width = _checked_shape(shape)
    check_prior(prior, "noise", channels)
    checks.whole_number("top", top, 1, 10**9)
    if isinstance(seeds, Integral):
        raise TypeError(f"seeds must be an iterable, such as range({seeds})")
    target = fitted_reference(reference, prior, (height, width)).detach().cpu().float()
    if len(target) != 1:
        raise ValueError(f"search takes one reference, not {len(target)}")
    centred = target - target.mean((2, 3) if is_latent(prior) else (1, 2, 3), keepdim=True)
    if centred.abs().max() <= 1e-5 * target.abs().max():
        raise ValueError("the reference is flat, so it has no layout to match")
    with no_autocast(target):
        scored = _scores(centred / centred.norm(), prior, iter(seeds), sigma)
        return heapq.nlargest(top, scored, key=operator.itemgetter(1))


def warn_if_featureless(picture: Tensor, warn: Callable[[str], object]) -> None:
    """Judge a reference by its picture (C, H, W) in [0, 1].

    `search` cannot: a VAE gives even a blank picture uneven latents, along its borders.
    """
    cells = F.adaptive_avg_pool2d(picture.float(), _FEATURE_CELLS)
    if cells.std((1, 2)).max() < _LEAST_CONTRAST:
        warn("the reference has next to no light and dark regions, so no seed is really the best")


def _scores(
    target: Tensor, prior: PatchPCA, seeds: Iterator[int], sigma: float | None
) -> Iterator[tuple[int, float]]:
    """Correlations with a centred `target` of norm 1, from a layout's few cosine coefficients."""
    dct, (to_layout, colour) = DCT(target), layout_filter(prior, target, sigma)
    direction = dct.forward(target)

    variance = to_layout.square().sum((0, 1))
    rows, cols = (_leading(variance.sum(other)) for other in (1, 0))
    dct.rows, dct.cols = dct.rows[:rows], dct.cols[:cols]
    to_layout = to_layout[..., :rows, :cols].contiguous()
    direction = direction[..., :rows, :cols].flatten()
    constant = colour.flatten() * variance.numel() ** 0.5

    while batch := list(islice(seeds, max(_BATCH_NUMBERS // target.numel(), 1))):
        layouts = mix(to_layout, dct.forward(noise(batch, target.shape[1:])))
        means = layouts[:, :, 0, 0] + constant
        layouts[:, :, 0, 0] = 0 if is_latent(prior) else means - means.mean(1, keepdim=True)
        scores = layouts.flatten(1) @ direction / layouts.flatten(1).norm(dim=1)
        yield from zip(map(int, batch), scores.tolist(), strict=True)


def _leading(variances: Tensor) -> int:
    """How many entries hold all but a negligible share of the sum."""
    tails = variances.flip(0).cumsum(0)
    return int((tails > _NEGLIGIBLE * tails[-1]).sum())


def _checked_seed(seed: int) -> int:
    if not 0 <= (whole := operator.index(seed)) < 2**64:
        raise ValueError(f"a seed must be from 0 to 2⁶⁴ − 1, not {seed}")
    return whole


def _checked_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    sides = tuple(shape[1:] if len(shape) == 4 and shape[0] == 1 else shape)
    if len(sides) != 3 or not all(isinstance(side, Integral) and side > 0 for side in sides):
        raise ValueError(f"shape must be one noise's (C, H, W), not {tuple(shape)}")
    return sides[0], sides[1], sides[2]
