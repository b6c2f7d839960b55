"""The adaptive model in the form in which it is fitted."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchpca.models.cascade import Grid, Pass
from patchpca.models.conditioning import noise_code
from patchpca.noise.bands import BANDS, LAGS, NoiseShape, column_shares
from patchpca.noise.description import CELL
from patchpca.rules.separable import (
    ADAPTIVE_PATCH,
    FEATURES,
    HIDDEN_LAYERS,
    SEPARABLE_STRIDE,
    SeparableRule,
    patch_axis,
)
from patchpca.support.dct import dct_matrix
from patchpca.training.passes import shrunk


def coefficient_groups(channels: int) -> Tensor:
    """(m,): the group of each coefficient. A group shares a row of `pool` and a column of `head`.

    In colour, the lowest frequencies stand alone, more of them in luma, and the rest go in blocks
    of 2×2 that the two chroma channels share. That costs 0.02 dB. Grey pictures and volumes would
    lose 0.05 dB, so there each coefficient is a group.
    """
    if channels != 3:
        return torch.arange(channels * ADAPTIVE_PATCH**2)
    frequency = torch.arange(ADAPTIVE_PATCH)
    channel, down, across = torch.cartesian_prod(torch.arange(channels), frequency, frequency).T
    alone = torch.maximum(down, across) < torch.where(channel == 0, 4, 2)
    down, across = (torch.where(alone, it, it // 2 * 2) for it in (down, across))
    places = torch.stack([channel.clamp_max(1), down, across], 1)
    return places.unique(dim=0, return_inverse=True)[1]


class TrainableCascade(nn.Module):
    """Every parameter has a first axis of passes. The constant factors set how fast each learns."""

    mix: Tensor
    groups: Tensor
    sizes: Tensor  # of the groups, not counting a patch's mean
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

        groups = coefficient_groups(channels)
        members = F.one_hot(groups).float()
        averages = members / members.sum(0)

        def learnt(value: Tensor) -> nn.Parameter:
            return nn.Parameter(value.contiguous())

        self.register_buffer("mix", mix)
        self.register_buffer("groups", groups)
        self.register_buffer("sizes", members.T @ varies[:, None].float())
        self.window = learnt(torch.zeros(count, p // 4))
        self.turn = learnt(torch.zeros(count, p, p))
        self.synthesis_change = learnt(torch.zeros(count, p, p))
        self.pool = learnt((averages.T @ (-distance / spread).clamp_min(-8).exp()).log() / 4)
        shape = (count, HIDDEN_LAYERS, FEATURES, FEATURES)
        self.hidden = learnt(torch.randn(shape, generator=generator) / 14)
        self.hidden_bias = learnt(torch.zeros(shape[:3]))
        self.context = learnt(torch.zeros(count, FEATURES, HIDDEN_LAYERS * FEATURES))
        self.head = learnt((-distance / 4).softmax(2).mT @ averages / 2)
        self.head_bias = learnt(refines[:, None].expand(-1, m))
        self.channel_noise = learnt(-0.25 * refines[:, None].expand(-1, channels))
        self.component_noise = learnt(torch.zeros(count, m))
        self.feedback = learnt(torch.zeros(count))
        self.register_buffer("shares", torch.empty(0))
        self.measure_bands()

    @torch.no_grad()
    def start_from(self, shorter: "TrainableCascade") -> None:
        """Take its passes, and repeat the last but one to make up the number."""
        last = len(shorter.grids) - 1
        sources = [*(min(index, last - 1) for index in range(len(self.grids) - 1)), last]
        for own, other in zip(self.parameters(), shorter.parameters(), strict=True):
            own.copy_(other[sources])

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
        shares = (4 * self.pool + self.sizes.log()).softmax(1) / self.sizes.clamp_min(1)
        return shares.index_select(1, self.groups)

    def white_profiles(self) -> Tensor:
        own = (4 * self.channel_noise).repeat_interleave(ADAPTIVE_PATCH**2, 1)
        scales = own.new_tensor([grid.scale for grid in self.grids])
        return (own + self.component_noise / 2).exp() / scales[:, None]

    @torch.no_grad()
    def measure_bands(self) -> None:
        """Bring the bands' shares up to date with the analysis, which changes slowly."""
        columns = BANDS + LAGS**2
        shares = [
            column_shares(torch.kron(rows, rows).unflatten(1, rows.shape), grid.scale, columns)
            for rows, grid in zip(self.bases()[0], self.grids, strict=True)
        ]
        self.shares = torch.stack(shares).to(self.mix)

    def rules(self, turn: bool, spectrum: Tensor | None = None) -> list[SeparableRule]:
        """Each pass's rule, for white noise or for a `spectrum` (B, C, BANDS or more).

        The bases get a gradient only if they may `turn`.
        """
        with torch.set_grad_enabled(turn and torch.is_grad_enabled()):
            bases = [basis[..., : ADAPTIVE_PATCH // 2] for basis in self.bases()]
        pool, head = self.pools(), self.head.index_select(2, self.groups)
        profile, bias = self.white_profiles()[:, None], self.hidden_bias[:, None]
        if spectrum is not None:
            shares = self.shares[..., : spectrum.shape[2]].contiguous()
            relative = torch.einsum("pjk,bck->pbcj", shares, spectrum).flatten(2)
            profile = profile * relative.sqrt()
            bias = bias + (noise_code(relative, pool) @ self.context).unflatten(2, bias.shape[2:])
        fields = *bases, profile, pool, self.hidden, bias, head, self.head_bias
        colours = self.mix[None], self.mix.T[None]
        return [SeparableRule(*colours, *each) for each in zip(*fields, strict=True)]

    def forward(
        self, noisy: Tensor, variance: Tensor, shape: NoiseShape | None = None, turn: bool = True
    ) -> Tensor:
        """Denoise crops (C, H, W, B). `variance` is (B,), or (H/4, W/4, B) for each cell."""
        noisy, variance = noisy.movedim(-1, 0).contiguous(), variance.movedim(-1, 0)
        rules = self.rules(turn, None if shape is None else shape.spectrum)
        x = noisy = noisy if shape is None else noisy / shape.gains[..., None, None]
        for grid, refines, feedback, rule in zip(
            self.grids, self.refines, self.feedback, rules, strict=True
        ):
            if refines:
                x = torch.lerp(x, noisy, feedback)
            seen = x if grid.scale == 1 else _reduced(x, grid.scale)
            result = shrunk(seen, _patch_variance(variance, seen, grid).sqrt(), rule, grid.offset)
            x = result if grid.scale == 1 else x + _enlarged(result - seen, grid.scale, x)
        return (x if shape is None else x * shape.gains[..., None, None]).movedim(0, -1)

    @torch.no_grad()
    def passes(self) -> list[Pass]:
        """The fitted passes, as `AdaptivePatchPCA` takes them."""
        return [
            Pass(grid, rule, feedback if refines else None, context if context.any() else None)
            for grid, rule, refines, feedback, context in zip(
                self.grids,
                self.rules(False),
                self.refines,
                self.feedback,
                self.context,
                strict=True,
            )
        ]


def _with_parity(rows: Tensor) -> Tensor:
    signs = 1 - 2 * (torch.arange(rows.shape[1], device=rows.device) % 2)
    return (rows + signs[:, None] * rows.flip(2)) / 2


def _reduced(x: Tensor, scale: int) -> Tensor:
    down, across = (F.avg_pool1d(torch.eye(size).to(x), scale).T for size in x.shape[2:])
    return down @ (x @ across.T)


def _enlarged(small: Tensor, scale: int, like: Tensor) -> Tensor:
    def interpolation(cells: int, size: int) -> Tensor:
        place = ((torch.arange(size).to(like) + 0.5) / scale - 0.5).clamp(0, cells - 1)
        return (1 - (place[:, None] - torch.arange(cells).to(like)).abs()).relu()

    down, across = (interpolation(small.shape[dim], like.shape[dim]) for dim in (2, 3))
    return down @ small @ across.T


def _patch_variance(variance: Tensor, seen: Tensor, grid: Grid) -> Tensor:
    """The mean of the cells' variance under each patch."""
    if variance.ndim == 1:
        return variance[:, None, None]
    axes = [patch_axis(seen, dim, offset) for dim, offset in enumerate(grid.offset, 2)]
    down, across = (
        F.one_hot(pixels.long() * grid.scale // CELL, cells)
        .to(seen)
        .unfold(0, ADAPTIVE_PATCH, SEPARABLE_STRIDE)
        .mean(2)
        for (_, pixels), cells in zip(axes, variance.shape[1:], strict=True)
    )
    return down @ variance @ across.T
