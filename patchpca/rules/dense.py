"""The rule of model files of format 1. It has no kernels, and runs on plain torch."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.geometry import PatchGrid
from patchpca.rules.base import Rule
from patchpca.rules.separable import (
    ADAPTIVE_PATCH,
    ENERGY_FLOOR,
    FEATURES,
    GAIN_CONSTANTS,
    OWN_SHARE,
    SCORE_LIMIT,
    SMALLEST_NOISE,
)


@dataclass(frozen=True, eq=False)
class DenseRule(Rule):
    """A gain λ/(λ+σ²) whose λ is estimated from the patch's own m = 64·C coefficients.

    With z = coefficient / (σ·profile): f = log(½ + z² pool), h = f + relu(f hidden + bias),
    t = h head + bias and λ/σ² = t² + z²/64. The first column of the basis is zero, so patch means
    pass unchanged. That frees the first gain of channel 0, and one minus it is the patch's weight
    in the average.
    """

    mix: Tensor  # (C, C), rows are the orthonormal colour axes
    basis: Tensor  # (64, 64), columns sum to zero
    profile: Tensor  # (N or 1, m), each component's noise relative to σ
    pool: Tensor  # (m, 32), non-negative
    hidden: Tensor  # (32, 32)
    hidden_bias: Tensor  # (32,)
    head: Tensor  # (32, m)
    head_bias: Tensor  # (m,)

    name = "adaptive"  # as saved files and states record it
    per_image = ("profile",)
    constants: ClassVar = GAIN_CONSTANTS

    def patch_size(self, channels: int) -> int:
        return ADAPTIVE_PATCH

    @staticmethod
    def shapes(channels: int) -> list[tuple[int, ...]]:
        n, m, f = ADAPTIVE_PATCH**2, channels * ADAPTIVE_PATCH**2, FEATURES
        return [(channels, channels), (n, n), (m,), (m, f), (f, f), (f,), (f, m), (m,)]

    def denoise(self, extended: Tensor, sigma: Tensor, grid: PatchGrid) -> Tensor:
        q = grid.unfold(torch.einsum("dc,nchw->ndhw", self.mix, extended))
        # Taking a pixel out first keeps data far from zero accurate, and flat patches exactly flat.
        c = ((q - q[..., :1].detach()) @ (self.basis - self.basis.mean(0))).flatten(2)
        profile = self.profile[:, None].clamp_min(SMALLEST_NOISE)
        scale = 1 / sigma.clamp_min(SMALLEST_NOISE) / profile
        energy = F.hardtanh(c * scale, -SCORE_LIMIT, SCORE_LIMIT).square()
        f = torch.log(ENERGY_FLOOR + energy @ self.pool)
        h = f + F.linear(f, self.hidden.T, self.hidden_bias).relu()
        finite = ~sigma.isinf()
        t = (h * finite) @ self.head + self.head_bias * finite
        total = torch.addcmul(energy * OWN_SHARE + 1, t, t)
        weight = 1 / total[..., :1]
        removed = ((c / total * weight).view(q.shape) @ self.basis.T).flatten(2)
        residual = grid.average(removed, weight)
        return grid.cropped(extended) - torch.einsum("dc,ndhw->nchw", self.mix, residual)

    @classmethod
    def random(cls, channels: int, patch_size: int, generator: torch.Generator) -> Self:
        n, m, f = ADAPTIVE_PATCH**2, channels * ADAPTIVE_PATCH**2, FEATURES

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator)

        def orthonormal(matrix: Tensor) -> Tensor:
            return torch.linalg.qr(matrix.double())[0].float()

        # The other columns sum to zero because they are orthogonal to a constant first one.
        basis = F.pad(orthonormal(F.pad(normal(n, n)[:, 1:], (1, 0), value=1))[:, 1:], (1, 0))
        pool = normal(m, f) ** 4
        return cls(
            mix=orthonormal(normal(channels, channels)),
            basis=basis,
            profile=(0.3 * normal(1, m)).exp(),
            pool=pool / pool.sum(0),
            hidden=normal(f, f) / f**0.5,
            hidden_bias=0.5 * normal(f),
            head=0.5 * normal(f, m) / f**0.5,
            head_bias=0.5 * normal(m),
        )
