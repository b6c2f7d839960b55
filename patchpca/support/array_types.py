"""What differs between NumPy arrays, torch tensors and Dask arrays."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # one of the three; Dask is optional, so its type cannot be named


def is_lazy(image: object) -> bool:
    return type(image).__module__.startswith("dask.array")


def is_complex(image: Array) -> bool:
    return image.is_complex() if isinstance(image, Tensor) else image.dtype.kind == "c"


def check_image(image: object, name: str = "image", may_be_complex: bool = False) -> None:
    if isinstance(getattr(image, "_meta", image), np.ma.MaskedArray):  # Dask's sample of a chunk
        raise TypeError(f"{name} is a masked array: fill its masked pixels with NaN instead")
    if not (isinstance(image, (np.ndarray, Tensor)) or is_lazy(image)):
        raise TypeError(
            f"{name} must be a NumPy array, torch tensor or Dask array, not {type(image).__name__}"
        )
    if is_lazy(image) and np.isnan(image.size):  # type: ignore[attr-defined]
        raise ValueError(f"{name} has chunks of unknown size: call its compute_chunk_sizes() first")
    array: Array = image
    dtype = (array.real if may_be_complex and is_complex(array) else array).dtype
    if isinstance(dtype, torch.dtype):
        real = not dtype.is_complex and dtype != torch.bool
    else:
        real = dtype.kind in "iuf" and dtype.itemsize <= 8
    if not real:
        raise TypeError(f"{name} must hold integers or real floats of up to 64 bits, not {dtype}")


def tensor_view(array: Array) -> Tensor | None:
    """A tensor in the same memory, or None if torch cannot describe it."""
    if isinstance(array, Tensor):
        return array.detach()
    if (flags := array.flags).writeable and flags.aligned:
        with suppress(TypeError, ValueError):  # its byte order, strides or type's other name
            return torch.from_numpy(array)
    return None


def as_tensor(array: Array) -> Tensor:
    """The same numbers as a tensor, in the same memory if there is a `tensor_view`."""
    if (view := tensor_view(array)) is not None:
        return view
    dtype = native_dtype(array)
    return torch.from_numpy(np.array(array, dtype, order="C").view(dtype))


def moved_together(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """On `device` after a single transfer, which gives them all the widest of their types."""
    if tensors[0].device == device:
        return tensors
    whole = torch.cat([one.flatten() for one in tensors])
    parts = whole.to(device, non_blocking=device.type == "cuda").split([*map(torch.numel, tensors)])
    return [part.view(one.shape) for part, one in zip(parts, tensors, strict=True)]


def native_dtype(array: Array) -> np.dtype:
    """NumPy has two 64-bit integer types of each sign, and torch knows only this one."""
    return np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")


def empty_like(image: Array) -> Array:
    """A contiguous array of image's kind, shape and type, in this machine's byte order."""
    if isinstance(image, Tensor):
        return torch.empty_like(image, memory_format=torch.contiguous_format)
    return np.empty(image.shape, native_dtype(image))


def in_byte_order_of(image: Array, result: Array) -> Array:
    if isinstance(image, Tensor) or image.dtype.isnative:
        return result
    return result.byteswap(inplace=True).view(image.dtype)


def broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    return array.expand(shape) if isinstance(array, Tensor) else np.broadcast_to(array, shape)


def move_axis(array: Array, source: int, destination: int) -> Array:
    if source == destination:
        return array
    if isinstance(array, Tensor):
        return array.movedim(source, destination)
    order = list(range(array.ndim))  # `np.moveaxis` takes five times as long
    order.insert(destination % array.ndim, order.pop(source))
    return array.transpose(order)
