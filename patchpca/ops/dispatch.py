"""Choosing a backend: the one asked for, or the fastest that can serve the call."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from patchpca.ops import checks, self_check
from patchpca.ops.backends import Failure, cuda, gpu, native, simd, torch_eager, triton_launch
from patchpca.rules import Rule
from patchpca.torch_private import untraced

# In order of preference. In each module `RULES` names the rules that it runs; `unavailable`,
# `refuses_stencil`, `refuses_shrink` and `refuses_pixels` give a reason or None; and `stencil`,
# `shrink`, `survey`, `read_in` and `write_out` fill their first argument.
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

Refusal = Callable[[ModuleType], str | None]


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot serve the call."""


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
    if reason := module.unavailable() or refusal(module):
        raise BackendError(f"backend {name!r} cannot run this call: {reason}")
    return module


def _checked(name: str, x: Tensor, operator: str, sizes: tuple[Any, ...]) -> Failure | None:
    """Each size may compile to a kernel of its own. One failure bars all sizes of that rule."""
    kernel = name, x.device, operator, *sizes[3:]
    if (kernel, sizes) in _passed or kernel in _failed:
        return _failed.get(kernel)
    if gpu.capturing(x):  # reading a result back would ruin the graph, so the check has to wait
        return None
    if failure := self_check.failure(BACKENDS[name], x.device, operator, sizes):
        _failed[kernel] = failure
    _passed.add((kernel, sizes))
    return failure


def _fastest(x: Tensor, refusal: Refusal, operator: str, sizes: tuple[Any, ...]) -> ModuleType:
    if x.is_cpu:
        return torch_eager if refusal(simd) or simd.unavailable() else simd
    return _on_gpu(x, refusal, operator, sizes)


def _on_gpu(x: Tensor, refusal: Refusal, operator: str, sizes: tuple[Any, ...]) -> ModuleType:
    device, chosen, reasons = x.device, "torch", {}
    for name in _GPU_BACKENDS.get(device.type, ()):
        module = BACKENDS[name]
        reason = refusal(module) or module.unavailable() or _checked(name, x, operator, sizes)
        if not reason:
            chosen = name
            break
        reasons[name] = reason
    if chosen == "torch" or any(isinstance(reason, Failure) for reason in reasons.values()):
        why = "; ".join(f"{name!r} cannot, as {reason}" for name, reason in reasons.items())
        warn_once(device, chosen, why or "it has no kernels for this kind of device")
    return BACKENDS[chosen]


def warn_once(device: torch.device, chosen: str, why: str) -> None:
    if (device, why) not in _warned:
        _warned.add((device, why))
        warnings.warn(f"patchpca uses its {chosen!r} backend on {device}: {why}", stacklevel=3)


def for_stencil(name: str, x: Tensor, side: int) -> ModuleType:
    """The backend that filters `x` with `side`×`side` taps."""

    def refusal(module: ModuleType) -> str | None:
        return module.refuses_stencil(x, side)

    if name != "auto":
        return _named(name, refusal)
    module = _fastest(x, refusal, "stencil", (min(x.shape[1], 16), side))
    return torch_eager if module.loses_to_fft(x, side) else module


def for_shrink(name: str, x: Tensor, rule: Rule, stride: int) -> ModuleType:
    """The backend that applies `rule` to the patches of `x`."""

    def refusal(module: ModuleType) -> str | None:
        if rule.name not in module.RULES:
            return f"it has no kernel for a {type(rule).__name__}, which 'torch' runs"
        return module.refuses_shrink(x, rule)

    if name != "auto":
        return _named(name, refusal)
    sizes = x.shape[1], rule.patch_size(x.shape[1]), stride, type(rule)
    return _fastest(x, refusal, "shrink", sizes)


def for_pixels(name: str, x: Tensor, operator: str) -> ModuleType:
    """The backend for "survey", "read_in" or "write_out". torch takes what the others do not."""

    def refusal(module: ModuleType) -> str | None:
        return module.refuses_pixels(x)

    if not untraced(x):
        return torch_eager
    if x.dtype not in native.PIXEL_TYPES or name == "reference" or not (x.is_cpu or x.is_cuda):
        return torch_eager
    if name == "auto":
        return _fastest(x, refusal, operator, (min(x.shape[1], 4), x.dtype))
    module = BACKENDS[name]
    return torch_eager if module.unavailable() or refusal(module) else module


def triton_serves(failure: Callable[..., Failure | None], x: Tensor, *others: Tensor) -> bool:
    """Whether a Triton kernel may stand in for a step that is otherwise plain torch.

    `failure(device, channels)` is that kernel's self-check, and remembers its answer.
    """
    if not (x.is_cuda and x.dtype == torch.float32 and untraced(x, *others)):
        return False
    if triton_launch.refuses_pixels(x) or triton_launch.unavailable() or gpu.capturing(x):
        return False
    if reason := failure(x.device, x.shape[1]):
        warn_once(x.device, "torch", f"'triton' cannot, as {reason}")
    return not reason


def simd_serves(*tensors: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> bool:
    """Whether a SIMD kernel may stand in for a step that is otherwise plain torch."""
    suits = all(tensor.is_cpu and tensor.dtype in dtypes for tensor in tensors)
    return suits and untraced(*tensors) and not simd.unavailable()
