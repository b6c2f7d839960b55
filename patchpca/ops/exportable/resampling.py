"""What `patchpca.resampling` does between the passes, for an image of any size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.ops.exportable.indices import positions, selected


def reduced(x: Tensor, scale: int) -> Tensor:
    # A side that is shorter than a block is filled up with zeros, which `filled` then discounts.
    height, width = x.shape[2:]
    means = F.avg_pool2d(F.pad(x, (0, scale - 1, 0, scale - 1)), scale)
    rows, cols = (positions(0, _at_least_one(size // scale), x) for size in (height, width))
    filled = (positions(0, scale, x)[:, None] < height) & (positions(0, scale, x) < width)
    return selected(means, rows, cols) / filled.to(x.dtype).mean()


def enlarged(small: Tensor, scale: int, height: int, width: int) -> Tensor:
    padded = F.pad(small, (0, 1, 0, 1), mode="replicate")
    large = F.interpolate(padded, scale_factor=scale, mode="bilinear")
    return selected(large, positions(0, height, small), positions(0, width, small))


def _at_least_one(size: Any) -> Any:
    return size.clamp_min(1) if isinstance(size, Tensor) else torch.sym_max(size, 1)
