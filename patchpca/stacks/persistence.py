"""Correcting a frame's noise estimate by what is still there a few frames later.

In one picture, fine texture can look like noise, and noise that a codec has blurred can look like
texture. Texture persists. What is left between two aligned frames is their noise, and more wherever
the alignment fails.
"""

import math
from dataclasses import replace
from functools import cache
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.arrays.planes import Planes
from patchpca.noise.bands import BANDS, RINGS, band_shares, total_variance
from patchpca.noise.description import PlaneNoise
from patchpca.noise.sampling import BLOCK
from patchpca.stacks import samples
from patchpca.support.dct import dct_matrix

# Frames this far apart are compared, since a codec copies noise from one frame to the next.
LAG = 4
_SIDE, _CROPS_ALONG, _PAIRS = 96, 3, 3
_STEPS = 16  # to which a pixel of shift is divided
# As multiples of the estimated variance: blocks with less detail than the first say nothing about
# it, and it stands unless they change by less than the second or by more than the third.
_PLAIN, _SURELY_LESS, _SURELY_MORE = 0.5, 0.65, 1.5
_FINE_RINGS = slice(len(RINGS) - 3, len(RINGS))
_COPIED = 0.45  # the share of a block's steps that are the same in both frames
_MARGIN = 1.1  # for the blocks' being chosen by how little they change
# Motion is followed in a block if less than this share of its detail changes, and it has to be
# followed in this share of the blocks.
_FOLLOWED, _MOSTLY = 0.5, 0.5
_SHIFTED = 0.35  # if a shift explains more of a block's change, the rest is misalignment too
# Noise is measured in this share of those blocks, the plainest. As many of the busiest show what
# share of their detail misalignment changes.
_MEASURED = 0.35
# A codec leaves noise about this share of its mean power in the finest ring. Motion has less there.
_FINEST = 0.7
_NOTHING = 1e-6  # a share of a variance that is left by rounding alone


class _Blocks(NamedTuple):
    """The energies of their cosine coefficients, (count, BLOCK² − 1), in luma."""

    detail: Tensor
    change: Tensor
    # (count,). A repeated frame, or a black ground, says nothing against a picture's own estimate.
    is_copy: Tensor
    surplus: Tensor  # (count,), the mean by which the other frame's energies exceed `detail`
    shifted: Tensor  # (count,), the share of the difference that the block's own shift explains


def crops_of(frames: Planes) -> Planes:
    """A few large squares of each frame, side by side in the same kind of array."""
    sizes = frames.extent[-2:]
    side = min(_SIDE, min(sizes) // (2 * BLOCK) * 2 * BLOCK)
    starts = []
    for size in sizes:
        count = min(max(size // _SIDE, 1), _CROPS_ALONG)
        starts.append([(2 * index + 1) * size // (2 * count) - side // 2 for index in range(count)])

    def joined(planes: Any) -> Any:
        parts = [planes[..., y : y + side, x : x + side] for y, x in product(*starts)]
        return torch.cat(parts, -1) if isinstance(planes, Tensor) else np.concatenate(parts, -1)

    return Planes(*frames[:2]).map(joined)


def corrected(noises: np.ndarray, crops: Planes) -> np.ndarray:
    """The `noises` of the last frames of `crops`, each run of which is checked once."""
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
        squares = (_squares(crops, frames) for frames in np.transpose(pairs))
        found += [_corrected(noise, *squares)] * (stop - start)
        start = stop
    return np.array(found)


def _squares(crops: Planes, frames: np.ndarray) -> Tensor:
    """(count, c, side, side), with NaN in the holes."""
    blocks = samples.blocks_of(crops.at(frames.tolist()))
    along = crops.pixels.shape[2] // BLOCK
    grid = blocks.unflatten(1, (along, -1, along)).permute(0, 2, 4, 1, 5, 3, 6)
    return grid.reshape(-1, blocks.shape[2], along * BLOCK, along * BLOCK)


def _corrected(noise: PlaneNoise, first: Tensor, second: Tensor) -> PlaneNoise:
    """Only luma is compared, since colour noise is seldom mistaken."""
    unit = (first - first.nanmean((2, 3), keepdim=True)).abs().nanmean().item()
    if not 0 < unit < math.inf:
        return noise
    spectrum = np.zeros((first.shape[1], BANDS))
    if noise.spectrum is not None:
        spectrum = noise.spectrum * (noise.sigma / unit) ** 2
    blocks, luma = _compared(first, second, noise, unit), torch.from_numpy(spectrum[0]).float()
    if (found := _lowered(luma, blocks)) is None and (found := _raised(luma, blocks)) is None:
        return noise
    spectrum[0] = found.numpy()
    if (variance := total_variance(torch.from_numpy(spectrum)).item()) < _NOTHING:
        return PlaneNoise(0.0)
    return replace(noise, sigma=unit * math.sqrt(variance), spectrum=spectrum / variance)


def _compared(first: Tensor, second: Tensor, noise: PlaneNoise, unit: float) -> _Blocks:
    """In units in which the noise is the same at every brightness."""
    channels = first.shape[1]
    gains = np.ones(channels) if noise.gains is None else noise.gains
    to_luma = first.new_tensor(1 / (gains * unit * math.sqrt(channels)))
    brightness = _middle_blocks(first.mean(1)).mean((1, 2))
    level = torch.ones(len(brightness), 1, dtype=torch.float32)
    if noise.curve is not None:
        level[:, 0] = torch.from_numpy(np.interp(brightness, *noise.curve[:2]))
    first, second = (
        torch.tensordot(one - one.nanmean((2, 3), keepdim=True), to_luma, ([1], [0])).float()
        for one in (first, second)
    )
    aligned = _aligned(second, first)
    blocks = _middle_blocks(first), _middle_blocks(aligned), _unexplained(first, aligned)
    detail, other, change = (_energies(one) / level for one in blocks)
    # Half of the difference is the first frame's noise, or more if that frame is the noisier one.
    change *= (detail.sum(1) / (detail + other).sum(1)).clamp_min(0.5)[:, None]
    is_copy = (_middle_blocks(first - second).diff() ** 2 < _NOTHING).float().mean((1, 2)) > _COPIED
    shifted = 1 - blocks[2].var((1, 2)) / _middle_blocks(first - aligned).var((1, 2))
    return _Blocks(detail, change, is_copy, (other - detail).mean(1), shifted)


def _lowered(spectrum: Tensor, blocks: _Blocks) -> Tensor | None:
    """None unless most blocks have fine detail that could pass for this noise, and it persists.

    Broad detail says nothing: bright spots persist too, and their noise is real.
    """
    expected, fine = _band_shares() @ spectrum, _band_shares()[:, _FINE_RINGS].sum(1)
    detail, most = blocks.detail @ fine, expected @ fine
    telling = detail > _PLAIN * most
    ratios = (blocks.change @ fine / detail.minimum(most)).masked_fill(blocks.is_copy, math.inf)
    ratios = ratios.nan_to_num(math.inf)
    persists = telling & (ratios < _SURELY_LESS)
    if 2 * persists.sum() <= telling.sum():
        return None
    change = blocks.change[persists & (ratios <= ratios[telling].median())].mean(0)
    kept = _MARGIN * (change @ _band_shares()) / (expected @ _band_shares())
    return spectrum * kept.clamp_max(1)


def _raised(spectrum: Tensor, blocks: _Blocks) -> Tensor | None:
    """None unless even the plainer blocks whose motion is followed change much more than that.

    Water or smoke changes too, but is not followed.
    """
    detail, change = blocks.detail.mean(1), blocks.change.mean(1)
    followed = (change < _FOLLOWED * detail) & ~(blocks.shifted > _SHIFTED)
    if followed.sum() <= _MOSTLY * (detail > 0).sum():
        return None
    plainer = followed & (detail <= detail[followed].quantile(_MEASURED))
    busier = followed & (detail >= detail[followed].quantile(1 - _MEASURED))
    misaligned = (change / detail)[busier].median()
    rings = _band_shares()[:, : len(RINGS)]
    shape = (blocks.change / change[:, None])[plainer].nanmean(0) @ rings / rings.sum(0)
    variance = (change - misaligned * detail)[plainer].median().minimum(change[busier].median())
    if blocks.surplus.nanmedian() > variance:  # most of the change is the other frame's noise
        return None
    variance *= (shape[-1] / _FINEST).clamp_max(1) ** 2
    if not variance > _SURELY_MORE * (_band_shares() @ spectrum).mean():
        return None
    return spectrum.maximum(F.pad(variance * shape, (0, BANDS - len(RINGS))))


def _aligned(moving: Tensor, fixed: Tensor) -> Tensor:
    """Each square of `moving`, shifted to where it correlates best with that of `fixed`."""
    side = fixed.shape[-1]
    down, across = torch.fft.fftfreq(side).float(), torch.fft.rfftfreq(side).float()
    window = torch.hann_window(side).float().sqrt()
    spectra = [torch.fft.rfft2(one.nan_to_num() * window.outer(window)) for one in (moving, fixed)]
    # Weighted towards fine detail, whose peak is narrow.
    cross = spectra[0] * spectra[1].conj() * down[:, None].hypot(across)
    peak = torch.fft.irfft2(cross).flatten(1).argmax(1)
    nearby = torch.arange(-_STEPS // 2, _STEPS // 2 + 1).float() / _STEPS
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
    """Those of each square's middle half, which leaves room for a shift."""
    middle = F.pad(squares, (-squares.shape[-1] // 4,) * 4)
    return middle.unfold(1, BLOCK, BLOCK).unfold(2, BLOCK, BLOCK).flatten(0, 2)


def _unexplained(first: Tensor, second: Tensor) -> Tensor:
    """The middle blocks of their difference, less what a slight shift of each block accounts for.

    One shift cannot align a whole square that turns or zooms.
    """
    change = _middle_blocks(first - second).flatten(1)[..., None]
    gradients = torch.gradient(first + second, dim=(1, 2))
    slopes = torch.stack([_middle_blocks(one).flatten(1) for one in gradients], 1)
    slopes -= slopes.mean(2, keepdim=True)  # or a change of brightness would pass for a shift
    normal = slopes @ slopes.mT
    normal.diagonal(0, 1, 2).mul_(1.001).add_(_NOTHING)  # a straight edge shows only one direction
    shifts = torch.linalg.solve_ex(normal, slopes @ change)[0]
    return (change - slopes.mT @ shifts).view(-1, BLOCK, BLOCK)


def _energies(blocks: Tensor) -> Tensor:
    """Those of each block's cosine coefficients, other than its mean."""
    waves = torch.from_numpy(dct_matrix(BLOCK)).float()
    return (waves @ blocks @ waves.T).flatten(1)[:, 1:].square()


@cache
def _band_shares() -> Tensor:
    waves = torch.from_numpy(dct_matrix(BLOCK))
    return band_shares(torch.einsum("ay,bx->abyx", waves, waves).flatten(0, 1)[1:], 1)
