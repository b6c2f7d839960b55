"""Noise that multiplies the signal, as in radar and in renders, is removed from the logarithm.

In the picture's own units, what is left of a bright part's noise would swamp a dark part beside it.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.resampling import repeated

# Against the log of brightness, the log variance of photons rises by 1, and that of speckle by 2.
# Photons must not pass for speckle, since in a logarithm sparse ones look like detail.
_STEEP, _CORRELATED = 1.7, 0.85
_WIDE = 0.3  # the standard deviation of log brightness below which the picture's own units do well
_KNEE = 0.1  # as a share of the darkest block's brightness
_CELLS = 1  # on each side of a cell, among which light is moved
REACH = (2 * _CELLS + 1) * CELL


def knees_of(
    brightness: np.ndarray, finest: np.ndarray, flattest: np.ndarray, lowest: np.ndarray
) -> np.ndarray:
    """A knee for each plane whose fine detail grows as its brightness does, and 0 for the others.

    The blocks' `brightness`, and the log energies of their `finest` band and `flattest` cells, are
    (planes, blocks). Hot pixels also make a block bright and rough, but leave those cells alone.
    """
    if not (lowest >= 0).any():
        return np.zeros(len(lowest))
    with np.errstate(all="ignore"):
        logs = np.array([np.log(brightness - lowest[:, None]), finest, flattest])
        known = np.isfinite(logs).all(0)
        logs = np.where(known, logs, 0)
        logs = (logs - logs.sum(2, keepdims=True) / known.sum(1, keepdims=True)) * known
        spread, rise, rise_where_flat = (logs[0] * logs).sum(2)
        least = np.maximum(_STEEP * spread, _CORRELATED * np.sqrt(spread * (logs[1] ** 2).sum(1)))
    grows = (rise > least) & (rise_where_flat > rise / 2)
    multiplies = grows & (spread > _WIDE**2 * known.sum(1)) & (lowest >= 0)
    return np.where(multiplies, _KNEE * np.fmin.reduce(brightness, 1), 0)


def logarithm(x: Tensor, knee: Tensor) -> Tensor:
    """Below the knee it turns into a straight line, so that zeros have a place."""
    return (x / knee).asinh()


def from_logarithm(denoised: Tensor, knee: Tensor, noisy: Tensor) -> Tensor:
    """Back in the units of `noisy` (N, C, H, W), with its total, and positive wherever it is.

    The mean of a logarithm is too low. The light that is missing goes back to the pixels nearby,
    to each in proportion to its brightness.
    """
    result = denoised.sinh().clamp_min(0) * knee
    missing, weight = (
        F.avg_pool2d(one, CELL, ceil_mode=True, divisor_override=1)
        for one in (noisy - result, result)
    )
    share = _around(missing / _around(weight).clamp_min(torch.finfo(weight.dtype).tiny))
    result = result * (1 + repeated(share, CELL, *result.shape[2:]))
    return result.where(result > 0, noisy)


def _around(cells: Tensor) -> Tensor:
    return F.avg_pool2d(cells, 2 * _CELLS + 1, 1, _CELLS)
