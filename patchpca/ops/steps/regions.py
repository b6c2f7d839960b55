"""The kernels that retouch the flat parts of a result, in place. `retouch/` defines them."""

from typing import Any

import torch
from torch import Tensor

from patchpca.ops.backends import simd
from patchpca.ops.backends.native import pixel_fields
from patchpca.ops.backends.triton_runner import Launch, start_on
from patchpca.ops.steps import EPS, Check, Kernel, Move, Shape, random


def _simd_takes(*images: Tensor) -> bool:
    """Images of one shape, in rows, with at least a cell of 4×4 pixels."""
    shape = images[0].shape
    return min(shape[2:]) >= 4 and all(x.shape == shape and x.stride(3) == 1 for x in images)


def _copy_simd(result: Tensor, _: Tensor, seen: Tensor) -> None:
    simd.run("copy_regions", *pixel_fields(result), *pixel_fields(seen))


def _triton_takes(result: Tensor, _: Tensor, seen: Tensor) -> bool:
    return result.stride() == seen.stride() and seen.stride(3) == 1


def _copy_triton(result: Tensor, _: Tensor, x: Tensor) -> None:
    from patchpca.kernels import regions as kernels

    def parts(size: int, part: int) -> int:
        return -(-size // part)

    planes, (height, width) = len(x) * x.shape[1], x.shape[2:]
    words, sizes = height * parts(width, kernels.WORD.value), (*x.shape[1:], *x.stride()[:3])
    masks = x.new_empty(planes, words, 3, dtype=torch.int64)
    packing = parts(words, kernels.PACKED.value)
    windows = parts(height, kernels.SIDE.value) * parts(width, kernels.SIDE.value)
    launches = (
        Launch(kernels.flatness_kernel, planes * packing, (masks, x, *sizes, packing), {}),
        Launch(kernels.restore_regions_kernel, planes * windows, (result, x, masks, *sizes), {}),
    )
    start_on(x, launches)


def _offset_simd(x: Tensor, result: Tensor, zero: float, sparse: float) -> None:
    levels = x.new_tensor([zero, sparse])
    simd.run("offset_undershoots", *pixel_fields(result), *pixel_fields(x), levels)


COPY_KERNELS = {
    "simd": Kernel(_copy_simd, _simd_takes),
    "triton": Kernel(_copy_triton, _triton_takes),
}
OFFSET_KERNELS = {"simd": Kernel(_offset_simd, _simd_takes)}


def _patchwork(move: Move, shape: Shape, dtype: torch.dtype) -> list[Tensor]:
    """Constant rectangles of all sizes, some of them with specks and holes."""
    x, area = 2 + random(shape, 0), shape[2] * shape[3]
    places = random((area // 900 + 1, 5), 1) * torch.tensor([*shape[2:], 80, 80, 2])
    for top, left, tall, wide, value in places.int().tolist():
        x[..., max(top - tall, 0) : top + 9, max(left - wide, 0) : left + 9] = value
    chance = random(shape, 2)
    x[chance < 1e-4], x[chance > 1 - 1e-4] = 5, torch.nan
    # This speck spoils the small region that it lies in, but not a large one or a distant one.
    x[..., 2:24, :14], x[..., :37, 20:57], x[..., 6, 3] = 3, 4, 5
    return [move(torch.full_like(x, -1)), move(x), move(x)]


def _sparse_counts(move: Move, shape: Shape, dtype: torch.dtype) -> list[Any]:
    x = 3 + 2.0 * (random(shape, 0) < torch.linspace(0, 0.2, shape[3]))
    return [move(x.to(dtype)), move(2.8 + random(shape, 1)), 3, 2]


_EXAMPLES = (1, 1, 40, 110), (1, 1, 9, 63), (2, 3, 150, 333), (1, 2, 300, 256)
PATCHWORK = Check("regions", _patchwork, _EXAMPLES)
SPARSE_COUNTS = Check("regions", _sparse_counts, [(2, 3, 23, 130), (1, 1, 40, 7)], 8 * EPS)
