"""Borders and crops as indices, for sizes that are known only when the graph runs."""

import torch
from torch import Tensor


def positions(start: int, count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device) + start


def inside(index: Tensor, size: int, border: str = "nearest") -> Tensor:
    """The pixel that each position shows under "reflect" or "circular", or else the nearest one."""
    length = index.new_zeros(1) + size
    if border == "circular":
        return index % length
    if border == "reflect":
        period = (2 * length - 2).clamp_min(1)
        index = index % period
        return torch.minimum(index, period - index)
    return torch.minimum(index.clamp_min(0), length - 1)


def selected(image: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    return image.index_select(2, rows).index_select(3, cols)
