"""The deterministic sampler of Karras, Aittala, Aila and Laine (2022)."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from patchpca.diffusion.inputs import as_batch, refuse_adaptive
from patchpca.models.fixed import PatchPCA
from patchpca.ops import checks

DenoiserLike = Callable[[Tensor, Any], Tensor]

SIGMA_MIN, SIGMA_MAX, RHO = 0.002, 80.0, 7


def schedule(steps: int, sigma_min: float, sigma_max: float) -> list[float]:
    """`steps` noise levels, evenly spaced in σ^(1/ρ) from the top down, and then 0."""
    checks.whole_number("steps", steps, 1, 10**6)
    if not 0 < sigma_min < sigma_max < math.inf:
        raise ValueError(f"need 0 < sigma_min < sigma_max < ∞, not {sigma_min} and {sigma_max}")
    roots = torch.linspace(
        sigma_max ** (1 / RHO), sigma_min ** (1 / RHO), steps, dtype=torch.float64, device="cpu"
    )
    return [*(roots**RHO).tolist(), 0.0]


def grey_and_unit(denoiser: DenoiserLike) -> tuple[float, float]:
    """What 0 and a step of 1 become when EDM's range, −1 to 1, is mapped to the denoiser's."""
    low, high = getattr(denoiser, "value_range", None) or (-1, 1)
    return (low + high) / 2, (high - low) / 2


def sample(
    denoiser: DenoiserLike,
    noise: Tensor,
    steps: int = 18,
    *,
    sigma_min: float | None = None,
    sigma_max: float | None = None,
) -> Tensor:
    """Solve dx/dσ = (x − D(x, σ))/σ from σ_max to 0 by Heun's method, in 2·steps − 1 calls.

    Args:
        denoiser: any `denoiser(x, sigma)` that takes σ as a 0-d tensor.
        noise: unit noise, (N, C, H, W) or (C, H, W). Gradients are kept only if it requires them.
        sigma_min, sigma_max: by default 0.002 and 80, narrowed to the denoiser's attributes of
            those names, and scaled with a prior's `value_range`.

    Returns:
        Unclipped images with the noise's shape and dtype.
    """
    refuse_adaptive(denoiser)
    grey, unit = grey_and_unit(denoiser)
    if sigma_min is None:
        sigma_min = max(SIGMA_MIN * unit, float(getattr(denoiser, "sigma_min", 0)))
    if sigma_max is None:
        sigma_max = min(SIGMA_MAX * unit, float(getattr(denoiser, "sigma_max", math.inf)))
    sigmas = schedule(steps, sigma_min, sigma_max)

    def slope(x: Tensor, sigma: float) -> Tensor:
        level = sigma if isinstance(denoiser, PatchPCA) else x.new_full((), sigma)
        denoised = denoiser(x, level)
        if denoised.shape != x.shape:
            raise ValueError(f"the denoiser turned {tuple(x.shape)} into {tuple(denoised.shape)}")
        return (x - denoised).div_(sigma)

    x = as_batch("noise", noise) * sigmas[0] + grey
    with torch.set_grad_enabled(x.requires_grad):
        for sigma, following in pairwise(sigmas):
            first = slope(x, sigma)
            euler = x.add(first, alpha=following - sigma)
            if not following:
                break
            x = x.add(first + slope(euler, following), alpha=(following - sigma) / 2)
    return euler.to(noise.dtype).reshape(noise.shape)
