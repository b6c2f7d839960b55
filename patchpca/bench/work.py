"""The multiply-adds that each kernel performs for an RGB pixel, not counting halos.

On a GPU, the `shrink` kernels are compared with the peak of float16 tensor cores.
"""

import torch

from patchpca import AdaptivePatchPCA
from patchpca.bench.images import Shape
from patchpca.ops import dispatch

CHANNELS = 3


def stencil(patch_size: int, shape: Shape, device: str, backend: str) -> float | None:
    """None if an FFT serves the call, as on the CPU. Most of its work is not multiply-adds."""
    side = 2 * patch_size - 1
    x = torch.empty(shape[0], CHANNELS, *shape[1:], device=device)
    if x.is_cpu or dispatch.for_stencil(backend, x, side) is dispatch.BACKENDS["torch"]:
        return None
    return (CHANNELS * side) ** 2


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
