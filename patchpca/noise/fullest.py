"""Finding a small object on a constant or missing ground, which the sampled blocks pass by.

The choice of blocks depends only on what they hold, so it can be made in parts: the fullest blocks
of several mosaics side by side are those of all their planes.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca.noise.sampling import BLOCK, MOST_BLOCKS, as_blocks
from patchpca.ops.steps import Shape
from patchpca.support.array_types import Array

_ACROSS = 8  # blocks along each side of the mosaic
_STRIP = 2**22  # values that are searched at once
_FULL = 14  # of 16 runs of pixels. Beside the edge of the ground, noise passes for texture.
_PRIME = 2**31 - 1


def has_gaps(size: Shape) -> bool:
    """Whether the sampled blocks leave out part of a plane of this size."""
    return math.prod(size) > MOST_BLOCKS * BLOCK**2 and min(size) >= BLOCK


def fullest_blocks(planes: Array, alpha: Array | None = None) -> Tensor:
    """A mosaic of the blocks of `planes` (..., c, H, W) that vary the most, on a plain grid.

    Places that no block is full enough for are NaN.
    """
    *batch, channels, height, width = planes.shape
    step = BLOCK * max(_STRIP // (BLOCK * math.prod((*batch, channels, width))), 1)
    best = torch.full((*batch, _ACROSS**2, channels, BLOCK, BLOCK), math.nan, device="cpu")
    for top in range(0, height - BLOCK + 1, step):
        blocks = as_blocks(planes[..., top : top + step, :])
        if alpha is not None:
            blocks.masked_fill_(as_blocks(alpha[..., top : top + step, :]) == 0, math.nan)
        blocks = torch.cat([best.to(blocks), blocks], -4)
        ranks, chosen = (one[..., None, None, None] for one in fullness(blocks).topk(_ACROSS**2))
        best = blocks.take_along_dim(chosen, -4).masked_fill_(ranks < 0, math.nan)
    best = best.unflatten(-4, (_ACROSS, _ACROSS)).movedim(-3, -5).transpose(-3, -2)
    return best.flatten(-4, -3).flatten(-2)


def fullest_of_chunks(planes: Any, alpha: Any = None) -> Any:
    """The same for Dask arrays, lazily."""
    import dask.array as da

    def choose(*parts: np.ndarray, **_: Any) -> np.ndarray:
        return fullest_blocks(*parts).numpy()

    def on_grid(chunks: tuple[int, ...]) -> tuple[int, ...]:
        ends = np.unique(np.cumsum((0, *chunks)) // BLOCK * BLOCK)
        return tuple(np.diff(ends).tolist())

    chunks: Any = (*planes.chunks[:-3], -1, *map(on_grid, planes.chunks[-2:]))
    area = (..., *(slice(sum(own)) for own in chunks[-2:]))
    parts = [da.asarray(one)[area].rechunk(chunks) for one in (planes, alpha) if one is not None]
    side, meta = _ACROSS * BLOCK, choose(np.zeros((1, BLOCK, BLOCK), planes.dtype))[:0]
    sides = ((side,) * len(own) for own in chunks[-2:])
    each = da.map_blocks(choose, *parts, chunks=(*parts[0].chunks[:-2], *sides), meta=meta)
    options = {"axis": (-2, -1), "keepdims": True, "output_size": side, "meta": each._meta}
    return da.reduction(each, lambda one, **_: one, choose, dtype=meta.dtype, **options)


def fullness(blocks: Tensor) -> Tensor:
    """Negative if part of a block is flat. A hash of its pixels decides between equals."""
    rows = blocks[..., 2::4, :]
    runs = rows.unflatten(-1, (4, 4))
    varied = (runs.diff().abs() > 0).any(-1).any(-3).sum((-2, -1))
    bits = rows.flatten(-3).float().nan_to_num(0).view(torch.int32).long()
    hashed = (bits * torch.arange(1, 1 + bits.shape[-1], device=bits.device) ** 3).sum(-1)
    return (varied - _FULL) * _PRIME + hashed % _PRIME
