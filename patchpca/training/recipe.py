"""How the shipped denoisers, noise estimators and tone network are fitted.

Each denoiser is first fitted on white noise of a known level. The estimator first learns to
describe simulated noise, and is then fitted together with "balanced" on the denoised error, which
teaches it to remove less when in doubt. "fast" and "best" then learn to work with that estimator.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from patchpca.noise.bands import colour_axes
from patchpca.noise.estimator import Estimator
from patchpca.retouch.tone import ToneNetwork
from patchpca.training import blind
from patchpca.training.crops import Crops
from patchpca.training.examples import Examples
from patchpca.training.filters import luma
from patchpca.training.loop import LEARNING_RATE, descend, grids_for, white_noise_loss
from patchpca.training.passes import NATIVE_BATCH
from patchpca.training.random_source import RandomSource
from patchpca.training.scenes import Scenes
from patchpca.training.simulator import Simulator
from patchpca.training.tone import fit_tone
from patchpca.training.trainable import TrainableCascade


class _Plan(NamedTuple):
    white_steps: int
    blind_steps: int
    simulated: int  # crops of simulated noise in a blind step, beside a batch of white noise
    white_weight: float
    blind_rate: float


_PLANS = {
    "fast": _Plan(400, 3000, NATIVE_BATCH, 1, 0.007),
    "balanced": _Plan(2000, 5000, 2 * NATIVE_BATCH, 1, 0.006),
    "best": _Plan(6000, 3500, NATIVE_BATCH, 2, 0.004),
}
_PICTURES, _PICTURE_SIDE, _NATURAL_SHARE = 5000, 128, 0.93
_EXAMPLES, _ESTIMATOR_STEPS, _TONE_STEPS = 32_000, 6000, 5000
_REFRESH_EVERY = 500  # steps between measurements of the bands that the bases see


class Recipe:
    """Fits what is asked for, and what that depends on, once. `effort` scales every count."""

    def __init__(self, photos: Sequence[Tensor], channels: int, effort: float = 1) -> None:
        self.scenes, self.channels, self.effort = Scenes(photos), channels, effort
        self.generator = torch.Generator().manual_seed(0)

    def denoiser(self, quality: str) -> TrainableCascade:
        if quality == "balanced":
            return self._together[0]
        return self._fitted(quality, self.estimator().requires_grad_(False))

    def estimator(self) -> Estimator:
        return self._together[1]

    def tone_network(self) -> ToneNetwork:
        return fit_tone(*self._together, self._examples, self.generator, self._scaled(_TONE_STEPS))

    def _scaled(self, count: int) -> int:
        return max(round(count * self.effort), 1)

    @cached_property
    def _crops(self) -> Crops:
        rng, count = RandomSource(0), self._scaled(_PICTURES)
        drawn = (self.scenes.any(rng, _PICTURE_SIDE, _NATURAL_SHARE) for _ in range(count))
        return Crops(map(luma, drawn) if self.channels == 1 else drawn, self.generator)

    @cached_property
    def _examples(self) -> Examples:
        simulator = Simulator(self.scenes, self.channels, RandomSource(self.channels))
        return Examples.simulate(simulator, self._scaled(_EXAMPLES))

    @cached_property
    def _together(self) -> tuple[TrainableCascade, Estimator]:
        estimator = Estimator(self.channels)

        def loss(_: bool) -> Tensor:
            batch = self._examples.draw(64, self.generator, crops=False)
            prediction = estimator(batch.features)
            return blind.measurement_loss(prediction, batch) + blind.description_loss(
                prediction, batch
            )

        descend({estimator: 0.003}, loss, self._scaled(_ESTIMATOR_STEPS))
        return self._fitted("balanced", estimator), estimator

    def _fitted(self, quality: str, estimator: Estimator) -> TrainableCascade:
        plan, grids = _PLANS[quality], grids_for(self.channels, quality)
        model = TrainableCascade(grids, colour_axes(self.channels), self.generator)
        steps = iter(range(self._scaled(plan.blind_steps)))

        def white(turn: bool) -> Tensor:
            return white_noise_loss(model, self._crops, NATIVE_BATCH, turn)

        def mixed(turn: bool) -> Tensor:
            if next(steps) % _REFRESH_EVERY == 0:
                model.measure_bands()
            batch = self._examples.draw(plan.simulated, self.generator)
            prediction = estimator(batch.features)
            loss = blind.error_loss(blind.denoised(model, prediction, batch, turn), batch)
            loss += 0.3 * blind.measurement_loss(prediction, batch)
            return (
                loss
                + 0.05 * blind.description_loss(prediction, batch)
                + plan.white_weight * white(turn)
            )

        descend({model: LEARNING_RATE}, white, self._scaled(plan.white_steps))
        descend({model: plan.blind_rate, estimator: 0.001}, mixed, self._scaled(plan.blind_steps))
        return model
