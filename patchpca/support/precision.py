"""The precision that the package computes in, whatever the caller's tensors and settings."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from patchpca.support.torch_private import has_modes

# Beyond this a sum over a patch could overflow float32. Such pixels count as missing data.
LARGEST_VALUE = 1e30
CPU = torch.device("cpu")
# Apple's GPUs refuse even to hold a float64 tensor.
_WITHOUT_FLOAT64 = ("mps",)
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def has_float64(device: torch.device) -> bool:
    return device.type not in _WITHOUT_FLOAT64


def float64_device(device: torch.device) -> torch.device:
    """Where to do the float64 work for data on `device`."""
    return device if device == CPU or has_float64(device) else CPU


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_signed(x: Tensor) -> Tensor:
    """A view to compare or copy `x` by: few of torch's operators take its wider unsigned types."""
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def plain_torch(device: torch.device, gradient: bool = False) -> AbstractContextManager[Any]:
    """Without the caller's autocast and default device, and without gradients unless asked."""
    if device == CPU and not has_modes():
        return torch.set_grad_enabled(gradient)
    return _without_modes(device, gradient)


@contextmanager
def _without_modes(device: torch.device, gradient: bool) -> Iterator[None]:
    with torch.set_grad_enabled(gradient), ExitStack() as modes:  # only those needed: they are slow
        for kind in filter(torch.is_autocast_enabled, {"cpu", device.type} - {"meta"}):
            modes.enter_context(torch.autocast(kind, enabled=False))
        if not torch.empty(0).is_cpu:
            modes.enter_context(CPU)
        yield
