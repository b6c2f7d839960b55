"""Multiplying projection, gain and overlap averaging out into the taps of one filter."""

from math import inf, log
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.geometry import spans, tile_numbers
from patchpca.rules.fixed import wiener_gain
from patchpca.support.precision import has_float64
from patchpca.support.torch_private import reuse_key

# Above the first of these many numbers, a table of each component's taps costs more than it saves.
# Up to the second, it is still worth working through once, to keep the few rows that σ needs.
_TABLE_LIMIT, _SHORT_TABLE_LIMIT = 1 << 23, 1 << 27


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


class _ShortTable(NamedTuple):
    span: Tensor
    table: Tensor  # for the coordinates of the gains along the span
    arrays: list[np.ndarray]  # on the CPU, all that `TapMaker.for_number` needs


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
        # Taps and bias are linear in the gains: `constant + gains @ table`, read at the `places`.
        self.table: Tensor | None = None
        self._short: _ShortTable | None = None
        c, k = self.channels, 2 * patch_size - 1
        size = len(mean) * (c * k) ** 2
        has_span = dtype == torch.float64 and not mean.is_meta and bool(self.eigenvalues.any())
        self._may_shorten = has_span and size <= _SHORT_TABLE_LIMIT
        if size > _SHORT_TABLE_LIMIT:
            return
        # taps[c, c', δ] = taps[c', c, −δ]. Keeping one of each pair halves what a new σ reads.
        index = torch.arange(c * c * k * k, device="cpu").view(c, c, k, k)
        kept, places = index.minimum(index.transpose(0, 1).flip(2, 3)).unique(return_inverse=True)
        self.constant = F.pad(self.mean.view(c, -1).mean(1), (0, len(kept)))
        self.kept, self.places = kept, (c + places).flatten().to(mean.device)
        if size <= _TABLE_LIMIT:
            self.table = self._tabulated()
            self._short = self._shortened() if has_span else None

    def _short_table(self, dtype: torch.dtype) -> _ShortTable | None:
        """A large prior may never filter, so it makes this on first use, outside any graph."""
        if dtype != torch.float32 or not self._may_shorten:
            return None
        if self.table is None and reuse_key(self.mean) is None:
            return None
        if self._short is None:
            with torch.inference_mode(False):
                self._short = self._shortened()
        return self._short

    def _shortened(self) -> _ShortTable:
        span, c, k = gain_span(self.eigenvalues[0]), self.channels, 2 * self.patch_size - 1
        table = self._tabulated(span) if self.table is None else span.T @ self.table
        parts = self.eigenvalues[0], span, table, self.constant, self.places.view(1, c, c, k, k)
        return _ShortTable(span, table, [part.numpy() for part in parts if span.is_cpu])

    def _tabulated(self, span: Tensor | None = None) -> Tensor:
        """The bias and the `kept` taps of each component, or of each column of `span` as gains."""
        c, p, side = self.channels, self.patch_size, 2 * self.patch_size
        components = self.basis.T.reshape(-1, c, p, p)
        bias = -self.mean_coefficients[:, None] * components.mean((2, 3))
        # Where each kept tap lies among the circular correlations of the pairs of channels.
        pairs = torch.triu_indices(c, c, device="cpu")
        circular = pairs.new_zeros(c, c, side, side)
        circular[*pairs] = torch.arange(pairs.shape[1] * side**2, device="cpu").view(-1, side, side)
        lags = circular.roll((p - 1, p - 1), (2, 3))[..., :-1, :-1].take(self.kept).to(bias.device)

        def cross_spectra(some: slice) -> Tensor:
            spectra = torch.fft.rfft2(components[some] / p, s=(side, side))
            return torch.cat([spectra[:, at, None].conj() * spectra[:, at:] for at in range(c)], 1)

        def taps(spectra: Tensor) -> Tensor:
            return torch.fft.irfft2(spectra, s=(side, side)).flatten(1)[:, lags]

        step = max(tile_numbers(bias) // (4 * circular.numel()), 16)
        blocks = [some for some, _ in spans(len(bias), step)]
        if span is None:
            return torch.cat([bias, torch.cat([taps(cross_spectra(some)) for some in blocks])], 1)
        sums = bias.new_zeros(span.shape[1], pairs.shape[1], side, p + 1, 2)
        for some in blocks:
            sums.flatten(1).addmm_(span[some].T, torch.view_as_real(cross_spectra(some)).flatten(1))
        return torch.cat([span.T @ bias, taps(torch.view_as_complex(sums))], 1)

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
        if components is None and (short := self._short_table(dtype)) is not None:
            gains, table = gains.mm(short.span), short.table
        if table is None:
            taps = [taps_of(patch_matrix(self.basis, one, self.patch_size)) for one in gains]
            return torch.stack(taps).to(dtype), self.offsets(gains).mean((2, 3)).to(dtype)
        values = torch.addmm(self.constant, gains, table).to(dtype=dtype)
        return values.index_select(1, self.places).view(-1, c, c, k, k), values.narrow(1, 0, c)

    def for_number(
        self, sigma: float, components: slice | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The same, never traced. On the CPU, NumPy does steps this small three times as fast."""
        short = None if components else self._short_table(dtype)
        if not (short and short.arrays and 1e-18 < sigma < inf):
            return self(sigma, components, dtype)
        eigenvalues, span, table, constant, places = short.arrays
        gains = eigenvalues / (eigenvalues + sigma * sigma)
        values = (gains.dot(span).dot(table) + constant).astype(np.float32)
        taps, bias = values.take(places), values[None, : self.channels]
        return torch.from_numpy(taps), torch.from_numpy(bias)
