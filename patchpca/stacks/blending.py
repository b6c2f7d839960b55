"""Weighted sums of warped frames: all that video does at full size, apart from the model."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.ops.dispatch import Step
from patchpca.ops.steps.blending import CELL, CHECK, KERNELS, Term
from patchpca.resampling import enlarged


def _blend(out: Tensor, matrix: np.ndarray, terms: Sequence[Term]) -> tuple[Tensor, Tensor]:
    """Set `out[k]` to the sum of `matrix[k, i]` times term i, which is warped and then weighted.

    All tensors are contiguous, and a term with no flow may be a part of `out` (N, c, H, W).
    Returns that, and (N, h, w): its mean square in each cell, of which the last may be partial.
    """
    total = torch.zeros_like(out)
    for (image, flow, weight), column in zip(terms, matrix.T, strict=True):
        if flow is not None:
            image = _warped(image, enlarged(*flow, *out.shape[2:])[0])
        if weight is not None:
            image = image * enlarged(*weight, *out.shape[2:])[0]
        (rows,) = column.nonzero()
        for row in rows:
            total[row].add_(image, alpha=column[row])
    out.copy_(total)
    return out, F.avg_pool2d(total.square_().mean(1), CELL, ceil_mode=True)


def _warped(image: Tensor, flow: Tensor) -> Tensor:
    """By cubic interpolation. The edge pixels go on beyond the edges."""
    rows, cols = (torch.arange(size, device=flow.device) for size in image.shape[1:])
    places = (2 * (flow[0] + cols) + 1) / len(cols), (2 * (flow[1] + rows[:, None]) + 1) / len(rows)
    grid = torch.stack(places, 2).sub_(1)
    return F.grid_sample(image[None], grid[None], "bicubic", "border", align_corners=False)[0]


blend = Step("blend", _blend, KERNELS, CHECK)
