"""The fused pass: what a model runs when no gradient is needed.

These functions are not registered with torch, so neither autograd nor a compiler sees them.
`backends/torch_eager/fused.py` defines their results.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from patchpca.geometry import Crop
from patchpca.ops import checks, dispatch, shrink_op
from patchpca.ops.backends import Coarse, Dither, Fusion, ShrinkCall, torch_eager
from patchpca.ops.backends.torch_eager.fused import COLOUR as COLOUR
from patchpca.ops.backends.torch_eager.fused import EVEN as EVEN
from patchpca.ops.backends.torch_eager.fused import HOLE as HOLE
from patchpca.ops.backends.torch_eager.fused import SURVEY_BOX as SURVEY_BOX
from patchpca.rules import Rule
from patchpca.rules.separable import SEPARABLE_STRIDE, patch_axis

# 2³² over the plastic number and over its square. Their multiples spread evenly in two dimensions.
_ROW_STEP, _COL_STEP = 0xC13FA9A9, 0x91E10DA5


def reads_in_place(pixels: Tensor, backend: str = "auto") -> bool:
    """Whether a kernel takes these pixels as they are, with no converted copy."""
    return dispatch.for_pixels(backend, pixels, "survey") is not torch_eager


def survey(pixels: Tensor, backend: str = "auto") -> Tensor:
    """The bits `HOLE`, `COLOUR` and `EVEN` of each box of `pixels` (N, C, H, W), as bytes."""
    boxes = (-(-size // SURVEY_BOX) for size in pixels.shape[2:])
    findings = pixels.new_empty((len(pixels), *boxes), dtype=torch.uint8)
    dispatch.for_pixels(backend, pixels, "survey").survey(findings, pixels)
    return findings


class ReadIn(NamedTuple):
    planar: Tensor  # contiguous float32; the input itself if nothing had to change
    means: Tensor  # of whole blocks
    levels: Tensor | None  # (N, 1, h, w): each block's noise, as a multiple of σ


def read_in(
    pixels: Tensor,
    scale: int,
    coarse: Coarse | None = None,
    curve: Tensor | None = None,
    backend: str = "auto",
) -> ReadIn:
    """Convert `pixels` (N, C, H, W), add a coarse change, and take the means of blocks.

    `curve` gives the variance at each brightness, as `resampling.levels_of` takes it.
    """
    n, channels = pixels.shape[:2]
    blocks = _blocks(pixels, scale)

    def room(*shape: int) -> Tensor:
        return pixels.new_empty(shape, dtype=torch.float32)

    ready = pixels.dtype == torch.float32 and pixels.is_contiguous() and coarse is None
    planar = None if ready else room(*pixels.shape)
    means, levels = room(n, channels, *blocks), None
    if curve is not None:
        _check("curve", curve, means, (2, max(curve.shape[-1], 1)))
        levels = room(n, 1, *blocks)
    found = ReadIn(pixels if planar is None else planar, means, levels)
    _check_coarse(coarse, found.planar)
    if n:
        chosen = dispatch.for_pixels(backend, pixels, "read_in")
        chosen.read_in(means, planar, levels, pixels, scale, coarse, curve)
    return found


def shrink(
    x: Tensor,
    sigma: Tensor,
    rule: Rule,
    offset: tuple[int, int],
    fusion: Fusion,
    backend: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """`ops.shrink` with a `SeparableRule`, reflected borders and one σ an image, plus `fusion`."""
    indices, leads = [], []
    for dim, start in enumerate(offset, 2):
        checks.whole_number("offset", start, 0, SEPARABLE_STRIDE - 1)
        axis, pixels = patch_axis(x, dim, start)
        indices.append(pixels)
        leads.append(axis.lead)
    rule = type(rule)(*(tensor.contiguous() for tensor in rule))
    crop = Crop(*leads, *x.shape[2:])
    call = ShrinkCall(x, indices[0], indices[1], sigma[:, 0], rule, SEPARABLE_STRIDE, crop)
    shrink_op.check(call)

    out = x.new_empty(x.shape) if out is None else out
    for name, image in (("x", x), ("out", out)):
        _check(name, image, x, x.shape)
    _check_coarse(fusion.coarse, x)
    if fusion.levels is not None:
        values = fusion.levels.values
        _check("levels", values, x, (1 if len(values) == 1 else len(x), 1, *values.shape[2:]))
    if fusion.feedback is not None:
        _check("the noisy image", fusion.feedback[0], x, x.shape)
        _check("feedback", fusion.feedback[1], x, ())
    chosen = dispatch.for_shrink(backend, x, rule, SEPARABLE_STRIDE)
    if len(x):
        chosen.shrink(out, call, fusion)
    return out


def write_out(
    out: Tensor,
    original: Tensor,
    result: Tensor,
    origin: tuple[int, int] = (0, 0),
    backend: str = "auto",
) -> None:
    """Round `result` (N, C or 1, H, W) to the type of `out`, and store it in that layout.

    `original` is what was denoised, in the same type. `origin` is the row and the column of its
    first pixel in the whole image, on which the dither of integers depends.
    """
    original, result = original.expand(out.shape), result.expand(out.shape)
    checks.operand("the original", original, out, out.shape)
    if result.device != out.device:
        raise ValueError(f"the result is on {result.device} and out is on {out.device}")
    dither = Dither((origin[0] * _ROW_STEP + origin[1] * _COL_STEP) % 2**32, _ROW_STEP, _COL_STEP)
    backend = backend if result.dtype == torch.float32 else "torch"
    dispatch.for_pixels(backend, out, "write_out").write_out(out, original, result, dither)


def _blocks(x: Tensor, scale: int) -> list[int]:
    if scale not in (2, 4):
        raise ValueError(f"blocks are 2 or 4 pixels a side, not {scale}")
    return [max(size // scale, 1) for size in x.shape[2:]]


def _check(name: str, tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    checks.operand(name, tensor, x, shape)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def _check_coarse(coarse: Coarse | None, x: Tensor) -> None:
    if coarse is not None:
        _check("the coarse change", coarse.change, x, (*x.shape[:2], *_blocks(x, coarse.scale)))
