"""Choosing every kernel's backend: the one asked for, or the fastest that can serve the call."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from patchpca.ops import checks, self_check
from patchpca.ops.backends import Failure, cuda, gpu, native, simd, torch_eager, triton_launch
from patchpca.ops.steps import Check, Example, Kernel, operators, pixels
from patchpca.rules import Rule
from patchpca.support.torch_private import untraced

# In order of preference. In each module `RULES` names the rules that it runs; `unavailable`,
# `refuses_stencil`, `refuses_shrink` and `refuses_pixels` give a reason or None; and `stencil`,
# `shrink`, `read_in` and `write_out` fill their first argument.
BACKENDS: dict[str, ModuleType] = {
    "simd": simd,
    "cuda": cuda,
    "triton": triton_launch,
    "torch": torch_eager,
}
_GPU_BACKENDS = {"cuda": ("cuda", "triton")}  # for each type of device

# What the self-checks have found, and the warnings that have been given.
_passed: set[tuple[Any, ...]] = set()
_failed: dict[tuple[Any, ...], Failure] = {}
_warned: set[tuple[Any, ...]] = set()

# Why the backend of this name cannot serve a call, or None.
Refusal = Callable[[str], str | None]
# The channels, dtype and options to check a kernel with. () takes the first two from the call.
Sizes = tuple[Any, ...]

STEPS: dict[str, "Step"] = {}  # every one that has been made, by name


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot serve the call."""


@dataclass(frozen=True)
class Step:
    """A function in plain torch, and the kernels that may stand in for it.

    Its first operand is a tensor, whose device decides. Nothing here knows gradients, so the
    definition serves wherever one is needed.
    """

    name: str
    definition: Callable[..., Any]
    kernels: dict[str, Kernel]  # by backend
    check: Check
    # From the operands to what a kernel takes, such as weights and room for its results.
    arguments: Callable[..., tuple[Any, ...]] = lambda *operands: operands

    def __post_init__(self) -> None:
        STEPS[self.name] = self

    def __call__(self, *operands: Any) -> Any:
        x, tensors = operands[0], [it for it in operands if isinstance(it, Tensor)]

        def refusal(name: str) -> str | None:
            kernel = self.kernels.get(name)
            if kernel is None or not kernel.takes(*tensors):
                return "it has no kernel for this"
            for it in tensors:
                if it.is_cpu != x.is_cpu or it.dtype not in (*kernel.dtypes, torch.bool):
                    return f"its kernel does not take {it.dtype} on {it.device}"
            return BACKENDS[name].refuses_pixels(x)

        name = _fastest(x, refusal, self, (), quiet=True) if untraced(*tensors) else "torch"
        if name == "torch":
            return self.definition(*operands)
        return self.kernels[name].run(*self.arguments(*operands))

    def on(self, backend: str) -> Callable[..., Any]:
        """That backend's kernel, with the operands of the definition."""
        return lambda *operands: self.kernels[backend].run(*self.arguments(*operands))

    def compared(
        self, backend: str, example: Example, dtype: torch.dtype, device: torch.device, on_gpu: bool
    ) -> self_check.Result:
        found = self_check.outcome(self.on(backend), self.check, example, dtype, device)
        expected = self_check.outcome(self.definition, self.check, example, dtype)
        return self_check.compared(self.check, found, expected, on_gpu)

    def failure(self, backend: str, device: torch.device, *sizes: Any) -> Failure | None:
        """What goes wrong in the first example, with these channels, dtype and options if any."""
        (channels, dtype, *options), first = sizes, self.check.examples[0]
        example = first[0], channels, *first[2:4], *(options or first[4:])
        measure = partial(self.compared, backend, example, dtype, device, True)
        return self_check.failure(backend, self.name, device, measure)


def _launch(backend: str, operator: str, *operands: Any) -> None:
    getattr(BACKENDS[backend], operator)(*operands)


# Each backend's module launches these itself.
for _name, _check in (operators.CHECKS | pixels.CHECKS).items():
    _operator = "read_in" if _name == "survey" else _name  # one kernel, with a check for each use
    _kernels = {
        backend: Kernel(partial(_launch, backend, _operator), dtypes=native.PIXEL_TYPES)
        for backend in ("simd", "cuda", "triton")
    }
    Step(_name, getattr(torch_eager, _operator), _kernels, _check)


def available_backends() -> dict[str, str | None]:
    """Each backend's name, with None if it is usable here, else the reason that it is not."""
    return {"reference": None} | {name: module.unavailable() for name, module in BACKENDS.items()}


def best_device(backend: str = "torch") -> torch.device:
    """Where a command computes unless told: on a GPU if there is one and `backend` gains by it."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found and (backend == "torch" or (found.type == "cuda" and backend != "simd")):
        return found
    return torch.device("cpu")


def _named(name: str, refusal: Refusal) -> ModuleType:
    checks.choice("backend", name, ("auto", *BACKENDS))
    module = BACKENDS[name]
    if reason := module.unavailable() or refusal(name):
        raise BackendError(f"backend {name!r} cannot run this call: {reason}")
    return module


def _checked(name: str, x: Tensor, step: Step, sizes: Sizes) -> Failure | None:
    """Each size may compile to a kernel of its own. One failure bars all sizes of that rule."""
    kernel = name, x.device, step.name, *sizes[4:]
    if (kernel, sizes) in _passed or kernel in _failed:
        return _failed.get(kernel)
    if gpu.capturing(x):  # reading a result back would ruin the graph, so the check has to wait
        return None
    if failure := step.failure(name, x.device, *sizes):
        _failed[kernel] = failure
    _passed.add((kernel, sizes))
    return failure


def _fastest(x: Tensor, refusal: Refusal, step: Step, sizes: Sizes, quiet: bool = False) -> str:
    if x.is_cpu:
        reason = refusal("simd") or simd.unavailable()
        if isinstance(reason, Failure):
            _warn_once(x.device, "torch", f"'simd' cannot, as {reason}")
        return "torch" if reason else "simd"
    return _on_gpu(x, refusal, step, sizes, quiet)


def _on_gpu(x: Tensor, refusal: Refusal, step: Step, sizes: Sizes, quiet: bool = False) -> str:
    """If `quiet`, only a fault earns a warning."""
    device, chosen, reasons = x.device, "torch", {}
    sizes = sizes or (min(x.shape[1], 4), x.dtype)
    for name in _GPU_BACKENDS.get(device.type, ()):
        reason = refusal(name) or BACKENDS[name].unavailable() or _checked(name, x, step, sizes)
        if not reason:
            chosen = name
            break
        reasons[name] = reason
    faulty = any(isinstance(reason, Failure) for reason in reasons.values())
    if faulty or (chosen == "torch" and not quiet):
        why = "; ".join(f"{name!r} cannot, as {reason}" for name, reason in reasons.items())
        _warn_once(device, chosen, why or "it has no kernels for this kind of device")
    return chosen


def _warn_once(device: torch.device, chosen: str, why: str) -> None:
    if (device, why) not in _warned:
        _warned.add((device, why))
        warnings.warn(f"patchpca uses its {chosen!r} backend on {device}: {why}", stacklevel=3)


def for_stencil(name: str, x: Tensor, side: int) -> ModuleType:
    """The backend that filters `x` with `side`×`side` taps."""

    def refusal(backend: str) -> str | None:
        return BACKENDS[backend].refuses_stencil(x, side)

    if name != "auto":
        return _named(name, refusal)
    module = BACKENDS[_fastest(x, refusal, STEPS["stencil"], (min(x.shape[1], 16), x.dtype, side))]
    return torch_eager if module.loses_to_fft(x, side) else module


def for_shrink(name: str, x: Tensor, rule: Rule, stride: int) -> ModuleType:
    """The backend that applies `rule` to the patches of `x`."""

    def refusal(backend: str) -> str | None:
        if rule.name not in BACKENDS[backend].RULES:
            return f"it has no kernel for a {type(rule).__name__}, which 'torch' runs"
        return BACKENDS[backend].refuses_shrink(x, rule)

    if name != "auto":
        return _named(name, refusal)
    sizes = x.shape[1], x.dtype, rule.patch_size(x.shape[1]), stride, type(rule)
    return BACKENDS[_fastest(x, refusal, STEPS["shrink"], sizes)]


def for_pixels(name: str, x: Tensor, operator: str) -> ModuleType:
    """The backend for "survey", "read_in" or "write_out". torch takes what the others do not."""

    def refusal(backend: str) -> str | None:
        return BACKENDS[backend].refuses_pixels(x)

    if not untraced(x):
        return torch_eager
    if x.dtype not in native.PIXEL_TYPES or name == "reference" or not (x.is_cpu or x.is_cuda):
        return torch_eager
    if name == "auto":
        return BACKENDS[_fastest(x, refusal, STEPS[operator], ())]
    module = BACKENDS[name]
    return torch_eager if module.unavailable() or refusal(name) else module
