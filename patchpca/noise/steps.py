"""The steps of the estimate that have kernels.

In plain torch they are about 200 small operators, which would take longer than the denoising does.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca.noise import estimator, shipped
from patchpca.noise.blocks import LOCAL, SHAPES, SPECTRAL, Statistics, matrices_for, statistics
from patchpca.noise.estimator import HEADS, Estimator, Features, feature_count, features
from patchpca.ops.dispatch import Step
from patchpca.ops.steps import Check, Move, Shape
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


def _network_inputs(move: Move, shape: Shape, dtype: torch.dtype, planes: int, pools: bool) -> Any:
    rows, brightness, _ = _block_features(*BLOCKS.inputs(move, shape, dtype, planes))[1]
    usable, fitted = ~brightness.isnan(), shipped_estimator(shape[1], rows.device)
    pooled = estimator.network(rows, fitted.of_blocks, usable)
    inputs = estimator.plane_inputs(pooled, usable.sum(1))
    return (rows, fitted.of_blocks, usable) if pools else (inputs, fitted.of_planes)


block_features = Step("noise estimate", _block_features, FEATURE_KERNELS, BLOCKS, _with_room)
_EXAMPLES = [(*example, pools) for example in BLOCKS.examples for pools in (True, False)]
_CHECK = Check(BLOCKS.row, _network_inputs, _EXAMPLES, BLOCKS.rounding)
# The kernel's sums are the same on any thread count, and in any batch.
network = Step(
    "noise network", estimator.network, NETWORK_KERNELS, _CHECK, lambda *it: (HEADS, *it)
)


def prediction(pooled: np.ndarray, levels: np.ndarray, usable: np.ndarray) -> estimator.Prediction:
    """The last step, on the host. `usable` counts each plane's blocks."""
    inputs = torch.from_numpy(estimator.plane_inputs(pooled, usable)).float()
    out = network(inputs, shipped_estimator(levels.shape[1], inputs.device).of_planes)
    return estimator.prediction_of(out.numpy().astype(float), levels)
