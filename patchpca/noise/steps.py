"""The steps of the estimate that have kernels.

In plain torch they are about 200 small operators, which would take longer than the denoising does.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise import shipped
from patchpca.noise.blocks import LOCAL, SHAPES, SPECTRAL, Statistics, matrices_for, statistics
from patchpca.noise.estimator import HEADS, Estimator, Features, feature_count, features
from patchpca.ops.dispatch import Step
from patchpca.ops.steps import Check
from patchpca.ops.steps.estimate import BLOCKS, FEATURE_KERNELS, NETWORK_KERNELS


@cache
def shipped_estimator(channels: int, device: torch.device) -> Estimator:
    name = "gray-noise" if channels == 1 else "rgb-noise"
    return shipped.load(name, lambda: Estimator(channels), device)


def _block_features(blocks: Tensor, planes: int) -> tuple[Statistics, Features]:
    """`blocks` are those of each plane in turn, and the results have a first axis of `planes`."""
    found = Statistics(*(part.unflatten(0, (planes, -1)) for part in statistics(blocks)))
    return found, features(found)


def _with_room(blocks: Tensor, planes: int) -> tuple[Any, ...]:
    def room(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return blocks.new_empty((planes, *shape), dtype=dtype)

    n, c = len(blocks) // planes, blocks.shape[1]
    energies = room(n, c, SPECTRAL), room(n, c, LOCAL), room(n, c)
    found = Statistics(*energies, room(n, SHAPES), room(n, c + 2, dtype=blocks.dtype))
    rows = Features(room(n, feature_count(c)), room(n, dtype=blocks.dtype), room(c))
    return blocks.contiguous(), matrices_for(c, blocks.device)[:-1], found, rows


def _rows(*example: Any) -> tuple[Tensor, Tensor, Estimator]:
    rows, brightness, levels = _block_features(*BLOCKS.inputs(*example))[1]
    return rows, ~brightness.isnan(), shipped_estimator(levels.shape[1], rows.device)


def _pooled_rows(*example: Any) -> tuple[Tensor, Estimator]:
    rows, usable, estimator = _rows(*example)
    return F.pad(estimator.pooled(rows, usable), (0, 1), value=0.5), estimator


block_features = Step("noise estimate", _block_features, FEATURE_KERNELS, BLOCKS, _with_room)
# The kernel's sums are the same on any thread count, and in any batch.
pooled = Step(
    "pooling of blocks",
    lambda rows, usable, estimator: estimator.pooled(rows, usable),
    NETWORK_KERNELS,
    Check(BLOCKS.row, _rows, BLOCKS.examples, BLOCKS.rounding),
    lambda rows, usable, it: (rows, (*it.block_layers, it.block_output), usable, HEADS),
)
plane_outputs = Step(
    "prediction of the noise",
    lambda inputs, estimator: estimator.plane_outputs(inputs),
    NETWORK_KERNELS,
    Check(BLOCKS.row, _pooled_rows, BLOCKS.examples, BLOCKS.rounding),
    lambda inputs, it: (inputs, (*it.plane_layers, it.plane_output)),
)
