"""The blocks of a plane that its noise is read from. Their places depend on its size alone."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from patchpca.support.array_types import Array, as_tensor, moved_together, tensor_view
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
        down, across = moved_together([torch.tensor(rows), torch.tensor(cols)], planes.device)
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
    """`as_blocks` of the `mosaic_of` planes. On the CPU, all threads copy them straight out."""
    own = tensor_view(planes)
    if own is None or not _suits_numpy(own) or min(own.shape[-2:]) < BLOCK:
        return as_blocks(mosaic_of(planes))
    tops, lefts = (lines[::BLOCK] for lines in sample_lines(*own.shape[-2:]))
    corners = np.ix_(*map(np.arange, (*own.shape[:-3], 1)), tops, lefts)
    starts = np.ravel(sum(map(np.multiply, corners, own.stride())))
    block = own.shape[-3], BLOCK, BLOCK
    at_every_value = own.as_strided((starts.max() + 1, *block), (1, *own.stride()[-3:]))
    blocks = at_every_value.index_select(0, torch.from_numpy(starts))
    return _as_floats(blocks.view(*own.shape[:-3], -1, 1, *block), copy=False)


def _suits_numpy(planes: Tensor) -> bool:
    return planes.is_cpu and planes.dtype in _IN_NUMPY and untraced(planes)


def _as_floats(pixels: Tensor, copy: bool) -> Tensor:
    exact = torch.float32 if pixels.itemsize < 4 or pixels.dtype == torch.float32 else torch.float64
    device = float64_device(pixels.device) if exact == torch.float64 else pixels.device
    blocks = pixels.to(device).to(exact, memory_format=torch.contiguous_format, copy=copy)
    return blocks.contiguous().flatten(-5, -4)
