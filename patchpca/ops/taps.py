"""Multiplying projection, gain and overlap averaging out into the taps of one filter."""

from math import inf, log

import numpy as np
import torch
from torch import Tensor

from patchpca.geometry import spans, tile_numbers
from patchpca.rules.fixed import wiener_gain
from patchpca.support.precision import has_float64

# Above this many numbers the table of per-component taps costs more than it saves.
_TABLE_LIMIT = 1 << 23


def lag_matrix(patch_size: int, like: Tensor) -> Tensor:
    """[δ, a, a'] = 1/p where a' − a = δ − (p − 1): averages a p×p matrix along its diagonals."""
    a = torch.arange(patch_size, device=like.device)
    lags = torch.arange(1 - patch_size, patch_size, device=like.device)
    return (a - a[:, None] == lags[:, None, None]).to(like.dtype) / patch_size


def patch_matrix(basis: Tensor, gains: Tensor, patch_size: int) -> Tensor:
    """W = U diag(gains) Uᵀ as (C, p, p, C, p, p), for gains (d,)."""
    shape = (len(basis) // patch_size**2, patch_size, patch_size)
    return ((basis * gains) @ basis.T).view(*shape, *shape)


def taps_of(matrix: Tensor) -> Tensor:
    """The filter (C, C, 2p−1, 2p−1) that applies W to every patch and averages the overlaps."""
    lag = lag_matrix(matrix.shape[1], matrix)
    return torch.einsum("oabicd,yac,xbd->oiyx", matrix, lag, lag)


def gain_span(eigenvalues: Tensor) -> Tensor:
    """A few dozen orthonormal columns (d, r) that span the gains of every σ to float32 accuracy."""
    values = eigenvalues.cpu().double()
    low, high = log(values[values > 0].min()), log(values.max())
    variances = torch.arange(low - 9, high + 9, 0.25, dtype=values.dtype, device="cpu").exp()
    # One minus each gain is sampled too, which keeps the derivative accurate at a small σ.
    total = values + variances[:, None]
    samples = torch.cat([values / total, variances[:, None] / total])
    _, sizes, axes = torch.linalg.svd(samples / samples.amax(1, True), full_matrices=False)
    return axes[sizes > 1e-9].T.to(eigenvalues).contiguous()


class TapMaker:
    """Turns σ, or a choice of components, into the stencil of one prior.

    Works in float64 where the device has it, which also keeps autocast and tf32 away.
    """

    def __init__(self, mean: Tensor, eigenvalues: Tensor, basis: Tensor, patch_size: int) -> None:
        dtype = torch.float64 if has_float64(mean.device) else torch.float32
        self.mean, self.basis = mean.detach().to(dtype), basis.detach().to(dtype)
        self.eigenvalues = eigenvalues.detach().to(dtype).clamp_min(0)[None]
        self.patch_size = patch_size
        self.channels = len(mean) // patch_size**2
        self.mean_coefficients = self.mean @ self.basis
        self.table: Tensor | None = None
        self.span: Tensor | None = None
        self.arrays: list[np.ndarray] = []
        if len(mean) * (self.channels * (2 * patch_size - 1)) ** 2 <= _TABLE_LIMIT:
            self._tabulate()

    def _tabulate(self) -> None:
        """Taps and bias are linear in the gains: `constant + gains @ table`, read at the places."""
        c, p, k = self.channels, self.patch_size, 2 * self.patch_size - 1
        components = self.basis.T.reshape(-1, c, p, p)
        # taps[c, c', δ] = taps[c', c, −δ]. Keeping one of each pair halves what a new σ reads.
        index = torch.arange(c * c * k * k, device="cpu").view(c, c, k, k)
        kept, places = index.minimum(index.transpose(0, 1).flip(2, 3)).unique(return_inverse=True)
        # Where each of those lies in a circular correlation of k + 1 pixels a side.
        circular = torch.arange((c * (k + 1)) ** 2, device="cpu").view(c, c, k + 1, k + 1)
        lags = circular.roll((p - 1, p - 1), (2, 3))[..., :k, :k].take(kept).to(components.device)
        self.table = table = components.new_empty(len(components), c + len(kept))
        table[:, :c] = -self.mean_coefficients[:, None] * components.mean((2, 3))
        for some, _ in spans(len(table), max(tile_numbers(table) // (8 * circular.numel()), 1)):
            spectra = torch.fft.rfft2(components[some] / p, s=(k + 1, k + 1))
            sums = torch.fft.irfft2(spectra[:, :, None].conj() * spectra[:, None], s=(k + 1, k + 1))
            table[some, c:] = sums.flatten(1)[:, lags]
        self.constant = torch.cat([self.mean.view(c, -1).mean(1), table.new_zeros(len(kept))])
        self.places = (c + places).flatten().to(table.device)
        if table.dtype != torch.float64 or table.is_meta or not self.eigenvalues.any():
            return
        self.span = gain_span(self.eigenvalues[0])
        self.short_table = self.span.T @ self.table
        if table.is_cpu:
            parts = self.eigenvalues[0], self.span, self.short_table, self.constant
            self.arrays = [part.numpy() for part in (*parts, self.places.view(1, c, c, k, k))]

    def gains(self, sigma: float | Tensor, components: slice | None = None) -> Tensor:
        """(B, d): the Wiener gain for each σ, or else 1 for `components` and 0 for the rest."""
        eigenvalues = self.eigenvalues
        if components is not None:
            gains = torch.zeros_like(eigenvalues)
            gains[:, components] = 1
            return gains
        if not isinstance(sigma, Tensor):
            if not torch.compiler.is_compiling() and 1e-18 < sigma < inf:  # no 0/0 to mend
                return eigenvalues / (eigenvalues + sigma * sigma)
            sigma = eigenvalues.new_ones(1) * sigma
        return wiener_gain(eigenvalues, sigma.abs().to(eigenvalues).view(-1, 1))

    def offsets(self, gains: Tensor) -> Tensor:
        """μ − Wμ as (B, C, p, p), for gains (B, d)."""
        offsets = torch.addmm(self.mean, gains * self.mean_coefficients, self.basis.T, alpha=-1)
        return offsets.view(-1, self.channels, self.patch_size, self.patch_size)

    def __call__(
        self, sigma: float | Tensor, components: slice | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Taps (B, C, C, 2p−1, 2p−1) and bias (B, C)."""
        c, k = self.channels, 2 * self.patch_size - 1
        gains, table = self.gains(sigma, components), self.table
        if table is None:
            taps = [taps_of(patch_matrix(self.basis, one, self.patch_size)) for one in gains]
            return torch.stack(taps).to(dtype), self.offsets(gains).mean((2, 3)).to(dtype)
        if self.span is not None and components is None and dtype == torch.float32:
            gains, table = gains.mm(self.span), self.short_table
        values = torch.addmm(self.constant, gains, table).to(dtype=dtype)
        return values.index_select(1, self.places).view(-1, c, c, k, k), values.narrow(1, 0, c)

    def for_number(
        self, sigma: float, components: slice | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The same, never traced. On the CPU, NumPy does steps this small three times as fast."""
        if components or not (self.arrays and dtype == torch.float32 and 1e-18 < sigma < inf):
            return self(sigma, components, dtype)
        eigenvalues, span, table, constant, places = self.arrays
        gains = eigenvalues / (eigenvalues + sigma * sigma)
        values = (gains.dot(span).dot(table) + constant).astype(np.float32)
        taps, bias = values.take(places), values[None, : self.channels]
        return torch.from_numpy(taps), torch.from_numpy(bias)
