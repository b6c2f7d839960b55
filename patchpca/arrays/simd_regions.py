"""The calls of the SIMD kernels that retouch the flat parts of a result, in place."""

from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.ops.backends import simd
from patchpca.ops.backends.native import pixel_fields
from patchpca.ops.dispatch import simd_serves
from patchpca.retouch.undershoots import SPARSE


def serves(result: Tensor, *images: Tensor) -> bool:
    suits = all(x.shape == result.shape and x.stride(3) == 1 for x in (result, *images))
    return suits and min(result.shape[2:]) >= CELL and simd_serves(result, *images)


def copy_regions(result: Tensor, x: Tensor) -> None:
    simd.run("copy_regions", *pixel_fields(result), *pixel_fields(x))


def offset_undershoots(x: Tensor, result: Tensor, zero: float, count: float) -> None:
    levels = x.new_tensor([zero, SPARSE * count])
    simd.run("offset_undershoots", *pixel_fields(result), *pixel_fields(x), levels)
