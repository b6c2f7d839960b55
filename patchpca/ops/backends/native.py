"""Packing checked tensors into the structs of csrc/args.h, for both native modules."""

from functools import cache
from struct import Struct

import torch
from torch import Tensor

from patchpca.ops.backends import UNFUSED, Coarse, Fusion, ReadCall, Rounding, ShrinkCall
from patchpca.rules import SeparableRule

# In the order of PixelType.
PIXEL_TYPES = (torch.uint8, torch.uint16, torch.int16, torch.float16, torch.bfloat16, torch.float32)


def refuses_dtype(x: Tensor) -> str | None:
    return None if x.dtype == torch.float32 else f"it computes in float32 and x is {x.dtype}"


def batch_stride(tensor: Tensor) -> int:
    """The stride between images of an (N or 1, ...) operand."""
    return tensor.stride(0) if tensor.shape[0] > 1 else 0


def sigma_strides(sigma: Tensor) -> list[int]:
    if sigma.numel() == 1:
        return [0, 0, 0]
    return [step if size > 1 else 0 for size, step in zip(sigma.shape, sigma.stride(), strict=True)]


def source_fields(x: Tensor, rows: Tensor, cols: Tensor) -> tuple[int, ...]:
    indices = rows.data_ptr(), cols.data_ptr(), rows.numel(), cols.numel()
    return x.data_ptr(), *x.shape, *x.stride(), *indices


def _plane_fields(out: Tensor) -> tuple[int, ...]:
    _, _, height, width = out.shape
    return out.data_ptr(), height, width


def stencil_args(
    out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor
) -> bytes:
    pointers = taps.data_ptr(), bias.data_ptr()
    strides = batch_stride(taps), batch_stride(bias)
    fields = *_plane_fields(out), *pointers, *strides, taps.shape[-1]
    return packed(*source_fields(x, rows, cols), *fields)


def shrink_args(out: Tensor, call: ShrinkCall, fusion: Fusion = UNFUSED) -> tuple[str, bytes]:
    """The name of the kernel for this rule, and its arguments."""
    x, rows, cols, sigma, rule, stride, crop = call
    return f"shrink_{rule.name}", packed(
        *source_fields(x, rows, cols), *_plane_fields(out),
        crop.top, crop.left, rule.patch_size(x.shape[1]), stride,
        sigma.data_ptr(), *sigma_strides(sigma),
        *map(Tensor.data_ptr, vars(rule).values()), *rule.kernel_sizes(),
        *(_fusion(fusion) if isinstance(rule, SeparableRule) else ()),
    )  # fmt: skip


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def coarse_fields(coarse: Coarse | None) -> tuple[int, ...]:
    if coarse is None:
        return 0, 0, 0, 0
    return *_plane_fields(coarse.change), coarse.scale


def _fusion(fusion: Fusion) -> tuple[int, ...]:
    levels: tuple[int, ...] = (0, 0, 0, 0, 0)
    if fusion.levels is not None:
        values, shift = fusion.levels
        levels = values.data_ptr(), batch_stride(values), *values.shape[2:], shift
    feedback = (0, 0) if fusion.feedback is None else map(Tensor.data_ptr, fusion.feedback)
    return *coarse_fields(fusion.coarse), *levels, *feedback, fusion.change_only


def pixel_fields(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), PIXEL_TYPES.index(x.dtype), *x.shape, *x.stride()


def packed(*fields: int) -> bytes:
    return _layout(len(fields)).pack(*fields)


@cache
def _layout(count: int) -> Struct:
    return Struct(f"{count}q")


def read_in_args(means: Tensor, call: ReadCall) -> bytes:
    planar, levels, findings, pixels, scale, coarse, curve = call
    addresses = map(_address, (means, planar, levels, findings, curve))  # 0 for an empty tensor
    sizes = (0, 0) if curve is None else (batch_stride(curve), curve.shape[2])
    return packed(*pixel_fields(pixels), *coarse_fields(coarse), scale, *addresses, *sizes)


def write_out_args(out: Tensor, original: Tensor, result: Tensor, rounding: Rounding) -> bytes:
    return packed(*pixel_fields(out), *pixel_fields(original), *pixel_fields(result), *rounding)
