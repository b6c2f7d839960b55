"""Putting constant regions back. SIMD and Triton kernels replace some 120 small operators."""

from functools import cache

import torch
from torch import Tensor

from patchpca.arrays import simd_regions
from patchpca.ops import self_check
from patchpca.ops.backends import Failure
from patchpca.ops.backends.triton_runner import Launch, start_on
from patchpca.ops.dispatch import triton_serves
from patchpca.retouch.regions import constant_regions


def restore_regions(result: Tensor, x: Tensor, seen: Tensor) -> None:
    """Copy `x` into `result` in the constant regions of `seen`, which has NaN in x's holes."""
    alike = result.stride() == seen.stride() and seen.stride(3) == 1
    if simd_regions.serves(result, x, seen):
        simd_regions.copy_regions(result, seen)
    elif alike and triton_serves(_failure, seen, x, result):
        with_kernels(result, seen)
    elif (inside := constant_regions(seen.detach())) is not None:
        result.copy_(x.where(inside, result))


def with_kernels(result: Tensor, x: Tensor) -> Tensor:
    from patchpca.kernels import regions as kernels

    def parts(size: int, part: int) -> int:
        return -(-size // part)

    planes, (height, width) = len(x) * x.shape[1], x.shape[2:]
    words, sizes = height * parts(width, kernels.WORD.value), (*x.shape[1:], *x.stride()[:3])
    masks, packing = (
        x.new_empty(planes, words, 3, dtype=torch.int64),
        parts(words, kernels.PACKED.value),
    )
    windows = parts(height, kernels.SIDE.value) * parts(width, kernels.SIDE.value)
    launches = (
        Launch(kernels.flatness_kernel, planes * packing, (masks, x, *sizes, packing), {}),
        Launch(kernels.restore_regions_kernel, planes * windows, (result, x, masks, *sizes), {}),
    )
    start_on(x, launches)
    return result


@cache
def _failure(device: torch.device, _channels: int) -> Failure | None:
    """A speck spoils the small region that it lies in, but not a large one or a distant one."""
    x = torch.arange(40 * 110, dtype=torch.float32, device="cpu").view(1, 1, 40, 110)
    x[..., 2:24, :14], x[..., :37, 20:57], x[..., 9:20, 95:] = 1, 2, 3
    x[..., 6, 3] = 5
    inside = constant_regions(x)
    assert inside is not None

    def run() -> Tensor:
        moved = x.to(device)
        return with_kernels(torch.zeros_like(moved), moved).cpu()

    return self_check.compared("search for constant regions", device, run, x * inside, 0)
