"""The blocks of a plane that its noise is read from. Their places depend on its size alone."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from patchpca.support.array_types import Array, as_tensor
from patchpca.support.precision import as_signed, float64_device
from patchpca.support.torch_private import untraced

BLOCK = 16
MOST_BLOCKS = 512
_GOLDEN = (math.sqrt(5) - 1) / 2
_IN_NUMPY = (torch.uint8, torch.uint16, torch.int16, torch.int32, torch.float32, torch.float64)


@lru_cache(maxsize=64)
def sample_lines(height: int, width: int, most: int = MOST_BLOCKS) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns, in runs of `BLOCK`, whose crossings are the blocks."""
    most_down, most_across = (max(2 * size // BLOCK - 1, 1) for size in (height, width))
    down = max(round(math.sqrt(most * height / width)), 1)
    down = min(max(down, most // most_across), most_down, most)
    return _lines(height, down), _lines(width, min(most // down, most_across))


def _lines(size: int, count: int) -> np.ndarray:
    index = np.arange(count)
    # Uneven steps keep the blocks out of step with periodic patterns and with JPEG's grid.
    starts = (index + (0.5 + index * _GOLDEN) % 1) * (max(size - BLOCK, 0) + 1) / count
    lines = (starts.astype(int)[:, None] + np.arange(BLOCK)).ravel()
    # A side shorter than a block is mirrored, which is also how the denoiser sees it.
    return size - 1 - np.abs(lines % max(2 * size - 2, 1) - (size - 1))


def mosaic_of(planes: Array, most: int = MOST_BLOCKS) -> Array:
    """The sampled blocks of `planes` (..., H, W), side by side in the same kind of array."""
    rows, cols = sample_lines(*planes.shape[-2:], most)
    if isinstance(planes, Tensor) and _suits_numpy(planes):
        return torch.from_numpy(mosaic_of(np.from_dlpack(planes.detach()), most))
    if isinstance(planes, Tensor):
        both = torch.from_numpy(np.concatenate([rows, cols]))
        down, across = both.to(planes.device, non_blocking=planes.is_cuda).split(
            [len(rows), len(cols)]
        )
        return as_signed(planes)[..., down[:, None], across].view(planes.dtype)
    if isinstance(planes, np.ndarray) and min(planes.shape[-2:]) >= BLOCK:  # runs copy faster
        strips = np.concatenate([planes[..., top : top + BLOCK, :] for top in rows[::BLOCK]], -2)
        return np.concatenate([strips[..., left : left + BLOCK] for left in cols[::BLOCK]], -1)
    if len(rows) * planes.shape[-1] <= len(cols) * planes.shape[-2] * 4:
        return planes[..., rows, :][..., cols]
    return planes[..., cols][..., rows, :]


def as_blocks(mosaic: Array, side: int = BLOCK) -> Tensor:
    """Mosaics (..., c, H, W) as (..., count, c, side, side), in floats that hold their values."""
    cut = as_tensor(mosaic).unfold(-2, side, side).unfold(-2, side, side)
    return _as_floats(cut.movedim(-5, -3), copy=True)


def blocks_of(planes: Array) -> Tensor:
    """`as_blocks` of the `mosaic_of` planes. NumPy can copy them straight from the planes."""
    if isinstance(planes, Tensor) and _suits_numpy(planes):
        planes = np.from_dlpack(planes.detach())  # `numpy()` would bar the caller from resizing it
    if isinstance(planes, Tensor) or min(planes.shape[-2:]) < BLOCK:
        return as_blocks(mosaic_of(planes))
    tops, lefts = (lines[::BLOCK] for lines in sample_lines(*planes.shape[-2:]))
    *batch, channels = planes.shape[:-2]
    windows = sliding_window_view(planes, (channels, BLOCK, BLOCK), (-3, -2, -1))
    places = np.ix_(*map(np.arange, (*batch, 1)), tops, lefts)
    return _as_floats(as_tensor(windows[places]).squeeze(-6), copy=False)


def _suits_numpy(planes: Tensor) -> bool:
    return planes.is_cpu and planes.dtype in _IN_NUMPY and untraced(planes)


def _as_floats(pixels: Tensor, copy: bool) -> Tensor:
    exact = torch.float32 if pixels.itemsize < 4 or pixels.dtype == torch.float32 else torch.float64
    device = float64_device(pixels.device) if exact == torch.float64 else pixels.device
    blocks = pixels.to(device).to(exact, memory_format=torch.contiguous_format, copy=copy)
    return blocks.contiguous().flatten(-5, -4)
