"""How the shipped denoisers, noise estimators and tone network are fitted.

Each denoiser is first fitted on white noise of a known level. The estimator first learns to
describe simulated noise, and from a Wiener filter's errors to remove less when in doubt. It is then
fitted together with "balanced", and "fast" and "best" learn to work with it. If only one of the
estimator and "balanced" is to be fitted, the shipped one stands in for the other.
"""

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchpca.models.adaptive import shipped_model
from patchpca.noise.bands import colour_axes
from patchpca.noise.estimator import Estimator
from patchpca.noise.steps import shipped_estimator
from patchpca.retouch.tone import ToneNetwork
from patchpca.training import blind
from patchpca.training.crops import Crops
from patchpca.training.examples import Examples
from patchpca.training.filters import luma
from patchpca.training.loop import LEARNING_RATE, descend, grids_for, known_noise_loss
from patchpca.training.passes import NATIVE_BATCH
from patchpca.training.random_source import RandomSource
from patchpca.training.scenes import Scenes
from patchpca.training.simulator import KINDS
from patchpca.training.tone import fit_tone
from patchpca.training.trainable import TrainableCascade


class _Plan(NamedTuple):
    white_steps: int
    blind_steps: int
    simulated: int  # crops of simulated noise in a blind step, beside a batch of white noise
    white_weight: float
    blind_rate: float


_PLANS = {
    "fast": _Plan(5000, 3000, NATIVE_BATCH, 1, 0.007),
    "balanced": _Plan(7000, 5000, 2 * NATIVE_BATCH, 1, 0.006),
    "best": _Plan(11000, 3500, NATIVE_BATCH, 2, 0.004),
}
_PICTURES, _PICTURE_SIDE, _NATURAL_SHARE = 5000, 128, 0.93
_EXAMPLES = 270  # for each share of a kind. With fewer, an estimator learns them by heart.
_ESTIMATOR_STEPS, _TONE_STEPS = 5000, 5000
_ESTIMATOR_RATE, _KEPT_STEPS = 0.001, 3000  # for its steps through a denoiser, and a shipped one
_REFRESH_EVERY = 500  # steps between measurements of the bands that the bases see
_STREAKS_EVERY = 4  # steps. Grey scans have noise with a direction, which users point at.


class Recipe:
    """Fits each part once, when it is first asked for. `effort` scales every count.

    `kept` may hold "noise" and "balanced", which are then taken from the package.
    """

    def __init__(
        self, photos: Sequence[Tensor], channels: int, effort: float = 1, kept: Collection[str] = ()
    ) -> None:
        self.kept = kept
        self.scenes, self.channels, self.effort = Scenes(photos), channels, effort
        self.generator = torch.Generator()

    def denoiser(self, quality: str) -> Any:
        if quality == "balanced":
            return self._together[0]
        return self._fitted(quality, self.estimator().requires_grad_(False))

    def estimator(self) -> Estimator:
        return self._together[1]

    def tone_network(self) -> ToneNetwork:
        model, estimator = self._together
        self._begin()
        return fit_tone(model, estimator, self._examples, self.generator, self._scaled(_TONE_STEPS))

    def _begin(self, stage: int = 0) -> None:
        """Each stage seeds itself, so a model is the same whichever others are fitted with it."""
        torch.manual_seed(stage)
        self.generator.manual_seed(stage)

    def _scaled(self, count: int) -> int:
        return max(round(count * self.effort), 1)

    @cached_property
    def _crops(self) -> Crops:
        rng, count = RandomSource(0), self._scaled(_PICTURES)
        drawn = (self.scenes.any(rng, _PICTURE_SIDE, _NATURAL_SHARE) for _ in range(count))
        return Crops(map(luma, drawn) if self.channels == 1 else drawn, self.generator)

    @cached_property
    def _examples(self) -> Examples:
        shares = {kind: both[self.channels > 1] for kind, both in KINDS.items()}
        counts = {kind: self._scaled(_EXAMPLES * share) for kind, share in shares.items() if share}
        return Examples.simulate(self.scenes, self.channels, counts)

    @cached_property
    def _together(self) -> tuple[blind.CropDenoiser, Estimator]:
        cpu = torch.device("cpu")
        estimator = shipped_estimator(self.channels, cpu) if "noise" in self.kept else self._alone()
        if "balanced" not in self.kept:
            return self._fitted("balanced", estimator), estimator
        model = blind.on_crops(shipped_model(self.channels, "balanced", "auto", cpu))
        if "noise" not in self.kept:
            loss = partial(self._blind_loss, model, estimator, _PLANS["balanced"].simulated)
            descend({estimator: _ESTIMATOR_RATE}, loss, self._scaled(_KEPT_STEPS))
        return model, estimator

    def _alone(self) -> Estimator:
        self._begin()
        estimator, steps = Estimator(self.channels), self._scaled(_ESTIMATOR_STEPS)
        descend({estimator: 0.003}, lambda _: self._loss_alone(estimator), steps)
        return estimator

    def _blind_loss(
        self, model: blind.CropDenoiser, estimator: Estimator, count: int, turn: bool
    ) -> Tensor:
        batch = self._examples.draw(count, self.generator)
        prediction = estimator(batch.jittered_features(self.generator))
        loss = blind.error_loss(blind.denoised(model, prediction, batch, turn), batch)
        learns = prediction.log_variance.requires_grad
        return loss + 0.25 * self._loss_alone(estimator) if learns else loss

    def _loss_alone(self, estimator: Estimator) -> Tensor:
        batch = self._examples.draw(64, self.generator, crops=False)
        prediction = estimator(batch.jittered_features(self.generator))
        return (
            blind.measurement_loss(prediction, batch)
            + 0.35 * blind.description_loss(prediction, batch)
            + 1.5 * blind.shrinkage_loss(prediction, batch)
        )

    def _known_loss(self, model: TrainableCascade, turn: bool, streaks: bool = False) -> Tensor:
        return known_noise_loss(model, self._crops, NATIVE_BATCH, turn, streaks)

    def _on_white_noise(self, quality: str) -> TrainableCascade:
        grids, steps = grids_for(self.channels, quality), _PLANS[quality].white_steps
        # From a random start, the long grey cascade switches a third of its passes off for good.
        start, rate = None, LEARNING_RATE
        if self.channels == 1 and quality == "best":
            start, rate = self._on_white_noise("balanced"), LEARNING_RATE / 2
        self._begin()
        model = TrainableCascade(grids, colour_axes(self.channels), self.generator)
        if start is not None:
            model.start_from(start)
        descend({model: rate}, partial(self._known_loss, model), self._scaled(steps))
        return model

    def _fitted(self, quality: str, estimator: Estimator) -> TrainableCascade:
        plan, model = _PLANS[quality], self._on_white_noise(quality)
        steps = iter(range(self._scaled(plan.blind_steps)))

        def mixed(turn: bool) -> Tensor:
            if (step := next(steps)) % _REFRESH_EVERY == 0:
                model.measure_bands()
            loss = self._blind_loss(model, estimator, plan.simulated, turn)
            streaks = self.channels == 1 and step % _STREAKS_EVERY == 1
            return loss + plan.white_weight * self._known_loss(model, turn, streaks)

        self._begin(1)
        rates = {model: plan.blind_rate, estimator: _ESTIMATOR_RATE}
        descend(rates, mixed, self._scaled(plan.blind_steps))
        return model
