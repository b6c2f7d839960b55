"""Sums over cells of 4×4 pixels, and over the cells around each."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.description import CELL


def around(cells: Tensor, reach: int, merge: Callable = torch.sum, beyond: float = 0) -> Tensor:
    """Merges each cell with all that lie within `reach` cells of it."""
    rows = merge(F.pad(cells, (reach,) * 4, value=beyond).unfold(-2, 2 * reach + 1, 1), -1)
    return merge(rows.unfold(-1, 2 * reach + 1, 1), -1)


def sums_around(pixels: Tensor, reach: int) -> Tensor:
    """For each cell, the sum of the `pixels` in the cells within `reach` of it."""
    whole = F.pad(pixels, (0, -pixels.shape[-1] % CELL, 0, -pixels.shape[-2] % CELL))
    return around(whole.unflatten(-2, (-1, CELL)).sum(-2).unflatten(-1, (-1, CELL)).sum(-1), reach)
