"""The "simd" backend: the C++ kernels of csrc/cpu, on torch's own threads."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from patchpca.ops.backends import ShrinkCall, native
from patchpca.rules import Rule
from patchpca.torch_private import parallel_for_address

RULES = ("fixed", "adaptive")

# None takes the widest. Validation sets it, to reach the narrower ones.
instruction_set: str | None = None


@cache
def module() -> ModuleType:
    return import_module("patchpca._cpu")


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, widest first."""
    return module().instruction_sets()


_parallel_for = cache(parallel_for_address)


@cache
def unavailable() -> str | None:
    try:
        module()
    except ModuleNotFoundError:
        return "patchpca was installed without a C++ compiler"
    except ImportError as error:
        return f"its module does not load: {error}"
    return None


def _refuses(x: Tensor) -> str | None:
    return native.refuses_dtype(x) if x.is_cpu else f"it runs on the CPU and x is on {x.device}"


def refuses_stencil(x: Tensor, side: int) -> str | None:
    if x.shape[1] ** 2 * side**2 > 2**28:
        return "the taps are too large for it"
    return _refuses(x)


def refuses_pixels(x: Tensor) -> str | None:
    return "it has no kernels for the passes on each side"


def refuses_shrink(x: Tensor, rule: Rule) -> str | None:
    if x.shape[1] > 2**14:
        return "it takes at most 16,384 channels"
    return _refuses(x)


def loses_to_fft(x: Tensor, side: int) -> bool:
    """The kernel's cost per number grows with channels × side, and an FFT's hardly at all."""
    lanes = {"avx512": 16, "avx2": 8, "portable": 2}[instruction_sets()[0]]
    channels = x.shape[1]
    return x.shape[2] * x.shape[3] > 1024 and (channels + 1.5) * side > lanes * (30 + 2 * channels)


def launch(kernel: str, args: bytes) -> None:
    chosen = instruction_set or instruction_sets()[0]
    getattr(module(), kernel)(args, chosen, _parallel_for(), torch.get_num_threads())


def stencil(out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor) -> None:
    launch("stencil", native.stencil_args(out, x, rows, cols, taps, bias))


def shrink(out: Tensor, call: ShrinkCall) -> None:
    launch(*native.shrink_args(out, call))
