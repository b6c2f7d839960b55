"""The small fitted network that reads the noise from the statistics of a plane's blocks.

It scores each block, averages the blocks in several ways that it has learnt, such as by favouring
the flat or the dark ones, and reads the noise from those averages. All that it sees is relative to
the plane's own level of detail, so it needs no range of values.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchpca.noise.bands import BANDS, RINGS
from patchpca.noise.blocks import LOCAL, SHAPES, SPECTRAL, Statistics
from patchpca.support.array_types import Array

# The noise is described at the lowest value, at these quantiles of brightness, and at the highest.
KNOT_QUANTILES = (0.08, 0.35, 0.65, 0.92)
KNOTS = len(KNOT_QUANTILES) + 2
HEADS, _VALUES, _WIDTH = 8, 32, 80
ENERGY_RANGE = -14, 10  # the log energies that it tells apart, relative to the level
ENOUGH_BLOCKS = 64  # more than this many leave it no surer
# Channels whose log levels differ by less than this start out with the same gain.
_LIKE_LEVELS = 1.0


class Features(NamedTuple):
    """Of one plane, or with a first axis of planes."""

    blocks: Tensor  # (N, F); a row of zeros for a block that is not usable
    brightness: Tensor  # (N,), NaN for a block that is not usable
    levels: Tensor  # (C,), the log energy of each channel's fine detail


class Prediction(NamedTuple):
    """The noise of B planes. Variances are in the units of the pixels."""

    log_variance: Array  # (B,), as measured
    log_spectrum: Array  # (B, C, BANDS), of the noise to remove, which is less when in doubt
    log_gains: Array  # (B, C)
    log_curve: Array  # (B, KNOTS), the variance at each knot over that at the inner ones
    clipped: Array  # (B,), the log odds that noise was clipped at the lowest or highest value


def feature_count(channels: int) -> int:
    return channels * (SPECTRAL + LOCAL + 1) + SHAPES + 6


def features(found: Statistics) -> Features:
    spectral, local, level, shapes, values = found
    levels = known_median(level.mT)
    top = levels.nan_to_num(-torch.inf).amax(-1, keepdim=True)[..., None, :]
    levels = levels[..., None, :].where(~levels[..., None, :].isnan(), top)
    brightness, low, high = values[..., :-2].mean(-1, True), values[..., -2:-1], values[..., -1:]
    usable = ~brightness.isnan()
    lowest = low.nan_to_num(torch.inf).amin(-2, keepdim=True)
    highest = high.nan_to_num(-torch.inf).amax(-2, keepdim=True)
    gaps = torch.cat([low - lowest, highest - high, brightness - lowest, highest - brightness], -1)
    energies = [
        spectral.flatten(-2) - top,
        (local - levels[..., None]).flatten(-2),
        2 * gaps.log().float() - top - 2,
        (levels - top).expand_as(level),
    ]
    rank = 2 * (brightness > brightness.mT).sum(-1, True) / usable.sum(-2, True) - 1
    rows = torch.cat([torch.cat(energies, -1).clamp(*ENERGY_RANGE) / 3, shapes, rank, rank**2], -1)
    return Features(rows.where(usable, 0), brightness[..., 0], levels[..., 0, :])


def ring_energies(batch: Features) -> Tensor:
    """(B, N, C, rings): the mean energies of the blocks, read back from their features."""
    spectral = batch.blocks[..., : batch.levels.shape[1] * SPECTRAL].unflatten(2, (-1, SPECTRAL))
    return (3 * spectral[..., : len(RINGS)] + batch.levels.amax(1).view(-1, 1, 1, 1)).exp()


def peakedness(batch: Features) -> Tensor:
    """(B, N): the log of the mean energy in luma's two finest rings over their typical energy."""
    means, typical = (batch.blocks[..., end - 2 : end] for end in (len(RINGS), SPECTRAL))
    return 3 * (means - typical).amax(-1)


def known_median(x: Tensor) -> Tensor:
    """Of each row, without NaN. torch's own refuses a GPU when asked to be deterministic."""
    return x.sort()[0].gather(-1, (~x.isnan()).sum(-1, keepdim=True) // 2)[..., 0]


def knots_of(brightness: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """(B, KNOTS) from (B, N) and (B, 2). NumPy's `nanquantile` would loop over the planes."""
    places = ((brightness == brightness).sum(1, keepdims=True) - 1) * np.array(KNOT_QUANTILES)
    ranked, plane = np.sort(brightness), np.arange(len(places))[:, None]
    below, above = (ranked[plane, one.astype(int)] for one in (places, np.ceil(places)))
    return np.hstack([limits[:, :1], below + places % 1 * (above - below), limits[:, 1:]])


class Estimator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        inputs, pooled = feature_count(channels), HEADS * _VALUES + 1
        self.block_layers = nn.ModuleList([nn.Linear(inputs, _WIDTH), nn.Linear(_WIDTH, _WIDTH)])
        self.block_output = nn.Linear(inputs + _WIDTH, HEADS + _VALUES)
        self.plane_layers = nn.ModuleList([nn.Linear(pooled, _WIDTH), nn.Linear(_WIDTH, _WIDTH)])
        self.plane_output = nn.Linear(pooled + _WIDTH, channels * (BANDS + 1) + KNOTS + 2)
        nn.init.zeros_(self.plane_output.weight)
        self.of_blocks = (*self.block_layers, self.block_output)
        self.of_planes = (*self.plane_layers, self.plane_output)

    def forward(self, batch: Features) -> Prediction:
        usable = ~batch.brightness.isnan()
        inputs = plane_inputs(network(batch.blocks, self.of_blocks, usable), usable.sum(1))
        return prediction_of(network(inputs, self.of_planes), batch.levels)


def network(rows: Tensor, layers: tuple[nn.Module, ...], usable: Tensor | None = None) -> Tensor:
    """Its last layer also sees the inputs. Given which rows (B, N) are `usable`, it pools them."""
    hidden = F.silu(layers[1](F.silu(layers[0](rows))))
    out = layers[2](torch.cat([rows, hidden], -1))
    if usable is None:
        return out
    scores = out[..., :HEADS].masked_fill(~usable[..., None], -1e30)
    return (scores.mT.softmax(2) @ out[..., HEADS:]).flatten(1)


# These two take tensors in a fit, and in an estimate NumPy arrays, whose small steps are quicker.
def plane_inputs(pooled: Array, usable: Array) -> Array:
    """From the pooled outputs of each plane's blocks, and how many of them are `usable`."""
    xp: Any = torch if isinstance(pooled, Tensor) else np
    doubt = xp.log(ENOUGH_BLOCKS / usable.clip(1, ENOUGH_BLOCKS)) / 2
    return xp.hstack([pooled, doubt[:, None]])


def prediction_of(out: Array, levels: Array) -> Prediction:
    """What the outputs of the planes' network mean."""
    xp: Any = torch if isinstance(out, Tensor) else np

    def bounded(x: Array, limit: float) -> Array:
        return limit * xp.tanh(x / limit)

    top, end = xp.amax(levels, 1)[:, None], 1 + levels.shape[1] * BANDS
    # One output moves all the bands together, and stripes are absent until they are found.
    spectrum = (out[:, :1] + out[:, 1:end]).reshape(len(out), -1, BANDS)
    spectrum = xp.dstack([spectrum[..., : len(RINGS)], spectrum[..., len(RINGS) :] - 3])
    gains, curve = out[:, end : -KNOTS - 1], bounded(out[:, -KNOTS - 1 : -1], 5)
    fainter = (levels - top + _LIKE_LEVELS).clip(None, 0)
    return Prediction(
        top[:, 0] + bounded(2 * out[:, 0], 16),
        top[..., None] + bounded(2 * spectrum, 16),
        (fainter + bounded(gains - gains.mean(1)[:, None], 2)) / 2,
        curve - xp.log(xp.exp(curve[:, 1:-1]).mean(1))[:, None],
        3 * out[:, -1],
    )
