"""Fitting the network that restores the tone of clipped photos, on what the denoiser leaves."""

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.noise.estimator import Estimator
from patchpca.retouch.tone import ToneNetwork, cell_statistics, tone_shift
from patchpca.training.blind import CropDenoiser, denoised
from patchpca.training.examples import Examples
from patchpca.training.loop import descend

_BATCH = 32


@torch.no_grad()
def _cases(
    model: CropDenoiser, estimator: Estimator, batch: Examples
) -> tuple[Tensor, Tensor, Tensor]:
    """Each crop's cells, the error of each cell's mean, and the error that no shift can remove."""
    result = denoised(model, estimator(batch.features), batch, turn=False)
    noisy, result, clean = (
        x.permute(3, 0, 1, 2).contiguous() for x in (batch.clean + batch.noise, result, batch.clean)
    )
    low, high = (batch.knots[:, end, None, None, None] for end in (0, -1))
    # The crops are stored in 16 bits, which moves their pixels slightly off the limits.
    for limit in (low, high):
        noisy = torch.where((noisy - limit).abs() < 1e-3, limit, noisy)
    error = (result - clean) / (high - low)
    coarse = F.avg_pool2d(error, CELL)
    rest = error.square().mean((1, 2, 3)) - coarse.square().mean((1, 2, 3))
    return cell_statistics(noisy, result, low, high), coarse, rest


def fit_tone(
    model: CropDenoiser,
    estimator: Estimator,
    examples: Examples,
    generator: torch.Generator,
    steps: int,
) -> ToneNetwork:
    clipped = Examples(*(field[examples.clipped] for field in examples))
    batches = (clipped.draw(_BATCH, generator) for _ in range(steps // 20 + 1))
    cases = [_cases(model, estimator, batch) for batch in batches]
    cells, errors, rests = map(torch.cat, zip(*cases, strict=True))
    network = ToneNetwork()

    def loss(_: bool) -> Tensor:
        chosen = torch.randint(len(cells), (_BATCH,), generator=generator)
        left = errors[chosen] + tone_shift(network, cells[chosen])
        return (left.square().mean((1, 2, 3)) + rests[chosen] + 1e-5).log().mean()

    descend({network: 0.005}, loss, steps)
    return network
