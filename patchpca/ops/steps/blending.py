"""The kernel for weighted sums of warped frames, which `stacks/blending.py` defines."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.ops.backends import Coarse, native, simd
from patchpca.ops.steps import EPS, Check, Kernel, Move, Shape, random

CELL = 4  # the side of the squares in which energies are taken


class Term(NamedTuple):
    image: Tensor  # (c, H, W)
    flow: Coarse | None = None  # (1, 2, h, w): how far across and down each pixel is read from
    weight: Coarse | None = None  # (1, 1, h, w)


def _simd(out: Tensor, matrix: np.ndarray, terms: Sequence[Term]) -> tuple[Tensor, Tensor]:
    fields = [
        (image.data_ptr(), *native.coarse_fields(flow), *native.coarse_fields(weight))
        for image, flow, weight in terms
    ]
    table, columns = np.array(fields, np.int64), np.ascontiguousarray(matrix.T, np.float32)
    energies = out.new_empty(len(out), *(-(-size // CELL) for size in out.shape[2:]))
    simd.run("blend", out, *out.shape, table.ctypes.data, len(terms), columns.ctypes.data, energies)
    return out, energies


KERNELS = {"simd": Kernel(_simd)}


def _frames(move: Move, shape: Shape, dtype: torch.dtype, farthest: float) -> list[Any]:
    """Every kind of term, of which one is an output too."""
    out, images = move(random(shape, 0)), move(random((3, *shape[1:]), 1))

    def field(planes: int, scale: int, size: float) -> Coarse:
        blocks = (1, planes, *(-(-side // scale) for side in shape[2:]))
        return Coarse(move(size * (2 * random(blocks, scale) - 1)), scale)

    terms = [
        Term(images[0], field(2, 4, farthest)),
        Term(images[1], field(2, 2, farthest), field(1, 4, 1)),
        Term(images[2]),
        Term(out[-1], None, field(1, 2, 1)),
    ]
    return [out, random((len(out), len(terms)), 2).numpy(), terms]


_EXAMPLES = (2, 3, 9, 21, 3), (9, 1, 37, 70, 0.5), (1, 3, 1, 2, 40), (7, 3, 34, 1043, 2)
CHECK = Check("video", _frames, _EXAMPLES, rounding=16 * EPS, results=list, in_float64=True)
