"""How the passes of the volume model cut a volume into slabs."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchpca.geometry import covering_axis
from patchpca.models.cascade import Grid
from patchpca.models.storage import SHIPPED
from patchpca.rules.separable import ADAPTIVE_PATCH, SEPARABLE_STRIDE

SLAB = 4  # layers, which are the channels of one `shrink`
VOLUME_MODEL = SHIPPED / "volume.safetensors"
# One model serves every quality, by stopping after this many passes.
PASSES = {"fast": 2, "balanced": 4, "best": 8}


class Cut(NamedTuple):
    """Slabs do not overlap, so each pass lays its patches across the last one's slabs."""

    axis: int  # along which the layers of a slab follow one another: 0 for z, 1 for y
    offset: tuple[int, ...]  # a voxel at which a slab and one of its patches start

    @property
    def grid(self) -> Grid:
        return Grid(1, SEPARABLE_STRIDE, (self.offset[1 - self.axis], self.offset[2]))

    def layers(self, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The layers of all the slabs in turn, and the place of each layer among those.

        The outer slabs are moved inwards, since a mirrored layer would repeat its noise.
        """
        lead = -self.offset[self.axis] % SLAB
        starts = torch.arange(-lead, size, SLAB, device=device).clamp(0, size - SLAB)
        layer = torch.arange(size, device=device)
        slab = (layer + lead) // SLAB
        return (starts[:, None] + layer[:SLAB]).flatten(), slab * SLAB + layer - starts[slab]


_OFFSETS = (0, 0, 0), (1, 2, 2), (2, 3, 1), (3, 0, 3), (1, 2, 0), (0, 1, 2), (3, 0, 1), (2, 3, 3)
CUTS = [Cut(index % 2, offset) for index, offset in enumerate(_OFFSETS)]


class Round(NamedTuple):
    """One run through the passes. The results of a quality's rounds are averaged."""

    swaps: bool  # whether y and x change places
    cuts: list[Cut]

    def halo(self, axis: int) -> int:
        """How far along `axis` the passes look beyond a tile that starts and ends on their grid."""
        axis = 3 - axis if axis and self.swaps else axis
        before = after = 0
        for cut in reversed(self.cuts):
            side, offset = SLAB if axis == cut.axis else ADAPTIVE_PATCH, cut.offset[axis]
            before += covering_axis(1, side, SLAB, (offset + before) % SLAB).lead
            after += covering_axis(1, side, SLAB, (after - offset) % SLAB).lead
        return max(before, after)


def rounds_of(quality: str) -> list[Round]:
    def shifted(cut: Cut, shift: int) -> Cut:
        return cut._replace(offset=tuple((start + shift) % SLAB for start in cut.offset))

    return [
        Round(shift % 2 == 1, [shifted(cut, shift) for cut in CUTS[: PASSES[quality]]])
        for shift in range(SLAB if quality == "best" else 1)
    ]


def halo_of(quality: str, axis: int) -> int:
    return -(-max(one.halo(axis) for one in rounds_of(quality)) // SLAB) * SLAB
