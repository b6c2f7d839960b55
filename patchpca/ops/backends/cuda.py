"""The "cuda" backend: the CUDA C++ kernels of csrc/cuda, on torch's current stream."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from struct import pack
from types import ModuleType

import torch
from torch import Tensor

from patchpca.ops.backends import (
    UNFUSED,
    Failure,
    Fusion,
    ReadCall,
    Rounding,
    ShrinkCall,
    gpu,
    native,
)
from patchpca.ops.backends.gpu import loses_to_fft as loses_to_fft
from patchpca.rules import Rule, SeparableRule
from patchpca.support.torch_private import raw_stream

RULES = ("fixed", "separable")

_LARGEST_CHUNK = 80  # components that the fixed rule's kernel takes at a time
_CHANNEL_WEIGHTS = 4 * 928  # the size of a channel's four GroupWeights, in floats


@cache
def module() -> ModuleType:
    return import_module("patchpca._cuda")


@cache
def _missing_module() -> str | None:
    try:
        module()
    except ModuleNotFoundError:
        return "patchpca was installed without nvcc on the PATH"
    except ImportError as error:
        return Failure(f"its module does not load: {error}")
    return None


@cache
def _refuses_card(index: int) -> str | None:
    if reason := _missing_module() or gpu.refuses_capability(index, (7, 5)):
        return reason
    with torch.cuda.device(index):
        error = module().probe(index)
    return Failure(f"its kernels do not load on this GPU: {error}") if error else None


def _refuses_tensor_cores(index: int) -> str | None:
    reason = gpu.refuses_capability(index, (8, 0))
    return f"its shrink runs on tf32 tensor cores, so {reason}" if reason else _refuses_card(index)


@cache
def unavailable() -> str | None:
    return _missing_module() or gpu.unavailable(_refuses_card)


def refuses_stencil(x: Tensor, side: int) -> str | None:
    return gpu.refuses_device(x, _refuses_card) or gpu.refuses_stencil(x, side)


def refuses_pixels(x: Tensor) -> str | None:
    return gpu.refuses_device(x, _refuses_card)


def refuses_shrink(x: Tensor, rule: Rule) -> str | None:
    return gpu.refuses_device(x, _refuses_tensor_cores) or gpu.refuses_shrink(x, rule)


def _launch(x: Tensor, kernel: str, args: bytes) -> None:
    index = x.get_device()
    with gpu.card_of(x):
        getattr(module(), kernel)(args, index, raw_stream(index))


def stencil(out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor) -> None:
    _launch(x, "stencil", native.stencil_args(out, x, rows, cols, taps, bias))


def _room_for_split_basis(x: Tensor, rule: Rule) -> Tensor:
    """Both tf32 halves of the basis, twice, padded as csrc/cuda/shrink_fixed.h lays them out."""
    numbers, components = rule.shapes(x.shape[1])[-1]
    rows = 2 * numbers + 7 * (rule.patch_size(x.shape[1]) + 1)
    return x.new_empty(2 * rows * (components + _LARGEST_CHUNK))


def _room_for_groups(x: Tensor, rule: SeparableRule) -> Tensor:
    """Weights that shared memory cannot hold, as csrc/cuda/shrink_separable.h lays them out."""
    channels = x.shape[1]
    return x.new_empty(0 if channels in (1, 3) else len(rule.profile) * channels * _CHANNEL_WEIGHTS)


# For a rule whose kernel takes a work area after its other arguments.
_WORK_AREAS: dict[str, Callable[..., Tensor]] = {
    "fixed": _room_for_split_basis,
    "separable": _room_for_groups,
}


def shrink(out: Tensor, call: ShrinkCall, fusion: Fusion = UNFUSED) -> None:
    kernel, args = native.shrink_args(out, call, fusion)
    if work_area := _WORK_AREAS.get(call.rule.name):
        room = work_area(call.x, call.rule)
        args += pack("q", room.data_ptr())
    _launch(out, kernel, args)


def read_in(means: Tensor, call: ReadCall) -> None:
    _launch(means, "read_in", native.read_in_args(means, call))


def write_out(out: Tensor, original: Tensor, result: Tensor, rounding: Rounding) -> None:
    _launch(out, "write_out", native.write_out_args(out, original, result, rounding))
