"""What volumes and video share: layers in a row, each with its noise and a link to the one before.

They are read in fixed groups, so that an array, its chunks and a stream all get the same answer.
"""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.method import LAYER_FIELDS, Group, Method
from patchpca.noise.bands import total_variance, white_spectrum
from patchpca.noise.description import PlaneNoise
from patchpca.noise.estimation import estimate
from patchpca.noise.sampling import BLOCK, MOST_BLOCKS, sample_lines
from patchpca.stacks import change, links, samples

SAME_NOISE = 1.25  # a ratio of the energy of fine detail in flat parts
_FEWEST_PLACED, _SHORTEST_PLACED = 4, 128  # layers and pixels that fill the mosaic of a picture
_SAMPLE = 128  # blocks of one channel that are compared in each layer


class LinkedLayers(Method):
    fields = LAYER_FIELDS + links.LINK_FIELDS
    group_size = 16
    leaders = change.LAG
    caution: ClassVar[change.Caution]

    @np.errstate(all="ignore")  # NaN stands for what is unknown, and −∞ for no noise
    def analyse(self, group: Group) -> np.ndarray:
        """The first of the samples are `samples.mosaics_of` the layers."""
        blocks, lead = samples.blocks_of(group.samples[0]), group.leaders
        known, layers = samples.without_mask(blocks), np.zeros(len(blocks), self.fields)
        few = known[:, :: math.ceil(known.shape[1] * known.shape[2] / _SAMPLE)]
        compared, noises = links.Layers(few), group.given
        if noises is None:
            noises = self.estimates(group, known, blocks, compared.levels)
        elif blocks.shape[2] > 1 and not (blocks[lead:].diff(dim=2).abs() > 0).any():
            in_luma = {noise: _all_in_luma(noise, blocks.shape[2]) for noise in set(noises)}
            noises = np.array([in_luma[noise] for noise in noises])
        if not group.has_map and samples.fill_outliers(few, np.pad(noises, (lead, 0), "edge")):
            compared = links.Layers(few)
        if group.given is None and len(blocks) > 1 and min(group.size) >= BLOCK:
            in_full = _without_caution(noises)
            if self.confirms(group, compared, np.pad(in_full, (lead, 0), "edge")):
                noises = in_full
            else:
                looks = self.looks(group, few, change.looks_at(len(blocks)))
                # The blocks of a smaller layer overlap, so all of them would seem to change alike.
                is_small = min(group.size) < 2 * BLOCK
                caution = self.caution._replace(most=0) if is_small else self.caution
                noises = change.bounded(noises, compared.alike(), *looks, caution)
        layers["noise"], layers["masked"] = np.pad(noises, (lead, 0), "edge"), known is not blocks
        layers["grey"][lead:] = [noise.is_grey for noise in noises]
        found = compared.links(layers["noise"], group.has_map)
        layers[list(found.dtype.fields or ())][1:] = found
        return layers[lead:]

    def estimates(
        self, group: Group, known: Tensor, blocks: Tensor, levels: np.ndarray
    ) -> np.ndarray:
        """Layers share an estimate while their `levels` are alike. `known` lacks any mask."""
        noises, start = np.empty(len(known), object), group.leaders
        for stop in range(start + 1, len(known) + 1):
            run = levels[start : stop + 1]
            changes = np.fmax.reduce(run) > np.fmin.reduce(run) + math.log(SAME_NOISE)
            if changes or stop == len(known):
                noise = estimate_from(known[start:stop], group.size)
                if not noise.sigma and known is not blocks:  # the mask may leave no whole block
                    noise = estimate_from(blocks[start:stop], group.size)
                noises[start:stop], start = noise, stop
        return noises[group.leaders :]

    def confirms(self, group: Group, compared: links.Layers, noises: np.ndarray) -> bool:
        """Whether the estimates are plainly right, which saves measuring the change."""
        is_white = not any("correlated" in noise.traits() for noise in set(noises))
        return is_white and compared.show(noises)

    def looks(self, group: Group, blocks: Tensor, layers: np.ndarray) -> tuple[Tensor, Tensor]:
        """The aligned blocks (4, anchors, n, c, 16, 16) of these `layers`, and which are copies."""
        looks = blocks[layers.ravel().tolist()].unflatten(0, layers.shape)
        return looks, change.are_copies(looks)


def _without_caution(noises: np.ndarray) -> np.ndarray:
    """All of each σ. A picture's estimate holds some back, since nothing can confirm it."""
    in_full = {}
    for one in set(noises):
        if one.spectrum is not None:
            share = total_variance(torch.from_numpy(one.spectrum)).item()
            in_full[one] = replace(one, spectrum=one.spectrum / min(share, 1))
    return np.array([in_full.get(noise, noise) for noise in noises])


def estimate_from(blocks: Tensor, size: tuple[int, ...]) -> PlaneNoise:
    """One estimate for layers of this `size`, from blocks that are spread over them all."""
    layers, count = blocks.shape[:2]
    if layers >= _FEWEST_PLACED and min(size) >= _SHORTEST_PLACED:
        return estimate(_as_one_picture(blocks, size), size, layers)
    turns = torch.arange(min(max(MOST_BLOCKS // count, 1), layers))[:, None]
    place = torch.arange(count)
    chosen = blocks[(place + turns * layers // len(turns)) % layers, place].flatten(0, 1)
    return estimate(chosen.transpose(0, 1).flatten(1, 2), size, layers)


def _as_one_picture(blocks: Tensor, size: tuple[int, ...]) -> Tensor:
    """A picture's mosaic, from the nearest blocks, so that its noise may vary with position."""
    sampled = sample_lines(*size, samples.block_count((blocks.shape[2], *size)))
    grids = zip(sample_lines(*size), sampled, strict=True)
    rows, cols = (abs(own[::BLOCK, None] - has[::BLOCK]).argmin(1) for own, has in grids)
    turns = 2 * np.arange(len(rows))[:, None] + np.arange(len(cols))  # neighbours take other layers
    places = rows[:, None] * (len(sampled[1]) // BLOCK) + cols
    chosen = blocks[torch.from_numpy(turns % len(blocks)), torch.from_numpy(places)]
    return chosen.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)


def _all_in_luma(noise: PlaneNoise, channels: int) -> PlaneNoise:
    """Grey that is stored as RGB has the same noise in each channel."""
    grey = noise.of_channel(0)
    grey = replace(grey, spectrum=white_spectrum(1)) if grey.spectrum is None else grey
    return grey.mixed(channels * np.eye(channels, 1))
