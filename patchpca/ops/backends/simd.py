"""The "simd" backend: the C++ kernels of csrc/cpu, on torch's own threads."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from patchpca.ops.backends import (
    UNFUSED,
    Coarse,
    Failure,
    Fusion,
    ReadCall,
    Rounding,
    ShrinkCall,
    native,
)
from patchpca.rules import Rule
from patchpca.support.forking import survive_forks
from patchpca.support.torch_private import parallel_for_address

RULES = ("fixed", "separable")

# None takes the widest. Validation sets it, to reach the narrower ones.
instruction_set: str | None = None


@cache
def module() -> ModuleType:
    return import_module("patchpca._cpu")


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, widest first."""
    return module().instruction_sets()


@cache
def _parallel_for() -> int:
    survive_forks()
    return parallel_for_address()


@cache
def unavailable() -> str | None:
    try:
        module()
    except ModuleNotFoundError:
        return "patchpca was installed without a C++ compiler"
    except ImportError as error:
        return Failure(f"its module does not load: {error}")
    try:
        parallel_for_address()
    except (OSError, AttributeError) as error:
        return Failure(f"it cannot reach the threads of this torch: {error}")
    return None


def _refuses_device(x: Tensor) -> str | None:
    return None if x.is_cpu else f"it runs on the CPU and x is on {x.device}"


def _refuses(x: Tensor) -> str | None:
    return _refuses_device(x) or native.refuses_dtype(x)


def refuses_stencil(x: Tensor, side: int) -> str | None:
    if x.shape[1] ** 2 * side**2 > 2**28:
        return "the taps are too large for it"
    return _refuses(x)


def refuses_pixels(x: Tensor) -> str | None:
    if x.dtype in (torch.float16, torch.bfloat16):
        return "it does not convert half precision"
    return _refuses_device(x)


def refuses_shrink(x: Tensor, rule: Rule) -> str | None:
    if x.shape[1] > 2**14:
        return "it takes at most 16,384 channels"
    return _refuses(x)


def loses_to_fft(x: Tensor, side: int) -> bool:
    """Each thread holds the spectra of taps over 3×3, while torch's threads share one copy."""
    return side > 3 and (x.shape[1] * (side + 32)) ** 2 > 2**25


def launch(kernel: str, args: bytes) -> None:
    chosen = instruction_set or instruction_sets()[0]
    getattr(module(), kernel)(args, chosen, _parallel_for(), torch.get_num_threads())


def run(kernel: str, *fields: Tensor | int) -> None:
    """Launch a kernel of csrc/cpu/step_args.h. A tensor stands for its address."""
    launch(
        kernel, native.packed(*(it.data_ptr() if isinstance(it, Tensor) else it for it in fields))
    )


def stencil(out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor) -> None:
    launch("stencil", native.stencil_args(out, x, rows, cols, taps, bias))


def shrink(out: Tensor, call: ShrinkCall, fusion: Fusion = UNFUSED) -> None:
    launch(*native.shrink_args(out, call, fusion))


# The passes on each side work along rows, so they take an image of one column as one row.
# The contiguous tensors that go with it have the same memory either way.


def read_in(means: Tensor, call: ReadCall) -> None:
    if call.pixels.shape[3] == 1:
        coarse = call.coarse and Coarse(call.coarse.change.mT, call.coarse.scale)
        call = call._replace(pixels=call.pixels.mT, coarse=coarse)
    launch("read_in", native.read_in_args(means, call))


def write_out(out: Tensor, original: Tensor, result: Tensor, rounding: Rounding) -> None:
    if out.shape[3] == 1:
        out, original, result = out.mT, original.mT, result.mT
        rounding = rounding._replace(row_step=rounding.col_step, col_step=rounding.row_step)
    launch("write_out", native.write_out_args(out, original, result, rounding))
