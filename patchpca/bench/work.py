"""The multiply-adds that each kernel performs for an RGB pixel, not counting halos.

On a GPU, the `shrink` kernels are compared with the peak of float16 tensor cores.
"""

import math

import torch

from patchpca import AdaptivePatchPCA
from patchpca.bench.images import Shape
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


def adaptive_shrink(quality: str, tied: bool) -> float:
    """The products of every pass, with the transforms counted as the SIMD kernel does them.

    A patch takes 12 transforms of a line each way, since it shares its rows with the patch above.
    The basis's symmetry leaves 29 products in an analysis and 32 in a synthesis. Only the SIMD
    kernel takes `tied` weights through a product together.
    """
    total = 0.0
    for grid, rule, feedback, _ in AdaptivePatchPCA.load("rgb", quality).passes():
        groups = len(rule.groups().unique()) if tied else len(rule.pool)  # type: ignore[union-attr]
        gains = 2 * groups * len(rule.head) + rule.hidden.numel()
        a_patch = gains + CHANNELS * 12 * (29 + 32)
        a_pixel = 2 * CHANNELS**2 + CHANNELS * (feedback is not None)  # the colour axes and back
        total += (a_patch / grid.stride**2 + a_pixel) / grid.scale**2
        if grid.scale > 1:  # the block means, and enlarging the change
            total += CHANNELS * (2 + 1 / grid.scale)
    return total
