"""Packing checked tensors into the structs of csrc/args.h, for both native modules."""

from struct import pack

import torch
from torch import Tensor

from patchpca.ops.backends import ShrinkCall


def refuses_dtype(x: Tensor) -> str | None:
    return None if x.dtype == torch.float32 else f"it computes in float32 and x is {x.dtype}"


def batch_stride(tensor: Tensor) -> int:
    """The stride between images of an (N or 1, ...) operand."""
    return tensor.stride(0) if tensor.shape[0] > 1 else 0


def sigma_strides(sigma: Tensor) -> list[int]:
    return [step if size > 1 else 0 for size, step in zip(sigma.shape, sigma.stride(), strict=True)]


def _pack(out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, *rest: int) -> bytes:
    return pack(
        f"{16 + len(rest)}q",
        x.data_ptr(), *x.shape, *x.stride(),
        rows.data_ptr(), cols.data_ptr(), rows.shape[0], cols.shape[0],
        out.data_ptr(), *out.shape[2:],
        *rest,
    )  # fmt: skip


def stencil_args(
    out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor
) -> bytes:
    pointers = taps.data_ptr(), bias.data_ptr()
    strides = batch_stride(taps), batch_stride(bias)
    return _pack(out, x, rows, cols, *pointers, *strides, taps.shape[-1])


def shrink_args(out: Tensor, call: ShrinkCall) -> tuple[str, bytes]:
    """The name of the kernel for this rule, and its arguments."""
    x, rows, cols, sigma, rule, stride, crop = call
    return f"shrink_{rule.name}", _pack(
        out, x, rows, cols,
        crop.top, crop.left, rule.patch_size(x.shape[1]), stride,
        sigma.data_ptr(), *sigma_strides(sigma),
        *(tensor.data_ptr() for tensor in rule), *rule.kernel_sizes(),
    )  # fmt: skip
