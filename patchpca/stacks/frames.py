"""A video's frames, from their drafts to their results. `windows.py` finds what lies between."""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.finishing import finish
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import LARGEST_SIGMA, Tile
from patchpca.models.adaptive import AdaptivePatchPCA, shipped_model
from patchpca.models.base import Sigma, Units
from patchpca.noise.description import PlaneNoise, shape_of
from patchpca.ops import fused
from patchpca.ops.steps.blending import CELL, Term
from patchpca.resampling import reduced
from patchpca.stacks.blending import blend
from patchpca.stacks.motion import Motion, Sketch, averaged, for_all_blocks, on_device, sketches_of
from patchpca.stacks.video import WINDOW

# A draft is shrunk again in its windows, so it is made with this share of σ.
_DRAFT_STRENGTH = 0.92
FLASH_CELLS = 2  # a faint flash shows in the mean of this many cells a side
_DRAFT_WEIGHT = 0.1  # beside the windows, each of which weighs its number of frames


class Effort(NamedTuple):
    hop: int  # frames from one window to the next
    modelled: int  # the planes of a window that go through the model
    draft: str  # the qualities for the drafts, for a window's mean and for its other planes
    mean: str
    changes: str
    block: int  # the side of the squares for which motion is found


EFFORTS = {
    "fast": Effort(6, 3, "fast", "fast", "fast", 4),
    "balanced": Effort(4, 3, "fast", "balanced", "fast", 4),
    "best": Effort(2, WINDOW, "balanced", "best", "balanced", 2),
}


@lru_cache(maxsize=16)
def _model_for(noise: PlaneNoise, channels: int, settings: Settings) -> AdaptivePatchPCA:
    """A shipped model, adapted to the shape of a noise that many frames share."""
    model = shipped_model(channels, settings.quality, settings.backend, settings.device)
    assert isinstance(model, AdaptivePatchPCA)
    noise = noise.of_channel(0) if noise.is_grey else noise
    if (shape := shape_of([noise], channels, max(settings.chroma, 1))) is None:
        return model
    return AdaptivePatchPCA(model.passes_for(shape, torch.float32), settings.backend)


class Batch:
    """Frames of one noise that are prepared, drafted and finished together, on their device."""

    def __init__(self, tile: Tile, units: Units | None) -> None:
        self.tile, self.settings, self.noise = tile, tile.settings, tile.layers["noise"][0]
        self.effort = EFFORTS[tile.settings.quality]
        self.is_grey = tile.prepare(units=units).shape[1] == 1 or self.noise.is_grey
        # Drafts keep more of coarse noise, so their own planes stand in less well for the model's.
        is_plain = not (self.is_grey or "correlated" in self.noise.traits())
        self.modelled = self.effort.modelled if is_plain else WINDOW
        self.has_change = np.zeros(len(tile.layers), bool)

    def frames(self) -> list["Frame"]:
        tile, (_, means, levels, _) = self.tile, self.tile.floats.read
        if isinstance(sigma := tile.sigma(), Tensor):
            variances = reduced(tile.variance(), CELL)
        else:
            levels = torch.ones_like(means[:, :1]) if levels is None else levels
            variances = (levels * sigma).clamp_max(LARGEST_SIGMA).square_()
        both = torch.cat([variances, means.mean(1, keepdim=True)], 1)
        variance, brightness = for_all_blocks(both, tile.x).swapaxes(0, 1)
        cells = np.stack([variance, averaged(brightness, FLASH_CELLS)], 3)
        each = zip(sketches_of(tile.x, self.effort.block), cells, strict=True)
        return [Frame(self, index, *own) for index, own in enumerate(each)]

    @cached_property
    def drafts(self) -> Tensor:
        # One channel costs less, and loses more by having fewer passes.
        quality = self.settings.quality if self.is_grey else self.effort.draft
        return self._alone(quality, _DRAFT_STRENGTH)

    @cached_property
    def changes(self) -> Tensor:
        """The weighted mean of the windows' changes to each draft."""
        return torch.empty_like(self.drafts)

    def _alone(self, quality: str, share: float = 1) -> Tensor:
        return self.run_model(self.tile.floats.read, self.tile.sigma() * share, quality)

    def run_model(self, read: fused.ReadIn, sigma: Sigma, quality: str) -> Tensor:
        """On planes whose noise has the shape of these frames'."""
        x, grey = read.planar, self.noise.is_grey
        if grey:
            read = read._replace(planar=x.mean(1, True), means=read.means.mean(1, True))
        model = _model_for(
            self.noise, 1 if grey else x.shape[1], replace(self.settings, quality=quality)
        )
        result = model.on_read(read, sigma, None)
        return x - read.planar + result if grey else result.contiguous()

    def write(self) -> None:
        if self.tile.keep[-3].start < self.tile.keep[-3].stop:
            finish(self.tile, None if self.tile.changes_nothing else self._results())
        vars(self).clear()  # the next frames of its window can use its memory

    def _results(self) -> Tensor:
        if not self.has_change.any():
            return self._alone(self.settings.quality)
        # A draft has its frame's total, and motion would shift a little of it.
        results = self.drafts.add_(self.changes)
        totals, sizes = self.changes.sum(3), self.changes.abs_()
        excess = (totals.sum(2) / sizes.sum(3).sum(2)).nan_to_num_()
        results.addcmul_(sizes, excess[..., None, None], value=-1)
        if lone := np.flatnonzero(~self.has_change).tolist():
            results[lone] = self._alone(self.settings.quality)[lone]
        return results


class Frame:
    """Its images are (c, H, W). `cells` (h, w, 2) holds its noise's variance and its brightness."""

    def __init__(self, batch: Batch, index: int, sketch: Sketch, cells: np.ndarray) -> None:
        self.batch, self.index, self.sketch, self.cells = batch, index, sketch, cells
        self.layer = batch.tile.layers[index]
        self.weight = np.full(cells.shape[:2], _DRAFT_WEIGHT, np.float32)
        keep, box = batch.tile.keep[-3], batch.tile.box[-3]
        self.is_wanted = keep.start <= box.start + index < keep.stop
        self.ends_batch = box.start + index + 1 == box.stop
        self.follows = False  # whether it is denoised together with the frame before

    @property
    def noisy(self) -> Tensor:
        return self.batch.tile.x[self.index]

    @property
    def draft(self) -> Tensor:
        return self.batch.drafts[self.index]

    def add(self, change: Tensor, motion: Motion, weight: np.ndarray) -> None:
        """A window's `change` and its `weight`, which are aligned by `motion`."""
        weight = motion.returned(weight)
        self.weight += weight
        share, own = weight / self.weight, self.batch.changes[self.index]
        new, old = on_device(np.array([share, 1 - share]), change.device)
        terms = [Term(change, motion.back, new)]
        if self.batch.has_change[self.index]:
            terms.append(Term(own, None, old))
        blend(own[None], np.ones((1, len(terms))), terms)
        self.batch.has_change[self.index] = True
