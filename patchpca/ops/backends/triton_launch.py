"""The "triton" backend: block sizes and launches for the kernels in kernels/."""

import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchpca.ops.backends import ShrinkCall, gpu, native
from patchpca.ops.backends.gpu import loses_to_fft as loses_to_fft
from patchpca.rules import FixedRule, Rule

RULES = ("fixed", "adaptive")


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, int]
    warps: int = 4

    @property
    def keywords(self) -> dict[str, int]:
        # Without a stated limit, ptxas spills a little to fit one more block on a multiprocessor.
        return {**self.constants, "num_warps": self.warps, "num_stages": 1, "maxnreg": 255}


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
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception as error:  # Triton compiles a C module here, and fails in many ways
        return f"Triton cannot start, as it needs a C compiler and Python.h: {error}"
    return None


def _refuses_device(x: Tensor) -> str | None:
    return None if interpreted() else gpu.refuses_device(x, _refuses_card)


def refuses_stencil(x: Tensor, side: int) -> str | None:
    return _refuses_device(x) or gpu.refuses_stencil(x, side)


def refuses_pixels(x: Tensor) -> str | None:
    return "it has no kernels for the passes on each side"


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


def plan_stencil(
    out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor
) -> Launch:
    from patchpca.kernels.stencil import stencil_kernel

    n, channels, height, width = out.shape
    side = taps.shape[-1]
    outputs = next(count for count in (3, 4, 2, 1) if channels % count == 0)
    # The interpreter's time goes by instructions, not by lanes.
    lanes = 4096 if interpreted() else 128
    fills_card = n * height * width >= 32 * lanes * _multiprocessors(x.device)
    lane_rows = (12 if outputs == 4 else 16) if fills_card else 2
    blocks = _ceil_div(_ceil_div(height, lane_rows) * width, lanes)
    strides = native.batch_stride(taps), native.batch_stride(bias)
    return Launch(
        stencil_kernel,
        n * blocks * (channels // outputs),
        (
            out,
            x,
            rows,
            cols,
            taps,
            bias,
            *x.shape[2:],
            *x.stride(),
            height,
            width,
            *strides,
            blocks,
        ),
        {
            "CHANNELS": channels,
            "SIDE": side,
            "CHUNK": _ceil_div(side, _ceil_div(side, 15)),
            "OUTPUTS": outputs,
            "ROWS": lane_rows,
            "LANES": lanes,
        },
    )


def plan_shrink(out: Tensor, call: ShrinkCall) -> Launch:
    from patchpca.kernels.shrink import shrink_adaptive_kernel, shrink_fixed_kernel

    x, rows, cols, sigma, rule, stride, crop = call
    n, channels = x.shape[:2]
    p = rule.patch_size(channels)
    reach = (p - 1) // stride
    slots, overlaps = max(_power_of_two(p), 4), _power_of_two(reach + 1)
    # As many patches as keep the overlap sum's terms in registers.
    patches = max(min(4096 // (slots * overlaps * _power_of_two(stride)), 32), 16, 2 * overlaps)
    if isinstance(rule, FixedRule):
        kernel, copies = shrink_fixed_kernel, channels
    else:
        kernel, copies = shrink_adaptive_kernel, 1
        patches = 16 if channels > 1 else patches  # three channels of more would spill

    cell_rows = _ceil_div(crop.top + crop.height, stride) - crop.top // stride
    cell_cols = _ceil_div(crop.left + crop.width, stride) - crop.left // stride
    across = _ceil_div(cell_cols, patches - reach)
    columns, wave = n * across * copies, 2 * _multiprocessors(x.device)
    waves = _ceil_div(columns * cell_rows, wave * 32 * (reach + 1))
    tile_rows = _ceil_div(cell_rows, max(wave * waves // columns, 1))
    down = _ceil_div(cell_rows, tile_rows)
    source = rows, cols, len(rows), len(cols), *x.shape[2:], *x.stride()[2:]
    noise = sigma, *native.sigma_strides(sigma)
    return Launch(
        kernel,
        columns * down,
        (
            out,
            x,
            *x.stride()[:2],
            source,
            noise,
            tuple(crop),
            (down, across, tile_rows),
            *rule,
            *rule.kernel_sizes(),
        ),
        {
            "CHANNELS": channels,
            "PATCH": p,
            "STRIDE": stride,
            "PATCHES": patches,
            "SLOTS": slots,
            "SPAN": _power_of_two(patches * stride),
            "OVERLAPS": overlaps,
        },
        warps=8,  # with 4 the kernels spill
    )


def _runner(plan: Callable[..., Launch]) -> Callable[..., None]:
    def run(out: Tensor, *operands: Any) -> None:
        launch = plan(out, *operands)
        with gpu.card_of(out):
            launch.kernel[(launch.programs,)](*launch.arguments, **launch.keywords)

    return run


stencil = _runner(plan_stencil)
shrink = _runner(plan_shrink)
