"""The images that the benchmarks denoise: a mosaic of photos, repeated to fill any shape."""

from functools import cache
from typing import Any

import numpy as np
import skimage.data
import torch
from torch import Tensor

SIGMA = 25 / 255
Shape = tuple[int, int, int]  # images, height, width


@cache
def _mosaic() -> Tensor:
    photos = (
        skimage.data.astronaut(),
        skimage.data.coffee(),
        skimage.data.chelsea(),
        skimage.data.rocket(),
    )
    rows = [np.hstack([photo[:300, :448] for photo in pair]) for pair in (photos[:2], photos[2:])]
    return torch.from_numpy(np.vstack(rows)).permute(2, 0, 1) / 255


def clean(shape: Shape) -> Tensor:
    n, height, width = shape
    mosaic = _mosaic()
    rows, columns = torch.arange(height) % mosaic.shape[1], torch.arange(width) % mosaic.shape[2]
    return mosaic[:, rows[:, None], columns].expand(n, -1, -1, -1).contiguous()


def noisy(shape: Shape, device: str) -> Tensor:
    images = clean(shape)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return images.add_(noise, alpha=SIGMA).to(device)


def noisy_array(shape: Shape) -> np.ndarray:
    """The first noisy image as (H, W, 3)."""
    return noisy(shape, "cpu")[0].permute(1, 2, 0).contiguous().numpy()


def sigma_map(shape: Shape, device: str) -> Tensor:
    """A σ for each pixel that grows with brightness, as a camera's does."""
    return (SIGMA * (0.5 + clean(shape).mean(1, keepdim=True))).to(device)


def psnr(shape: Shape, result: Any) -> float:
    if isinstance(result, np.ndarray):
        result = torch.from_numpy(result.copy()).permute(2, 0, 1)
    result = result.cpu() / (255 if result.dtype == torch.uint8 else 1)
    return -10 * (result.clamp(0, 1) - clean(shape)).square().mean().log10().item()


def label(shape: Shape) -> str:
    return f"{shape[0]} of " * (shape[0] > 1) + f"{shape[2]}×{shape[1]}"
