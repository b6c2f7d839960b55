"""The kernels that find constant regions and hold a result to them. `retouch/` defines them."""

from typing import Any

import torch
from torch import Tensor

from patchpca.ops.backends import simd
from patchpca.ops.backends.native import pixel_fields
from patchpca.ops.backends.triton_runner import Launch, start_on
from patchpca.ops.steps import EPS, Check, Kernel, Move, Shape, random

Sigma = Tensor | float


def _classify_simd(x: Tensor, sigma: Sigma) -> Tensor:
    x, classes = _in_rows(x), x.new_empty(x.shape, dtype=torch.uint8)
    levels = torch.as_tensor(sigma, dtype=x.dtype, device=x.device).expand(x.shape)
    simd.run("classify", classes, *pixel_fields(x), *pixel_fields(levels))
    return classes


def _constrain_simd(result: Tensor, x: Tensor, sigma: Sigma, *limits: float) -> None:
    out, x = _in_rows(result), _in_rows(x)
    images = *pixel_fields(out), *pixel_fields(x)
    simd.run("constrain", *images, _classify_simd(x, sigma), x.new_tensor(limits))
    result.copy_(out)


def _in_rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _start(kernel: Any, x: Tensor, *arguments: Any, block: tuple[Any, Any] | None = None) -> None:
    """With a program for each block of `x`."""
    from patchpca.kernels.cell_sums import COLUMNS, ROWS

    down, across = _parts(x, block or (ROWS, COLUMNS))
    start_on(x, [Launch(kernel, len(x) * x.shape[1] * down * across, arguments, {}, warps=8)])


def _parts(x: Tensor, block: tuple[Any, Any]) -> list[int]:
    return [-(-size // side.value) for size, side in zip(x.shape[2:], block, strict=True)]


def _undecided(x: Tensor, sigma: Sigma) -> tuple[Tensor, Tensor]:
    from patchpca.kernels import regions as kernels

    shapes, classes = x.new_empty(2, *x.shape, dtype=torch.uint8)
    masks = x.new_empty(*x.shape[:3], -(-x.shape[3] // kernels.WORD.value), 3, dtype=torch.int64)
    cells, fraying = (x.new_empty(*x.shape[:2], n, *_parts(x, 2 * (kernels.CELL,))) for n in (4, 1))
    image = x, *x.shape[1:], *x.stride()
    # A number is passed as it is, which saves a launch.
    sigma, levels = (-1.0, sigma.expand(x.shape)) if isinstance(sigma, Tensor) else (sigma, x)
    _start(kernels.flatness_kernel, x, masks, *image, block=(kernels.PACKED, kernels.WORD))
    _start(kernels.shapes_kernel, x, shapes, cells, masks, *image, block=2 * (kernels.SIDE,))
    noise = float(sigma), levels, *levels.stride()
    _start(kernels.fraying_kernel, x, fraying, classes, shapes, cells, *image, *noise)
    return classes, fraying


def _classify_triton(x: Tensor, sigma: Sigma) -> Tensor:
    from patchpca.kernels.regions import classes_kernel

    classes = x.new_empty(x.shape, dtype=torch.uint8)
    _start(classes_kernel, x, classes, *_undecided(x, sigma), *x.shape[2:])
    return classes


def _constrain_triton(result: Tensor, x: Tensor, sigma: Sigma, *limits: float) -> None:
    from patchpca.kernels import cell_sums, totals

    cells = x.new_empty(*x.shape[:2], totals.QUANTITIES.value, *_parts(x, 2 * (cell_sums.CELL,)))
    operands = result, *result.stride(), x, *x.shape[1:], *x.stride(), *limits, cells
    _start(totals.hold_kernel, x, *operands, *_undecided(x, sigma))
    _start(totals.give_back_kernel, x, *operands)


CLASSIFY_KERNELS = {"simd": Kernel(_classify_simd), "triton": Kernel(_classify_triton)}
CONSTRAIN_KERNELS = {"simd": Kernel(_constrain_simd), "triton": Kernel(_constrain_triton)}


def _patchwork(move: Move, shape: Shape, dtype: torch.dtype) -> list[Tensor]:
    """Constant rectangles of all sizes, with slivers, frayed parts, specks and holes."""
    x, chance = 2 + random(shape, 0), random(shape, 2)
    places = random((shape[2] * shape[3] // 900 + 1, 5), 1) * torch.tensor([*shape[2:], 80, 80, 2])
    for top, left, tall, wide, value in places.int().tolist():
        x[..., max(top - tall, 0) : top + 9, max(left - wide, 0) : left + 9] = value
    x[..., :18, 20:90], x[..., 2:24, :14], x[..., 19::6, 40:] = 3, 3, 0
    x[(chance > 0.7) & (x > 2)] = 3
    x[chance < 10 ** torch.linspace(-2, -5, shape[3])], x[chance > 1 - 1e-3] = 5, torch.nan
    return [move(x), move(random((*shape[:2], 1, shape[3]), 3) / 2)]


def _results(move: Move, shape: Shape, dtype: torch.dtype) -> list[Any]:
    """A result that has left the regions and the limits, most of all on the left."""
    x, sigma = _patchwork(torch.clone, shape, dtype)
    result = x.nan_to_num().lerp(1 + 3 * random(shape, 4), torch.linspace(1.5, 0, shape[3]))
    return [move(result), move(x), move(sigma), 0.0, 5.0]


_EXAMPLES = (1, 1, 32, 110), (1, 1, 9, 63), (2, 3, 150, 333), (1, 2, 300, 256)
PATCHWORK = Check("regions", _patchwork, _EXAMPLES)
RESULTS = Check("regions", _results, _EXAMPLES, 16 * EPS)
