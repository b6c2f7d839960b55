"""A stock of simulated examples, reduced to what fitting needs so that many fit in memory."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from patchpca.geometry import gather, source_indices
from patchpca.noise.bands import RINGS, colour_axes, ring_weights
from patchpca.noise.blocks import LOCAL, SPECTRAL
from patchpca.noise.estimator import ENOUGH_BLOCKS, Features, knots_of
from patchpca.noise.sampling import BLOCK, as_blocks, mosaic_of
from patchpca.noise.steps import block_features
from patchpca.training.filters import mixed
from patchpca.training.pairs import Pair
from patchpca.training.random_source import RandomSource
from patchpca.training.scenes import Scenes
from patchpca.training.simulator import Simulator

CROP, _CROPS, _BLOCKS = 64, 2, 144
_SIDES = {240: 1, 176: 3, 128: 3}
_SMALL_SHARE, _THIN_SHARE, _RESCALED_SHARE = 0.07, 0.04, 0.12


class Examples(NamedTuple):
    """Every field has a first axis of examples."""

    blocks: Tensor  # the fields of `Features`
    brightness: Tensor
    levels: Tensor
    knots: Tensor
    clean: Tensor  # (crops, C, CROP, CROP), before the channels are multiplied by `scales`
    noise: Tensor
    scales: Tensor  # (C,)
    block_variance: Tensor  # (N,), of the true noise
    channel_variance: Tensor  # (C,)
    spectrum: Tensor  # (C, BANDS), of the true noise with every channel's variance made the mean
    clipped: Tensor

    @classmethod
    def simulate(cls, scenes: Scenes, channels: int, counts: Mapping[str, int]) -> Self:
        """This many of each kind. Each seeds itself, so a change to one kind leaves the others."""
        seeds = [(kind, number) for kind, count in counts.items() for number in range(count)]
        stock: list[Tensor] = []
        for index, (kind, number) in enumerate(seeds):
            simulator = Simulator(scenes, channels, RandomSource(channels, number, *kind.encode()))
            while (example := _example(simulator, kind)) is None:
                pass  # the picture was constant
            stock = stock or [field.new_empty((len(seeds), *field.shape)) for field in example]
            for whole, field in zip(stock, example, strict=True):
                whole[index] = field
        return cls(*stock)

    def draw(self, count: int, generator: torch.Generator, crops: bool = True) -> Self:
        """A batch, in float32. `clean` and `noise` are one crop of each, as (C, H, W, count).

        Each time it holds other blocks of an example, so the estimator cannot learn it by heart.
        """
        chosen = torch.randint(len(self.blocks), (count,), generator=generator)
        order = torch.rand(count, _BLOCKS, generator=generator) + self.brightness[chosen].isnan()
        seen = chosen[:, None], order.argsort(1)[:, :ENOUGH_BLOCKS]
        which, flip = torch.randint(_CROPS * 2, (2,), generator=generator).tolist()

        def part(name: str, field: Tensor) -> Tensor:
            if name not in ("clean", "noise"):
                return field[seen if name.startswith(("block", "bright")) else chosen].float()
            if not crops:
                return torch.empty(0)
            crop = field[chosen, which % _CROPS].flip([(2,), (3,), (2, 3), ()][flip])
            return (crop * self.scales[chosen, :, None, None]).permute(1, 2, 3, 0)

        return type(self)(*map(part, self._fields, self))

    @property
    def features(self) -> Features:
        return Features(self.blocks, self.brightness, self.levels)

    def jittered_features(self, generator: torch.Generator) -> Features:
        """With an offset for each example, so that no guess rests on a quirk of the simulator.

        Colour has three times the features, and larger offsets would blur its finer clues.
        """
        channels, rings = self.levels.shape[1], len(RINGS)
        spectral = ([0.01] * rings + [0.025] * (SPECTRAL - rings)) * channels
        local, gaps, levels = [0.025] * LOCAL * channels, [0.1] * 4, [0.01] * channels
        skew_and_kurtosis, shares_and_ranks = [0.08] * 2, [0.01] * 5
        spreads = spectral + local + gaps + levels + skew_and_kurtosis + shares_and_ranks
        offsets = torch.randn(len(self.blocks), 1, len(spreads), generator=generator) / channels
        return self.features._replace(blocks=self.blocks + torch.tensor(spreads) * offsets)


def _example(simulator: Simulator, kind: str) -> Examples | None:
    rng = simulator.rng
    pair = _of_any_size(rng, simulator.draw(rng.pick(_SIDES), kind), kind)
    scales = torch.ones(simulator.channels)
    if not pair.clipped and rng.happens(_RESCALED_SHARE):  # bands in units of their own
        scales = (rng.log_uniform(0.3, 3) * rng.randn(len(scales))).exp()
        scales /= scales.max()
    noisy, noise = (x * scales[:, None, None] for x in (pair.noisy, pair.noisy - pair.clean))
    found, described = block_features(as_blocks(mosaic_of(noisy, _BLOCKS)), 1)
    blocks, brightness, levels = (part[0] for part in described)
    if brightness.isnan().all():
        return None
    values = found.values[0, ~brightness.isnan()]
    lowest, highest = values[:, -2].min(), values[:, -1].max()
    knots = knots_of(brightness[None].numpy(), torch.tensor([[lowest, highest]]).numpy())
    squares = as_blocks(mosaic_of(noise, _BLOCKS)).square().mean((2, 3))
    variance = squares[~brightness.isnan()].mean(0)
    cut_off = ((noisy == lowest) | (noisy == highest)) & (noise.abs() > 0.004)
    spare = _BLOCKS - len(blocks)
    clean, crop_noise = _crops(rng, torch.stack([pair.clean, pair.noisy - pair.clean]))
    return Examples(
        torch.nn.functional.pad(blocks, (0, 0, 0, spare)).half(),
        torch.nn.functional.pad(brightness, (0, spare), value=torch.nan),
        levels,
        torch.from_numpy(knots).float()[0],
        clean.half(),
        crop_noise.half(),
        scales,
        torch.nn.functional.pad(squares.mean(1), (0, spare)),
        variance,
        _spectrum(noise * (variance.mean() / variance.clamp_min(1e-20)).sqrt()[:, None, None]),
        torch.tensor(pair.clipped and float(cut_off.float().mean()) > 1e-3),
    )


def _of_any_size(rng: RandomSource, pair: Pair, kind: str) -> Pair:
    both = torch.stack(pair[:2])
    small_share, thin_share = (0.65, 0.7) if kind == "plain" else (_SMALL_SHARE, _THIN_SHARE)
    if rng.happens(small_share):
        height, width = (round(rng.log_uniform(BLOCK, 80)) for _ in range(2))
        both = both[..., :height, :width]
    elif rng.happens(thin_share):  # strips of the picture, laid end to end
        height = int(rng.log_uniform(1, BLOCK))
        strips = both.split(BLOCK, 2)[: 1 + rng.below(both.shape[2] // BLOCK)]
        both = torch.cat([s.flip(3) if i % 2 else s for i, s in enumerate(strips)], 3)[
            :, :, :height
        ]
        both = both.mT if rng.happens(0.5) else both
    return Pair(both[0], both[1], pair.clipped)


def _crops(rng: RandomSource, both: Tensor) -> Tensor:
    """(2, crops, C, CROP, CROP) from (2, C, H, W), which is mirrored if it is too small."""
    crops = []
    for _ in range(_CROPS):
        starts = {dim: rng.below(max(both.shape[dim] - CROP, 0) + 1) for dim in (2, 3)}
        lines = (source_indices(both, dim, at, at + CROP, "reflect") for dim, at in starts.items())
        crops.append(gather(both, *lines))
    return torch.stack(crops, 1)


def _spectrum(noise: Tensor) -> Tensor:
    axes = mixed(colour_axes(len(noise)), noise)[:, :128, :128]
    rows, cols = axes.mean(2, keepdim=True), axes.mean(1, keepdim=True)
    variances = torch.stack([line.var((1, 2), correction=0) for line in (rows, cols)], 1)
    stripes = (variances - 4 * variances.flip(1)).relu()
    for line, present in zip((rows, cols), stripes.T > 0, strict=True):
        axes = axes - line * present[:, None, None]
    power = torch.fft.fft2(axes - axes.mean((1, 2), keepdim=True), norm="ortho").abs().square()
    return torch.cat([power.flatten(1) @ _ring_means(*power.shape[1:]), stripes], 1)


@cache
def _ring_means(height: int, width: int) -> Tensor:
    radius = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(width)).ravel()
    weights = (ring_weights(radius) + 1e-9) * (radius[:, None] > 0)
    return torch.from_numpy(weights / weights.sum(0)).float()
