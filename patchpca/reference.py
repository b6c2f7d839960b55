"""What is right: unfold, project, shrink, fold, in plain PyTorch and with no regard for cost."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.geometry import covering_axis, gather, source_indices
from patchpca.rules import DenseRule, FixedRule, Rule, SeparableRule
from patchpca.rules.separable import ENERGY_FLOOR, OWN_SHARE, SCORE_LIMIT, SMALLEST_NOISE


def _fixed(q: Tensor, sigma: Tensor, rule: FixedRule) -> tuple[Tensor, Tensor]:
    """D(q, σ) = μ + Σ λ/(λ+σ²) ⟨q − μ, u⟩ u, and equal weights."""
    mean, eigenvalues, basis = rule
    ordinary = (sigma != 0) & ~sigma.isinf()
    gain = eigenvalues / (eigenvalues + torch.where(ordinary, sigma, 1) ** 2)
    gain = torch.where(ordinary, gain, (sigma == 0).to(q.dtype))
    return mean + (gain * ((q - mean) @ basis)) @ basis.T, torch.ones_like(sigma)


def _dense(q: Tensor, sigma: Tensor, rule: DenseRule) -> tuple[Tensor, Tensor]:
    """The same with each patch's own λ, and a weight for each patch."""
    channels = q.unflatten(2, (len(rule.mix), -1))
    c = (rule.mix @ (channels - channels.mean(3, keepdim=True)) @ rule.basis).flatten(2)
    z = c / sigma.clamp_min(SMALLEST_NOISE) / rule.profile[:, None].clamp_min(SMALLEST_NOISE)
    energy = z.clamp(-SCORE_LIMIT, SCORE_LIMIT) ** 2
    f = torch.log(ENERGY_FLOOR + energy @ rule.pool)
    h = f + torch.relu(f @ rule.hidden + rule.hidden_bias)
    t = (h @ rule.head + rule.head_bias) * ~sigma.isinf()
    removed = 1 / (1 + t**2 + OWN_SHARE * energy)  # 1 − λ/(λ+σ²)
    residual = rule.mix.T @ (removed * c).unflatten(2, (len(rule.mix), -1)) @ rule.basis.T
    return q - residual.flatten(2), removed[..., :1]


def _separable(q: Tensor, sigma: Tensor, rule: SeparableRule) -> tuple[Tensor, Tensor]:
    """The same in a basis that holds the window, with equal weights."""
    signs = q.new_tensor([1, -1] * 4)[:, None]
    a, s = (torch.cat([half, signs * half.flip(1)], 1) for half in (rule.analysis, rule.synthesis))
    channels = q.unflatten(2, (-1, 64))
    pixels = (rule.mix[:, None] @ (channels - channels.mean(3, keepdim=True))).unflatten(3, (8, 8))
    c = F.pad((a @ pixels @ a.T).flatten(3)[..., 1:], (1, 0)).flatten(2)  # without the patch mean
    z = c / sigma.clamp_min(SMALLEST_NOISE) / rule.profile[:, None].clamp_min(SMALLEST_NOISE)
    energy = z.clamp(-SCORE_LIMIT, SCORE_LIMIT) ** 2
    h = torch.log(ENERGY_FLOOR + energy @ rule.pool)
    h = h + torch.relu(h @ rule.hidden[0] + rule.hidden_bias[:, :1])
    h = h + torch.relu(h @ rule.hidden[1] + rule.hidden_bias[:, 1:])
    t = (h @ rule.head + rule.head_bias) * ~sigma.isinf()
    removed = (c / (1 + t**2 + OWN_SHARE * energy)).view(pixels.shape)
    residual = rule.unmix[:, None] @ (s.T @ removed @ s).flatten(3)
    # Four patches cover each pixel, so the average of four times the residual is their sum.
    return q - 4 * residual.flatten(2), torch.ones_like(sigma)


# Each rule is stated again here, so that the reference shares no arithmetic with any backend.
_ON_PATCHES: dict[str, Callable] = {
    FixedRule.name: _fixed,
    DenseRule.name: _dense,
    SeparableRule.name: _separable,
}


def denoise(
    x: Tensor,
    sigma: Tensor,
    rule: Rule,
    stride: int = 1,
    border: str = "reflect",
    offset: tuple[int, int] = (0, 0),
) -> Tensor:
    """Denoise every patch of `x` (N, C, H, W) and average the overlaps.

    `sigma` broadcasts to (N, 1, H, W). Every tensor has the dtype of `x`.
    """
    height, width = x.shape[2:]
    p = rule.patch_size(x.shape[1])
    # The last "valid" patch may be off the grid: take every patch, and weigh the others with 0.
    step = 1 if border == "valid" else stride
    extend, on_grid, crop = [], [], []
    for dim, size in ((2, height), (3, width)):
        if border == "valid":
            lead, extent = 0, size
        else:
            axis = covering_axis(size, p, stride, offset[dim - 2])
            lead, extent = axis.lead, axis.extent(p, stride)
        extend.append(source_indices(x, dim, -lead, extent - lead, border))
        start = torch.arange(0, extent - p + 1, step, device=x.device)
        on_grid.append((start % stride == 0) | (start == extent - p))
        crop.append(slice(lead, lead + size))

    extended = gather(x, *extend)
    q = F.unfold(extended, p, stride=step).mT  # (N, patches, d)
    if sigma.shape[2:] == (1, 1):
        sigma = sigma.abs().view(-1, 1, 1).expand(*q.shape[:2], 1)
    else:
        sigmas = F.unfold(gather(sigma, *extend), p, stride=step).mT
        infinite = sigmas.isinf().any(2, keepdim=True)
        rms = torch.linalg.vector_norm(sigmas.masked_fill(infinite, 0), dim=2, keepdim=True) / p
        sigma = rms.masked_fill(infinite, torch.inf).expand(*q.shape[:2], 1)

    denoised, weight = _ON_PATCHES[rule.name](q, sigma, rule)
    weight = weight * (on_grid[0][:, None] & on_grid[1]).view(-1, 1)

    def fold(patches: Tensor) -> Tensor:
        return F.fold(patches.mT, extended.shape[2:], p, stride=step)[:, :, crop[0], crop[1]]

    return fold(denoised * weight) / fold(weight.expand(-1, -1, p * p))
