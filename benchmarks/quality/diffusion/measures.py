"""How alike two batches of images from −1 to 1 are, image by image."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from skimage.metrics import structural_similarity
from torch import Tensor


def unit(images: Tensor) -> Tensor:
    return (images.clamp(-1, 1) + 1) / 2


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """scikit-image's default SSIM on RGB in [0, 1]."""
    pairs = zip(unit(first).numpy(), unit(second).numpy(), strict=True)
    return torch.tensor([structural_similarity(*p, data_range=1, channel_axis=0) for p in pairs])


def mse(first: Tensor, second: Tensor) -> Tensor:
    return (unit(first) - unit(second)).square().mean((1, 2, 3))


def correlation(first: Tensor, second: Tensor, pool: int = 4, per_channel: bool = False) -> Tensor:
    """Pearson's, over the means of pool×pool blocks.

    `per_channel` removes each channel's own mean, so that a matching tint counts for nothing.
    """
    axes = (2, 3) if per_channel else (1, 2, 3)
    pooled = (F.avg_pool2d(images, pool) for images in (first, second))
    return F.cosine_similarity(*((x - x.mean(axes, keepdim=True)).flatten(1) for x in pooled))


def contrast(images: Tensor) -> Tensor:
    return images.flatten(1).std(1)


def other_seeds(
    measure: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor, shifts: int = 8
) -> Tensor:
    """`measure` between each image and those of up to `shifts` other seeds."""
    steps = range(1, min(shifts + 1, len(first)))
    return torch.cat([measure(first, second.roll(step, 0)) for step in steps])
