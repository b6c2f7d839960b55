"""Fitting the volume model on generated volumes under white noise."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from patchpca.dct import dct_matrix
from patchpca.models.adaptive import AdaptivePatchPCA
from patchpca.models.slabs import CUTS, PASSES, SLAB
from patchpca.rules.separable import patch_axis
from patchpca.training.filters import luma
from patchpca.training.loop import LEARNING_RATE, Progress, descend
from patchpca.training.passes import NATIVE_BATCH, Operands, removed_by_pass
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
        """Crops (D, H, W, B) after each pass. The bases get a gradient only if they may `turn`."""
        with torch.set_grad_enabled(turn and torch.is_grad_enabled()):
            bases = self.bases()
        rules = self.white_profiles() ** -2, *bases, self.pools(), self.hidden, self.hidden_bias
        x = noisy
        for cut, feedback, precision, *shared, hidden_bias, head, head_bias in zip(
            CUTS, self.feedback, *rules, self.head, self.head_bias, strict=True
        ):
            x = x if x is noisy else torch.lerp(x, noisy, feedback)
            layers, places = cut.layers(x.shape[cut.axis], x.device)
            slabs = x.movedim(cut.axis, 0).index_select(0, layers).unflatten(0, (-1, SLAB))
            mixed = (self.mix @ slabs.flatten(2)).view(slabs.shape).movedim(0, 3).flatten(3)
            rows, cols = (patch_axis(mixed, dim, cut.grid.offset[dim - 1])[0] for dim in (1, 2))
            levels = (sigma**-2).repeat(len(slabs)).expand(rows.patches, cols.patches, -1)
            precision, hidden_bias, head_bias = (
                one[..., None].expand(*one.shape, mixed.shape[3])
                for one in (precision, hidden_bias, head_bias)
            )
            rule = precision, *shared, hidden_bias, head, head_bias
            operands = Operands._make((mixed, levels, *rule))
            removed = removed_by_pass(operands, cut.grid.offset)
            removed = removed.unflatten(3, (len(slabs), -1)).movedim(3, 0).flatten(2)
            removed = (self.mix.T @ removed).view(slabs.shape).flatten(0, 1)
            x = x - removed.index_select(0, places).movedim(0, cut.axis)
            yield x


def volume_loss(model: TrainableSlabs, volumes: Tensor, rng: RandomSource, turn: bool) -> Tensor:
    def crop() -> Tensor:
        volume = volumes[rng.below(len(volumes))]
        volume = volume.mT if rng.happens(0.5) else volume
        for dim, size in enumerate(_CROP):
            volume = volume.narrow(dim, rng.below(SIDE - size + 1), size)
        return volume.flip([dim for dim in range(3) if rng.happens(0.5)])

    clean = torch.stack([crop() for _ in range(NATIVE_BATCH)], 3).float()
    low, high = _NOISE_RANGE
    levels = [rng.log_uniform(low, high) for _ in range(NATIVE_BATCH - 1)]
    # From one crop with far less noise, the rule learns to leave clean 16-bit data alone.
    sigma = torch.tensor([*levels, low * 0.002 ** (rng.uniform(0, 1) ** 2)])
    weights = torch.full((*_CROP, 1), _RIM_WEIGHT)
    weights[_RIM:-_RIM, _RIM:-_RIM, _RIM:-_RIM] = 1
    results = list(model.results(clean + sigma * rng.randn(*clean.shape), sigma, turn))
    loss = torch.zeros(())
    for quality, share in _QUALITY_WEIGHTS.items():
        squares = (results[PASSES[quality] - 1] - clean).square()
        errors = (squares * (weights / weights.sum())).sum((0, 1, 2))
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
