"""The "cuda" backend: the CUDA C++ kernels of csrc/cuda, on torch's current stream."""

from functools import cache
from importlib import import_module
from types import ModuleType

from torch import Tensor

from patchpca.ops.backends import ShrinkCall, gpu, native
from patchpca.ops.backends.gpu import loses_to_fft as loses_to_fft
from patchpca.rules import Rule
from patchpca.torch_private import raw_stream

RULES = ("fixed", "adaptive")


@cache
def module() -> ModuleType:
    return import_module("patchpca._cuda")


@cache
def unavailable() -> str | None:
    try:
        module()
    except ModuleNotFoundError:
        return "patchpca was installed without nvcc on the PATH"
    except ImportError as error:
        return f"its module does not load: {error}"
    return gpu.unavailable() or module().probe()


def refuses_stencil(x: Tensor, side: int) -> str | None:
    return gpu.refuses_device(x) or gpu.refuses_stencil(x, side)


def refuses_shrink(x: Tensor, rule: Rule) -> str | None:
    return gpu.refuses_device(x) or gpu.refuses_shrink(x, rule)


def _launch(x: Tensor, kernel: str, args: bytes) -> None:
    index = x.get_device()
    with gpu.card_of(x):
        getattr(module(), kernel)(args, index, raw_stream(index))


def stencil(out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor) -> None:
    _launch(x, "stencil", native.stencil_args(out, x, rows, cols, taps, bias))


def shrink(out: Tensor, call: ShrinkCall) -> None:
    _launch(out, *native.shrink_args(out, call))
