"""Telling fine texture from noise by whether it is still there a few frames later.

One picture may not show the difference. What is left between two aligned frames does: it holds all
of their noise, and more wherever the alignment fails, so it is an upper limit.
"""

import math
from dataclasses import replace
from functools import cache
from itertools import groupby, product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.dct import dct_matrix
from patchpca.noise.bands import band_shares, total_variance
from patchpca.noise.description import PlaneNoise
from patchpca.noise.sampling import BLOCK
from patchpca.stacks import samples
from patchpca.stacks.stack import Stack

# Frames this far apart are compared, since a codec copies noise from one frame to the next.
LAG = 4
_SIDE, _CROPS_ALONG, _PAIRS = 96, 3, 3
_COMPARED = 2 * BLOCK  # the side of a crop's middle, which leaves room for a shift
_STEPS = 16  # to which a pixel of shift is divided
# As multiples of the estimated variance: blocks with less detail than the first say nothing about
# it, and it stands unless most others change by less than the second.
_PLAIN, _SURELY_LESS = 0.5, 0.65
_MARGIN = 1.1  # for the blocks' being chosen by how little they change
_NOTHING = 1e-4  # a share of the estimated variance that is left by rounding alone


def crops_of(stack: Stack) -> Stack:
    """A few large squares of each frame, side by side in the same kind of array."""
    sizes = stack.pixels.shape[2:]
    side = min(_SIDE, min(sizes) // _COMPARED * _COMPARED)
    starts = []
    for size in sizes:
        count = min(max(size // _SIDE, 1), _CROPS_ALONG)
        starts.append([(2 * index + 1) * size // (2 * count) - side // 2 for index in range(count)])

    def joined(planes: Any) -> Any:
        parts = [planes[..., y : y + side, x : x + side] for y, x in product(*starts)]
        return torch.cat(parts, 3) if isinstance(planes, Tensor) else np.concatenate(parts, 3)

    return Stack(*(None if one is None else joined(one) for one in stack[:2]))


def capped(noises: np.ndarray, crops: Stack) -> np.ndarray:
    """The `noises` of the last frames of `crops`, less whatever persists."""
    if len(crops.pixels) < 2 or not crops.pixels.shape[2]:
        return noises
    found, start = [], len(crops.pixels) - len(noises)
    for noise, run in groupby(noises):
        stop = start + len(list(run))
        if stop - start > LAG:
            firsts = np.unique(np.linspace(start, stop - 1 - LAG, _PAIRS).astype(int))
            pairs = [(first, first + LAG) for first in firsts]
        else:
            other = start - LAG if start >= LAG else min(start + LAG, len(crops.pixels) - 1)
            pairs = [(start, 0 if other == start else other)]
        if 0 < noise.sigma < math.inf:
            noise = _capped(noise, [_squares(crops, frames) for frames in np.transpose(pairs)])
        found += [noise] * (stop - start)
        start = stop
    return np.array(found)


def _squares(crops: Stack, frames: np.ndarray) -> Tensor:
    """(count, c, side, side), with NaN in the holes."""
    blocks = samples.blocks_of(
        Stack(*(None if one is None else one[frames.tolist()] for one in crops))
    )
    along = crops.pixels.shape[2] // BLOCK
    grid = blocks.unflatten(1, (along, -1, along)).permute(0, 2, 4, 1, 5, 3, 6)
    return grid.reshape(-1, blocks.shape[2], along * BLOCK, along * BLOCK)


def _capped(noise: PlaneNoise, squares: list[Tensor]) -> PlaneNoise:
    """Only luma is compared, since texture is seldom taken for colour noise."""
    assert noise.spectrum is not None
    channels = squares[0].shape[1]
    gains = np.ones(channels) if noise.gains is None else noise.gains
    to_luma = squares[0].new_tensor(1 / (gains * noise.sigma * math.sqrt(channels)))
    first, second = (
        torch.tensordot(one - one.nanmean((2, 3), keepdim=True), to_luma, ([1], [0])).float()
        for one in squares
    )
    shares = _band_shares()
    expected = shares @ torch.from_numpy(noise.spectrum[0]).float()
    level = torch.ones(len(first) * 4, 1)
    if noise.curve is not None:
        brightness = _middle_blocks(squares[0].mean(1)).mean((1, 2))
        level[:, 0] = torch.from_numpy(np.interp(brightness, *noise.curve[:2]))
    aligned = _aligned(second, first)
    detail, other, change = (_energies(one) / level for one in (first, aligned, first - aligned))
    # Half of the difference is the first frame's noise, or more if that frame is the noisier one.
    change *= (detail.sum(1) / (detail + other).sum(1)).clamp_min(0.5)[:, None]

    # Where a frame is a mere copy of the other, a picture's own estimate is all that there is.
    is_copy = (_middle_blocks(first - second).diff().abs() < math.sqrt(_NOTHING)).all((1, 2))
    telling = detail.sum(1) > _PLAIN * expected.sum()
    ratios = (change.sum(1) / expected.sum()).masked_fill(is_copy, math.inf).nan_to_num(math.inf)
    persists = telling & (ratios < _SURELY_LESS)
    if 2 * persists.sum() <= telling.sum():
        return noise
    steadiest = persists & (ratios <= ratios[telling].median())
    kept = (_MARGIN * (change[steadiest].mean(0) @ shares) / (expected @ shares)).clamp_max(1)
    spectrum = noise.spectrum.copy()
    spectrum[0] *= kept.numpy()
    before, after = (total_variance(torch.from_numpy(one)) for one in (noise.spectrum, spectrum))
    if (left := (after / before).item()) < _NOTHING:
        return PlaneNoise(0.0)
    return replace(noise, sigma=noise.sigma * math.sqrt(left), spectrum=spectrum / left)


def _aligned(moving: Tensor, fixed: Tensor) -> Tensor:
    """Each square of `moving`, shifted to where it correlates best with that of `fixed`."""
    side = fixed.shape[-1]
    down, across = torch.fft.fftfreq(side), torch.fft.rfftfreq(side)
    window = torch.hann_window(side).sqrt()
    spectra = [torch.fft.rfft2(one.nan_to_num() * window.outer(window)) for one in (moving, fixed)]
    # Weighted towards fine detail, whose peak is narrow.
    cross = spectra[0] * spectra[1].conj() * down[:, None].hypot(across)
    peak = torch.fft.irfft2(cross).flatten(1).argmax(1)
    nearby = torch.arange(-_STEPS // 2, _STEPS // 2 + 1) / _STEPS
    rows, cols = (
        _waves(whole[:, None] + nearby, frequencies)
        for whole, frequencies in ((peak // side, down), (peak % side, across))
    )
    best, each = (rows @ cross @ cols.mT).real.flatten(1).argmax(1), torch.arange(len(peak))
    ramps = rows[each, best // len(nearby), :, None] * cols[each, None, best % len(nearby)]
    shifted = torch.fft.irfft2(torch.fft.rfft2(moving.nan_to_num()) * ramps)
    return shifted.masked_fill(moving.isnan(), math.nan)


def _waves(shifts: Tensor, frequencies: Tensor) -> Tensor:
    angles = 2 * math.pi * shifts[..., None] * frequencies
    return torch.complex(angles.cos(), angles.sin())


def _middle_blocks(squares: Tensor) -> Tensor:
    """(4 · count, BLOCK, BLOCK)."""
    middle = F.pad(squares, ((_COMPARED - squares.shape[-1]) // 2,) * 4)
    return middle.unfold(1, BLOCK, BLOCK).unfold(2, BLOCK, BLOCK).flatten(0, 2)


def _energies(squares: Tensor) -> Tensor:
    """Those of each middle block's cosine coefficients, other than its mean."""
    waves = torch.from_numpy(dct_matrix(BLOCK)).float()
    return (waves @ _middle_blocks(squares) @ waves.T).flatten(1)[:, 1:].square()


@cache
def _band_shares() -> Tensor:
    waves = torch.from_numpy(dct_matrix(BLOCK))
    return band_shares(torch.einsum("ay,bx->abyx", waves, waves).flatten(0, 1)[1:], 1)
