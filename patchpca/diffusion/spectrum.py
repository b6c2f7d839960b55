"""A patch prior seen over a whole image, as one small matrix for each spatial frequency.

Frequencies are those of the orthonormal cosine transform. It keeps white noise exactly white, and
it mirrors an image at its borders where the Fourier transform would wrap it round.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from patchpca.diffusion.sampler import SIGMA_MAX, grey_and_unit
from patchpca.models.fixed import PatchPCA
from patchpca.ops.taps import patch_matrix, taps_of
from patchpca.support.dct import dct_matrix

# A layout is what survives noise of this many times the prior's deviation of one pixel.
LAYOUT_NOISE = 1.25


def _angles(size: int) -> Tensor:
    return torch.arange(size, dtype=torch.float64, device="cpu") * (math.pi / size)


class DCT:
    """The orthonormal 2-D DCT-II of tensors with the size, dtype and device of `like`."""

    def __init__(self, like: Tensor) -> None:
        matrices = (torch.from_numpy(dct_matrix(size)) for size in like.shape[-2:])
        self.rows, self.cols = (matrix.to(like) for matrix in matrices)

    def forward(self, x: Tensor) -> Tensor:
        return self.rows @ (x @ self.cols.T)

    def inverse(self, coefficients: Tensor) -> Tensor:
        return self.rows.T @ (coefficients @ self.cols)

    def filter(self, matrices: Tensor, x: Tensor) -> Tensor:
        return self.inverse(mix(matrices, self.forward(x)))


def mix(matrices: Tensor, coefficients: Tensor) -> Tensor:
    """Multiply the channels of (N, C, H, W) at each frequency by `matrices` (C, C, H, W)."""
    out = matrices[:, 0] * coefficients[:, :1]
    for channel in range(1, len(matrices)):
        out = out.addcmul(matrices[:, channel], coefficients[:, channel, None])
    return out


class Response:
    """What the prior's patches, scaled by `gains` (d,) and averaged, do to each frequency.

    `values` (H, W, C) are the eigenvalues of each frequency's matrix. A frequency and its mirror
    images are averaged, so the matrices are real and symmetric.
    """

    def __init__(self, prior: PatchPCA, gains: Tensor, like: Tensor) -> None:
        p = prior.patch_size
        taps = taps_of(patch_matrix(prior.eigenvectors.cpu().double(), gains, p))
        lags = torch.arange(1 - p, p, device="cpu")
        down, across = (_angles(size).outer(lags).cos() for size in like.shape[-2:])
        self.values, self._axes = torch.linalg.eigh((down @ taps @ across.T).permute(2, 3, 0, 1))
        self._like = like

    def matrices(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of each frequency's matrix, as (C, C, H, W) for `mix`."""
        matrices = (self._axes * function(self.values)[:, :, None]) @ self._axes.mT
        return matrices.permute(2, 3, 0, 1).to(self._like).contiguous()


def power_spectrum(prior: PatchPCA, like: Tensor) -> Response:
    """The power at each frequency of the images that `sample(prior, noise)` makes.

    Along the ODE the log of each amplitude changes by ∫ gain d(log σ), and overlap averaging
    averages gains. So the power is a geometric mean of the eigenvalues, not an arithmetic one.
    """
    eigenvalues = prior.eigenvalues.cpu().double()
    if not eigenvalues[0] > 0:
        raise ValueError("the prior has no variance: it was fitted on one flat colour")
    spectrum = Response(prior, eigenvalues.clamp_min(1e-10 * eigenvalues[0]).log(), like)
    spectrum.values = spectrum.values.exp()
    return spectrum


def layout_variance(prior: PatchPCA, sigma: float | None) -> float:
    """σ² of the noise level that separates layout from detail."""
    if sigma is None:
        return LAYOUT_NOISE**2 * prior.eigenvalues.mean().item()
    if not 0 < sigma < math.inf:
        raise ValueError(f"sigma must be above 0 and finite, not {sigma}")
    return sigma**2


def mean_colour(prior: PatchPCA, spectrum: Response) -> Tensor:
    """The mean (C, 1, 1) of the prior's samples.

    The sampler starts from grey at a finite σ, and so stops a little short of the prior's mean.
    """
    grey, unit = grey_and_unit(prior)
    short = spectrum.matrices(lambda power: (power / (power + (SIGMA_MAX * unit) ** 2)).sqrt())
    mean = prior.mean.view(prior.channels, -1).mean(1).to(short)
    return (mean - (short[:, :, 0, 0] * (mean - grey)).sum(1)).view(-1, 1, 1)
