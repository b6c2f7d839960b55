"""What a sample of blocks says about the layers: their noise, and which of them belong together.

Layers are read in fixed groups, so that an array, its chunks and a stream all get the same answer.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from patchpca.array_types import as_tensor
from patchpca.noise.bands import band_shares, white_spectrum
from patchpca.noise.blocks import largest_value
from patchpca.noise.description import CELL, PlaneNoise
from patchpca.noise.estimation import estimate
from patchpca.noise.sampling import BLOCK, MOST_BLOCKS, as_blocks, mosaic_of
from patchpca.stacks.stack import Stack

GROUP = 16  # layers
# How a layer stands to the one before.
LINK = np.dtype(
    [
        ("like_noise", bool),  # their noise is of about the same level
        ("related", bool),  # their pictures are
        ("like_shading", bool),  # and so are the broadest features, however faint
        ("repeated", np.float32),  # the share of their noise's variance that is the same in both
        ("sparse", bool),  # their constant areas are there by chance, as in sparse counts
    ]
)
_FEWEST_BLOCKS, _LAYER_BLOCKS = 16, 128
# Ratios of the energy of fine detail in flat parts. Layers within the first share one estimate,
# and neighbours beyond the second are not denoised together.
_SAME_NOISE, _OTHER_NOISE = 1.25, 1.8
# Neighbours whose noise seems to have less than this share in common count as independent.
_REPEATED = 0.65
# Neighbours are unrelated if they surely have less than this share of their detail in common.
_RELATED, STANDARD_ERRORS = 0.55, 3.5
_NO_ENERGY = -1e4  # as a logarithm
_RAGGED = 0.3  # the outline of a mask, over its area or that of the rest
_FEWEST_KNOWN, _FEWEST_LEVELS = 16, 4  # fine details in a block, and such blocks in a layer
_FAINT = 30  # the variance of the blocks' means, over that of their noise
_FARTHEST = 2  # a ratio of mean squared differences, between layers and within them


def mosaics_of(stack: Stack, most: int = _LAYER_BLOCKS) -> Stack:
    """The sampled blocks of each layer, in the same kind of array."""
    count = min(max(math.prod(stack.pixels.shape[2:]) // BLOCK**2, _FEWEST_BLOCKS), most)
    return Stack(*(None if one is None else mosaic_of(one, count) for one in stack[:2]))


def blocks_of(mosaics: Stack) -> Tensor:
    """(layers, count, c, 16, 16) on the CPU, with NaN in the holes."""
    pixels, alpha = (
        None
        if one is None
        else as_blocks(as_tensor(one).flatten(0, 1).cpu())
        .unflatten(1, (len(one), -1))
        .transpose(0, 1)
        for one in mosaics[:2]
    )
    assert pixels is not None
    largest = largest_value(pixels)
    if as_tensor(mosaics.pixels).is_floating_point() and not (
        -largest < pixels.amin() and pixels.amax() < largest
    ):
        pixels.masked_fill_(pixels.abs() >= largest, math.nan)
    return pixels if alpha is None else pixels.masked_fill_(alpha == 0, math.nan)


def without_mask(blocks: Tensor) -> tuple[Tensor, bool]:
    """With NaN wherever one value fills whole areas, as around a skull-stripped brain.

    Blocks that reach into such an area would seem to have less noise, and to repeat it.
    Also returns whether there are such areas by chance, which are left as they are.
    """
    first = blocks[:, :, 0]
    cells = first.unflatten(3, (-1, CELL)).unflatten(2, (-1, CELL))
    corners = cells[..., 0, :, 0]
    constant = (cells.diagonal(0, 3, 5) == corners[..., None]).all(4)
    if constant.any():  # the diagonals alone mostly settle it, in a quarter of the time
        constant = (cells == corners[..., None, :, None]).all(5).all(3)
    if not constant.any():
        return blocks, False
    masked = first == corners[constant].mode()[0]
    # Zero counts and clipped noise are scattered among the other pixels instead.
    outline, area = masked.diff().sum(), masked.sum()
    if outline > _RAGGED * area.minimum(masked.numel() - area):
        return blocks, True
    return blocks.masked_fill(masked[:, :, None], math.nan), False


def estimate_from(blocks: Tensor, size: tuple[int, ...]) -> PlaneNoise:
    """One estimate for layers of this `size`, from blocks that are spread over them all."""
    layers, count = blocks.shape[:2]
    turns = torch.arange(min(max(MOST_BLOCKS // count, 1), layers))[:, None]
    place = torch.arange(count)
    chosen = blocks[(place + turns * layers // len(turns)) % layers, place].flatten(0, 1)
    return estimate(chosen.transpose(0, 1).flatten(1, 2), size)


def noises_of(known: Tensor, with_mask: Tensor | None, size: tuple[int, ...]) -> np.ndarray:
    """A `PlaneNoise` for each layer of a group. It changes only where the layers' noise does.

    `known` are the blocks `without_mask`. If there was a mask, `with_mask` are those that hold it.
    """
    levels, noises, start = _log_levels(finest(known)).numpy(), np.empty(len(known), object), 0
    for stop in range(1, len(known) + 1):
        run = levels[start : stop + 1]
        if stop == len(known) or np.fmax.reduce(run) > np.fmin.reduce(run) + math.log(_SAME_NOISE):
            noise = estimate_from(known[start:stop], size)
            if not noise.sigma and with_mask is not None:  # the mask may have left no whole block
                noise = estimate_from(with_mask[start:stop], size)
            noises[start:stop], start = noise, stop
    return noises


def suited(given: np.ndarray, blocks: Tensor) -> np.ndarray:
    """A caller's noises, for a group with these blocks."""
    channels = blocks.shape[2]
    if channels == 1 or (blocks.diff(dim=2).abs() > 0).any():
        return given
    in_luma = {noise: _all_in_luma(noise, channels) for noise in set(given)}
    return np.array([in_luma[noise] for noise in given])


def _all_in_luma(noise: PlaneNoise, channels: int) -> PlaneNoise:
    """Grey that is stored as RGB has the same noise in each channel."""
    grey = noise.of_channel(0)
    own = white_spectrum(1).numpy() if grey.spectrum is None else grey.spectrum
    return replace(grey, spectrum=np.pad(channels * own, ((0, channels - 1), (0, 0))))


def finest(blocks: Tensor) -> Tensor:
    """The diagonal detail of each 2×2 square, which has the variance of white noise."""
    rows = blocks[..., ::2, :] - blocks[..., 1::2, :]
    return (rows[..., ::2] - rows[..., 1::2]).flatten(2) / 2


def _log_levels(detail: Tensor, usable: Tensor | None = None) -> Tensor:
    """The mean log energy of the flatter half of each layer's `usable` blocks.

    By default, those are the ones that vary. It is −∞ if none does, and NaN if too few are known.
    """
    scale = detail.abs().nan_to_num().amax(2)  # or squares of float64 may overflow
    usable = scale > 0 if usable is None else usable
    counts = torch.eq(detail, detail, out=torch.empty_like(detail)).sum(2)  # quicker than booleans
    logs = ((detail / scale[..., None]).square().nansum(2) / counts).log() + 2 * scale.log()
    enough = usable & (counts >= _FEWEST_KNOWN * detail.shape[2] // (BLOCK // 2) ** 2)
    logs = logs.nan_to_num(_NO_ENERGY, neginf=_NO_ENERGY).where(enough, math.nan)
    levels = logs.where(logs <= logs.nanmedian(1, keepdim=True)[0], math.nan).nanmean(1)
    levels[enough.sum(1) < min(_FEWEST_LEVELS, detail.shape[1])] = math.nan
    return levels.where(usable.any(1), -math.inf)


def links_of(blocks: Tensor, noises: np.ndarray, has_map: bool) -> np.ndarray:
    """A `LINK` for each layer. The first one's is all zeros."""
    detail = finest(blocks)
    levels = _log_levels(detail)
    noisy = torch.tensor([noise.sigma > 0 for noise in noises])
    links = np.zeros(len(blocks), LINK)
    differ = levels.diff().abs() > math.log(_OTHER_NOISE)
    links["like_noise"][1:] = ~differ & noisy[1:] & noisy[:-1]
    links["related"][1:] = are_related(blocks)
    links["like_shading"][1:] = _are_shaded_alike(blocks)
    if not has_map:
        varies = ((detail[1:].abs() + detail[:-1].abs()) > 0).any(2)  # which no hole does
        apart = _log_levels(detail.diff(dim=0) / math.sqrt(2), varies)
        logs = {noise: _log_finest(noise, blocks.shape[2]) for noise in set(noises)}
        expected = levels.new_tensor([logs[noise] for noise in noises])
        repeated = 1 - (apart - levels.minimum(expected)[1:]).exp()
        links["repeated"][1:] = repeated.where(repeated > _REPEATED, 0)
    return links


@cache
def _finest_shares() -> np.ndarray:
    return band_shares(torch.tensor([[[1.0, -1], [-1, 1]]]), 1)[0].numpy()


def finest_share(noise: PlaneNoise, channels: int) -> float:
    """The variance of the noise's `finest` detail, as a multiple of σ²."""
    share = 1 if noise.spectrum is None else (noise.spectrum @ _finest_shares()).mean()
    return share * (1 if noise.gains is None else np.square(noise.gains).sum() / channels)


def _log_finest(noise: PlaneNoise, channels: int) -> float:
    share = finest_share(noise, channels)
    return 2 * math.log(noise.sigma) + math.log(share) if noise.sigma and share else -math.inf


def edge_pairs(blocks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """(layers, n) twice: steps between squares, and the next steps along the same edges.

    The two have their picture in common and not their noise, so their products need no σ. There is
    a pair for squares of 2×2 pixels, and one for 8×8, which shows a smooth picture.
    """
    squares = blocks
    for side in (2, 4, 8):
        rows = squares[..., ::2, :] + squares[..., 1::2, :]
        squares = rows[..., ::2] + rows[..., 1::2]
        if side != 4:
            steps = torch.stack([squares, squares.mT], 2).diff().nan_to_num_(0, 0, 0)
            steps /= steps.abs().amax().clamp_min(torch.finfo(steps.dtype).tiny)
            yield steps[..., ::2, :].flatten(1), steps[..., 1::2, :].flatten(1)


def _quarters(blocks: Tensor) -> Tensor:
    """The means of each block's four squares."""
    return blocks.unflatten(3, (2, -1)).mean(4).unflatten(4, (2, -1)).mean(5)


def _are_near(blocks: Tensor) -> Tensor:
    """Whether neighbours differ about as little as places in one layer that lie 8 pixels apart.

    This tells smooth or very noisy pictures apart, whose edges are too faint for `edge_pairs`.
    """
    means = _quarters(blocks)
    steps = torch.stack([means.diff(dim=3), means.diff(dim=4).mT], 1).flatten(1)
    jumps, unit = means.diff(dim=0).flatten(1), steps.abs().nan_to_num().amax()
    within, between = ((one / unit).square().nanmean(1) for one in (steps, jumps))
    chance = math.exp(2 * STANDARD_ERRORS / math.sqrt(4 * blocks.shape[1]))
    return ~(between > _FARTHEST * chance * (within[1:] + within[:-1]) / 2)


def _are_shaded_alike(blocks: Tensor) -> Tensor:
    """False if the blocks' means surely differ by more than noise, and have little in common.

    This tells apart pictures that are too faint for `are_related`.
    """
    quarters = _quarters(blocks).double()
    quarters /= quarters.abs().nan_to_num().amax()
    means, noise = quarters.mean((3, 4)), finest(quarters).square().nanmean((1, 2)) / 4
    own = (means - means.nanmean(1, keepdim=True)).square().nanmean((1, 2)) - noise
    own, noise = own[1:] + own[:-1], noise[1:] + noise[:-1]
    apart = means.diff(dim=0).square().nanmean((1, 2)) - noise
    error = 3 * noise / math.sqrt(blocks.shape[1])  # generously, since the blocks may overlap
    differ = (apart > (1 - _RELATED) * own) & (apart > STANDARD_ERRORS * error)
    return ~(differ & (own < _FAINT * noise))


def are_related(blocks: Tensor) -> np.ndarray:
    related = _are_near(blocks)
    for first, second in edge_pairs(blocks):
        own, energy = (first * second).mean(1), first.square().mean(1)
        shared = (first[1:] * second[:-1] + first[:-1] * second[1:]).mean(1)
        own, error = own[1:] + own[:-1], (energy[1:] + energy[:-1]) / math.sqrt(first.shape[1])
        related &= (shared >= _RELATED * own) | (own - shared < STANDARD_ERRORS * error)
    return related.numpy()
