"""The adaptive rule: a lapped, separable basis and each patch's own eigenvalues."""

from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.geometry import Axis, PatchGrid, covering_axis, source_indices
from patchpca.rules.base import Rule

# csrc/args.h repeats these for the native kernels, and a test compares the two.
ADAPTIVE_PATCH = 8
SEPARABLE_STRIDE = 4
FEATURES = 32
HIDDEN_LAYERS = 2
ENERGY_FLOOR = 0.5
# A coefficient's own energy in its eigenvalue. It caps what is removed from it at 4σ.
OWN_SHARE = 1 / 64
# Limits that keep every intermediate finite in float32.
SMALLEST_NOISE = 1e-18
SCORE_LIMIT = 1e15
# As model files record them.
GAIN_CONSTANTS = {
    "adaptive_patch": ADAPTIVE_PATCH,
    "features": FEATURES,
    "energy_floor": ENERGY_FLOOR,
    "own_share": OWN_SHARE,
    "smallest_noise": SMALLEST_NOISE,
    "energy_limit": SCORE_LIMIT**2,
}
# Of a grid of 4×4 cells, those that are each patch's top left, top right, and so on.
_CORNERS = list(product((slice(None, -1), slice(1, None)), repeat=2))


def patch_axis(x: Tensor, dim: int, offset: int) -> tuple[Axis, Tensor]:
    """The patches along one axis of `x`, and the pixel that each extended position shows."""
    axis = covering_axis(x.shape[dim], ADAPTIVE_PATCH, SEPARABLE_STRIDE, offset)
    end = axis.extent(ADAPTIVE_PATCH, SEPARABLE_STRIDE) - axis.lead
    return axis, source_indices(x, dim, -axis.lead, end, "reflect")


def mirrored(half: Tensor) -> Tensor:
    """A basis (..., 8, 8) from its left half. Even rows are symmetric, odd ones antisymmetric."""
    signs = 1 - 2 * (torch.arange(ADAPTIVE_PATCH, device=half.device) % 2)
    return torch.cat([half, signs[:, None] * half.flip(-1)], -1)


@dataclass(frozen=True, eq=False)
class SeparableRule(Rule):
    """Subtracts from the image the part of each coefficient that is noise.

    A patch q has m = 64·C coefficients c = A (mix q) Aᵀ, where A is the mirrored `analysis`. With
    z = c / (σ·profile), the features start as h = log(½ + z² pool), and each hidden layer adds
    relu(h hidden + bias) to them. Then t = h head + bias, and the share of c that is noise is
    r = 1 / (1 + t² + z²/64). The image loses unmix Sᵀ (r c) S, where S is the mirrored `synthesis`.

    The window that blends overlapping patches is part of S, so overlaps are added, not averaged.
    Each channel's first coefficient is left alone, and every other row of A and of S sums to zero.
    So adding a constant to the image changes nothing else, and the image keeps its total.
    """

    mix: Tensor  # (N or 1, C, C), rows are the colour axes
    unmix: Tensor  # (N or 1, C, C), the way back from them
    analysis: Tensor  # (8, 4), rows 2, 4 and 6 sum to zero
    synthesis: Tensor  # (8, 4), the same
    profile: Tensor  # (N or 1, m), each component's noise relative to σ
    pool: Tensor  # (m, 32), non-negative
    hidden: Tensor  # (2, 32, 32)
    hidden_bias: Tensor  # (N or 1, 2, 32)
    head: Tensor  # (32, m)
    head_bias: Tensor  # (m,)

    name = "separable"
    per_image = ("mix", "unmix", "profile", "hidden_bias")
    only_stride = SEPARABLE_STRIDE
    constants: ClassVar = GAIN_CONSTANTS | {
        "separable_stride": SEPARABLE_STRIDE,
        "hidden_layers": HIDDEN_LAYERS,
    }

    def patch_size(self, channels: int) -> int:
        return ADAPTIVE_PATCH

    @staticmethod
    def shapes(channels: int) -> list[tuple[int, ...]]:
        p, m, f, depth = ADAPTIVE_PATCH, channels * ADAPTIVE_PATCH**2, FEATURES, HIDDEN_LAYERS
        colours, half = (channels, channels), (p, p // 2)
        return [colours, colours, half, half, (m,), (m, f), (depth, f, f), (depth, f), (f, m), (m,)]

    @property
    def basis(self) -> Tensor:
        """(64, 64): the analysis multiplied out, a component to a column. The first is zero."""
        return multiplied_out(self.analysis).T

    def groups(self) -> Tensor:
        """(m,): numbers from 0, equal for coefficients whose `pool` and `head` are tied."""
        return torch.cat([self.pool, self.head.T], 1).unique(dim=0, return_inverse=True)[1]

    def denoise(self, extended: Tensor, sigma: Tensor, grid: PatchGrid) -> Tensor:
        # Patches lie along the last axis, so that every step runs over long rows of numbers.
        cells = F.pixel_unshuffle(_each_pixel(self.mix, extended)[:, :, None], SEPARABLE_STRIDE)
        noise = self._noise(self._coefficients(cells), sigma.mT).unflatten(1, (cells.shape[1], -1))
        patches = _by_cell(multiplied_out(self.synthesis)).T @ noise
        quarters = patches.unflatten(3, (cells.shape[3] - 1, -1)).chunk(4, 2)
        # Only the inner cells have all four of their patches, and the crop lies among those.
        first, *others = (q[..., y, x] for q, (y, x) in zip(quarters, _CORNERS[::-1], strict=True))
        removed = F.pixel_shuffle(sum(others, first), SEPARABLE_STRIDE)[:, :, 0]
        top, left = (start - SEPARABLE_STRIDE for start in grid.crop[:2])
        inner = _each_pixel(self.unmix, removed)[..., top:, left:]
        return grid.cropped(extended) - inner[..., : grid.crop.height, : grid.crop.width]

    def _coefficients(self, cells: Tensor) -> Tensor:
        """(N, m, patches), from cells of 4×4 pixels as (N, C, 16, rows, columns)."""
        q = torch.cat([cells[..., y, x] for y, x in _CORNERS], 2)
        # Taking a pixel out first keeps data far from zero accurate, and flat patches exactly flat.
        q -= cells[:, :, :1, :-1, :-1].detach()
        basis = _by_cell(multiplied_out(self.analysis))
        return ((basis - basis.mean(1, keepdim=True)) @ q.flatten(3)).flatten(1, 2)

    def _noise(self, c: Tensor, sigma: Tensor) -> Tensor:
        profile = self.profile[..., None].clamp_min(SMALLEST_NOISE)
        z = c * (1 / sigma.clamp_min(SMALLEST_NOISE) / profile)
        energy = F.hardtanh_(z, -SCORE_LIMIT, SCORE_LIMIT).square()
        del z  # so that its memory, still in the cache, serves the next step
        h = torch.log(ENERGY_FLOOR + self.pool.T @ energy)
        for layer, matrix in enumerate(self.hidden):
            h = h + (matrix.T @ h + self.hidden_bias[:, layer, :, None]).relu()
        head = torch.cat([self.head, self.head_bias[None]])
        t = head.T @ (F.pad(h, (0, 0, 0, 1), value=1) * ~sigma.isinf())
        return c / torch.add(c.new_ones(()), energy, alpha=OWN_SHARE).addcmul_(t, t)

    @classmethod
    def random(cls, channels: int, patch_size: int, generator: torch.Generator) -> Self:
        p, m, f = ADAPTIVE_PATCH, channels * ADAPTIVE_PATCH**2, FEATURES

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator)

        def half_basis(length: float) -> Tensor:
            half = (normal(p, p // 2) * length * 512).round() / 1024  # so that the sums are exact
            half[2::2, 0] -= half[2::2].sum(1)
            return half

        def colours() -> Tensor:
            return torch.linalg.qr(normal(channels, channels))[0] * (0.2 * normal(channels)).exp()

        # Some coefficients are tied to the one on their left, above, or in the channel before.
        like = torch.arange(m)
        for step, every in (1, 7), (p, 11), (p * p, 13):
            like[step + 2 :: every] = like[2:-step:every].clone()
        pool = (normal(m, f) ** 4)[like]
        return cls(
            mix=colours()[None],
            unmix=colours()[None],
            analysis=half_basis(0.7),
            synthesis=half_basis(0.5),
            profile=(0.3 * normal(1, m)).exp(),
            pool=pool / pool.sum(0),
            hidden=normal(HIDDEN_LAYERS, f, f) / f**0.5,
            hidden_bias=0.5 * normal(1, HIDDEN_LAYERS, f),
            head=0.4 * normal(f, m)[:, like] / f**0.5,
            head_bias=0.5 * normal(m),
        )


def multiplied_out(half: Tensor) -> Tensor:
    """(64, 64), a component to a row. The first row is zero."""
    whole = mirrored(half)
    # This is torch.kron, which the TorchScript exporter to ONNX lacks.
    products = (whole[:, None, :, None] * whole[:, None]).reshape(ADAPTIVE_PATCH**2, -1)
    return F.pad(products[1:], (0, 0, 1, 0))


def _by_cell(basis: Tensor) -> Tensor:
    """Each row's pixels in the order of a patch's four cells."""
    return basis.reshape(-1, 2, SEPARABLE_STRIDE, 2, SEPARABLE_STRIDE).transpose(2, 3).flatten(1)


def _each_pixel(matrix: Tensor, image: Tensor) -> Tensor:
    return (matrix @ image.flatten(2)).unflatten(2, image.shape[2:])
