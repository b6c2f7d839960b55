"""The steps of the fused pass, one after the other in plain torch. The kernels must match these."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.ops.backends import UNFUSED, Coarse, Dither, Fusion, ShrinkCall
from patchpca.ops.backends.torch_eager import unfold
from patchpca.precision import LARGEST_VALUE, as_signed
from patchpca.resampling import enlarged, levels_of, patch_rms, reduced

# csrc/args.h repeats these for the native kernels, and a test compares the two.
SURVEY_BOX = 64
EVEN_SIDE, EVEN_STEP = 6, 4
DITHER_LEVELS, DITHER_FADE = 1024, 128
KEPT_SHARE, KEPT_CHANGE = 1 / 64, 1 / 8
HOLE, COLOUR, EVEN = 1, 2, 4


def survey(findings: Tensor, pixels: Tensor) -> None:
    """Set these bits for each box of 64×64 pixels:

    HOLE    A pixel is NaN, infinite or enormous.
    COLOUR  A pixel's channels differ. Two NaNs count as equal here.
    EVEN    A square of 6×6 starts in the box, at multiples of 4, lies inside the image, and has
            one value in some channel. Every constant square of 9×9 holds such a square.
    """
    x = as_signed(pixels)
    findings.zero_()

    def note(bit: int, where: Tensor, side: int = SURVEY_BOX) -> None:
        rows, cols = findings.shape[1:]
        margins = (0, cols * side - where.shape[3], 0, rows * side - where.shape[2])
        padded = F.pad(where.view(torch.uint8).amax(1), margins)
        boxes = padded.unflatten(1, (rows, side)).amax(2).unflatten(2, (cols, side)).amax(3)
        findings.add_(boxes, alpha=bit)

    if x.is_floating_point():
        note(HOLE, ~(x.abs() < LARGEST_VALUE))
    if x.shape[1] > 1:
        first, others = x[:, :1], x[:, 1:]
        note(COLOUR, (others != first) & ~(others.isnan() & first.isnan()))
    if min(x.shape[2:]) >= EVEN_SIDE:
        rows = x.unfold(2, EVEN_SIDE, EVEN_STEP).movedim(4, 0)
        upright = (rows[1:] == rows[0]).view(torch.uint8).amin(0).unfold(3, EVEN_SIDE, EVEN_STEP)
        tops = rows[0].unfold(3, EVEN_SIDE, EVEN_STEP)
        note(EVEN, (upright.bool() & (tops == tops[..., :1])).all(4), SURVEY_BOX // EVEN_STEP)


def _with_change(x: Tensor, coarse: Coarse | None) -> Tensor:
    return x if coarse is None else enlarged(*coarse, *x.shape[2:]).add_(x)


def read_in(
    means: Tensor,
    planar: Tensor | None,
    levels: Tensor | None,
    pixels: Tensor,
    scale: int,
    coarse: Coarse | None,
    curve: Tensor | None,
) -> None:
    x = _with_change(pixels.float(), coarse)
    if planar is not None:
        x = planar.copy_(x)
    means.copy_(reduced(x, scale))
    if levels is not None and curve is not None:
        levels.copy_(levels_of(means, curve))


def shrink(out: Tensor, call: ShrinkCall, fusion: Fusion = UNFUSED) -> None:
    x, sigma = _with_change(call.x, fusion.coarse), call.sigma
    if fusion.levels is not None:
        values, shift = fusion.levels
        rows = (call.rows >> shift).clamp_max(values.shape[2] - 1)
        cols = (call.cols >> shift).clamp_max(values.shape[3] - 1)
        sigma = sigma * patch_rms(values, rows, cols, call.rule.patch_size(x.shape[1]), call.stride)
    unfold.shrink(out, call._replace(x=x, sigma=sigma))
    if fusion.change_only:
        out.sub_(x)
    elif fusion.feedback is not None:
        out.lerp_(*fusion.feedback)


def write_out(out: Tensor, original: Tensor, result: Tensor, dither: Dither) -> None:
    if not out.is_floating_point():
        limits = torch.iinfo(out.dtype)
        highest = limits.max if out.itemsize < 8 else math.nextafter(limits.max, 0)
        result = result if out.itemsize < 4 else result.double()
        result = _rounded(result, original, dither).clamp_(float(limits.min), float(highest))
    elif out.dtype == torch.float16:  # an overshoot must not become infinite
        result = result.clamp(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
    if out.stride(3) == 1:
        out.copy_(result)
        return
    # Into interleaved channels, one copy would loop over the few channels innermost.
    for channel, source in zip(out.unbind(1), result.unbind(1), strict=True):
        channel.copy_(source)


def _rounded(result: Tensor, original: Tensor, dither: Dither) -> Tensor:
    """Round up where the fraction passes a threshold that is spread evenly over the pixels.

    A flat area of 0.3 thus keeps its total. Dither doubles the squared rounding error, so in 8
    bits it fades with the value: the bias that is left is at most 1/256 of it. A pixel that has
    hardly changed keeps its value.
    """
    down, across = (torch.arange(size, device=result.device) for size in result.shape[2:])
    phase = (dither.phase + down * dither.row_step)[:, None] + across * dither.col_step
    level = (phase % 2**32 // (2**32 // DITHER_LEVELS)).to(result.dtype)
    spread = (level + 0.5) / DITHER_LEVELS - 0.5
    whole = result.floor()
    if original.itemsize == 1:
        spread = spread * (1 - whole.abs() / DITHER_FADE).clamp_min_(0)
    rounded = whole + (result - whole > spread + 0.5)
    original = original.to(result.dtype)
    kept = (result - original).abs_() <= (original.abs() * KEPT_SHARE).clamp_max_(KEPT_CHANGE)
    return torch.where(kept, original, rounded)
