"""The bands in which noise is described, and how much of each band a patch's components see.

A spectrum is (..., C, BANDS), with a row for each colour axis of `colour_axes`. Its first columns
are the power at `RINGS`, as a multiple of white noise's, and are interpolated between them. Its
last two are the variance of an offset that is drawn for each row, and for each column.

Rings know no direction. A noise that was measured on a sample has its whole autocovariance, which a
`NoiseShape` holds as `LAGS`² more columns.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.support.dct import dct_matrix

RINGS = (0.02, 0.05, 0.1, 0.17, 0.26, 0.38, 0.55)  # in cycles a pixel
BANDS = len(RINGS) + 2
LAGS = 63  # along each side, centred on 0. No two pixels of a patch of 4×4 means are further apart.
# Each component takes this share of its variance from the mean of all, since the models take a
# component that has next to no noise as a sign of detail.
_SPREAD = 0.3
_FREQUENCIES = (np.arange(-48, 48) + 0.5) / 96


class NoiseShape(NamedTuple):
    """How the noise of N images, or of all, differs from white noise of the same σ."""

    spectrum: Tensor  # (N or 1, C, BANDS or more), of the channels divided by their gains
    gains: Tensor  # (N or 1, C)
    chroma: float = 1  # how many times the colour noise is to be removed

    def to_remove(self) -> Tensor:
        """The spectrum with `chroma` applied."""
        return torch.cat([self.spectrum[:, :1], self.spectrum[:, 1:] * self.chroma**2], 1)


def colour_axes(channels: int) -> Tensor:
    """Orthonormal rows. For three channels they are luma and two kinds of chroma."""
    return torch.from_numpy(dct_matrix(channels)).float()


def white_spectrum(channels: int) -> np.ndarray:
    return np.array([[1.0] * len(RINGS) + [0, 0]] * channels)


def ring_weights(radius: np.ndarray) -> np.ndarray:
    """(..., rings): how the power at each radius is interpolated from the rings."""
    place = np.log(np.maximum(radius, RINGS[0]))
    return np.stack([np.interp(place, np.log(RINGS), own) for own in np.eye(len(RINGS))], -1)


@cache
def _ring_autocorrelations(reach: int) -> np.ndarray:
    """(rings, lags, lags): the autocovariance of noise that has unit power in one ring alone."""
    weights = ring_weights(np.hypot(_FREQUENCIES[:, None], _FREQUENCIES))
    waves = np.cos(2 * np.pi * np.arange(-reach, reach + 1)[:, None] * _FREQUENCIES)
    return waves @ weights.transpose(2, 0, 1) @ waves.T / len(_FREQUENCIES) ** 2


def band_shares(atoms: Tensor, scale: int) -> Tensor:
    """(K, BANDS): the variance that each band gives a component, over that which white noise gives.

    `atoms` (K, p, p) are the components, applied to the means of scale × scale blocks.
    """
    count, p, _ = atoms.shape
    reach = (p * scale) - 1
    correlations = np.zeros((BANDS, 2 * reach + 1, 2 * reach + 1))
    correlations[:-2] = _ring_autocorrelations(reach)
    correlations[-2, reach, :] = correlations[-1, :, reach] = 1
    # [a, a', δ]: how many pairs of pixels from blocks a and a' lie δ apart.
    blocks = np.arange(p)
    apart = np.arange(-reach, reach + 1) - scale * (blocks - blocks[:, None])[..., None]
    pairs = np.maximum(scale - np.abs(apart), 0).reshape(p * p, -1) / scale
    between = (pairs @ correlations @ pairs.T).reshape(BANDS, p, p, p, p)
    covariance = torch.from_numpy(between).transpose(2, 3).reshape(BANDS, p * p, p * p)
    flat = atoms.detach().reshape(count, -1).cpu().double()
    variance = ((flat @ covariance) * flat).sum(2).T
    return (variance / flat.square().sum(1, keepdim=True).clamp_min(1e-30)).clamp_min(0).float()


def column_shares(atoms: Tensor, scale: int, columns: int) -> Tensor:
    """(K, columns): `band_shares`, and those of each lag if there are more columns than bands."""
    shares = band_shares(atoms, scale)
    if columns == BANDS:
        return shares
    kernels = np.kron(atoms.detach().cpu().double().numpy(), np.ones((scale, scale)))
    size, lags = [kernels.shape[1] + LAGS] * 2, np.arange(LAGS) - LAGS // 2
    overlaps = np.fft.ifft2(np.abs(np.fft.fft2(kernels, size)) ** 2).real
    overlaps = overlaps[:, lags[:, None], lags] / overlaps[:, :1, :1].clip(1e-30)
    overlaps += _SPREAD * (overlaps.mean(0) - overlaps)
    return torch.cat([shares, torch.from_numpy(overlaps).flatten(1).float()], 1)


def transposed(spectrum: Tensor) -> Tensor:
    """One row of a spectrum, for the plane with its rows and columns exchanged."""
    rings, stripes, lags = spectrum.tensor_split([len(RINGS), BANDS])
    return torch.cat([rings, stripes.flip(0), lags.view(-1, LAGS).T.flatten()])


def total_variance(spectrum: Tensor) -> Tensor:
    """The variance of one pixel, averaged over the channels."""
    return (spectrum @ _pixel_shares().to(spectrum)).mean(-1)


@cache
def _pixel_shares() -> Tensor:
    return band_shares(torch.ones(1, 1, 1, device="cpu"), 1)[0]
