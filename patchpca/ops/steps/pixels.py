"""The checks of `read_in`, with a survey and without, and of `write_out`."""

import math
from typing import Any

import torch
from torch import Tensor

from patchpca.ops.backends import Coarse, ReadCall, Rounding
from patchpca.ops.backends.torch_eager.fused import SURVEY_BOX
from patchpca.ops.steps import EPS, Check, Move, Shape, random, unset

# The options are the layout, the side of a block, and that of a coarse change's blocks or 0.
_EXAMPLES = (
    (2, 3, 21, 75, "interleaved", 4, 4),
    (1, 1, 71, 13, "planar", 2, 4),
    (1, 2, 3, 9, "sliced", 4, 2),
    (1, 3, 67, 1, "planar", 2, 4),
    (1, 1, 1, 1, "planar", 4, 0),
    (2, 3, 135, 1101, "planar", 2, 4),
    (1, 4, 130, 1030, "interleaved", 4, 0),
)


def _laid_out(x: Tensor, layout: str) -> Tensor:
    if layout == "interleaved":
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    if layout == "sliced":
        return x.new_empty((*x.shape[:3], 2 * x.shape[3]))[..., 1::2].copy_(x)
    return x.contiguous()


def _pixels(shape: Shape, dtype: torch.dtype) -> Tensor:
    """Mostly small, where the dither is strongest, with a grey part, flat squares and peaks."""
    x = 250 * random(shape, 0) ** 2 - 20 * dtype.is_signed
    x[..., :SURVEY_BOX] = x[:, :1, :, :SURVEY_BOX].clone()
    x[0, -1, 4:10, 68:74], x[-1, :, 60:66, 4:10], x[-1, :, 4:10, 4:9] = 7, 9, 11
    x[0, :, 10:19, 59:70], x[0, -1, 11:13, 63:64], x[0, 0, 16:17, 65:66] = 30, 200, 0
    return x.to(dtype)


def _read_in(
    move: Move, shape: Shape, dtype: torch.dtype, layout: str, scale: int, coarse: int
) -> list[Any]:
    def blocks(channels: int, side: int) -> tuple[int, ...]:
        return shape[0], channels, *(max(size // side, 1) for size in shape[2:])

    change = Coarse(move(20 * random(blocks(shape[1], coarse), 1)), coarse) if coarse else None
    sizes = blocks(shape[1], scale), shape, blocks(1, scale)
    means, planar, levels = (move(unset(*one)) for one in sizes)
    # Each image has a curve of its own, and the second is padded with its last knot.
    curves = [[55, 70, 75, 110], [0.5, 1, 0.8, 3]], [[40, 90, 90, 90], [2, 0.3, 0.3, 0.3]]
    curve = move(torch.tensor(curves[: shape[0]], dtype=torch.float32))
    x = _laid_out(move(_pixels(shape, dtype)), layout)
    return [means, ReadCall(planar, levels, None, x, scale, change, curve)]


def _survey(move: Move, shape: Shape, dtype: torch.dtype, layout: str, *_: int) -> list[Any]:
    means, call = _read_in(move, shape, dtype, layout, 4, 0)
    if dtype.is_floating_point:  # a block with a hole has no defined level
        call.pixels[-1, -1, -1, -1], call.pixels[0, :, 0, 0] = -math.inf, math.nan
        call = call._replace(levels=None, curve=None)
    boxes = (math.ceil(size / SURVEY_BOX) for size in shape[2:])
    return [means, call._replace(findings=move(torch.full((shape[0], *boxes), 99).short()))]


def _write_out(move: Move, shape: Shape, dtype: torch.dtype, layout: str, *_: int) -> list[Any]:
    """Changes of every size, from too small to count to far beyond the type's range."""
    x = _pixels(shape, dtype)
    change = 10 ** (8 * random(shape, 1) - 3) * (random(shape, 2) - 0.3).sign()
    out, original = (_laid_out(move(x.clone()), layout) for _ in range(2))
    whole = torch.finfo(torch.float16) if dtype.is_floating_point else torch.iinfo(dtype)
    is_narrow = layout == "interleaved" and not dtype.is_floating_point
    limits = (2, 240) if is_narrow else (int(whole.min), int(whole.max))
    dither = 0x9ABCDEF0, 0x9E3779B9, 0xC13FA9A9, 0x91E10DA5, int(layout != "sliced")
    return [out, original, move(x.float() + change), Rounding(*limits, *dither)]


CHECKS = {
    "survey": Check("read and write", _survey, _EXAMPLES, 8 * EPS, 2.5e-4),
    "read_in": Check("read and write", _read_in, _EXAMPLES, 8 * EPS, 2.5e-4),
    "write_out": Check("read and write", _write_out, _EXAMPLES),
}
