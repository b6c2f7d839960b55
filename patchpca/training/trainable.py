"""The adaptive model in the form in which it is fitted."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchpca.dct import dct_matrix
from patchpca.models.cascade import Grid, Pass
from patchpca.models.conditioning import noise_code
from patchpca.noise.bands import NoiseShape, band_shares
from patchpca.noise.description import CELL
from patchpca.rules.separable import (
    ADAPTIVE_PATCH,
    FEATURES,
    HIDDEN_LAYERS,
    SEPARABLE_STRIDE,
    SeparableRule,
    patch_axis,
)
from patchpca.training.passes import Operands, removed_by_pass


class TrainableCascade(nn.Module):
    """Every parameter has a first axis of passes. The constant factors set how fast each learns."""

    mix: Tensor
    varies: Tensor
    shares: Tensor

    def __init__(self, grids: Sequence[Grid], mix: Tensor, generator: torch.Generator) -> None:
        super().__init__()
        self.grids = list(grids)
        count, channels, p = len(grids), len(mix), ADAPTIVE_PATCH
        m = channels * p * p
        # A pass after one of full resolution meets less noise, and gets some of it mixed back in.
        self.refines = [False, *(grid.scale == 1 for grid in grids[:-1])]
        refines = torch.tensor(self.refines).float()

        # Each feature starts as the energy around one frequency, most of them low.
        frequency = torch.arange(float(p))
        places = torch.cartesian_prod(torch.arange(channels) * 3.0, frequency, frequency)
        varies = places[:, 1:].sum(1) > 0
        likelihood = (varies / (1 + places.norm(dim=1)) ** 2).expand(count, -1)
        centres = places[torch.multinomial(likelihood, FEATURES, generator=generator)]
        distance = torch.cdist(places.expand(count, -1, -1), centres) ** 2
        spread = 1 + centres.norm(dim=2)[:, None] / 2

        def learnt(value: Tensor) -> nn.Parameter:
            return nn.Parameter(value.contiguous())

        self.register_buffer("mix", mix)
        self.register_buffer("varies", varies[:, None])
        self.window = learnt(torch.zeros(count, p // 4))
        self.turn = learnt(torch.zeros(count, p, p))
        self.synthesis_change = learnt(torch.zeros(count, p, p))
        self.pool = learnt((-distance / spread).clamp_min(-8) / 4)
        shape = (count, HIDDEN_LAYERS, FEATURES, FEATURES)
        self.hidden = learnt(torch.randn(shape, generator=generator) / 14)
        self.hidden_bias = learnt(torch.zeros(shape[:3]))
        self.context = learnt(torch.zeros(count, FEATURES, HIDDEN_LAYERS * FEATURES))
        self.head = learnt((-distance / 4).softmax(2).mT / 2)
        self.head_bias = learnt(refines[:, None].expand(-1, m))
        self.channel_noise = learnt(-0.25 * refines[:, None].expand(-1, channels))
        self.component_noise = learnt(torch.zeros(count, m))
        self.feedback = learnt(torch.zeros(count))
        self.register_buffer("shares", torch.empty(0))
        self.measure_bands()

    def bases(self) -> tuple[Tensor, Tensor]:
        """The analysis and the synthesis. They start as exact inverses under the window."""
        p, like = ADAPTIVE_PATCH, self.turn
        rising = (math.pi * (torch.arange(p // 4).to(like) + 1.5) / (p + 2)).sin() ** 2
        rising = (rising.logit() - 0.5 + self.window).sigmoid()
        half = torch.cat([rising, 1 - rising.flip(1)], 1)
        window = torch.cat([half, half.flip(1)], 1)[:, None]
        cosines = torch.from_numpy(dct_matrix(p)).to(like)
        waves = _with_parity(cosines * (2 * window) ** 0.25 + self.turn / 6)[:, 1:]
        waves = waves - waves.sum(2, keepdim=True) * window / window.sum(2, keepdim=True)
        analysis = F.normalize(torch.cat([window, waves], 1), dim=2)
        change = _with_parity(self.synthesis_change / 8)
        change = torch.cat([change[:, :1], (change - change.mean(2, keepdim=True))[:, 1:]], 1)
        return analysis, torch.linalg.inv_ex(analysis)[0].mT * window + change

    def pools(self) -> Tensor:
        return (4 * self.pool).masked_fill(~self.varies, -math.inf).softmax(1)

    def white_profiles(self) -> Tensor:
        own = (4 * self.channel_noise).repeat_interleave(ADAPTIVE_PATCH**2, 1)
        scales = own.new_tensor([grid.scale for grid in self.grids])
        return (own + self.component_noise / 2).exp() / scales[:, None]

    @torch.no_grad()
    def measure_bands(self) -> None:
        """Bring the bands' shares up to date with the analysis, which changes slowly."""
        shares = [
            band_shares(torch.kron(rows, rows).unflatten(1, rows.shape), grid.scale)
            for rows, grid in zip(self.bases()[0], self.grids, strict=True)
        ]
        self.shares = torch.stack(shares).to(self.mix)

    def forward(
        self, noisy: Tensor, variance: Tensor, shape: NoiseShape | None = None, turn: bool = True
    ) -> Tensor:
        """Denoise crops (C, H, W, B). The bases get a gradient only if they may `turn`.

        `variance` is (B,), or (H/4, W/4, B) with one for each cell.
        """
        with torch.set_grad_enabled(turn and torch.is_grad_enabled()):
            analysis, synthesis = self.bases()
        pool, batch = self.pools(), noisy.shape[3]
        precision = (self.white_profiles() ** -2)[..., None].expand(-1, -1, batch)
        hidden_bias = self.hidden_bias[..., None].expand(-1, -1, -1, batch)
        head_bias = self.head_bias[..., None].expand(-1, -1, batch)
        gains = noisy.new_ones(()) if shape is None else shape.gains.T[:, None, None]
        if shape is not None:
            relative = torch.einsum("pjk,bck->pbcj", self.shares, shape.spectrum).flatten(2)
            precision = precision / relative.mT
            shift = noise_code(relative, pool) @ self.context
            hidden_bias = hidden_bias + shift.mT.reshape(hidden_bias.shape)

        x = rotated = torch.einsum("dc,chwb->dhwb", self.mix, noisy / gains)
        rules = precision, analysis, synthesis, pool, self.hidden, hidden_bias, self.head, head_bias
        for grid, refines, feedback, *rule in zip(
            self.grids, self.refines, self.feedback, *rules, strict=True
        ):
            if refines:
                x = torch.lerp(x, rotated, feedback)
            seen = x if grid.scale == 1 else _reduced(x, grid.scale)
            operands = Operands(seen, 1 / _patch_variance(variance, seen, grid), *rule)
            removed = removed_by_pass(operands, grid.offset)
            x = x - (removed if grid.scale == 1 else _enlarged(removed, grid.scale, x))
        return torch.einsum("dc,dhwb->chwb", self.mix, x) * gains

    @torch.no_grad()
    def passes(self) -> list[Pass]:
        """The fitted passes, as `AdaptivePatchPCA` takes them."""
        analysis, synthesis = (basis[..., : ADAPTIVE_PATCH // 2] for basis in self.bases())
        profile, bias = self.white_profiles()[:, None], self.hidden_bias[:, None]
        rules = (
            analysis,
            synthesis,
            profile,
            self.pools(),
            self.hidden,
            bias,
            self.head,
            self.head_bias,
        )
        return [
            Pass(
                grid,
                SeparableRule(self.mix[None], self.mix.T[None], *rule),
                feedback if refines else None,
                context if context.any() else None,
            )
            for grid, refines, feedback, context, *rule in zip(
                self.grids, self.refines, self.feedback, self.context, *rules, strict=True
            )
        ]


def _with_parity(rows: Tensor) -> Tensor:
    signs = 1 - 2 * (torch.arange(rows.shape[1], device=rows.device) % 2)
    return (rows + signs[:, None] * rows.flip(2)) / 2


def _along_both(down: Tensor, x: Tensor, across: Tensor) -> Tensor:
    """Multiply the two image axes of `x` (..., H, W, B) by a matrix each."""
    return (down @ (across @ x).flatten(-2)).unflatten(-1, (len(across), -1))


def _reduced(x: Tensor, scale: int) -> Tensor:
    down, across = (F.avg_pool1d(torch.eye(size).to(x), scale).T for size in x.shape[1:3])
    return _along_both(down, x, across)


def _enlarged(small: Tensor, scale: int, like: Tensor) -> Tensor:
    def interpolation(cells: int, size: int) -> Tensor:
        place = ((torch.arange(size).to(like) + 0.5) / scale - 0.5).clamp(0, cells - 1)
        return (1 - (place[:, None] - torch.arange(cells).to(like)).abs()).relu()

    down, across = (interpolation(small.shape[dim], like.shape[dim]) for dim in (1, 2))
    return _along_both(down, small, across)


def _patch_variance(variance: Tensor, seen: Tensor, grid: Grid) -> Tensor:
    """The mean of the cells' variance under each patch."""
    axes = [patch_axis(seen, dim, offset) for dim, offset in enumerate(grid.offset, 1)]
    if variance.ndim == 1:
        return variance.expand(axes[0][0].patches, axes[1][0].patches, -1)
    down, across = (
        F.one_hot(pixels.long() * grid.scale // CELL, cells)
        .to(seen)
        .unfold(0, ADAPTIVE_PATCH, SEPARABLE_STRIDE)
        .mean(2)
        for (_, pixels), cells in zip(axes, variance.shape, strict=False)
    )
    return _along_both(down, variance, across)
