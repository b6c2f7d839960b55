"""The passes on each side of the model, against their definition in plain torch."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchpca.ops.backends import Coarse, Dither, torch_eager
from patchpca.ops.dispatch import BackendError
from patchpca.ops.fused import SURVEY_BOX
from patchpca.validation.measure import Result, distance

SIDES = "read and write"


class SideCase(NamedTuple):
    shape: tuple[int, int, int, int]
    layout: str  # "planar", "interleaved" or "sliced"
    scale: int = 4
    coarse: int = 0  # the scale of a change to add, if any
    slow: bool = False

    def __str__(self) -> str:
        return f"{SIDES}, {'x'.join(map(str, self.shape))}, {self.layout}, scale={self.scale}"

    def laid_out(self, x: Tensor) -> Tensor:
        if self.layout == "interleaved":
            return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        if self.layout == "sliced":
            return x.new_empty((*x.shape[:3], 2 * x.shape[3]))[..., 1::2].copy_(x)
        return x.contiguous()


SIDE_CASES = (
    SideCase((2, 3, 21, 75), "interleaved"),
    SideCase((1, 1, 71, 13), "planar", 2, 4),
    SideCase((1, 2, 3, 9), "sliced", 4, 2),
    SideCase((1, 3, 67, 1), "planar", 2, 4),
    SideCase((1, 1, 1, 1), "planar"),
    SideCase((2, 3, 135, 1101), "planar", 2, 4, slow=True),
    SideCase((1, 4, 130, 1030), "interleaved", slow=True),
)

Move = Callable[[Tensor], Tensor]


def _random(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def _pixels(case: SideCase, dtype: torch.dtype) -> Tensor:
    """Mostly small values, where the dither is strongest, with a grey part and even squares."""
    x = 250 * _random(case.shape, 0) ** 2 - 20 * dtype.is_signed
    x[..., :SURVEY_BOX] = x[:, :1, :, :SURVEY_BOX].clone()
    x[0, -1, 4:10, 68:74], x[-1, :, 60:66, 4:10], x[-1, :, 4:10, 4:9] = 7, 9, 11
    return x.to(dtype)


def _survey(case: SideCase, dtype: torch.dtype, move: Move) -> list[Any]:
    x = _pixels(case, dtype)
    if dtype.is_floating_point:
        x[-1, -1, -1, -1], x[0, :, 0, 0] = -math.inf, math.nan
    boxes = (math.ceil(size / SURVEY_BOX) for size in case.shape[2:])
    return [move(torch.full((len(x), *boxes), 99, dtype=torch.uint8)), case.laid_out(move(x))]


def _read_in(case: SideCase, dtype: torch.dtype, move: Move) -> list[Any]:
    def blocks(channels: int, scale: int) -> tuple[int, ...]:
        return case.shape[0], channels, *(max(size // scale, 1) for size in case.shape[2:])

    channels, coarse = case.shape[1], None
    if case.coarse:
        coarse = Coarse(move(20 * _random(blocks(channels, case.coarse), 1)), case.coarse)
    shapes = blocks(channels, case.scale), case.shape, blocks(1, case.scale)
    results = (move(torch.full(shape, math.nan)) for shape in shapes)
    curve = move(torch.tensor([[55.0, 70, 75, 110], [0.5, 1, 0.8, 3]]))
    return [*results, case.laid_out(move(_pixels(case, dtype))), case.scale, coarse, curve]


def _write_out(case: SideCase, dtype: torch.dtype, move: Move) -> list[Any]:
    """Changes of every size, from too small to count to far beyond the type's range."""
    x = _pixels(case, dtype)
    change = 10 ** (8 * _random(case.shape, 1) - 3) * (_random(case.shape, 2) - 0.3).sign()
    out, original = (case.laid_out(move(x.clone())) for _ in range(2))
    dither = Dither(0x9ABCDEF0, 0xC13FA9A9, 0x91E10DA5)
    return [out, original, move(x.float() + change), dither]


# Each operator's operands, and the name and the bound of those that are its results.
# Values run to 270, and a mean takes 16 of them.
_ROUNDING = 8 * 270 * torch.finfo(torch.float32).eps
_OPERATORS = {
    "survey": (_survey, {"findings": 0.0}),
    "read_in": (_read_in, dict.fromkeys(("means", "planar pixels", "levels"), _ROUNDING)),
    "write_out": (_write_out, {"written pixels": 0.0}),
}


def measure_sides(
    backend: ModuleType, case: SideCase, dtype: torch.dtype, device: torch.device
) -> list[Result]:
    if reason := backend.refuses_pixels(torch.empty(case.shape, dtype=dtype, device=device)):
        raise BackendError(reason)
    results = []
    for operator, (operands, bounds) in _OPERATORS.items():
        found = operands(case, dtype, lambda tensor: tensor.to(device))
        expected = operands(case, dtype, lambda tensor: tensor)
        getattr(backend, operator)(*found)
        getattr(torch_eager, operator)(*expected)
        for (what, bound), a, b in zip(bounds.items(), found, expected, strict=False):
            results.append(Result(what, distance(a, b), bound))
    return results
