"""The blocks of a plane that its noise is read from. Their places depend on its size alone."""

import math

import numpy as np
import torch
from torch import Tensor

from patchpca.array_types import Array, as_tensor

BLOCK = 8
_MOST_BLOCKS = 4096
_GOLDEN = (math.sqrt(5) - 1) / 2


def sample_lines(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns, each (count, block side), whose crossings are the blocks."""
    most_down, most_across = (max(size // 4 - 1, 1) for size in (height, width))
    down = min(max(round(math.sqrt(_MOST_BLOCKS * height / width)), 1), most_down, _MOST_BLOCKS)
    return _lines(height, down), _lines(width, min(_MOST_BLOCKS // down, most_across))


def _lines(size: int, count: int) -> np.ndarray:
    side = min(BLOCK, size)
    index = np.arange(count)
    # Uneven steps miss periodic patterns, and odd starts miss JPEG's grid, where noise hides.
    starts = ((index + index * _GOLDEN % 1) * (size - side + 1) / count).astype(int) | 1
    return np.minimum(starts, size - side)[:, None] + np.arange(side)


def sample_blocks(plane: Array) -> Tensor:
    """The blocks of `plane` (c, H, W), on the CPU, as (c, block rows, block columns, count)."""
    rows, cols = sample_lines(*plane.shape[1:])
    strips = [as_tensor(plane[:, row[0] : row[-1] + 1]) for row in rows]
    signed = _SIGNED.get(strips[0].dtype, strips[0].dtype)
    places = torch.from_numpy(cols.ravel()).to(strips[0].device)
    mosaic = torch.cat([strip.view(signed)[:, :, places] for strip in strips], 1)
    return as_blocks(mosaic.cpu().view(strips[0].dtype), rows, cols)


# torch cannot index its wider unsigned types on every device.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def as_blocks(mosaic: Tensor, rows: np.ndarray, cols: np.ndarray) -> Tensor:
    """Rearrange the crossings (c, rows.size, cols.size) into blocks of floats."""
    blocks = mosaic.reshape(len(mosaic), *rows.shape, *cols.shape).permute(0, 2, 4, 1, 3)
    exact = torch.float32 if mosaic.itemsize < 4 or mosaic.dtype == torch.float32 else torch.float64
    return torch.empty(blocks.shape, dtype=exact, device="cpu").copy_(blocks).flatten(3)
