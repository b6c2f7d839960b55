"""The first-use checks of `stencil` and `shrink`, which take their sizes from the call.

`patchpca validate` reaches these kernels through the models, which this package does not know.
"""

from typing import Any

import torch
from torch import Tensor

from patchpca.geometry import Crop, covering_axis
from patchpca.ops.backends import Coarse, Fusion, Levels, ShrinkCall
from patchpca.ops.steps import Check, Move, Shape, random, seeded, unset
from patchpca.rules import Rule, SeparableRule


def _image(move: Move, shape: Shape, extents: list[int]) -> list[Tensor]:
    rows, cols = (torch.arange(extent, dtype=torch.int32) for extent in extents)
    return [move(random(shape, 0)), move(rows % shape[2]), move(cols % shape[3])]


def _stencil(move: Move, shape: Shape, _: torch.dtype, side: int) -> list[Any]:
    n, channels, height, width = shape
    taps = torch.randn(n, channels, channels, side, side, generator=seeded(1)).float()
    image = _image(move, shape, [height + side - 1, width + side - 1])
    weights = taps / side / channels**0.5, random((n, channels), 2)
    return [move(unset(*shape)), *image, *map(move, weights)]


def shrink_inputs(
    move: Move, shape: Shape, _: torch.dtype, p: int, stride: int, kind: type[Rule]
) -> list[Any]:
    n, channels, height, width = shape
    down, across = (covering_axis(size, p, stride) for size in (height, width))
    x, rows, cols = _image(move, shape, [down.extent(p, stride), across.extent(p, stride)])
    sigma = move(0.1 + 0.3 * random((n, down.patches, across.patches), 1))
    rule = kind(*(move(part.float().contiguous()) for part in kind.random(channels, p, seeded(2))))
    crop = Crop(down.lead, across.lead, height, width)
    operands = [move(unset(*shape)), ShrinkCall(x, rows, cols, sigma, rule, stride, crop)]
    if kind is not SeparableRule:
        return operands
    blocks = random((n, channels, height // 4, width // 4), 3)
    feedback = move(random(shape, 4)), move(torch.tensor(0.3, dtype=torch.float32))
    levels = Levels(move(1 - blocks[:, :1] / 2), 2)
    return [*operands, Fusion(Coarse(move(blocks / 4), 4), levels, feedback)]


# Pixels run from 0 to 1. A rule's kernel may round to the 8 bits of bfloat16 on tensor cores.
CHECKS = {
    "stencil": Check("", _stencil, [(2, 1, 9, 21)], on_gpu=1e-4, in_float64=True),
    "shrink": Check("", shrink_inputs, [(2, 1, 9, 21)], on_gpu=1e-2, in_float64=True),
}
