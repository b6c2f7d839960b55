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
from patchpca.noise.sampling import MOST_BLOCKS
from patchpca.ops.dispatch import Step
from patchpca.ops.steps import Check
from patchpca.ops.steps.estimate import BLOCKS, NETWORK_KERNELS, describe_kernels


@cache
def shipped_estimator(channels: int, device: torch.device) -> Estimator:
    name = "gray-noise" if channels == 1 else "rgb-noise"
    return shipped.load(name, lambda: Estimator(channels), device)


def _described(blocks: Tensor) -> tuple[Statistics, Features]:
    found = statistics(blocks)
    return found, features(found)


def _with_room(blocks: Tensor) -> tuple[Any, ...]:
    def room(*shape: int) -> Tensor:
        return blocks.new_empty(shape, dtype=torch.float32)

    n, c = blocks.shape[:2]
    energies = room(n, c, SPECTRAL), room(n, c, LOCAL), room(n, c)
    found = Statistics(*energies, room(n, SHAPES), blocks.new_empty(n, c + 2))
    rows = Features(room(n, feature_count(c)), blocks.new_empty(n), room(c))
    return blocks, matrices_for(c, blocks.device)[:-1], found, rows


def _rows(*example: Any) -> tuple[Tensor, Tensor, Estimator]:
    rows, brightness, levels = _described(*BLOCKS.inputs(*example))[1]
    return rows, ~brightness.isnan(), shipped_estimator(len(levels), rows.device)


def _pooled_rows(*example: Any) -> tuple[Tensor, Estimator]:
    rows, usable, estimator = _rows(*example)
    return F.pad(estimator.pooled(rows[None], usable[None]), (0, 1), value=0.5), estimator


described = Step("noise estimate", _described, describe_kernels(MOST_BLOCKS), BLOCKS, _with_room)
# For one plane. The kernel's sums are the same on any thread count.
pooled = Step(
    "pooling of blocks",
    lambda rows, usable, estimator: estimator.pooled(rows[None], usable[None]),
    NETWORK_KERNELS,
    Check(BLOCKS.row, _rows, BLOCKS.examples, BLOCKS.rounding),
    lambda rows, usable, it: (rows, (*it.block_layers, it.block_output), usable, HEADS),
)
plane_outputs = Step(
    "reading of the noise",
    lambda inputs, estimator: estimator.plane_outputs(inputs),
    NETWORK_KERNELS,
    Check(BLOCKS.row, _pooled_rows, BLOCKS.examples, BLOCKS.rounding),
    lambda inputs, it: (inputs, (*it.plane_layers, it.plane_output)),
)
