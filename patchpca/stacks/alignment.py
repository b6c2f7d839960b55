"""Squares of a video's frames, aligned by a shift that neither blurs them nor their noise."""

import math
from itertools import cycle, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.planes import Planes
from patchpca.noise.sampling import BLOCK, as_blocks
from patchpca.stacks.change import LAG
from patchpca.stacks.samples import blocks_of

_SIDE, _SQUARES_ALONG = 96, 3
_STEPS = 16  # to which a pixel of shift is divided
_RIM = BLOCK // 2  # of a square, which is left out since a shift wraps round
SHORTEST_SIDE = BLOCK + 2 * _RIM


def squares_of(frames: Planes) -> Planes:
    """A few squares of each frame, side by side in the same kind of array."""
    sizes = frames.extent[-2:]
    side, starts = min(_SIDE, min(sizes) // BLOCK * BLOCK), []
    for size in sizes:
        count = min(max(size // _SIDE, 1), _SQUARES_ALONG)
        starts.append([(2 * index + 1) * size // (2 * count) - side // 2 for index in range(count)])

    def joined(planes: Any) -> Any:
        parts = [planes[..., y : y + side, x : x + side] for y, x in product(*starts)]
        return torch.cat(parts, -1) if isinstance(planes, Tensor) else np.concatenate(parts, -1)

    return Planes(*frames[:2]).map(joined)


def chosen(squares: Planes, frames: np.ndarray) -> Tensor:
    """(looks, n, c, side, side): for each column of `frames`, another of the `squares_of` them."""
    side, width = squares.extent[-2:]
    each = [
        blocks_of(squares.at(np.s_[column.tolist(), ..., left : left + side]), side)
        for column, left in zip(frames.T, cycle(range(0, width, side)))
    ]
    return torch.cat(each, 1)


def inner_blocks(squares: Tensor) -> Tensor:
    return as_blocks(squares[..., _RIM:-_RIM, _RIM:-_RIM])


def aligned(squares: Tensor) -> Tensor:
    """(looks, n, c, side, side), each shifted to match the first look. NaN is what it lacks."""
    side = squares.shape[-1]
    places = torch.arange(side).float()
    depth = places.minimum(side - 1 - places)
    taper = (math.pi / _RIM * (depth + 0.5).clamp_max(_RIM / 2)).sin().square()
    means = squares.nanmean((3, 4), keepdim=True)
    detail = (squares - means).nan_to_num_()
    # In the data's own units, products of spectra could leave the range of float32.
    units = detail.abs().amax((0, 2, 3, 4), keepdim=True)
    units = units.where(units > 0, 1)
    spectra = torch.fft.rfft2(detail.div_(units).float() * taper.outer(taper))
    down, across = torch.fft.fftfreq(side).float(), torch.fft.rfftfreq(side).float()
    # Weighted towards fine detail, whose peak is narrow.
    cross = spectra[1:].sum(2) * (spectra[0].sum(1).conj() * down[:, None].hypot(across))
    peak = torch.fft.irfft2(cross).flatten(2).argmax(2, keepdim=True)
    whole = (torch.stack([peak // side, peak % side]) + side // 2) % side - side // 2
    nearby = whole + torch.linspace(-0.5, 0.5, _STEPS + 1).float()
    fits = _waves(nearby[0], down) @ cross @ _waves(nearby[1], across).mT
    best = fits.real.flatten(2).argmax(2, keepdim=True)
    shifts = nearby.gather(3, torch.stack([best // (_STEPS + 1), best % (_STEPS + 1)]))
    ramps = _waves(shifts[0], down).mT * _waves(shifts[1], across)
    moved = torch.fft.irfft2(spectra[1:] * ramps[:, :, None]) * units + means[1:]
    rows, cols = torch.where((places + shifts - side / 2).abs() > (side - _RIM) / 2, math.nan, 0)
    moved += (rows[..., None] + cols[..., None, :])[:, :, None] + 0 * squares[1:]
    # The far look of `looks_at` moves LAG times as much, and half a side would wrap round.
    moved[2:, LAG * shifts[:, :2, :, 0].abs().amin(1).amax(0) >= side / 2] = math.nan
    return torch.cat([squares[:1], moved])


def _waves(shifts: Tensor, frequencies: Tensor) -> Tensor:
    angles = 2 * math.pi * shifts[..., None] * frequencies
    return torch.complex(angles.cos(), angles.sin())
