"""Every use of torch's private API, so that a new torch can break only this file."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_PROXY = torch._C._TorchDispatchModeKey.PROXY


def unobserved(*tensors: Tensor) -> bool:
    """Whether these are ordinary data, and no gradient, tracer or profiler follows their use."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    ):
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.requires_grad or tensor.is_neg():
            return False
    return tensors[0].is_cpu or tensors[0].is_cuda


def untraced(*tensors: Tensor) -> bool:
    """Whether a kernel may use these behind torch's back: no gradient or graph would miss it."""
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or (torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_PROXY))
        or transformed()
    ):
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_neg() or (recording and tensor.requires_grad):
            return False
    return True


def exporting() -> bool:
    """Whether `torch.jit.trace` or `torch.onnx.export` is recording a graph."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    return torch._C._is_tracing()


@contextmanager
def tracer_paused() -> Iterator[None]:
    """Inside this `torch.jit.trace` records nothing, and sizes are integers."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def example_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape in the example that is being exported. Looking at it fixes no size of the graph."""
    with tracer_paused():
        sizes: tuple[Any, ...] = tensor.shape
    return tuple(size if isinstance(size, int) else size.node.hint for size in sizes)


def unwrapped(model: Any) -> Any:
    """A model without `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def transformed() -> bool:
    """Whether forward-mode AD or a `torch.func` transform is active."""
    return forward_ad._current_level >= 0 or under_torch_func()


under_torch_func = torch._C._are_functorch_transforms_active
outside_torch_func = torch._C._DisableFuncTorch


def has_modes() -> bool:
    """Whether the caller may have set autocast, or another default device than the CPU."""
    return (
        torch._C._is_any_autocast_enabled()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._get_default_device() != "cpu"
    )


def raw_stream(index: int) -> int:
    """The address of the current stream on that GPU."""
    return torch._C._cuda_getCurrentRawStream(index)


def runs_eagerly(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor, outside `torch.compile` and `torch.func`."""
    return not torch.compiler.is_compiling() and type(x) is Tensor and not under_torch_func()


def reuse_key(x: Tensor) -> int | None:
    """A key under which tensors derived for a call on `x` may be kept, or None if they may not.

    Tracing must see them being made. A CUDA graph must own them, and another stream might read
    them before they are written.
    """
    if not runs_eagerly(x):
        return None
    if not x.is_cuda:
        return 0
    if torch.cuda.is_current_stream_capturing():
        return None
    return raw_stream(x.get_device())


def edit_count(tensor: Tensor) -> int:
    """A number that grows whenever `tensor` is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def parallel_for_address() -> int:
    """The address of the C function that runs a loop on torch's own threads."""
    # Other systems also search the libraries that a library depends on, but Windows does not.
    library = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    function = ctypes.CDLL(library).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class FullPrecisionModule(nn.Module):
    """A module whose state stays at least float32 under `half()` and `to(dtype)`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def at_least_float32(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if moved.dtype in (torch.float16, torch.bfloat16):
                return tensor.to(moved.device)
            return moved

        with torch.inference_mode(False):
            super()._apply(at_least_float32, recurse)
        self._refresh()
        return self

    def _refresh(self) -> None:
        """Bring up to date whatever is derived from the state, which may have changed."""

    def _held_tensors(self) -> list[Tensor]:
        held: list[Any] = [*self._buffers.values(), *self._parameters.values()]
        return held

    def _tensors(self, names: tuple[str, ...]) -> list[Tensor]:
        # Looking them up as attributes would cost a tenth of a small call.
        held: dict[str, Any] = self._buffers
        return [held[name] if name in held else getattr(self, name) for name in names]
