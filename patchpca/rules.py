"""The two gain rules, as the data that the reference and every backend read."""

from math import isqrt
from typing import NamedTuple

from torch import Tensor

# The adaptive rule's sizes and constants. csrc/args.h repeats them for the native kernels.
ADAPTIVE_PATCH = 8
FEATURES = 32
ENERGY_FLOOR = 0.5
# A coefficient's own energy in its eigenvalue. It caps what is removed from it at 4σ.
OWN_SHARE = 1 / 64
# Limits that keep every intermediate finite in float32.
SMALLEST_NOISE = 1e-18
SCORE_LIMIT = 1e15


def wiener_gain(eigenvalues: Tensor, sigma: Tensor) -> Tensor:
    """λ/(λ+σ²), with 1 at σ = 0, 0 at σ = ∞ and finite gradients at both."""
    infinite = sigma.isinf()
    total = eigenvalues + sigma.masked_fill(infinite, 0).square()
    gain = eigenvalues / total.masked_fill(total == 0, 1)
    return gain.masked_fill(sigma == 0, 1).masked_fill(infinite, 0)


class FixedRule(NamedTuple):
    """The paper's gain λ/(λ+σ²), on m ≤ d components of a patch of d = C·p² numbers."""

    mean: Tensor  # (d,)
    eigenvalues: Tensor  # (m,)
    basis: Tensor  # (d, m)

    def patch_size(self, channels: int) -> int:
        return isqrt(self.mean.shape[0] // channels)


class AdaptiveRule(NamedTuple):
    """A gain λ/(λ+σ²) whose λ is estimated from the patch's own m = 64·C coefficients.

    With z = coefficient / (σ·profile): f = log(½ + z² pool), h = f + relu(f hidden + bias),
    t = h head + bias and λ/σ² = t² + z²/64. The first column of the basis is zero, so patch means
    pass unchanged; one minus the gain in that slot of channel 0 is the patch's averaging weight.
    """

    mix: Tensor  # (C, C), rows are the orthonormal colour axes
    basis: Tensor  # (64, 64), columns sum to zero
    profile: Tensor  # (N or 1, m), each component's noise relative to σ
    pool: Tensor  # (m, 32), non-negative
    hidden: Tensor  # (32, 32)
    hidden_bias: Tensor  # (32,)
    head: Tensor  # (32, m)
    head_bias: Tensor  # (m,)

    def patch_size(self, channels: int) -> int:
        return ADAPTIVE_PATCH


Rule = FixedRule | AdaptiveRule
