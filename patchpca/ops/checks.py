"""Argument checks. The native kernels take raw pointers and trust what passed here."""

from collections.abc import Collection
from numbers import Integral

import torch
from torch import Tensor

from patchpca.support.torch_private import exporting, transformed

# Kernels count rows, columns and patches in 32 bits; their memory offsets have 64.
LONGEST_SIDE = 2**30


def choice(name: str, value: object, options: Collection[str]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def whole_number(name: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, (int, Integral)) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


def image(x: Tensor, rows: Tensor, cols: Tensor) -> None:
    if x.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"the operators take float32 or float64, not {x.dtype}")
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise ValueError(f"x must be (N, C, H, W) with C, H and W above 0, not {tuple(x.shape)}")
    for index in (rows, cols):
        if index.dtype != torch.int32 or index.ndim != 1 or not index.is_contiguous():
            raise ValueError("rows and cols must be contiguous 1-D int32 tensors")
        if index.device != x.device:
            raise ValueError(f"rows and cols are on {index.device} and x is on {x.device}")
        if index.shape[0] > LONGEST_SIDE:
            raise ValueError(f"an image side may be at most {LONGEST_SIDE} pixels")


def operand(
    name: str, tensor: Tensor, x: Tensor, shape: tuple[int, ...], batched: bool = False
) -> None:
    """`tensor` has x's dtype and device and `shape`, after an axis of N or 1 if `batched`."""
    if tensor.dtype != x.dtype or tensor.device != x.device:
        raise ValueError(
            f"{name} is {tensor.dtype} on {tensor.device} and x is {x.dtype} on {x.device}"
        )
    found = tensor.shape
    if batched:
        if found[1:] != shape or (found[0] != 1 and found[0] != x.shape[0]):
            wanted = ", ".join(map(str, shape))
            raise ValueError(f"{name} must be ({x.shape[0]} or 1, {wanted}), not {tuple(found)}")
    elif found != shape:
        raise ValueError(f"{name} must be {shape}, not {tuple(found)}")


def holds_patch(shape: tuple[int, ...], patch_size: int) -> None:
    if min(shape[2:]) < patch_size:
        raise ValueError(
            f"a {shape[2]}×{shape[3]} image is smaller than the {patch_size}×{patch_size} "
            'patch that border="valid" needs'
        )


def refuse_transforms() -> None:
    # torch would take a registered operator's forward derivative as zero, silently.
    if transformed():
        raise NotImplementedError(
            'forward-mode AD and torch.func need a model with backend="auto" or "reference"'
        )


def refuse_export() -> None:
    # The graph would keep the example's noise, holes and tiles, whatever image it was given.
    if exporting():
        raise NotImplementedError(
            "denoise and estimate_noise cannot be traced or exported, since their steps depend on "
            "the pixels: use the module AdaptivePatchPCA, and give it sigma"
        )


def refuse_second_derivative(ctx: object, grad: object) -> None:
    raise NotImplementedError('this second derivative needs backend="reference"')
