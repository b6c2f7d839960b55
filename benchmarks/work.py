"""The multiply-adds that each kernel performs for an RGB pixel, not counting halos.

On a GPU, the `shrink` kernels are compared with the peak of float16 tensor cores.
"""

import math

import torch

from benchmarks.images import Shape
from patchpca import AdaptivePatchPCA, ops
from patchpca.ops import dispatch

CHANNELS = 3


def stencil(patch_size: int, shape: Shape, device: str, backend: str) -> float | None:
    """None if torch's FFT serves the call, as it does under "auto" for a large enough filter."""
    side = 2 * patch_size - 1
    x = torch.empty(shape[0], CHANNELS, *shape[1:], device=device)
    if dispatch.for_stencil(backend, x, side) is dispatch.BACKENDS["torch"]:
        return None
    return _simd_stencil(side, shape[1]) if device == "cpu" else (CHANNELS * side) ** 2


def _simd_stencil(side: int, height: int) -> float:
    """Two transforms and a complex filter, at the period that `StencilPlan` chooses."""

    def blocks(period: int) -> int:
        return math.ceil(height / (period - side + 1))

    def planned_cost(period: int) -> int:
        return blocks(period) * (period + 2) * (2 * CHANNELS * side + period + 2 + 24)

    period = min(range(side + 1, 3 * side + 12, 2), key=planned_cost)
    bins = period // 2 + 1
    transforms = period * (bins + min(bins, period - side + 1))
    return CHANNELS * blocks(period) * (transforms + 4 * bins * CHANNELS * side) / height


def fixed_shrink(patch_size: int, on_gpu: bool) -> float:
    """Analysis and synthesis. A GPU takes three tf32 products for each."""
    return 2 * (CHANNELS * patch_size**2) ** 2 * (3 if on_gpu else 1)


def adaptive_shrink(quality: str) -> float | None:
    """The matrix products of every pass, or None for a model whose rule is not counted here."""
    total = 0.0
    for one in AdaptivePatchPCA.load("rgb", quality).passes():
        rule = one.rule
        if type(rule) is not ops.AdaptiveRule:
            return None
        gains = rule.pool.numel() + rule.hidden.numel() + rule.head.numel()
        pixels_a_patch = (one.grid.scale * one.grid.stride) ** 2
        total += (2 * CHANNELS * rule.basis.numel() + gains) / pixels_a_patch
    return total
