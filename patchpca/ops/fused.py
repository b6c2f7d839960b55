"""The fused pass: what a model runs when no gradient is needed.

These functions are not registered with torch, so neither autograd nor a compiler sees them.
`backends/torch_eager/fused.py` defines their results.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from patchpca.geometry import Crop
from patchpca.ops import checks, dispatch, shrink_op
from patchpca.ops.backends import Coarse, Fusion, ReadCall, Rounding, ShrinkCall, torch_eager
from patchpca.ops.backends.torch_eager.fused import COLOUR as COLOUR
from patchpca.ops.backends.torch_eager.fused import DITHER_BOX as DITHER_BOX
from patchpca.ops.backends.torch_eager.fused import DROPPED_BITS, FINDING_BITS
from patchpca.ops.backends.torch_eager.fused import FLAT as FLAT
from patchpca.ops.backends.torch_eager.fused import HOLE as HOLE
from patchpca.ops.backends.torch_eager.fused import SURVEY_BOX as SURVEY_BOX
from patchpca.ops.backends.torch_eager.fused import prominence as prominence
from patchpca.rules import SeparableRule
from patchpca.rules.separable import SEPARABLE_STRIDE, patch_axis
from patchpca.support.array_types import broadcast
from patchpca.support.torch_private import reuse_key


def _step(square: float) -> int:
    """The fraction of a root, in units of 2⁻³². No sum of multiples of those below is whole."""
    return int(math.sqrt(square) % 1 * 2**32)


# Of the roots of the numbers up to 2,500, this pair's multiples spread most evenly over squares of
# 2 to 512 pixels a side, and above all over the dither's boxes.
_ROW_STEP, _COL_STEP = _step(1279), _step(1986)
# The golden ratio, and roots whose continued fractions hold only 1 and 2: their multiples spread
# evenly along a line of any length.
_LEADING_STEPS = [_step(square) for square in ((3 + 5**0.5) / 2, 2, 3, 5 / 2, 8 / 3, 13 / 5)]
# For each rule, the last kind of call that it was checked for, with its backend and patch grid.
_PLANS: WeakKeyDictionary[SeparableRule, tuple[Any, ...]] = WeakKeyDictionary()


def reads_in_place(pixels: Tensor, backend: str = "auto") -> bool:
    """Whether these pixels are read as they are, with no converted copy."""
    if pixels.dtype == torch.float32 and pixels.is_contiguous():
        return True
    return dispatch.for_pixels(backend, pixels, "survey") is not torch_eager


class ReadIn(NamedTuple):
    planar: Tensor  # contiguous float32; the input itself if nothing had to change
    means: Tensor  # of whole blocks
    levels: Tensor | None  # (N, 1, h, w): each block's noise, as a multiple of σ
    findings: Tensor | None  # int16 for each box: `HOLE`, `COLOUR`, `FLAT` and its top prominence


def read_in(
    pixels: Tensor,
    scale: int = 4,
    coarse: Coarse | None = None,
    curve: Tensor | None = None,
    backend: str = "auto",
    survey: bool = False,
) -> ReadIn:
    """Convert `pixels` (N, C, H, W), add a coarse change, and take the means of blocks.

    `curve` gives the variance at each brightness, as `resampling.levels_of` takes it. `survey` asks
    for the findings too.
    """
    n, channels, height, width = shape = pixels.shape
    blocks = _blocks(height, width, scale)
    if survey and (scale != 4 or coarse is not None):
        raise ValueError("a survey goes with blocks of 4 pixels a side, and no coarse change")
    ready = pixels.dtype == torch.float32 and pixels.is_contiguous() and coarse is None
    planar = None if ready else pixels.new_empty(shape, dtype=torch.float32)
    x = pixels if planar is None else planar
    means, levels = x.new_empty((n, channels, *blocks)), None
    if curve is not None:
        curve = curve[None] if curve.ndim == 2 else curve
        _check("curve", curve, means, (1 if len(curve) == 1 else n, 2, max(curve.shape[-1], 1)))
        levels = x.new_empty((n, 1, *blocks))
    findings = _room_for_findings(pixels) if survey else None
    if coarse is not None:
        _check_coarse(coarse, x)
    if n:
        chosen = dispatch.for_pixels(backend, pixels, "survey" if survey else "read_in")
        chosen.read_in(means, ReadCall(planar, levels, findings, pixels, scale, coarse, curve))
    return ReadIn(x, means, levels, findings)


def survey(pixels: Tensor, backend: str = "auto") -> Tensor:
    """The bits of `ReadIn.findings` alone, which take far less time than its prominences."""
    no_means, findings = pixels.new_empty(0, dtype=torch.float32), _room_for_findings(pixels)
    chosen = dispatch.for_pixels(backend, pixels, "survey")
    chosen.read_in(no_means, ReadCall(None, None, findings, pixels))
    return findings


def top_prominence(findings: Any) -> Any:
    """No pixel in each box has a greater `prominence` than this."""
    return (np.int32(findings) >> FINDING_BITS << DROPPED_BITS).view(np.float32)


def _room_for_findings(pixels: Tensor) -> Tensor:
    n, _, height, width = pixels.shape
    boxes = -(-height // SURVEY_BOX), -(-width // SURVEY_BOX)
    return pixels.new_empty((n, *boxes), dtype=torch.int16)


def shrink(
    x: Tensor,
    sigma: Tensor,
    rule: Any,
    offset: tuple[int, int],
    fusion: Fusion,
    backend: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """`ops.shrink` with a `SeparableRule`, reflected borders, σ (N or 1, 1, 1) and `fusion`."""
    shape = x.shape
    kind = shape, x.dtype, x.device, offset, backend, reuse_key(x)
    if (plan := _PLANS.get(rule)) is None or plan[0] != kind or kind[-1] is None:
        shrink_op.check_rule(rule, x)
        if not all(tensor.is_contiguous() for tensor in rule):
            rule = type(rule)(*(tensor.contiguous() for tensor in rule))
        grid = _patch_grid(x, offset)
        chosen = dispatch.for_shrink(backend, x, rule, SEPARABLE_STRIDE)
        plan = _PLANS[rule] = kind, chosen, *grid
    _, chosen, rows, cols, crop = plan
    checks.operand("sigma", sigma, x, (1, 1), batched=True)
    if not x.is_contiguous():
        raise ValueError("x must be contiguous")
    if out is None:
        out = torch.empty_like(x)
    else:
        _check("out", out, x, shape)
    if fusion.coarse is not None:
        _check_coarse(fusion.coarse, x)
    if fusion.levels is not None:
        values = fusion.levels.values
        _check("levels", values, x, (1 if len(values) == 1 else len(x), 1, *values.shape[2:]))
    if fusion.feedback is not None:
        _check("the noisy image", fusion.feedback[0], x, shape)
        _check("feedback", fusion.feedback[1], x, ())
    if not x.is_cpu:  # where a kernel may have failed a check since
        chosen = dispatch.for_shrink(backend, x, rule, SEPARABLE_STRIDE)
    if shape[0]:
        chosen.shrink(out, ShrinkCall(x, rows, cols, sigma, rule, SEPARABLE_STRIDE, crop), fusion)
    return out


def _patch_grid(x: Tensor, offset: tuple[int, int]) -> tuple[Tensor, Tensor, Crop]:
    for start in offset:
        checks.whole_number("offset", start, 0, SEPARABLE_STRIDE - 1)
    (down, rows), (across, cols) = patch_axis(x, 2, offset[0]), patch_axis(x, 3, offset[1])
    checks.image(x, rows, cols)
    return rows, cols, Crop(down.lead, across.lead, *x.shape[2:])


def write_out(
    out: Tensor,
    original: Tensor,
    result: Tensor,
    origin: Sequence[int] = (0, 0),
    backend: str = "auto",
    *,
    batch_axis: int = -1,
    limits: tuple[int, int] | None = None,
    standalone: bool = False,
) -> None:
    """Round `result` (N, C or 1, H, W) to the type of `out`, and store it in that layout.

    Integers are dithered, so that sums over an area or along any axis are kept. The channels of a
    pixel share their threshold.

    Args:
        original: what was denoised, in the type of `out`.
        origin: the index of the first pixel in the whole array: along any number of leading axes,
            and then its row and column.
        batch_axis: which of those leading axes the N images lie along.
        limits: the lowest and the highest integer to write, if not those of the type.
        standalone: whether the whole array is one image, which may later be added to others. Its
            dither then follows the result too, and is the same for any tiles that start at
            multiples of `DITHER_BOX`.
    """
    shape = out.shape
    original, result = broadcast(original, shape), broadcast(result, shape)
    checks.operand("the original", original, out, shape)
    if result.device != out.device:
        raise ValueError(f"the result is on {result.device} and out is on {out.device}")
    rounding = _rounding(out.dtype, tuple(origin), batch_axis, limits, standalone)
    backend = backend if result.dtype == torch.float32 else "torch"
    dispatch.for_pixels(backend, out, "write_out").write_out(out, original, result, rounding)


@lru_cache
def _rounding(
    dtype: torch.dtype, origin: tuple[int, ...], batch_axis: int, limits: Any, standalone: bool
) -> Rounding:
    *leading, row, col = map(int, origin)
    steps = [_LEADING_STEPS[axis % len(_LEADING_STEPS)] for axis in range(len(leading) or 1)]
    phase = row * _ROW_STEP + col * _COL_STEP + sum(map(mul, leading, steps))
    dither = phase % 2**32, steps[batch_axis], _ROW_STEP, _COL_STEP
    by_box = int(standalone and not dtype.is_floating_point)
    return Rounding(*_limits(dtype, limits), *dither, by_box)


def _limits(dtype: torch.dtype, asked: tuple[int, int] | None) -> tuple[int, int]:
    # An overshoot must not become infinite in float16, either.
    whole = torch.finfo(torch.float16) if dtype.is_floating_point else torch.iinfo(dtype)
    lowest, highest = int(whole.min), int(whole.max)
    if asked is None or dtype.is_floating_point:
        return lowest, highest
    checks.whole_number("the lower limit", asked[0], lowest, highest)
    checks.whole_number("the upper limit", asked[1], asked[0], highest)
    return int(asked[0]), int(asked[1])


def _blocks(height: int, width: int, scale: int) -> tuple[int, int]:
    if scale not in (2, 4):
        raise ValueError(f"blocks are 2 or 4 pixels a side, not {scale}")
    return height // scale or 1, width // scale or 1


def _check(name: str, tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    checks.operand(name, tensor, x, shape)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def _check_coarse(coarse: Coarse, x: Tensor) -> None:
    n, channels, height, width = x.shape
    blocks = _blocks(height, width, coarse.scale)
    _check("the coarse change", coarse.change, x, (n, channels, *blocks))
