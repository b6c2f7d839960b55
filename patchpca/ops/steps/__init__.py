"""The steps around the two operators: the launches of their kernels, and the inputs of checks.

Plain torch defines each step, and `dispatch.Step` joins that definition to what is here.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

EPS = torch.finfo(torch.float32).eps

# Takes a tensor of a check to the device on which the step runs.
Move = Callable[[Tensor], Tensor]
Example = tuple[Any, ...]  # the four sizes of a shape, then the options of `Check.inputs`
Shape = tuple[int, ...]


class Kernel(NamedTuple):
    run: Callable[..., Any]
    takes: Callable[..., bool] = lambda *_: True  # is given the tensors among the operands
    dtypes: Sequence[torch.dtype] = (torch.float32,)


class Check(NamedTuple):
    """How a step's kernels are compared with its definition."""

    row: str  # of the table that `patchpca validate` prints, if any
    inputs: Callable[..., Sequence[Any]]  # (move, shape, dtype, *options) gives the operands
    examples: Sequence[Example]  # the first is small, and checks a GPU's kernel on first use
    rounding: float = 0  # the error allowed, as a share of a result's largest value
    on_gpu: float = 0  # the error allowed to a GPU's coarser arithmetic, where that is more
    # The tensors to compare, of what a step returns. If that is None, its operands are compared.
    results: Callable[[Any], Sequence[Tensor]] = lambda tensor: [tensor]
    in_float64: bool = False  # the definition runs in it, whatever the kernel's dtype


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def random(shape: Sequence[int], seed: int) -> Tensor:
    return torch.rand(shape, generator=seeded(seed), dtype=torch.float32)


def unset(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float32)
