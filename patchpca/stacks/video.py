"""The method for video. `windows.py`, which needs OpenCV, does the denoising."""

import math

import numpy as np
from torch import Tensor

from patchpca.arrays.method import Group, Reach
from patchpca.arrays.planes import Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import Tile
from patchpca.stacks import alignment, change, samples
from patchpca.stacks.linked import LinkedLayers

WINDOW = 8  # frames
LONGEST_SIDE = 32_766  # of a frame that OpenCV can warp


class Video(LinkedLayers):
    # A codec keeps noise in some blocks only, hides it from the estimate, and repeats it.
    caution = change.Caution(0.25, math.inf, 2)

    def samples(self, planes: Planes, estimates: bool) -> list[Planes]:
        return [samples.mosaics_of(planes), *([alignment.squares_of(planes)] if estimates else [])]

    def looks(self, group: Group, blocks: Tensor, layers: np.ndarray) -> tuple[Tensor, Tensor]:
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
        for frame in tile.split(np.arange(len(tile.layers))):
            window.add(frame)
        window.drain()
