"""The paper's rule: one Gaussian prior for every patch."""

from dataclasses import dataclass
from math import isqrt
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.geometry import BORDERS, PatchGrid
from patchpca.rules.base import Rule


def wiener_gain(eigenvalues: Tensor, sigma: Tensor) -> Tensor:
    """λ/(λ+σ²), with 1 at σ = 0, 0 at σ = ∞ and finite gradients at both."""
    infinite = sigma.isinf()
    total = eigenvalues + sigma.masked_fill(infinite, 0).square()
    gain = eigenvalues / total.masked_fill(total == 0, 1)
    return gain.masked_fill(sigma == 0, 1).masked_fill(infinite, 0)


@dataclass(frozen=True, eq=False)
class FixedRule(Rule):
    """The paper's gain λ/(λ+σ²), on m ≤ d components of a patch of d = C·p² numbers."""

    mean: Tensor  # (d,)
    eigenvalues: Tensor  # (m,)
    basis: Tensor  # (d, m)

    name = "fixed"
    borders = BORDERS

    def patch_size(self, channels: int) -> int:
        return isqrt(self.mean.shape[0] // channels)

    def shapes(self, channels: int) -> list[tuple[int, ...]]:
        d, m = channels * max(self.patch_size(channels), 1) ** 2, self.eigenvalues.numel()
        return [(d,), (m,), (d, m)]

    def kernel_sizes(self) -> list[int]:
        return [len(self.eigenvalues)]

    def denoise(self, extended: Tensor, sigma: Tensor, grid: PatchGrid) -> Tensor:
        coefficients = (grid.unfold(extended).flatten(2) - self.mean) @ self.basis
        shrunk = coefficients * wiener_gain(self.eigenvalues, sigma)
        weight = torch.ones_like(sigma).expand(*shrunk.shape[:2], 1)
        return grid.average(F.linear(shrunk, self.basis, self.mean), weight)

    @classmethod
    def random(cls, channels: int, patch_size: int, generator: torch.Generator) -> Self:
        d = channels * patch_size**2
        mean, eigenvalues = torch.rand(2, d, generator=generator)
        return cls(mean, eigenvalues**6, torch.randn(d, d, generator=generator) / d**0.5)
