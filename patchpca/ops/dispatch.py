"""Choosing a backend: the one asked for, or the fastest that can serve the call."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from patchpca.ops import checks
from patchpca.ops.backends import cuda, simd, torch_eager, triton_launch
from patchpca.rules import Rule

# In order of preference. In each module `RULES` names the rules that it runs; `unavailable`,
# `refuses_stencil` and `refuses_shrink` give a reason or None; and `stencil` and `shrink` fill
# their first argument.
BACKENDS: dict[str, ModuleType] = {
    "simd": simd,
    "triton": triton_launch,
    "cuda": cuda,
    "torch": torch_eager,
}
_CANDIDATES = {"cpu": (simd,), "cuda": (triton_launch, cuda)}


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


def _choose(name: str, x: Tensor, refusal: Callable[[ModuleType], str | None]) -> ModuleType:
    if name == "auto":
        for module in _CANDIDATES.get(x.device.type, ()):
            if not (refusal(module) or module.unavailable()):
                return module
        return torch_eager
    checks.choice("backend", name, ("auto", *BACKENDS))
    module = BACKENDS[name]
    if reason := module.unavailable() or refusal(module):
        raise BackendError(f"backend {name!r} cannot run this call: {reason}")
    return module


def for_stencil(name: str, x: Tensor, side: int) -> ModuleType:
    """The backend that filters `x` with `side`×`side` taps."""
    module = _choose(name, x, lambda module: module.refuses_stencil(x, side))
    return torch_eager if name == "auto" and module.loses_to_fft(x, side) else module


def for_shrink(name: str, x: Tensor, rule: Rule) -> ModuleType:
    """The backend that applies `rule` to the patches of `x`."""

    def refusal(module: ModuleType) -> str | None:
        if rule.name not in module.RULES:
            return f"it has no kernel for the {rule.name} rule"
        return module.refuses_shrink(x, rule)

    return _choose(name, x, refusal)
