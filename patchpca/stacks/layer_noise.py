"""The noise of slices and frames, which share one estimate for as long as it stays the same."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from patchpca.noise.bands import band_shares, white_spectrum
from patchpca.noise.description import PlaneNoise
from patchpca.noise.estimation import estimate
from patchpca.noise.sampling import BLOCK, MOST_BLOCKS
from patchpca.stacks.samples import finest

_SAME_NOISE = 1.25  # a ratio of the energy of fine detail in flat parts
_NO_ENERGY = -1e4  # as a logarithm
_FEWEST_KNOWN, _FEWEST_LEVELS = 16, 4  # fine details in a block, and such blocks in a layer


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
    levels, noises, start = log_levels(finest(known)).numpy(), np.empty(len(known), object), 0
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
    grey = replace(grey, spectrum=white_spectrum(1)) if grey.spectrum is None else grey
    return grey.mixed(channels * np.eye(channels, 1))


def log_levels(detail: Tensor, usable: Tensor | None = None) -> Tensor:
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


@cache
def _finest_shares() -> np.ndarray:
    return band_shares(torch.tensor([[[1.0, -1], [-1, 1]]]), 1)[0].numpy()


def finest_share(noise: PlaneNoise, channels: int) -> float:
    """The variance of the noise's `finest` detail, as a multiple of σ²."""
    share = 1 if noise.spectrum is None else (noise.spectrum @ _finest_shares()).mean()
    return share * (1 if noise.gains is None else np.square(noise.gains).sum() / channels)
