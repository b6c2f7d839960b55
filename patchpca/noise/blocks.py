"""What the estimator is told about each sampled block."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.noise.bands import BANDS, ring_weights
from patchpca.noise.description import CELL
from patchpca.noise.sampling import BLOCK
from patchpca.support.dct import dct_matrix
from patchpca.support.precision import LARGEST_VALUE

# Energies have a floor, as a share of the square of the block's range. That of a cell's fine
# detail is far lower, since faint noise has to be seen beside a value such as −9999.
FLOOR, CELL_FLOOR = 1e-11, 1e-36
# Which of a block's 16 cells are reported, from the flattest to the roughest.
CELL_RANKS = (1, 4, 8, 12, 15)
_RING_EDGES = (0, 5, 9, 14, 99)  # of the typical energies, in steps of the block's DCT
SPECTRAL, LOCAL, SHAPES = BANDS + len(_RING_EDGES) - 1, len(CELL_RANKS) + 1, 5


class Statistics(NamedTuple):
    """For N blocks of C channels. Energies are logarithms, and NaN marks what is not there."""

    # (N, C, SPECTRAL): along each colour axis, the mean energy in each band, and then the typical
    # energy in four rings. Noise has the two alike; patterns and edges fill few frequencies.
    spectral: Tensor
    # (N, C, LOCAL): in each channel, the fine energy of ranked cells, and the typical energy of
    # their slopes. Outliers and strokes leave some cells untouched, and noise leaves none.
    local: Tensor
    # (N, C): the fine energy of the middle cell or, if that one is constant, of the roughest.
    level: Tensor
    # (N, SHAPES): skew, kurtosis, and the shares of pixels that equal a neighbour, the block's
    # lowest value and its highest.
    shapes: Tensor
    # (N, C + 2): each channel's mean, then the lowest and the highest value.
    values: Tensor


class _Matrices(NamedTuple):
    colours: Tensor
    whole: Tensor  # the DCT of a block's side
    cellwise: Tensor  # that of each cell along it
    bands: Tensor  # from squared coefficients to bands, and to groups of 2×2
    rings: Tensor  # from groups to rings
    cells: Tensor  # from squared cellwise coefficients to each cell's fine and slope energy


@cache
def matrices_for(channels: int, device: torch.device) -> _Matrices:
    down, across = np.indices((BLOCK, BLOCK)).reshape(2, -1)
    radius = np.hypot(down, across)
    stripes = [(across == 0) & (down > 2), (down == 0) & (across > 2)]
    group = down // 2 * (BLOCK // 2) + across // 2
    groups = np.eye(group.max() + 1)[group]
    bands = np.column_stack([ring_weights(radius / (2 * BLOCK)), *stripes, groups])
    bands *= radius[:, None] > 0
    ring = np.digitize(radius @ groups / 4, _RING_EDGES) - 1
    per_side = BLOCK // CELL
    cell = np.eye(per_side**2)[down // CELL * per_side + across // CELL]
    order = (down % CELL + across % CELL)[:, None]
    cells = np.hstack([cell * (order > 1), cell * (order == 1)])
    means = (one / one.sum(0) for one in (bands, np.eye(ring.max() + 1)[ring], cells))
    cellwise = np.kron(np.eye(per_side), dct_matrix(CELL))
    matrices = dct_matrix(channels), dct_matrix(BLOCK), cellwise, *means
    with torch.inference_mode(False):
        return _Matrices(
            *(torch.from_numpy(one).float().contiguous().to(device) for one in matrices)
        )


def largest_value(blocks: Tensor) -> float:
    """Pixels beyond this are holes, as NaN is."""
    return LARGEST_VALUE if blocks.dtype == torch.float32 else 1e300


def statistics(blocks: Tensor) -> Statistics:
    """Of `blocks` (N, C, BLOCK, BLOCK). A block that is constant or has a hole gets only NaN."""
    matrices = matrices_for(blocks.shape[1], blocks.device)
    pixels = blocks.flatten(2)
    lows, highs = pixels.amin(2, keepdim=True), pixels.amax(2, keepdim=True)
    low, high, ranges = lows.amin(1, keepdim=True), highs.amax(1, keepdim=True), highs - lows
    widest = ranges.amax(1, keepdim=True)
    usable = (widest > 0) & (torch.maximum(high, -low) < largest_value(blocks))
    widest = widest.masked_fill(~usable, torch.nan)
    # Each channel runs from 0 to 1, so that no energy can leave the range of float32.
    unit = torch.where(ranges > 0, ranges, widest)
    own = (pixels - lows).div_(unit).float()
    means = own.mean(2, keepdim=True)
    axes = (matrices.colours * (ranges / widest).float().mT) @ own.sub_(means)
    cells = blocks.unflatten(3, (-1, CELL)).unflatten(2, (-1, CELL))
    cells = (cells - cells[..., :1, :, :1]).flatten(2).div_(unit).float()

    def energies(x: Tensor, side: Tensor, pooling: Tensor) -> Tensor:
        squares = ((x.view(-1, BLOCK, BLOCK) @ side.T).mT.contiguous() @ side.T).square_()
        # The two products leave the block transposed.
        pooling = pooling.unflatten(0, (BLOCK, BLOCK)).transpose(0, 1).flatten(0, 1)
        return squares.view(x.shape) @ pooling

    bands = energies(axes, matrices.whole, matrices.bands).add_(FLOOR).log_()
    spectral = torch.cat([bands[..., :BANDS], bands[..., BANDS:] @ matrices.rings], 2)
    fine, slopes = energies(cells, matrices.cellwise, matrices.cells).chunk(2, 2)
    ranked = (fine.sort(2)[0][..., CELL_RANKS] + CELL_FLOOR).log()
    local = torch.cat([ranked, (slopes + FLOOR).log().mean(2, keepdim=True)], 2)
    middle, roughest = ranked[..., len(CELL_RANKS) // 2], ranked[..., -1]
    level = torch.where(middle > np.log(2 * CELL_FLOOR), middle, roughest)

    own_unit = 2 * (ranges * usable).log().float()
    shapes = torch.stack(
        [
            *_skew_and_kurtosis(axes[:, 0].view(-1, BLOCK // CELL, CELL, BLOCK // CELL, CELL)),
            _share_equal(pixels[..., 1:], pixels[..., :-1]),
            _share_equal(pixels, low),
            _share_equal(pixels, high),
        ],
        1,
    )
    values = torch.cat([lows + means * ranges, low, high], 1) + 0 * widest
    level = (level + own_unit[..., 0]).nan_to_num(torch.nan, torch.nan, torch.nan)
    spectral = spectral + 2 * widest.log().float()
    return Statistics(spectral, local + own_unit, level, shapes, values[..., 0])


def _skew_and_kurtosis(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Of the pixels about the means of their cells, on scales that keep outliers in bounds."""
    residual = (cells - cells.sum(2, keepdim=True).sum(4, keepdim=True) / CELL**2).flatten(1)
    squares = residual.square()
    variance = squares.mean(1) + FLOOR
    skew = (squares * residual).mean(1) / variance**1.5
    return skew.asinh(), (squares.square().mean(1) / variance**2 / 3 + 0.1).log()


def _share_equal(a: Tensor, b: Tensor) -> Tensor:
    # Comparing into floats is several times quicker than counting booleans.
    return torch.eq(a, b, out=a.new_empty(a.shape)).mean((1, 2)).float()
