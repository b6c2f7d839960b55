"""A simulated pair of pictures, and the defects that a pair of any kind may be given."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchpca.training.filters import eight_bits, smooth_field, through_jpeg
from patchpca.training.random_source import RandomSource


class Pair(NamedTuple):
    noisy: Tensor  # (C, H, W), from about 0 to 1
    clean: Tensor
    clipped: bool = False  # whether noise was cut off at 0 and 1


def overdriven(rng: RandomSource, pair: Pair) -> Pair:
    """Graded so that some channels are clipped over large areas."""
    channels, middle = len(pair.clean), pair.clean.mean((1, 2), keepdim=True)
    ends = rng.rand(channels, 1, 1).round() + 0.1 * rng.randn(channels, 1, 1)
    moved = ends.where(rng.rand(channels, 1, 1) < 0.5, middle)
    contrast = rng.uniform(1, 1.6)
    noisy, clean = ((x - middle) * contrast + moved for x in pair[:2])
    if rng.happens(0.4):
        noisy = through_jpeg(noisy, 100 - rng.below(8), rng.below(3))
    return Pair(eight_bits(noisy), clean.clamp(0, 1), True)


def with_outliers(rng: RandomSource, pair: Pair) -> Pair:
    """Hot, dead and missing pixels are in both pictures, since they are not to be smoothed."""
    channels, height, width = pair.noisy.shape
    shape = rng.pick({(height, width): 6, (1, width): 0.5, (height, 1): 0.5})
    density = rng.log_uniform(3e-4, 0.04) * (1 if shape == (height, width) else 4)
    bad = rng.rand(rng.pick({1: 1, channels: 1}), *shape) < density
    size, spread = rng.log_uniform(1, 300), rng.rand(*pair.noisy.shape)
    kind = rng.pick({"hot": 3, "marked": 2, "dead": 1, "both": 1})
    outliers: dict[str, Any] = {
        "hot": pair.noisy + size * spread ** rng.uniform(1, 3),
        "marked": size * rng.pick({-1: 2, 1: 1}),
        "dead": 0.0,
        "both": spread.round(),
    }
    noisy, clean = (torch.where(bad, outliers[kind], x) for x in pair[:2])
    return Pair(noisy, clean, pair.clipped and kind in ("dead", "both"))


def with_empty_channels(rng: RandomSource, pair: Pair) -> Pair:
    """As when one or two stains are shown in pure colours."""
    used = torch.tensor([1, rng.happens(0.3), 0]).roll(rng.below(3))[:, None, None]
    return Pair(pair.noisy * used, pair.clean * used, pair.clipped)


def with_constant_region(rng: RandomSource, pair: Pair) -> Pair:
    region = smooth_field(rng, pair.noisy.shape[1], 1 + rng.below(4))
    region = region > rng.uniform(-1.2, 1)
    value = rng.pick({0.0: 2, 1.0: 1, 0.5: 0.5})
    noisy, clean = (x.masked_fill(region, value) for x in pair[:2])
    return Pair(noisy, clean, pair.clipped)
