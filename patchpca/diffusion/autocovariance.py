"""Patch moments from few pictures, by taking the covariance to depend on the lag alone.

The sample covariance of d-dimensional patches is singular or nearly so until there are several
times d of them. A layout follows the logarithms of its eigenvalues, so the smallest ones ruin it.
Averaging over the pairs of places with the same lag leaves far fewer numbers to estimate, and
takes far fewer operations.
"""

from collections.abc import Iterable
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.models.moments import PatchMoments


def stationary_moments(latents: Iterable[Tensor], patch_size: int) -> PatchMoments:
    """The moments of the p×p patches of (C, H, W) latents of one size.

    Each picture's channel means are taken out and counted apart. The rest is padded with zeros,
    which tapers long lags and keeps the covariance positive semidefinite.
    """
    p, moments, between = patch_size, PatchMoments(patch_size), PatchMoments(1)
    within = torch.zeros((), dtype=torch.float64, device="cpu")
    for latent in latents:
        moments.dtype = torch.promote_types(moments.dtype, latent.dtype)
        x = latent.cpu().double()
        means = x.mean((1, 2), keepdim=True)
        between.update(means)
        within = within + _autocovariance(x - means, p)
    by_lag = within / between.count + between.covariance
    places = torch.arange(p, device="cpu")
    lags = places - places[:, None] + p - 1
    # Indexed by the rows, the columns and the channels of two places, in that order.
    blocks = by_lag[lags[:, :, None, None], lags]
    moments.mean = between.mean.repeat_interleave(p * p)
    moments.scatter = blocks.permute(4, 0, 2, 5, 1, 3).reshape(len(moments.mean), -1)
    moments.count = 1
    return moments


def _autocovariance(x: Tensor, p: int) -> Tensor:
    """(2p − 1, 2p − 1, C, C): the mean of x(place) · x(place + lag)ᵀ, with lag 0 in the middle."""
    channels, height, width = x.shape
    # With zeros after each row and after the last, a lag is one offset in the flattened latent.
    flat = F.pad(x, (0, p - 1, 0, p)).flatten(1)
    pitch = width + p - 1
    length = height * pitch
    out = x.new_empty(2 * p - 1, 2 * p - 1, channels, channels)
    for down, across in product(range(p), range(1 - p, p)):
        if (offset := down * pitch + across) >= 0:
            block = flat[:, :length] @ flat[:, offset : offset + length].T / (height * width)
            out[p - 1 + down, p - 1 + across], out[p - 1 - down, p - 1 - across] = block, block.T
    return out
