"""The kernels of the noise estimate. `noise/steps.py` names their definitions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from patchpca.ops.backends import simd
from patchpca.ops.backends.triton_runner import Launch, start_on
from patchpca.ops.steps import EPS, Check, Kernel, Move, Shape, random

Tensors = Sequence[Tensor]


def _features_simd(blocks: Tensor, matrices: Tensors, found: Tensors, features: Tensors) -> Any:
    sizes = *found[0].shape[:3], blocks.dtype == torch.float64
    simd.run("block_features", blocks, *sizes, *matrices, *found, *features)
    return found, features


def _features_triton(blocks: Tensor, matrices: Tensors, found: Tensors, features: Tensors) -> Any:
    from patchpca.kernels.block_features import MOST_BLOCKS, ROWS, block_features_kernel
    from patchpca.kernels.block_statistics import block_statistics_kernel

    (planes, count, width), sizes = features[0].shape, {"CHANNELS": blocks.shape[1]}
    assert count <= MOST_BLOCKS.value
    first = Launch(block_statistics_kernel, len(blocks), (*found, blocks, *matrices), sizes)
    programs, sizes = planes * -(-count // ROWS.value), sizes | {"WIDTH": width}
    second = Launch(block_features_kernel, programs, (*features, *found, count), sizes)
    start_on(blocks, (first, second))
    return found, features


def _network_simd(heads: int, rows: Tensor, layers: Any, usable: Tensor | None = None) -> Tensor:
    width, fields = layers[-1].out_features, layer_fields(layers)
    out = rows.new_empty(len(rows), width if usable is None else heads * (width - heads))
    count, mask = (1, 0) if usable is None else (usable.shape[1], usable.contiguous())
    simd.run("network", rows.contiguous(), len(rows), count, *fields, mask, heads, out)
    return out


def _network_triton(heads: int, rows: Tensor, layers: Any, usable: Tensor | None = None) -> Tensor:
    from patchpca.kernels.block_features import MOST_BLOCKS
    from patchpca.kernels.network import TILE, network_kernel, pooled_kernel

    count, fields = rows.shape[:-1].numel(), layer_fields(layers)
    programs, width, outputs = (
        -(-count // TILE.value),
        layers[0].out_features,
        layers[2].out_features,
    )
    out, hidden = (rows.new_empty(programs * TILE.value, size) for size in (outputs, 2 * width))
    given = out, hidden, rows.contiguous(), count, *fields[:6], *fields[8:11]
    start_on(rows, [Launch(network_kernel, programs, given, {}, warps=8)])
    if usable is None:
        return out[:count]
    pooled = rows.new_empty(len(rows), heads * (outputs - heads))
    sizes = {"HEADS": heads, "VALUES": outputs - heads, "ROWS": MOST_BLOCKS.value}
    given = pooled, out, usable.contiguous(), usable.shape[1]
    start_on(rows, [Launch(pooled_kernel, len(rows) * heads, given, sizes, warps=8)])
    return pooled


def layer_fields(modules: Sequence[nn.Module] | nn.Sequential) -> list[Tensor | int]:
    linear = (module for module in modules if isinstance(module, nn.Linear))
    return [field for one in linear for field in (one.weight, one.bias, *one.weight.shape)]


FEATURE_KERNELS = {
    "simd": Kernel(_features_simd, dtypes=(torch.float32, torch.float64)),
    "triton": Kernel(_features_triton),
}
NETWORK_KERNELS = {"simd": Kernel(_network_simd), "triton": Kernel(_network_triton)}


def _blocks(move: Move, shape: Shape, dtype: torch.dtype, planes: int) -> list[Any]:
    """Of all contrasts. The first are constant, have holes, are clipped or hold a wild value."""
    each = (shape[0], 1, 1, 1)
    blocks = (random(shape, 0) * 10 ** (3 * random(each, 1)) + 300 * random(each, 2)).to(dtype)
    if len(blocks) > 6:
        blocks[0], blocks[1, 0, 3, 4], blocks[2, -1, 15, 15] = 7, torch.nan, -torch.inf
        blocks[3, -1], blocks[4, :, :12], blocks[5] = 9, 0, blocks[5].round().clamp_max(200)
        blocks[6, :, 0, 0] = -9999
    return [move(blocks), planes]


def _of_usable_blocks(results: Any) -> list[Tensor]:
    """Nothing reads the statistics of the others."""
    found, features = results
    for part in found:
        part[features.brightness.isnan()] = 0
    return [*found, *features]


# Most results are logarithms of energies, and a faint one has lost digits beside a strong one.
_EXAMPLES = (4, 3, 16, 16, 2), (1, 1, 16, 16, 1), (21, 1, 16, 16, 3), (75, 3, 16, 16, 3)
BLOCKS = Check("noise estimate", _blocks, _EXAMPLES, 1024 * EPS, 1e-2, _of_usable_blocks)
