"""Simulated film: grain that is coarser than a pixel, scanned and graded."""

import torch
from torch import Tensor

from patchpca.training.filters import blurred, eight_bits, luma, sharpened, through_jpeg
from patchpca.training.random_source import RandomSource


def scan(rng: RandomSource, scene: Tensor) -> tuple[Tensor, Tensor]:
    """An 8-bit scan of `scene` (C, H, W), and the same scan with no grain and no JPEG."""
    radius = rng.log_uniform(0.5, 2)
    grain = blurred(rng.randn(*scene.shape), radius)
    if rng.happens(0.3):  # clumps
        grain += rng.uniform(0, 1) * blurred(rng.randn(*scene.shape), 2.5 * radius)
    # Scanners and their software often leave the grain with little colour.
    grain = torch.lerp(grain, luma(grain), 1 - rng.uniform(0, 1) ** 2)
    if rng.happens(0.6):
        grain = sharpened(grain, radius * rng.uniform(1, 2.5), rng.log_uniform(0.3, 4))
    growth = (scene + 0.05) / (scene.mean() + 0.05)
    grain *= rng.log_uniform(0.007, 0.055) / grain.std() * growth ** rng.uniform(-0.3, 0.7)
    contrast, shoulder = rng.uniform(0.8, 1.7), rng.uniform(0, 1)
    exposure = rng.uniform(-0.1, 0.2) + rng.uniform(0, 0.25) * rng.randn(len(scene), 1, 1)

    def graded(light: Tensor) -> Tensor:
        tone = ((light - scene.mean()) * contrast + 0.45 + exposure).clamp(0, 1)
        return torch.lerp(tone, tone * tone * (3 - 2 * tone), shoulder)

    noisy = graded(scene + grain) + rng.log_uniform(5e-4, 5e-3) * rng.randn(*scene.shape)
    if rng.happens(0.6):
        noisy = through_jpeg(noisy, round(100 - rng.log_uniform(0.4, 20)), rng.below(3))
    return eight_bits(noisy), graded(scene)
