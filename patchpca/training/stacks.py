"""Fitting the volume model on generated volumes under white noise."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from patchpca.models.adaptive import AdaptivePatchPCA
from patchpca.models.slabs import CUTS, PASSES, SLAB
from patchpca.support.dct import dct_matrix
from patchpca.training.filters import luma
from patchpca.training.loop import LEARNING_RATE, Progress, descend
from patchpca.training.passes import NATIVE_BATCH, shrunk
from patchpca.training.random_source import RandomSource
from patchpca.training.solids import SIDE, Solid
from patchpca.training.trainable import TrainableCascade

VOLUME_STEPS = 1800
_CROP = (20, 20, 24)
_NOISE_RANGE = (0.025, 0.4)
_QUALITY_WEIGHTS = {"fast": 0.15, "balanced": 0.45, "best": 0.4}
_RIM, _RIM_WEIGHT = 3, 0.25  # a crop has much more border than a volume


class TrainableSlabs(TrainableCascade):
    def __init__(self, generator: torch.Generator) -> None:
        mix = torch.from_numpy(dct_matrix(SLAB)).float()
        super().__init__([cut.grid for cut in CUTS], mix, generator)

    def results(self, noisy: Tensor, sigma: Tensor, turn: bool) -> Iterator[Tensor]:
        """Crops (B, D, H, W) after each pass. The bases get a gradient only if they may `turn`."""
        x = noisy
        for cut, feedback, rule in zip(CUTS, self.feedback, self.rules(turn), strict=True):
            x, axis = x if x is noisy else torch.lerp(x, noisy, feedback), cut.axis + 1
            layers, places = cut.layers(x.shape[axis], x.device)
            slabs = x.movedim(axis, 1).index_select(1, layers).unflatten(1, (-1, SLAB))
            levels = sigma.repeat_interleave(slabs.shape[1])[:, None, None]
            result = shrunk(slabs.flatten(0, 1), levels, rule, cut.grid.offset)
            x = result.view(slabs.shape).flatten(1, 2).index_select(1, places).movedim(1, axis)
            yield x


def volume_loss(model: TrainableSlabs, volumes: Tensor, rng: RandomSource, turn: bool) -> Tensor:
    def crop() -> Tensor:
        volume = volumes[rng.below(len(volumes))]
        volume = volume.mT if rng.happens(0.5) else volume
        for dim, size in enumerate(_CROP):
            volume = volume.narrow(dim, rng.below(SIDE - size + 1), size)
        return volume.flip([dim for dim in range(3) if rng.happens(0.5)])

    clean = torch.stack([crop() for _ in range(NATIVE_BATCH)]).float()
    low, high = _NOISE_RANGE
    levels = [rng.log_uniform(low, high) for _ in range(NATIVE_BATCH - 1)]
    # From one crop with far less noise, the rule learns to leave clean 16-bit data alone.
    sigma = torch.tensor([*levels, low * 0.002 ** (rng.uniform(0, 1) ** 2)])
    weights = torch.full(_CROP, _RIM_WEIGHT)
    weights[_RIM:-_RIM, _RIM:-_RIM, _RIM:-_RIM] = 1
    noisy = clean + sigma[:, None, None, None] * rng.randn(*clean.shape)
    results = list(model.results(noisy, sigma, turn))
    loss = torch.zeros(())
    for quality, share in _QUALITY_WEIGHTS.items():
        squares = (results[PASSES[quality] - 1] - clean).square()
        errors = (squares * (weights / weights.sum())).sum((1, 2, 3))
        loss = loss + share * (errors + 0.008 * sigma**2 / (sigma + low) ** 0.8).log().mean()
    return loss


def fit_volume_model(
    photos: Sequence[Tensor],
    steps: int = VOLUME_STEPS,
    seed: int = 0,
    progress: Progress = lambda: None,
) -> AdaptivePatchPCA:
    """`photos` are (3, H, W), from 0 to 1. The model's passes go with `CUTS`."""
    rng, greys = RandomSource(seed), [luma(photo) for photo in photos]
    volumes = torch.stack([Solid(rng, greys).drawn().half() for _ in range(steps // 3 + 1)])
    model = TrainableSlabs(rng.torch)
    descend(
        {model: LEARNING_RATE},
        lambda turn: volume_loss(model, volumes, rng, turn),
        steps,
        progress,
    )
    return AdaptivePatchPCA(model.passes())
