"""A patch prior seen over a whole image, as one small matrix for each spatial frequency.

Frequencies are those of the orthonormal cosine transform. It keeps white noise exactly white, and
it mirrors an image at its borders where the Fourier transform would wrap it round.
"""

import math
from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from patchpca.diffusion.sampler import SIGMA_MAX, grey_and_unit
from patchpca.models.fixed import PatchPCA
from patchpca.ops.taps import patch_matrix, taps_of
from patchpca.support.dct import dct_matrix

# A layout is what survives noise of this many times the prior's deviation of one pixel.
LAYOUT_NOISE = 1.25
# LAPACK takes one matrix at a time. Up to this side, it is quicker to rotate so many together.
_SMALL_MATRIX, _TOGETHER = 4, 8192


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
        out.addcmul_(matrices[:, channel], coefficients[:, channel, None])
    return out


class Response(NamedTuple):
    """A real, symmetric matrix for each frequency, as its eigenvalues and eigenvectors."""

    values: Tensor  # (C, H, W)
    axes: Tensor  # (C, C, H, W), one to a column

    def matrices(self, function: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        """`function` of each frequency's matrix, as (C, C, H, W) for `mix`."""
        axes = self.axes.to(like)
        return mix(axes, axes * function(self.values).to(like))


def response(prior: PatchPCA, gains: Tensor, size: tuple[int, ...]) -> Response:
    """What the prior's patches, scaled by `gains` (d,) and averaged, do to each frequency.

    A frequency and its mirror images are averaged.
    """
    p = prior.patch_size
    taps = taps_of(patch_matrix(prior.eigenvectors.detach().cpu().double(), gains.detach(), p))
    lags = torch.arange(1 - p, p, device="cpu")
    down, across = (_angles(side).outer(lags).cos() for side in size)
    blocks = (down @ taps @ across.T).flatten(2).split(_TOGETHER, 2)
    parts = zip(*map(_eigh, blocks), strict=True)
    return Response(*(torch.cat(part, -1).unflatten(-1, size) for part in parts))


def _eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Of (C, C, n), in no order. Small ones are made diagonal by Jacobi's rotations."""
    if (side := len(matrices)) > _SMALL_MATRIX:
        values, axes = torch.linalg.eigh(matrices.movedim(2, 0))
        return values.T, axes.movedim(0, 2)
    # Each row of a matrix is followed by its eigenvector, since both turn alike.
    identity = torch.eye(side, dtype=matrices.dtype, device="cpu")[..., None]
    rows = torch.cat([matrices, identity.expand_as(matrices)], 1)
    pairs, negligible = list(combinations(range(side), 2)), 1e-13 * matrices.abs().max()
    while any(rows[i, j].abs().max() > negligible for i, j in pairs):
        for i, j in pairs:
            angle = (2 * rows[i, j] / (rows[i, i] - rows[j, j])).nan_to_num_(0).atan_() / 2
            cos, sin = angle.cos(), angle.sin()
            for one, other in ((rows[i], rows[j]), (rows[:, i], rows[:, j])):
                gained = sin * one
                one.mul_(cos).addcmul_(sin, other)
                other.mul_(cos).sub_(gained)
            rows[i, j] = rows[j, i] = 0
    return rows.diagonal().T, rows[:, side:].transpose(0, 1)


def power_spectrum(prior: PatchPCA, size: tuple[int, ...]) -> Response:
    """The power at each frequency of the images that `sample(prior, noise)` makes.

    Along the ODE the log of each amplitude changes by ∫ gain d(log σ), and overlap averaging
    averages gains. So the power is a geometric mean of the eigenvalues, not an arithmetic one.
    The prior keeps it for the next call of this size.
    """
    if (kept := prior.derived.get("power")) is not None and kept.values.shape[1:] == size:
        return kept
    eigenvalues = prior.eigenvalues.cpu().double()
    if not eigenvalues[0] > 0:
        raise ValueError("the prior has no variance: it was fitted on one flat colour")
    logs, axes = response(prior, eigenvalues.clamp_min(1e-10 * eigenvalues[0]).log(), size)
    spectrum = prior.derived["power"] = Response(logs.exp(), axes)
    return spectrum


def layout_variance(prior: PatchPCA, sigma: float | None) -> float:
    """σ² of the noise level that separates layout from detail."""
    if sigma is None:
        return LAYOUT_NOISE**2 * prior.eigenvalues.mean().item()
    if not 0 < sigma < math.inf:
        raise ValueError(f"sigma must be above 0 and finite, not {sigma}")
    return sigma**2


def mean_colour(prior: PatchPCA, spectrum: Response, like: Tensor) -> Tensor:
    """The mean (C, 1, 1) of the prior's samples.

    The sampler starts from grey at a finite σ, and so stops a little short of the prior's mean.
    """
    grey, unit = grey_and_unit(prior)
    constant = Response(*(part[..., :1, :1] for part in spectrum))
    short = constant.matrices(
        lambda power: (power / (power + (SIGMA_MAX * unit) ** 2)).sqrt(), like
    )
    mean = prior.mean.view(prior.channels, -1).mean(1).to(short)
    return (mean - (short[:, :, 0, 0] * (mean - grey)).sum(1)).view(-1, 1, 1)
