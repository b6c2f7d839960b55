"""Bounding a picture's estimate of the noise by what differs between layers.

In one picture, fine texture can look like noise, and coarse or compressed noise like texture. But
noise is no more than what the neighbouring layers fail to predict, and no less than what changes
even in the plainest parts. The constants were chosen on generated pans over photos, with moving
and bending parts, both clean and after grain and H.264, MPEG-4 or VP9.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.bands import BANDS, RINGS, colour_axes
from patchpca.noise.description import CELL, Curve, PlaneNoise
from patchpca.stacks.belief import beliefs, moments, plain_and_busy
from patchpca.stacks.samples import ALL, BROAD, band_energies, known_mean, quantile, standardised

LAG = 4  # layers after which noise that a codec or a resampling repeats has been renewed
_ANCHORS = 9  # layers of a group at which the change is measured
_CLASS, _CLASSES = 48, 3  # the fewest blocks in a range of brightness, and the most such ranges
_FEWEST = 8  # plain blocks
SURELY = 1.5  # an estimate stands unless the measured variance differs by more than this factor
_COPIED = 0.45  # the share of a block's pixels that a neighbour repeats exactly
# Plain blocks owe the same share of their detail to motion as busy ones do. Where that share is
# above the first number, as in water, they may owe up to the second number times as much.
_FOLLOWED, _MOST_MOVED = 0.005, 5
_EVEN = 1.7  # noise alone gives the blocks' changes this ratio of highest to lowest decile
# Noise that near layers repeat changes evenly in a far one, and motion unevenly. This is the power
# to which that counts against a far layer's change.
_FAR_UNEVENNESS = 0.6
_MOST_EXCESS = 3  # of the variance that is removed over that which is measured
_NOTHING = 1e-4  # a share of the typical detail, which rounding alone leaves


class Caution(NamedTuple):
    """How readily a change counts as noise that the estimate has missed."""

    unevenness: float  # the power to which a change's being uneven counts against it
    most: float  # a change of more than this multiple of a white estimate is the picture's
    repeated: float  # a far layer may show up to this many times as much noise as the near ones
    skewed: float  # the most skewness that the change of noise has


def looks_at(count: int) -> np.ndarray:
    """(4, anchors): some of `count` layers, the ones before and after them, and far ones."""
    own = np.linspace(0, count - 1, _ANCHORS + 2)[1:-1].round().astype(int)
    far = np.where(2 * own < count, own + LAG, own - LAG).clip(0, count - 1)
    return np.array([own, abs(own - 1), count - 1 - abs(count - 2 - own), far])


def are_copies(looks: Tensor) -> Tensor:
    """A repeated frame, or a black ground, says nothing against a picture's own estimate."""
    return ((looks[1:3] == looks[0]).flatten(3).sum(3) > _COPIED * looks[0, 0, 0].numel()).any(0)


def bounded(
    noises: np.ndarray, alike: np.ndarray, looks: Tensor, copies: Tensor, caution: Caution
) -> np.ndarray:
    """The `noises` of the last layers, given the aligned blocks (4, anchors, n, c, 16, 16).

    `alike` (layers, layers) tells which layers speak for each other's noise, as do those that have
    about the same estimate.
    """
    gains, channels = max(noises, key=lambda noise: noise.sigma).gains, looks.shape[3]
    scaled, unit = standardised(looks.flatten(1, 2))
    if channels > 1:
        axes = colour_axes(channels) / torch.tensor(1 if gains is None else gains).float()
        scaled = (axes @ scaled.flatten(3)).view(scaled.shape)
    own, beside, far = scaled[0], scaled[1] + scaled[2], scaled[3]
    # A second difference is blind to steady change. Both differences keep new noise's variance.
    parts = own, (own + beside) / 3, (2 * own - beside) / math.sqrt(6), (own - far) / math.sqrt(2)
    energies = band_energies(torch.stack(parts)).transpose(2, 0, 1, 3)
    of_luma = energies[0], moments(parts[1][:, 0], parts[2][:, 0])
    cells = F.avg_pool2d(looks[0].nanmean(2), CELL).flatten(0, 1).flatten(1).numpy()
    brightness, detail = known_mean(cells), energies[0, 0] @ ALL
    usable = np.isfinite(energies[0, 2, :, 0]) & (detail > 0) & np.isfinite(brightness)
    sources, is_copy = looks_at(len(alike))[:3].repeat(looks.shape[2], 1), copies.numpy().ravel()

    def bounded_by(noise: PlaneNoise, some: np.ndarray) -> PlaneNoise:
        """Each range of brightness is bounded apart, and so corrects the curve."""
        curve = noise.curve or Curve(brightness[some[:1]], np.ones(1))
        spectrum = np.zeros((channels, BANDS)) if noise.spectrum is None else noise.spectrum
        spectrum, each = spectrum * (noise.sigma / unit) ** 2, []
        some = some[brightness[some].argsort()]
        classes = np.array_split(some, min(max(len(some) // _CLASS, 1), _CLASSES))
        believed, is_white = beliefs(spectrum[0], *of_luma, classes, *caution[2:])
        for at, belief in zip(classes, believed, strict=True):
            even = energies[:, :, at] / known_mean(np.interp(cells[at], *curve[:2]))[:, None]
            axes = zip(spectrum, even, strict=True)
            each += [_of_axis(*it, is_copy[at], belief, caution) for it in axes]
        found = np.reshape(each, (-1, *spectrum.shape))
        if is_white:
            found = np.minimum(found, spectrum[:, len(RINGS) - 1, None])
        if (found == spectrum).all():
            return noise
        # A range in which everything moves has no say, and follows the others if they are raised.
        usual = np.median(found, 0)
        found = np.maximum(found, usual * (usual @ ALL > spectrum @ ALL)[:, None])
        found[found @ ALL < _NOTHING * quantile(detail[some])] = 0
        if not (levels := (found @ ALL).sum(1)).any():
            return PlaneNoise(0.0)
        middles = [quantile(brightness[at]) for at in classes]
        knots, found = np.union1d(curve.brightness, middles), found.mean(0)
        factors = np.interp(knots, middles, np.maximum(levels / levels.mean(), _NOTHING))
        curve = Curve(knots, factors * np.interp(knots, *curve[:2]))
        excess = np.where(found @ ALL > spectrum @ ALL, _excess(found), 1)
        variance = (found @ ALL / excess).mean()
        return PlaneNoise(unit * math.sqrt(variance), found / variance, gains, curve, noise.limits)

    found, sigmas = {}, np.r_[[math.nan] * (len(alike) - len(noises)), [it.sigma for it in noises]]
    likes, typical = (
        dict(zip(noises, alike[-len(noises) :], strict=True)),
        quantile(sigmas[-len(noises) :]),
    )
    for noise in sorted(likes, key=lambda noise: abs(noise.sigma - typical)):
        if noise in found:
            continue
        speaks = likes[noise] | (abs(np.log(sigmas / noise.sigma)) < math.log(SURELY))
        some = np.flatnonzero(usable & speaks[sources].all(0))
        found[noise] = bound = bounded_by(noise, some) if len(some) else noise
        # A codec hides more noise in some frames than in others, and the change shows that of all.
        if bound.sigma > math.sqrt(SURELY) * noise.sigma:
            shares = (speaks & (sigmas < bound.sigma))[-len(noises) :]
            found = dict.fromkeys(noises[shares], bound) | found
    return np.array([found[noise] for noise in noises])


def _of_axis(
    spectrum: np.ndarray, energies: np.ndarray, copies: np.ndarray, belief: float, caution: Caution
) -> np.ndarray:
    """The `spectrum` of one colour axis, raised or lowered if the blocks surely contradict it."""
    own, shared, near, far = energies
    least, evenness = _everywhere(near, shared)
    is_far_more = least @ BROAD > caution.most * (spectrum @ BROAD) * _excess(spectrum) ** 2
    trust = 0 if is_far_more else evenness**caution.unevenness
    if belief * trust * least @ ALL > SURELY * spectrum @ ALL:
        renewed, evenness = _everywhere(far, shared)
        # The limit comes first, since a far layer that could not be aligned shows any amount.
        growth = min(renewed @ ALL / (least @ ALL), caution.repeated) * evenness**_FAR_UNEVENNESS
        return np.maximum(spectrum, belief * max(trust, growth) * least)
    at_stake = np.minimum(own, spectrum) @ ALL
    telling = at_stake > spectrum @ ALL / 8  # far quieter blocks say nothing about it
    ratios = np.where(copies, np.inf, near @ ALL)[telling] / at_stake[telling]
    if not len(ratios) or SURELY * (typical := quantile(ratios)) > 1:
        return spectrum
    most = near[telling][ratios <= SURELY * typical].mean(0)
    renewed, evenness = _everywhere(far, shared)
    return np.minimum(spectrum, np.maximum(most, evenness * renewed))


def _everywhere(change: np.ndarray, shared: np.ndarray) -> tuple[np.ndarray, float]:
    """The noise to remove, by what changes in plain blocks as in busy ones, and how evenly it does.

    It is read in the broadest rings, which misalignment and aliasing disturb least.
    """
    sizes, detail = change @ BROAD, shared @ BROAD
    plain, busy = plain_and_busy(sizes, detail)
    if len(plain) < _FEWEST or not quantile(sizes[plain]):
        return np.zeros(BANDS), 0
    lost = quantile(sizes[busy] / detail[busy], 0.1)
    moved = lost * min(max(lost / _FOLLOWED, 1), _MOST_MOVED) * detail[plain]
    level = max(min(quantile(sizes[plain] - moved), quantile(sizes[busy])), 0)
    totals = change[plain] @ ALL
    shape = (change[plain][totals > 0] / totals[totals > 0, None]).sum(0) * (ALL > 0)
    level *= min(shape @ BROAD / (shape @ ALL), 1) ** 2  # aliasing is finer than white noise
    shape[2:] = np.minimum.accumulate(shape[2:].clip(None, shape @ BROAD))
    evenness = min(_EVEN * quantile(totals, 0.1) / quantile(totals, 0.9), 1)
    return shape * (level / (shape @ BROAD) * _excess(shape)), evenness


def _excess(spectrum: np.ndarray) -> np.ndarray:
    """Coarse noise is best removed as if it were stronger, the more so the coarser it is."""
    coarseness = spectrum @ BROAD / (spectrum @ ALL)
    return np.fmax(np.sqrt(coarseness), 1).clip(None, _MOST_EXCESS)
