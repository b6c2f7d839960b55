"""The steps of the fused pass, one after the other in plain torch. The kernels must match these."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.ops.backends import UNFUSED, Coarse, Fusion, ReadCall, Rounding, ShrinkCall
from patchpca.ops.backends.torch_eager import unfold
from patchpca.resampling import enlarged, levels_of, patch_rms, reduced
from patchpca.support.precision import LARGEST_VALUE, as_signed

# csrc/args.h repeats these for the native kernels, and a test compares the two.
SURVEY_BOX = 64
FLAT_SIDE, FLAT_STEP = 6, 4
DITHER_LEVELS, DITHER_FADE = 1024, 128
DITHER_BOX, DITHER_TURNS = 16, 64
KEPT_SHARE, KEPT_CHANGE = 1 / 64, 1 / 8
HOLE, COLOUR, FLAT = 1, 2, 4
SPREADS, WILD_SHARE = 8, 2**-22
FINDING_BITS, DROPPED_BITS = 3, 19


def prominence(x: Tensor) -> Tensor:
    """How far each pixel lies outside the range of its eight neighbours, less 8 times that range.

    The range leaves out the highest and the lowest of them, which may be outliers too. Edges, lines
    and stars have a wide one. It is never less than 2⁻²² of the pixel, which is what float32 loses.
    """
    height, width = x.shape[-2:]
    padded = x
    for dim in (-2, -1):  # mirrored, which torch's own padding refuses for a side of one pixel
        inner = min(x.shape[dim] - 1, 1)
        padded = torch.cat(
            [padded.narrow(dim, inner, 1), padded, padded.narrow(dim, -1 - inner, 1)], dim
        )
    places = [(top, left) for top in range(3) for left in range(3) if (top, left) != (1, 1)]
    first, second, *others = (padded[..., y : y + height, at : at + width] for y, at in places)
    highest, lowest = first.maximum(second), first.minimum(second)
    high, low = lowest, highest
    for near in others:
        high, highest = high.maximum(highest.minimum(near)), highest.maximum(near)
        low, lowest = low.minimum(lowest.maximum(near)), lowest.minimum(near)
    return ((x - high).maximum(low - x) - SPREADS * (high - low)).fmax(x.abs() * WILD_SHARE)


def _survey(findings: Tensor, pixels: Tensor) -> None:
    """Set these bits for each box of 64×64 pixels:

    HOLE    A pixel is NaN, infinite or enormous.
    COLOUR  A pixel's channels differ. Two NaNs count as equal here.
    FLAT    A square of 6×6 starts in the box, at multiples of 4, lies inside the image, and has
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
    if min(x.shape[2:]) >= FLAT_SIDE:
        rows = x.unfold(2, FLAT_SIDE, FLAT_STEP).movedim(4, 0)
        upright = (rows[1:] == rows[0]).view(torch.uint8).amin(0).unfold(3, FLAT_SIDE, FLAT_STEP)
        tops = rows[0].unfold(3, FLAT_SIDE, FLAT_STEP)
        note(FLAT, (upright.bool() & (tops == tops[..., :1])).all(4), SURVEY_BOX // FLAT_STEP)


def _add_peaks(findings: Tensor, x: Tensor) -> None:
    """Above the bits goes each box's greatest `prominence`, with holes taken as 0.

    It is a float32 without its last 19 bits, rounded up.
    """
    peaks = prominence(x.where(x.abs() < LARGEST_VALUE, 0)).amax(1)
    peaks = F.max_pool2d(peaks, SURVEY_BOX, ceil_mode=True).view(torch.int32)
    findings.add_((peaks + 2**DROPPED_BITS - 1) >> DROPPED_BITS << FINDING_BITS)


def _with_change(x: Tensor, coarse: Coarse | None) -> Tensor:
    return x if coarse is None else enlarged(*coarse, *x.shape[2:]).add_(x)


def read_in(means: Tensor, call: ReadCall) -> None:
    """`means` is empty for a survey alone."""
    planar, levels, findings, pixels, scale, coarse, curve = call
    if findings is not None:
        _survey(findings, pixels)
    if not means.numel():
        return
    x = _with_change(pixels.float(), coarse)
    if findings is not None:
        _add_peaks(findings, x)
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


def write_out(out: Tensor, original: Tensor, result: Tensor, rounding: Rounding) -> None:
    if not out.is_floating_point():
        result = _rounded(result if out.itemsize < 4 else result.double(), original, rounding)
        result.clamp_(-_float_up_to(-rounding.lowest), _float_up_to(rounding.highest))
    elif out.dtype == torch.float16:
        result = result.clamp(rounding.lowest, rounding.highest)
    if out.stride(3) == 1:
        out.copy_(result)
        return
    # Into interleaved channels, one copy would loop over the few channels innermost.
    for channel, source in zip(out.unbind(1), result.unbind(1), strict=True):
        channel.copy_(source)


def _float_up_to(limit: int) -> float:
    return float(limit) if float(limit) <= limit else math.nextafter(limit, -math.inf)


def _dither_levels(result: Tensor, rounding: Rounding) -> Tensor:
    """(N, 1, H, W): each pixel's phase, as a whole number under `DITHER_LEVELS`.

    In a standalone image, each box of 16×16 is shifted by 64 turns for each count in the sum of
    its first pixel's channels. Noise moves that sum, so the frames of one scene get unrelated
    shifts, while the rounding errors that tell backends apart hardly move it.
    """

    def along(dim: int, step: int, start: int = 0) -> Tensor:
        phases = start + torch.arange(result.shape[dim], device=result.device) * step
        return phases.int().view(-1, *[1] * (3 - dim))  # whole turns overflow, here and below

    phase = along(0, rounding.image_step, rounding.phase) + along(2, rounding.row_step)
    level = (phase + along(3, rounding.col_step)) >> (33 - DITHER_LEVELS.bit_length())
    if rounding.standalone:
        first = result[:, :, ::DITHER_BOX, ::DITHER_BOX].split(1, 1)
        turns = sum(first[1:], first[0]) * DITHER_TURNS
        shift = ((turns - turns.floor()).nan_to_num(0) * DITHER_LEVELS).int()
        shift = shift.repeat_interleave(DITHER_BOX, 3).repeat_interleave(DITHER_BOX, 2)
        level += shift[..., : result.shape[2], : result.shape[3]]
    return level & (DITHER_LEVELS - 1)


def _rounded(result: Tensor, original: Tensor, rounding: Rounding) -> Tensor:
    """Round up where the fraction passes a threshold that is spread evenly over the pixels.

    A flat area of 0.3 thus keeps its total. Dither doubles the squared rounding error, so in 8
    bits it fades with the value: the bias that is left is at most 1/256 of it. A pixel that has
    hardly changed keeps its value. Wider types allow less, since faint counts may lie on an offset.
    """
    level = _dither_levels(result, rounding).to(result.dtype)
    spread = (level + 0.5) / DITHER_LEVELS - 0.5
    whole = result.floor()
    if original.itemsize == 1:
        spread = spread * (1 - whole.abs() / DITHER_FADE).clamp_min_(0)
    rounded = whole + (result - whole > spread + 0.5)
    most = KEPT_CHANGE if original.itemsize == 1 else KEPT_SHARE
    original = original.to(result.dtype)
    kept = (result - original).abs_() <= (original.abs() * KEPT_SHARE).clamp_max_(most)
    return torch.where(kept, original, rounded)
