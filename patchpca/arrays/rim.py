"""Evening out the noise that is left along an image's edges.

Mirroring shows a model each pixel near an edge twice, which doubles the noise that it leaves
there. Where the rim is flat, it is drawn towards the mean of a wider area inside the image.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# The share drawn in, by distance from the edge.
_SHARES = (0.8, 0.8, 0.75, 0.6, 0.45, 0.2)
# The wider area: this deep, and this far to either side.
_DEPTH, _ASIDE = 16, 8
# Flat means a mean square departure from that area below about this many σ².
_FLAT = 0.025
# Along an edge, the area and then the test for flatness each look aside.
RIM_REACH = 2 * _ASIDE


def calm_rim(result: Tensor, sigma: float | Tensor) -> None:
    """Smooth the rim of `result` (N, c, H, W) in place. `sigma` is above 0, and may be a map."""
    if min(result.shape[2:]) < 2 * len(_SHARES):
        return
    shares = result.new_tensor(_SHARES)[:, None]
    sides = [(result, sigma), (result.mT, sigma.mT if isinstance(sigma, Tensor) else sigma)]
    for (view, _), excess in zip(sides, [shares * _excess(*side) for side in sides], strict=True):
        top, bottom = excess.chunk(2)
        view[:, :, : len(shares)] -= top
        view[:, :, -len(shares) :] -= bottom.flip(2)


def _excess(result: Tensor, sigma: float | Tensor) -> Tensor:
    """How far the top and bottom rims depart from the wider area, where they are flat."""
    strips = _edges(result, _DEPTH)
    departure = strips[:, :, : len(_SHARES)] - _area_mean(strips)
    scores = departure / (_edges(sigma, 1) if isinstance(sigma, Tensor) else sigma)
    energy = _area_mean(scores.square_().flatten(1, 2)[:, None])
    return departure / (1 + (energy / _FLAT).square())


def _edges(x: Tensor, depth: int) -> Tensor:
    """The top and the bottom rows as one batch, outermost first."""
    return torch.cat([x[:, :, :depth], x[:, :, -depth:].flip(2)]).contiguous()


def _area_mean(strips: Tensor) -> Tensor:
    across = F.avg_pool2d(strips, (strips.shape[2], 1))
    return F.avg_pool2d(across, (1, 2 * _ASIDE + 1), 1, (0, _ASIDE), count_include_pad=False)
