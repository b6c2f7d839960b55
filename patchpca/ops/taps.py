"""Multiplying projection, gain and overlap averaging out into the taps of one filter."""

import torch
from torch import Tensor

# Above this many numbers the table of per-component taps costs more than it saves.
_TABLE_LIMIT = 1 << 23


def lag_matrix(patch_size: int, like: Tensor) -> Tensor:
    """[δ, a, a'] = 1/p where a' − a = δ − (p − 1): averages a p×p matrix along its diagonals."""
    a = torch.arange(patch_size, device=like.device)
    lags = torch.arange(1 - patch_size, patch_size, device=like.device)
    return (a - a[:, None] == lags[:, None, None]).to(like.dtype) / patch_size


class TapMaker:
    """Turns gains, one per component, into the stencil of a fixed mean and basis.

    Works in float64 where the device has it, which also keeps autocast and tf32 away.
    """

    def __init__(self, mean: Tensor, basis: Tensor, patch_size: int) -> None:
        self.dtype = torch.float32 if mean.device.type == "mps" else torch.float64
        self.mean, self.basis = mean.to(self.dtype), basis.to(self.dtype)
        self.patch_size = patch_size
        self.channels = len(mean) // patch_size**2
        self.mean_coefficients = self.mean @ self.basis
        size = basis.shape[1] * (self.channels * (2 * patch_size - 1)) ** 2
        self.table = self._autocorrelations() if size <= _TABLE_LIMIT else None

    def _autocorrelations(self) -> Tensor:
        p, k = self.patch_size, 2 * self.patch_size - 1
        spectra = torch.fft.rfft2(self.basis.T.reshape(-1, self.channels, p, p), s=(k + 1, k + 1))
        lags = torch.fft.irfft2(spectra[:, :, None].conj() * spectra[:, None], s=(k + 1, k + 1))
        return (lags.roll((p - 1, p - 1), (3, 4))[..., :k, :k] / p**2).flatten(1)

    def matrix(self, gains: Tensor) -> Tensor:
        """W = U diag(gains) Uᵀ as (C, p, p, C, p, p), for gains (d,)."""
        shape = (self.channels, self.patch_size, self.patch_size)
        return ((self.basis * gains) @ self.basis.T).view(*shape, *shape)

    def offsets(self, gains: Tensor) -> Tensor:
        """μ − Wμ as (B, C, p, p), for gains (B, d)."""
        offsets = torch.addmm(self.mean, gains * self.mean_coefficients, self.basis.T, alpha=-1)
        return offsets.view(-1, self.channels, self.patch_size, self.patch_size)

    def __call__(self, gains: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Taps (B, C, C, 2p−1, 2p−1) and bias (B, C), for gains (B, d)."""
        c, k = self.channels, 2 * self.patch_size - 1
        if self.table is not None:
            taps = (gains @ self.table).view(-1, c, c, k, k)
        else:
            lag = lag_matrix(self.patch_size, gains)
            taps = torch.stack(
                [torch.einsum("oabicd,yac,xbd->oiyx", self.matrix(g), lag, lag) for g in gains]
            )
        return taps.to(dtype), self.offsets(gains).mean((2, 3)).to(dtype)
