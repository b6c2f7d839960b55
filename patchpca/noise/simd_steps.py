"""The calls of the SIMD kernels that stand in for this package's plain torch."""

import torch
from torch import Tensor, nn

from patchpca.noise import blocks as plain
from patchpca.noise.estimator import HEADS, Estimator, Features, feature_count
from patchpca.ops.backends import simd
from patchpca.retouch.tone import shipped_network


def described(blocks: Tensor) -> tuple[plain.Statistics, Features]:
    def room(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return blocks.new_empty(shape, dtype=dtype)

    count, channels = blocks.shape[:2]
    found = plain.Statistics(
        room(count, channels, plain.SPECTRAL),
        room(count, channels, plain.LOCAL),
        room(count, channels),
        room(count, plain.SHAPES),
        room(count, channels + 2, dtype=blocks.dtype),
    )
    brightness = room(count, dtype=blocks.dtype)
    features = Features(room(count, feature_count(channels)), brightness, room(channels))
    *matrices, _ = plain.matrices_for(channels, blocks.device)
    sizes = count, channels, blocks.dtype == torch.float64
    simd.run("describe", blocks.contiguous(), *sizes, *matrices, *found, *features)
    return found, features


def pooled(estimator: Estimator, rows: Tensor, usable: Tensor) -> Tensor:
    out = rows.new_empty(1, HEADS * (estimator.block_output.out_features - HEADS))
    layers = _layers(*estimator.block_layers, estimator.block_output)
    simd.run("network", rows.contiguous(), len(rows), *layers, usable.contiguous(), HEADS, out)
    return out


def plane_outputs(estimator: Estimator, inputs: Tensor) -> Tensor:
    out = inputs.new_empty(len(inputs), estimator.plane_output.out_features)
    layers = _layers(*estimator.plane_layers, estimator.plane_output)
    simd.run("network", inputs.contiguous(), len(inputs), *layers, 0, 0, out)
    return out


def with_tone_restored(noisy: Tensor, denoised: Tensor, limits: tuple[float, float]) -> Tensor:
    """It overwrites `denoised`: new memory would cost half as much as the whole correction."""
    denoised, layers = denoised.contiguous(), _layers(*shipped_network(noisy.device))
    sizes = len(noisy), *noisy.shape[2:]
    simd.run(
        "restore_tone", denoised, noisy.contiguous(), *sizes, noisy.new_tensor(limits), *layers
    )
    return denoised


def _layers(*modules: nn.Module) -> list[Tensor | int]:
    linear = (module for module in modules if isinstance(module, nn.Linear))
    return [field for one in linear for field in (one.weight, one.bias, *one.weight.shape)]
