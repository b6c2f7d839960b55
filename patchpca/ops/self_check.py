"""Comparing a kernel with its definition, on first use on a GPU and in `patchpca validate`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchpca.ops.backends import Failure
from patchpca.ops.steps import Check, Example

_CRASHED = (
    "the {!r} backend's {} crashed in a small test on {}. Nothing can use that GPU again in this "
    "process, so patchpca cannot fall back: restart the program and compute on the CPU or, if it "
    "was stencil or shrink, name another backend. `patchpca validate` lists the kernels that fail"
)


class Result(NamedTuple):
    what: str  # "values", "gradient in x", "gradient in sigma", "repeatability", ...
    error: float
    bound: float

    @property
    def share(self) -> float:
        """How much of the bound is used. Above 1 is a failure."""
        if self.error == 0:
            return 0
        return self.error / self.bound if self.bound and not math.isnan(self.error) else math.inf


def outcome(
    run: Callable[..., Any],
    check: Check,
    example: Example,
    dtype: torch.dtype,
    device: torch.device | None = None,
) -> list[Tensor]:
    """The results of a kernel on `device` or, with no device, of the definition."""

    def move(x: Tensor) -> Tensor:
        exact = device is None and check.in_float64 and x.is_floating_point()
        return x.double() if exact else x.to(device or "cpu")

    with torch.device("cpu"):
        operands = check.inputs(move, example[:4], dtype, *example[4:])
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        returned = run(*operands)
    parts = (part for it in operands for part in (it if isinstance(it, tuple) else [it]))
    results = parts if returned is None else check.results(returned)
    return [it.cpu().double() for it in results if isinstance(it, Tensor)]


def compared(check: Check, found: list[Tensor], expected: list[Tensor], on_gpu: bool) -> Result:
    """The result that comes closest to its bound. NaN and infinity must match."""
    results = []
    for at, (a, b) in enumerate(zip(found, expected, strict=True)):
        error = (a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0).abs().max().item()
        size = max(b.nan_to_num(0, 0, 0).abs().max().item(), 1)
        results.append(
            Result(f"tensor {at}", error, max(check.rounding * size, check.on_gpu * on_gpu))
        )
    return max(results, key=lambda result: result.share)


def _context_error(device: torch.device) -> Exception | None:
    """After an illegal access, CUDA fails every call that the process makes."""
    try:
        torch.zeros((), device=device).item()
    except RuntimeError as error:
        return error
    return None


def failure(
    backend: str, name: str, device: torch.device, measure: Callable[[], Result]
) -> Failure | None:
    """What goes wrong when `measure` runs a kernel on `device`, if anything."""
    # These waits for the GPU are meant, even where the caller has forbidden them.
    if strict := device.type == "cuda" and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        if earlier := _context_error(device):  # the caller's own, and no fault of this kernel
            raise earlier
        try:
            result = measure()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # drivers and compilers raise many kinds
            if _context_error(device):
                raise RuntimeError(_CRASHED.format(backend, name, device)) from error
            return Failure(f"its {name} does not run: {type(error).__name__}: {error}")
    finally:
        if strict:
            torch.cuda.set_sync_debug_mode(strict)
    if result.share <= 1:
        return None
    return Failure(f"its {name} gives a wrong answer, off by {result.error:.2g} in a small test")
