"""The rim of the "valid" border at stride 1, where each pixel averages its own set of patches.

Within p − 1 pixels of an edge the filter depends on the distance to that edge. Each side is
therefore a 1-D filter along the edge and each corner a small dense map. They are built directly,
not subtracted from the full filter, which would lose up to p² in accuracy at the corners.

Each side and corner is mirrored to lie at the top left, so that one statement serves them all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.ops.taps import lag_matrix


def rim_pays(patches_per_matrix: int, shape: tuple[int, ...], patch_size: int) -> bool:
    """Whether the rim maps exist for this (N, C, H, W), and beat working patch by patch."""
    _, channels, height, width = shape
    build_cost = (channels + 2) * patch_size**2  # in patches
    return min(height, width) >= 2 * patch_size - 1 and patches_per_matrix >= build_cost


class Rim:
    """The maps of one σ, given W as (C, p, p, C, p, p) and μ − Wμ as (C, p, p)."""

    def __init__(self, matrix: Tensor, offsets: Tensor) -> None:
        p = offsets.shape[-1]
        self.width = p - 1
        # The pixel that lies so far from an edge is in so many patches across it.
        self.counts = torch.arange(1, p, device=matrix.device).to(matrix.dtype)[:, None]
        self.sides, self.corners = {}, {}
        lag = lag_matrix(p, matrix)
        for turned in (False, True):
            along = torch.einsum(
                "obaidc,kbd->aocik" if turned else "oabicd,kbd->aocik", matrix, lag
            )
            bias = offsets.mean(1 if turned else 2).T
            for far in (False, True):
                own = (along.flip(0, 2), bias.flip(0)) if far else (along, bias)
                self.sides[turned, far] = _summed(own[0]).flatten(0, 1), own[1][:-1].cumsum(0)
        for flips in ((), (1,), (2,), (1, 2)):
            mirrored = matrix.flip(*flips, *(axis + 3 for axis in flips)) if flips else matrix
            across = _summed(mirrored[:, :-1].permute(2, 0, 5, 1, 3, 4))  # (x, o, u, a, i, c)
            rows = across.permute(3, 1, 0, 5, 4, 2).flatten(1, 2)
            bias = offsets.flip(flips)[:, :-1, :-1].cumsum(1).cumsum(2)
            self.corners[flips] = _summed(rows).flatten(2).flatten(0, 1), bias

    def redo(self, out: Tensor, x: Tensor) -> None:
        """Overwrite the rim of `out`."""
        rim, channels = self.width, x.shape[1]
        for (turned, far), (taps, bias) in self.sides.items():
            image, result = (x.mT, out.mT) if turned else (x, out)
            band = image[:, :, -2 * rim :].flip(2) if far else image[:, :, : 2 * rim]
            windows = band.transpose(1, 2).contiguous().unfold(3, 2 * rim + 1, 1).transpose(3, 4)
            side = (taps.flatten(1) @ windows.flatten(1, 3)).unflatten(1, (rim, channels))
            side = (side + bias[..., None]).transpose(1, 2) / self.counts
            result[:, :, _end(rim, far), rim:-rim] = side.flip(2) if far else side
        for flips, (dense, bias) in self.corners.items():
            axes = [axis + 1 for axis in flips]
            square = x[:, :, _end(2 * rim, 1 in flips), _end(2 * rim, 2 in flips)].flip(axes)
            corner = (square.transpose(1, 2).flatten(1) @ dense.T).view(-1, rim, channels, rim)
            corner = (corner.transpose(1, 2) + bias) / (self.counts * self.counts.T)
            out[:, :, _end(rim, 1 in flips), _end(rim, 2 in flips)] = corner.flip(axes)


def _end(length: int, far: bool) -> slice:
    return slice(-length, None) if far else slice(length)


def _summed(weights: Tensor) -> Tensor:
    """From a patch's (p or p − 1, m, p, ...) to the rim's (p − 1, m, 2p − 2, ...).

    The first axis is the pixel that is written, and the third the one that is read. A pixel has
    the patch that starts at the edge, and those of the pixel before it, each moved on by one.
    """
    rim = weights.shape[2] - 1
    sums = F.pad(weights[:rim], (0, 0) * (weights.ndim - 3) + (0, rim - 1))
    for at in range(1, rim):
        sums[at, :, 1 : at + rim + 1] += sums[at - 1, :, : at + rim]
    return sums
