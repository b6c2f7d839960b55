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
from patchpca.noise.sampling import MOST_BLOCKS
from patchpca.ops.dispatch import Step
from patchpca.ops.steps import Check, Move, Shape, random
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


def _network_inputs(
    move: Move, shape: Shape, dtype: torch.dtype, channels: int, pools: bool
) -> Any:
    """`shape` starts with the planes and their rows. The last plane may have no usable one."""
    usable = move(random(shape[:2], 0) < torch.linspace(1, 0, shape[0])[:, None])
    fitted = shipped_estimator(channels, usable.device)
    layers: Any = fitted.of_blocks if pools else fitted.of_planes
    rows = move((2 * random((*shape[:2], layers[0].in_features), 1) - 1).to(dtype))
    return (rows, layers, usable) if pools else (rows.flatten(0, 1), layers)


block_features = Step("noise estimate", _block_features, FEATURE_KERNELS, BLOCKS, _with_room)
_SIZES = (3, 5, 1, 1, 3), (1, 1, 1, 1, 1), (2, 75, 1, 1, 1), (1, MOST_BLOCKS, 1, 1, 3)
_EXAMPLES = [(*sizes, pools) for sizes in _SIZES for pools in (True, False)]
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
