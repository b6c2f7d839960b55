"""Fitting the adaptive model: gradient descent on the error of the denoised crops."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchpca.models.cascade import Grid, Pass
from patchpca.noise.bands import BANDS, LAGS, NoiseShape
from patchpca.ops import checks
from patchpca.rules.separable import SEPARABLE_STRIDE
from patchpca.training import DEFAULT_STEPS
from patchpca.training.crops import Crops
from patchpca.training.optimizer import RotatedAdam
from patchpca.training.passes import NATIVE_BATCH
from patchpca.training.trainable import TrainableCascade

# The scale of each pass. Coarse passes come first: patch means pass unchanged, so only they remove
# blotches. One channel has no colour to lean on and costs less, so it gets more passes.
_COLOUR_SCALES = {"fast": [4, 1], "balanced": [4, 1, 1], "best": [4, 2, *[1] * 8]}
_GREY_SCALES = {"fast": [4, 1], "balanced": [4, 2, 1, 1, 1, 1], "best": [4, 2, *[1] * 12]}
# Passes take these in turn, so that each one's patches straddle the edges of the last one's.
_OFFSETS = ((0, 0), (2, 2), (0, 2), (2, 0), (1, 1), (3, 3), (1, 3), (3, 1))

_NOISE_RANGE = (6 / 255, 66 / 255)
# Some crops have far less noise, from which the rule learns to leave clean 16-bit data alone, and
# some have far more.
_FAINT_SHARE, _DROWNED_SHARE = 0.07, 0.02
LEARNING_RATE = 0.008
_TURN_EVERY = 4  # steps between those on which the bases learn
_RIM, _RIM_WEIGHT = 4, 0.4  # a crop has much more border than a picture

Progress = Callable[[], object]


def grids_for(channels: int, quality: str) -> list[Grid]:
    scales = (_GREY_SCALES if channels == 1 else _COLOUR_SCALES)[quality]
    return [
        Grid(scale, SEPARABLE_STRIDE, _OFFSETS[scales[:index].count(scale) % len(_OFFSETS)])
        for index, scale in enumerate(scales)
    ]


def squared_errors(error: Tensor) -> Tensor:
    """The mean square of each channel of each crop (C, H, W, B), with the rim counted less."""
    weights = torch.full_like(error[0, :, :, :1], _RIM_WEIGHT)
    weights[_RIM:-_RIM, _RIM:-_RIM] = 1
    return (error.square() * (weights / weights.sum())).sum((1, 2))


def _streaked(white: Tensor, generator: torch.Generator) -> tuple[Tensor, NoiseShape]:
    """`white` (B, C, H, W) smeared in any direction, and its shape as a sample would give it."""
    angle, length, width, rough = torch.rand(4, len(white), 1, 1, 1, generator=generator)
    down, across = torch.meshgrid(*map(torch.fft.fftfreq, white.shape[2:]), indexing="ij")
    turned = torch.complex(down, across) * (math.tau * 1j * angle).exp() * math.tau
    power = (-((5 * length * turned.real) ** 2) - (2 * width**2 * turned.imag) ** 2).exp()
    power = torch.lerp(power / power.mean((2, 3), True), torch.ones(()), rough**3 / 2)
    lags = torch.fft.ifft2(power).real.roll((LAGS // 2,) * 2, (2, 3))[..., :LAGS, :LAGS]
    spectrum = F.pad(lags.flatten(2), (BANDS, 0)).expand(*white.shape[:2], -1)
    noise = torch.fft.ifft2(torch.fft.fft2(white) * power.sqrt()).real
    return noise, NoiseShape(spectrum, torch.ones(white.shape[:2]))


def known_noise_loss(
    model: TrainableCascade, crops: Crops, count: int, turn: bool, streaks: bool = False
) -> Tensor:
    """For noise that the model is told of, which is white unless it has `streaks`."""
    clean, generator = crops.draw(count), crops.generator
    level, kind = torch.rand(2, count, generator=generator)
    low, high = _NOISE_RANGE
    sigma = low * (high / low) ** ((torch.arange(count) + level) / count)
    sigma = torch.where(kind < _FAINT_SHARE, low * 0.002 ** (level**2), sigma)
    sigma = torch.where(kind > 1 - _DROWNED_SHARE, high * 8**level, sigma)
    white = torch.randn(count, *clean.shape[:3], generator=generator)
    noise, shape = _streaked(white, generator) if streaks else (white, None)
    noisy = clean + sigma * noise.movedim(0, 3)
    clean, sigma, noisy = (tensor.to(model.mix) for tensor in (clean, sigma, noisy))
    errors = squared_errors(model(noisy, sigma**2, shape, turn) - clean).mean(0)
    # The logarithm weighs all levels of noise alike. The usual error at each level is added to it,
    # or flat crops would count for more than they do in a picture.
    return (errors + 0.02 * sigma**2 / (sigma + low) ** 0.8).log().mean()


def descend(
    rates: Mapping[nn.Module, float],
    loss: Callable[[bool], Tensor],
    steps: int,
    progress: Progress = lambda: None,
) -> None:
    """Lower `loss` by moving each module at its rate. It is told when the bases learn."""
    optimizers = [RotatedAdam(one, isinstance(one, TrainableCascade)) for one in rates]
    for step in range(steps):
        with torch.enable_grad():
            loss(step % _TURN_EVERY == 0).backward()
        for optimizer, rate in zip(optimizers, rates.values(), strict=True):
            optimizer.step(rate * min((step + 1) / 50, 1, 1.5 * (1 - step / steps)))
        progress()


def train(
    images: Tensor | Iterable[Tensor],
    quality: str,
    *,
    steps: int = DEFAULT_STEPS,
    batch_size: int = NATIVE_BATCH,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Progress = lambda: None,
) -> list[Pass]:
    """Fit the passes of `quality` on crops under white noise of many levels.

    The images are held in memory. `progress` is called after every step.
    """
    checks.whole_number("steps", steps, 1, 10**9)
    checks.whole_number("batch_size", batch_size, 1, 10**6)
    generator = torch.Generator().manual_seed(seed)
    crops = Crops(images, generator)
    grids = grids_for(crops.channels, quality)
    model = TrainableCascade(grids, crops.colour_axes(), generator).to(device)

    def loss(turn: bool) -> Tensor:
        return known_noise_loss(model, crops, batch_size, turn)

    descend({model: LEARNING_RATE}, loss, steps, progress)
    return model.cpu().passes()
