"""The images that are timed: scikit-image's photos, with seeded noise."""

from functools import cache

import numpy as np
import torch
from skimage import data
from torch import Tensor

SIGMA = 25 / 255
Shape = tuple[int, int, int]  # images, height, width


@cache
def _photo(large: bool) -> Tensor:
    """The astronaut, of 512×512 pixels, or a mosaic of four photos."""
    photo = data.astronaut()
    if large:
        pairs = (photo, data.coffee()), (data.chelsea(), data.rocket())
        photo = np.vstack([np.hstack([one[:300, :448] for one in pair]) for pair in pairs])
    return torch.from_numpy(photo).permute(2, 0, 1) / 255


def clean(shape: Shape) -> Tensor:
    """The photo, repeated to fill the shape. Each image of a batch shows another part of it."""
    n, height, width = shape
    photo, start = _photo(max(height, width) > 512), torch.arange(n)[:, None, None]
    rows = (37 * start + torch.arange(height)[:, None]) % photo.shape[1]
    columns = (61 * start + torch.arange(width)) % photo.shape[2]
    return photo[:, rows, columns].transpose(0, 1).contiguous()


def with_noise(images: Tensor, device: str) -> Tensor:
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return noise.mul_(SIGMA).add_(images).to(device)


def noisy(shape: Shape, device: str) -> Tensor:
    return with_noise(clean(shape), device)


def as_uint8(images: Tensor) -> Tensor:
    """As a file holds them: clipped, and with each pixel's channels side by side."""
    rounded = (images * 255).round_().clamp_(0, 255)
    return rounded.to(torch.uint8, memory_format=torch.channels_last)


def as_array(images: Tensor) -> np.ndarray:
    """The first image as (H, W, C)."""
    return images[0].permute(1, 2, 0).contiguous().numpy()


def sigma_map(shape: Shape, device: str) -> Tensor:
    """A σ for each pixel that grows with brightness, as a camera's does."""
    return (SIGMA * (0.5 + clean(shape).mean(1, keepdim=True))).to(device)


def psnr(shape: Shape, result: Tensor | np.ndarray) -> float:
    if isinstance(result, np.ndarray):
        result = torch.from_numpy(result.copy()).permute(2, 0, 1)
    if not result.isfinite().all():
        raise ValueError("the result is not finite")
    result = result.cpu() / (255 if result.dtype == torch.uint8 else 1)
    return -10 * (result.clamp(0, 1) - clean(shape)).square().mean().log10().item()


def label(shape: Shape) -> str:
    return f"{shape[0]} of " * (shape[0] > 1) + f"{shape[2]}×{shape[1]}"
