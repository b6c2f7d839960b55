"""Pixels that take no part in what the others become.

They are missing or hidden ones, masks, outliers, and those whose σ is far above their neighbours'.
A method sees a guess in their place, and all but the last kind are copied afterwards.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca import retouch
from patchpca.arrays import outliers
from patchpca.arrays.floats import Conversion, Floats
from patchpca.arrays.planes import area, widened, within
from patchpca.arrays.survey import Survey
from patchpca.models.base import Sigma
from patchpca.noise.description import CELL
from patchpca.noise.filling import FILL_REACH, filled
from patchpca.ops import fused
from patchpca.resampling import repeated
from patchpca.retouch.cells import around
from patchpca.retouch.regions import REGION_REACH
from patchpca.support.precision import LARGEST_VALUE

OUTLIER = 16  # the `prominence` of one, as a multiple of σ
# A pixel is noisy if its σ is this many times that in each square of this side around it.
_NOISIER, SQUARE = 4, 8
# So is the rim of a larger area, this many squares deep, if its σ is this many times that outside.
_RIM, _FAR_NOISIER = 8, 500
# Past a smaller step that rim is still worth denoising, but it would blur the quiet side. That side
# takes its result from a second look, in which the rim is untrusted too.
_STEP = 6
MAP_REACH = (_RIM + 1) * SQUARE


class Untrusted(NamedTuple):
    """The masks are (N, 1 or c, H, W)."""

    guessed: Tensor
    copied: Tensor
    excess: Tensor | None  # what noisy pixels hold beyond their guess and their noise
    quiet: Tensor | None  # those on the quiet side of a step in σ, if there are any


def reach(has_masks: bool, has_map: bool) -> int:
    """No pixel further away decides on a guess."""
    finding = MAP_REACH if has_map else outliers.REACH
    return FILL_REACH + finding + CELL + has_masks * REGION_REACH


def are_outliers(x: Tensor, sigma: Sigma) -> Tensor:
    return (fused.prominence(x) > OUTLIER * sigma) & (sigma > 0)


def _lowest_sigmas(floats: Floats, conversion: Conversion) -> list[float]:
    """In each layer or in all of them, passing over a map's zeros."""
    sigma = floats.sigma
    if not isinstance(sigma, Tensor) or sigma.shape[2:] == (1, 1):
        return [noise.sigma for noise in conversion.noises]
    lowest = sigma.amin((1, 2, 3))
    return (lowest if lowest.all() else sigma.where(sigma > 0, torch.inf).amin((1, 2, 3))).tolist()


def _may_hold_outliers(survey: Survey, sigmas: list[float]) -> np.ndarray:
    """For each box, under the `_lowest_sigmas`."""
    levels = np.reshape(sigmas, (-1, 1, 1))
    return (survey.prominence() / OUTLIER > levels) & (levels > 0)


def doubtful_boxes(floats: Floats, conversion: Conversion) -> np.ndarray | None:
    """Those that have a hole or may hold an outlier, if there are any."""
    survey, sigmas = floats.survey, _lowest_sigmas(floats, conversion)
    is_smooth = survey.greatest_prominence() <= OUTLIER * min(sigmas)
    if is_smooth and not any(survey.layers_with(fused.HOLE)):
        return None
    boxes = survey.has(fused.HOLE) | _may_hold_outliers(survey, sigmas)
    return boxes if boxes.any() else None


def _squares(pixels: Tensor) -> Tensor:
    """(N, 1, rows, SQUARE, columns, SQUARE), with the last ones filled out with their edge."""
    spare = (0, -pixels.shape[3] % SQUARE, 0, -pixels.shape[2] % SQUARE)
    pixels = F.pad(pixels, spare, "replicate") if any(spare) else pixels
    return pixels.unflatten(3, (-1, SQUARE)).unflatten(2, (-1, SQUARE))


def _limits(low: Tensor, usual: Tensor, step: float) -> Tensor:
    """The highest σ that is trusted in each square, from its lowest and its usual one."""
    near = around(low, 1, torch.amax).maximum(around(usual, 1, torch.amin, torch.inf))
    far = around(usual, _RIM, torch.amin, torch.inf)
    return (_NOISIER * near).minimum(step * far).clamp_max(LARGEST_VALUE)


def is_steep(sigma: Tensor) -> bool:
    """Whether a map of σ may have `_noisy_and_quiet` pixels, which is much quicker to tell."""
    if sigma.shape[2:] == (1, 1):
        return False
    squares = _squares(sigma.detach())
    low, high = squares.amin(3).amin(4), squares.amax(3).amax(4)
    return bool((high > _limits(low, low, _STEP)).any())


def _noisy_and_quiet(x: Tensor, sigma: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """Where `sigma` is infinite or far above that of most pixels around, and where far below."""
    x, sigma = x.detach(), sigma.detach()
    # A σ of 0 is no measure for others. Nor is that of pixels which show no noise, such as the
    # zeros among photon counts, or a mask.
    varies = F.pad((x.diff() != 0).any(1, keepdim=True), (1, 0), value=True)
    measures = _squares(sigma.where(varies & (sigma > 0), torch.inf))
    usual = measures.transpose(3, 4).flatten(4).median(4)[0]
    limits = _limits(_squares(sigma).amin(3).amin(4), usual, step)
    loudest = around(usual.nan_to_num(0, 0), _RIM - 1, torch.amax)
    quiet = _STEP * around(usual, 1, torch.amin, torch.inf) < loudest
    limits, quiet = (repeated(one, SQUARE, *x.shape[2:]) for one in (limits, quiet))
    return sigma > limits, quiet & (sigma <= limits)


def set_aside(
    floats: Floats,
    visible: Tensor | None,
    conversion: Conversion,
    masked: np.ndarray,
    is_second_look: bool,
) -> tuple[Floats, Untrusted]:
    """`floats` with guesses in place. The constant regions of `masked` layers are untrusted too."""
    x, sigma, settings = floats.read.planar, floats.sigma, conversion.settings
    noisy = quiet = excess = None

    def guessing(unknown: Tensor, zeroed: Tensor) -> Floats:
        return Floats(*conversion.surveyed(filled(x.masked_fill(zeroed, 0), unknown)), sigma)

    missing = torch.zeros_like(x[:, :1], dtype=torch.bool)
    if visible is not None:
        missing = visible[:, : x.shape[1]] == 0
    if (holes := floats.survey.has(fused.HOLE)).any():
        missing = missing.expand(x.shape).clone()
        for strip in floats.survey.strips(holes):
            missing[area(strip)] |= ~(x[area(strip)].abs() < LARGEST_VALUE)
    if visible is not None or holes.any():  # first, or holes would hide the outliers beside them
        floats = guessing(missing, missing)

    guessed = copied = missing
    if (peaks := _may_hold_outliers(floats.survey, _lowest_sigmas(floats, conversion))).any():
        guessed = copied = missing | _prominent(floats, peaks)
    if settings.remove_outliers:
        found = outliers.find(x.detach().masked_fill(missing, torch.nan), _steady_sigma(floats))
        is_left = [not (settings.strength and noise.sigma) for noise in conversion.noises]
        copied = copied | found.new_tensor(is_left).view(-1, 1, 1, 1)  # in all but their outliers
        guessed, copied = guessed | found, copied & ~found
    if masked.any():
        regions = retouch.constant_regions(
            x.detach().masked_fill(guessed, torch.nan), conversion.raised(sigma)
        )
        regions[np.flatnonzero(~masked).tolist()] = False
        guessed, copied = guessed | regions, copied | regions
    if isinstance(sigma, Tensor) and is_steep(sigma):
        noisy, quiet = _noisy_and_quiet(x, sigma, _STEP if is_second_look else _FAR_NOISIER)
        quiet = quiet if quiet.any() else None
    if isinstance(sigma, Tensor) and noisy is not None and noisy.any():
        own, sigma = sigma, filled(sigma.clamp_max(LARGEST_VALUE), noisy)
        floats = guessing(guessed | noisy, guessed)
        distance = (x - floats.read.planar).where(noisy & ~guessed, 0)
        excess = distance * (1 - (2 * own / distance).detach() ** 2).nan_to_num(0).clamp_min(0)
        guessed = guessed | noisy
    elif guessed is not missing:
        floats = guessing(guessed, guessed)
    return floats, Untrusted(guessed, copied, excess, quiet)


def _steady_sigma(floats: Floats) -> Tensor:
    """Never less in dark parts, where a lone photon is no outlier."""
    if (levels := floats.read.levels) is not None:
        levels = levels.nan_to_num(1).clamp_min(1)
        floats = floats._replace(read=floats.read._replace(levels=levels))
    return floats.sigma_map().detach()


def _prominent(floats: Floats, boxes: np.ndarray) -> Tensor:
    x, sigma = floats.read.planar, _steady_sigma(floats)
    mask = torch.zeros_like(x, dtype=torch.bool)
    for strip in floats.survey.strips(boxes):
        sides = zip(strip, x.shape[2:], strict=True)
        near = tuple(widened(part, 1, 1, slice(0, size)) for part, size in sides)
        layers = np.flatnonzero(boxes[:, strip[0].start // fused.SURVEY_BOX].any(1)).tolist()
        found = are_outliers(x[area(near)][layers], sigma[area(near)][layers])
        mask[area(strip)][layers] = found[area(within(strip, near))]
    return mask
