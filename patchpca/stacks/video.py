"""The method for video. `windows.py`, which needs OpenCV, does the denoising."""

import math

import numpy as np
from torch import Tensor

from patchpca.arrays.method import Group, Reach
from patchpca.arrays.planes import Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import Tile
from patchpca.stacks import alignment, change, links, samples
from patchpca.stacks.linked import SAME_NOISE, LinkedLayers

WINDOW = 8  # frames
LONGEST_SIDE = 32_766  # of a frame that OpenCV can warp
# Only a codec hides white noise from the estimate, and does so in some frames more than in others.
# Up to this multiple of a steady estimate, what else changes is detail that flickers.
_FLICKER = 4


class Video(LinkedLayers):
    # A codec keeps noise in some blocks only, hides it from the estimate, and repeats it.
    caution = change.Caution(0.25, math.inf, 4, 0.15)

    def samples(self, planes: Planes, estimates: bool) -> list[Planes]:
        aligns = estimates and min(planes.extent[-2:]) >= alignment.SHORTEST_SIDE
        return [samples.mosaics_of(planes), *([alignment.squares_of(planes)] if aligns else [])]

    def confirms(self, group: Group, compared: links.Layers, noises: np.ndarray) -> bool:
        """Whether the estimates are white and steady, and two aligned frames bear them out."""
        sigmas = [noise.sigma for noise in noises]
        is_steady = max(sigmas) < math.sqrt(SAME_NOISE) * min(sigmas)
        if len(group.samples) == 1 or not is_steady or any(one.traits() for one in set(noises)):
            return False
        squares, pair = group.samples[1], slice(len(noises) // 2 - 1, len(noises) // 2 + 1)
        each = samples.blocks_of(squares.at(pair), squares.extent[-2])
        blocks = alignment.inner_blocks(alignment.aligned(each[:, :, each.shape[2] // 2, None]))
        return links.Layers(blocks.flatten(1, 2)).show(noises[pair], _FLICKER)

    def looks(self, group: Group, blocks: Tensor, layers: np.ndarray) -> tuple[Tensor, Tensor]:
        if len(group.samples) == 1:  # the frames are too small to be aligned
            return super().looks(group, blocks, layers)
        squares = alignment.chosen(group.samples[1], layers)
        copies = change.are_copies(alignment.inner_blocks(squares))
        return alignment.inner_blocks(alignment.aligned(squares)), copies

    def analyse(self, group: Group) -> np.ndarray:
        layers = super().analyse(group)
        layers["masked"] = False  # black bars are the same in every frame, and cost nothing to copy
        return layers

    def reach(self, channels: int, settings: Settings) -> tuple[Reach, None]:
        return Reach(WINDOW, 1), None

    def largest_tile(self, shape: tuple[int, ...], settings: Settings) -> tuple[int, int]:
        return shape[-4], math.prod(shape[-2:])  # only a window of its frames is read at a time

    def denoise_tile(self, tile: Tile) -> None:
        from patchpca.stacks.windows import SlidingWindow

        window = SlidingWindow(tile.settings, tile.box[-3].start)
        window.add(tile)
        window.drain()
