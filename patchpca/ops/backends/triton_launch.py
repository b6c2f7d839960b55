"""The "triton" backend: block sizes and launches for the kernels in kernels/."""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from patchpca.ops.backends import UNFUSED, Fusion, ShrinkCall, gpu, native, triton_pixels
from patchpca.ops.backends.gpu import loses_to_fft as loses_to_fft
from patchpca.ops.backends.triton_runner import Launch, runner
from patchpca.rules import Rule


@cache
def interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def _refuses_card(index: int) -> str | None:
    return gpu.refuses_capability(index, (8, 0))  # Triton itself supports no older card


@cache
def unavailable() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    if interpreted():
        return None
    if reason := gpu.unavailable(_refuses_card):
        return f"{reason} (TRITON_INTERPRET=1 runs the kernels on the CPU, slowly)"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # Triton compiles a C module here, and fails in many ways
        return f"Triton cannot start (it needs a C compiler and Python.h): {error}"
    return None


def _refuses_device(x: Tensor) -> str | None:
    return None if interpreted() else gpu.refuses_device(x, _refuses_card)


def refuses_stencil(x: Tensor, side: int) -> str | None:
    return _refuses_device(x) or gpu.refuses_stencil(x, side)


def refuses_pixels(x: Tensor) -> str | None:
    return _refuses_device(x)


def refuses_shrink(x: Tensor, rule: Rule) -> str | None:
    return _refuses_device(x) or gpu.refuses_shrink(x, rule)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@cache
def _multiprocessors(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 1
    )


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


def plan_stencil(
    out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor
) -> list[Launch]:
    from patchpca.kernels.stencil import stencil_kernel

    n, channels, height, width = out.shape
    side = taps.shape[-1]
    outputs = next(count for count in (3, 4, 2, 1) if channels % count == 0)
    lanes, lane_rows = 128, 12 if outputs == 4 else 16
    if interpreted():  # its time goes by instructions, however many lanes each has
        lanes = 4096
        lane_rows = lane_rows if n * height * width >= 32 * lanes else 2
    blocks = _ceil_div(_ceil_div(height, lane_rows) * width, lanes)
    sizes = *x.shape[2:], *x.stride(), height, width
    strides = native.batch_stride(taps), native.batch_stride(bias)
    constants = {
        "CHANNELS": channels,
        "SIDE": side,
        "CHUNK": _ceil_div(side, _ceil_div(side, 15)),
        "OUTPUTS": outputs,
        "ROWS": lane_rows,
        "LANES": lanes,
    }
    arguments = out, x, rows, cols, taps, bias, *sizes, *strides, blocks
    return [Launch(stencil_kernel, n * blocks * (channels // outputs), arguments, constants)]


def _tiling(call: ShrinkCall, patches: int, slots: int) -> tuple[int, tuple[Any, ...]]:
    """The number of tiles, and the arguments that every shrink kernel takes after the result."""
    x, rows, cols, sigma, rule, stride, crop = call
    reach = (rule.patch_size(x.shape[1]) - 1) // stride
    cell_rows = _ceil_div(crop.top + crop.height, stride) - crop.top // stride
    cell_cols = _ceil_div(crop.left + crop.width, stride) - crop.left // stride
    across = _ceil_div(cell_cols, patches - reach)
    # Whole waves of `slots` tiles, each tall enough that its first `reach` rows cost little.
    columns = len(x) * across
    waves = _ceil_div(columns * cell_rows, slots * 128 * (reach + 1))
    tile_rows = _ceil_div(cell_rows, max(slots * waves // columns, 1))
    down = _ceil_div(cell_rows, tile_rows)
    strides = *x.stride(), *native.sigma_strides(sigma)
    sizes = len(rows), len(cols), *x.shape[2:], *crop, down, across, tile_rows
    return columns * down, (x, rows, cols, sigma, *strides, *sizes)


def _plan_fixed(out: Tensor, call: ShrinkCall, _: Fusion) -> list[Launch]:
    from patchpca.kernels.shrink_fixed import shrink_fixed_kernel
    from patchpca.kernels.split_basis import STEP, split_basis_kernel

    # The largest products that fit the registers. Only sm_90 needs none of them for the basis.
    block, spare, at_once = (128, 32, 32) if _capability(out.device) == (9, 0) else (64, 0, 16)

    def padded(count: int) -> int:
        """Whole blocks and then a narrower one, since Triton's tensors are powers of two wide."""
        whole = (count - 1) // block * block
        return whole + max(_power_of_two(count - whole), STEP.value)

    rule, channels = call.rule, out.shape[1]
    numbers, components = rule.shapes(channels)[-1]
    p, patches = rule.patch_size(channels), 128  # 16 for each warp
    d, m = padded(numbers), padded(components + 1)
    layout = {"CHANNELS": channels, "PATCH": p, "D": d, "M": m}
    prepared = *out.new_empty(2, 2 * d * m), out.new_empty(d + m)
    split = Launch(
        split_basis_kernel, d * m // STEP.value**2, (*prepared, *rule, components), layout
    )

    slots = _multiprocessors(out.device)
    count, operands = _tiling(call, patches, slots)
    tile_rows = operands[-1]
    # A band has its columns, and room to move down the tile.
    band_size = channels * ((patches * call.stride + p) * p + tile_rows * call.stride + p)
    # A launch takes two waves of tiles, so the work areas do not grow with the batch.
    most = min(count, 2 * slots)
    bands = out.new_empty(most, 2, band_size)
    work = out.new_zeros(most * patches + p, _power_of_two(d) + m)  # it reads p patches too far
    constants = layout | {"STRIDE": call.stride, "PATCHES": patches}
    constants |= {"BLOCK": block, "SPARE": spare, "AT_ONCE": at_once}
    return [split] + [
        Launch(
            shrink_fixed_kernel,
            min(count - first, most),
            (out, *operands, first, d, m, band_size, bands, work, *prepared),
            constants,
            warps=8,
        )
        for first in range(0, count, most)
    ]


def _plan_separable(out: Tensor, call: ShrinkCall, fusion: Fusion) -> list[Launch]:
    from patchpca.kernels import shrink_separable as kernel

    channels = out.shape[1]
    # A multiprocessor should hold 8 warps. Only the cards of data centres have the shared memory
    # for two copies of the RGB weights, so on the others one program has all 8.
    warps = 8 if channels == 3 and _capability(out.device) not in ((8, 0), (9, 0)) else 4
    patches, slots = 16 * warps, 8 // warps * _multiprocessors(out.device)
    # A row of the kernel holds one patch fewer than it holds cells.
    count, operands = _tiling(call, patches - 1, slots)
    steps = operands[-1] + 1
    if interpreted():  # that of Triton 3.6 cannot loop up to a number known only at run time
        steps = kernel.tl.constexpr(steps)
    most, work = count, out
    if channels > kernel.MOST_IN_REGISTERS.value:
        most = min(count, slots)  # a wave at a time, so the work areas do not grow with the batch
        work = out.new_empty(most, channels, kernel.WORK_ROWS.value, patches * call.stride**2)
    levels = out, 0, 0, 0, 0
    if fusion.levels is not None:
        values, shift = fusion.levels
        levels = values, native.batch_stride(values), values.shape[2], values.shape[3], shift
    fused = (
        *triton_pixels.coarse_arguments(fusion.coarse, out),
        *levels,
        *(fusion.feedback or (out, out)),
        int(fusion.feedback is not None),
        int(fusion.change_only),
    )
    weights = *call.rule, *call.rule.kernel_sizes()
    return [
        Launch(
            kernel.shrink_separable_kernel,
            min(count - first, most),
            (out, *operands, steps, first, work, *weights, *fused),
            {"CHANNELS": channels, "PATCHES": patches},
            warps,
        )
        for first in range(0, count, most)
    ]


_PLANS = {"fixed": _plan_fixed, "separable": _plan_separable}
RULES = tuple(_PLANS)


def plan_shrink(out: Tensor, call: ShrinkCall, fusion: Fusion = UNFUSED) -> list[Launch]:
    return _PLANS[call.rule.name](out, call, fusion)


stencil = runner(plan_stencil)
shrink = runner(plan_shrink)
read_in = runner(triton_pixels.plan_read_in)
write_out = runner(triton_pixels.plan_write_out)
