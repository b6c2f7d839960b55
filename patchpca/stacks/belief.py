"""How far what changes between aligned layers may be taken for noise that the estimate missed.

A shift does not follow a zoom, a turn, parallax or rain, and what they change is not noise. The
constants were chosen on generated clips with such motion, under white noise, grain and codecs.
"""

import math

import numpy as np
import torch
from torch import Tensor

from patchpca.noise.bands import RINGS
from patchpca.stacks.samples import BROAD, quantile

_PLAIN = 0.25  # the share of the blocks that count as plain, or as busy
_CLIPPED = 0.04  # the share of the range of brightness at each end in which blocks have no say
_MATCHED = 0.15  # about the most that the means of aligned blocks change, over their spread
_LASTING = 0.8  # about the share of the finest detail that may change
_LIKE_GRAIN = 27  # twice the unevenness of Gaussian noise
_STEEPNESS = 12  # the power with which belief falls beyond `_LASTING` and `_LIKE_GRAIN`
_FRESH = 0.93  # the least share of the finest detail that changes, if it is all new noise
_DRIFTING = 2  # a far change over a near one, which new noise does not reach
# A blur's spectrum falls overall by about this power of its last step, to within this factor.
_FALL, _ABOVE_BLUR = 4, 3
_BY_BRIGHTNESS = 3  # the most by which the noise in a range of brightness exceeds that overall


def moments(shared: Tensor, change: Tensor) -> np.ndarray:
    """(4, n): the mean of each block, and the mean, skewness and kurtosis of its change."""
    means = change.nanmean((1, 2), keepdim=True)
    scores = (change - means) / (change - means).square_().nanmean((1, 2), keepdim=True).sqrt()
    shapes = ((scores**power).nanmean((1, 2)) for power in (3, 4))
    return torch.stack([shared.nanmean((1, 2)), means.flatten(), *shapes]).numpy()


def plain_and_busy(sizes: np.ndarray, detail: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The blocks with the least and the most `detail`, of those whose change has a known size."""
    order = np.flatnonzero((sizes >= 0) & (detail > 0))
    order, count = order[detail[order].argsort()], math.ceil(_PLAIN * len(order))
    return order[:count], order[-count:]


def beliefs(
    estimate: np.ndarray,
    energies: np.ndarray,
    found: np.ndarray,
    classes: list[np.ndarray],
    most_growth: float,
    most_skew: float,
) -> tuple[np.ndarray, bool]:
    """From 0 to 1 for each of the `classes` of blocks, and whether only white noise is there.

    `found` holds their luma's `moments`. `energies` are those of the luma, of what the layers
    share, and of the near and far change, which counts up to `most_growth` times the near one.
    Bright spots only add light, which gives their change a skewness beyond `most_skew`.
    """
    (own, shared, change, far), (means, shifts, skewness, kurtosis) = energies, found
    sizes, detail, some = change @ BROAD, shared @ BROAD, np.sort(np.concatenate(classes))
    # Black bars and clipped parts have lost their noise, and would make the rest seem uneven.
    low, high = means[some].min(), means[some].max()
    some = some[np.minimum(means[some] - low, high - means[some]) >= _CLIPPED * (high - low)]
    plain, busy = (some[at] for at in plain_and_busy(sizes[some], detail[some]))
    each = [at[plain_and_busy(sizes[at], detail[at])[0]] for at in classes]
    if len(some) < 2 or not all(map(len, (plain, *each))):
        return np.zeros(len(classes)), False
    size = quantile(sizes[plain])
    busier, finest = quantile(sizes[busy]) / size, np.s_[plain, len(RINGS) - 1]

    # Motion that is not followed changes the finest detail first, and a codec leaves that alone.
    # More of it must last if the estimate would rise far, or if change grows with the detail.
    rise = size / (estimate @ BROAD + size / 100)
    moved = busier * quantile(detail[plain]) / quantile(detail[busy])
    renewed = quantile(change[finest] / own[finest])
    lasts = _LASTING / renewed / rise**0.15 / moved**0.05

    # Grain may hide that detail. But it changes all blocks and pixels alike, is new in each layer,
    # and lies on one picture. Each block is compared with the next, since light may flicker.
    unevenness = size / quantile(sizes[some], 0.1) * busier**0.5 * quantile(kurtosis[plain]) ** 2
    growth = np.fmax(np.minimum(quantile(far[plain] @ BROAD) / size, most_growth), 1)
    is_matched = quantile(abs(np.diff(shifts[some]))) < _MATCHED * means[some].std()
    # Blurred photon counts are skewed too, but their spectrum falls on and has no white floor.
    finer, floor = (quantile(change[plain, len(RINGS) - ring]) for ring in (2, 1))
    has_floor = size > _ABOVE_BLUR * floor * (finer / floor) ** _FALL
    is_spotty = has_floor and quantile(skewness[some]) > most_skew
    like_grain = (is_matched and not is_spotty) * _LIKE_GRAIN / unevenness / growth

    shares = _BY_BRIGHTNESS * size / np.array([quantile(sizes[at]) for at in each])
    overall = np.nan_to_num(np.fmax(lasts, like_grain)).clip(None, 1) ** _STEEPNESS
    # Where the finest detail is new in each layer, no codec repeats noise. Coarse change that goes
    # on growing, or is skewed, is then the picture's, such as ripples or a crowd of moving spots.
    is_white = renewed > _FRESH and (growth > _DRIFTING or is_spotty)
    return overall * np.fmin(shares, 1), bool(is_white)
