"""The launches of kernels/pixels.py. An operand that is absent is passed with sizes of zero."""

from typing import Any

import torch
from torch import Tensor

from patchpca.ops.backends import Coarse, ReadCall, Rounding, native
from patchpca.ops.backends.triton_runner import Launch


def coarse_arguments(coarse: Coarse | None, placeholder: Tensor) -> tuple[Any, ...]:
    if coarse is None:
        return placeholder, 0, 0, 0
    return coarse.change, *coarse.change.shape[2:], coarse.scale


def stored(pixels: Tensor) -> tuple[Tensor, dict[str, int]]:
    """`pixels` as the kernels take them, and the constant that says how to read them."""
    is_bfloat = pixels.dtype == torch.bfloat16
    return pixels.view(torch.int16) if is_bfloat else pixels, {"BFLOAT": is_bfloat}


def strip_programs(pixels: Tensor, rows: int, multiple: int = 1) -> int:
    """For one image, cut into strips of `rows` whose width is padded to a `multiple`."""
    from patchpca.kernels.pixels import LANES

    strips, width = -(-pixels.shape[2] // rows), -(-pixels.shape[3] // multiple) * multiple
    return -(-strips * width // LANES.value)


def plan_read_in(means: Tensor, call: ReadCall) -> list[Launch]:
    from patchpca.kernels.pixels import read_in_kernel

    planar, levels, findings, pixels, scale, coarse, curve = call
    (data, constants), programs = stored(pixels), strip_programs(pixels, scale, scale)
    if findings is not None:
        programs = findings.shape[1] * findings.shape[2]
    arguments = (
        *(means if output is None else output for output in (means, planar, levels)),
        means.view(torch.int16) if findings is None else findings,
        *(data, *pixels.shape[1:], *pixels.stride()),
        *coarse_arguments(coarse, means),
        *((means, 0, 0) if curve is None else (curve, native.batch_stride(curve), curve.shape[2])),
        *(int(means.numel() > 0), int(planar is not None), int(findings is not None)),
        *(scale, programs),
    )
    return [Launch(read_in_kernel, len(pixels) * programs, arguments, constants, warps=8)]


def plan_write_out(
    out: Tensor, original: Tensor, result: Tensor, rounding: Rounding
) -> list[Launch]:
    from patchpca.kernels.pixels import STRIP_ROWS, write_out_kernel

    (data, constants), programs = stored(out), strip_programs(out, STRIP_ROWS.value)
    arguments = (
        *(data, *out.shape[1:], *out.stride()),
        *(stored(original)[0], *original.stride()),
        *(result, *result.stride(), *rounding, programs),
    )
    return [Launch(write_out_kernel, len(out) * programs, arguments, constants, warps=8)]
