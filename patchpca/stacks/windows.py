"""Denoising across frames.

Each frame is first denoised alone, which gives its draft. Overlapping windows of frames are then
aligned to their middle one and transformed along time, so that what they share gathers in a few
planes. The model for pictures denoises each plane, and what that changes in the drafts is carried
back along the motion. Where no window shows a place, the draft stands.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.cutting import cut
from patchpca.arrays.finishing import finish
from patchpca.arrays.pictures import CPU_TILE
from patchpca.arrays.planes import Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import LARGEST_SIGMA, Tile
from patchpca.models.adaptive import AdaptivePatchPCA, shipped_model
from patchpca.models.base import Sigma
from patchpca.noise.description import PlaneNoise, shape_of
from patchpca.ops import fused
from patchpca.ops.steps.blending import CELL, Term
from patchpca.resampling import reduced
from patchpca.stacks import links, samples
from patchpca.stacks.blending import blend
from patchpca.stacks.motion import (
    Motion,
    averaged,
    for_all_blocks,
    motions_from,
    on_device,
    sketch_of,
    spread_out,
)
from patchpca.stacks.video import LONGEST_SIDE, WINDOW
from patchpca.support.dct import dct_matrix

_SMOOTHED = 0.88  # the share of the noise's deviation that is left after interpolation
# A model leaves faint blotches, which would flicker. Changes below this share of σ are faded out.
_FAINT, _FAINT_CELLS = 0.12, 3
_DRAFT_WEIGHT = 0.1  # beside the windows, each of which weighs its number of frames
# A draft stands out where its squared distance from the window's mean passes the usual distance in
# the window by this share of the noise's variance.
_STANDING_OUT = 0.3
# A faint flash shows in the mean of this many cells a side, once its square is this many times the
# usual one.
_FLASH_CELLS, _FLASH = 2, 9
_SAMPLED_BLOCKS = 64  # from which cuts are found


class _Effort(NamedTuple):
    hop: int  # frames from one window to the next
    draft: str  # the qualities for the drafts, for a window's mean and for its other planes
    mean: str
    changes: str
    block: int  # the side of the squares for which motion is found


_EFFORTS = {
    "fast": _Effort(6, "fast", "fast", "fast", 4),
    "balanced": _Effort(4, "fast", "balanced", "fast", 4),
    "best": _Effort(2, "balanced", "best", "balanced", 2),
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


class _Frame:
    """Its images are (1, c, H, W) on the tile's device. Weights are kept for each cell."""

    def __init__(self, tile: Tile, last: "_Frame | None") -> None:
        """`last` is the frame before, if that has a like noise."""
        self.tile, self.settings, (layer,) = tile, tile.settings, tile.layers
        self.noise, block = layer["noise"], _EFFORTS[tile.settings.quality].block
        self.is_wanted = tile.keep[-3].start < tile.keep[-3].stop
        self.repeated = float(layer["repeated"])  # the share of its noise that is `last`'s too
        self.change: Tensor | None = None  # the weighted mean of the windows' changes to the draft
        x = tile.prepare(units=last and last.tile.conversion.units)
        self.sketch, self.variance = sketch_of(x, block), _variance_of_cells(tile)
        means = for_all_blocks(tile.floats.read.means[0].mean(0).cpu().numpy(), x)
        self.brightness = averaged(means, _FLASH_CELLS)
        self.weight = np.full_like(self.variance, _DRAFT_WEIGHT)
        # Whether it is denoised together with `last`.
        self.follows = last is not None and (layer["related"] or _related_by_motion(last, self))

    @cached_property
    def draft(self) -> Tensor:
        quality = self.settings.quality
        # One channel costs less, and loses more by having fewer passes.
        is_grey = self.tile.x.shape[1] == 1 or self.noise.is_grey
        return self._alone(quality if is_grey else _EFFORTS[quality].draft)

    def _alone(self, quality: str) -> Tensor:
        return self.run_model(self.tile.floats.read, self.tile.sigma(), quality)

    def run_model(self, read: fused.ReadIn, sigma: Sigma, quality: str) -> Tensor:
        """On planes whose noise has the shape of this frame's."""
        x, grey = read.planar, self.noise.is_grey
        if grey:
            read = read._replace(planar=x.mean(1, True), means=read.means.mean(1, True))
        model = _model_for(
            self.noise, 1 if grey else x.shape[1], replace(self.settings, quality=quality)
        )
        result = model.on_read(read, sigma, None)
        return x - read.planar + result if grey else result.contiguous()

    def add(self, change: Tensor, motion: Motion, weight: np.ndarray) -> None:
        """A window's `change` (c, H, W) and its `weight`, which are aligned by `motion`."""
        weight, device = motion.returned(weight), change.device
        self.weight += weight
        share = weight / self.weight
        terms = [Term(change, motion.back(device), on_device(share, device))]
        if self.change is None:
            self.change = torch.empty_like(self.draft)
        else:
            terms.append(Term(self.change[0], None, on_device(1 - share, device)))
        blend(self.change, np.ones((1, len(terms))), terms)

    def write(self) -> None:
        if self.tile.changes_nothing:
            result = None
        elif (change := self.change) is None:
            result = self._alone(self.settings.quality)
        else:
            # The draft has the frame's total, and motion would shift a little of it.
            result = self.draft.add_(change)
            total, sizes = change.sum(3), change.abs_()
            excess = (total.sum(2) / sizes.sum(3).sum(2)).nan_to_num_()
            result.addcmul_(sizes, excess[..., None, None], value=-1)
        finish(self.tile, result)
        vars(self).clear()  # the next frames of its window can use its memory


def _variance_of_cells(tile: Tile) -> np.ndarray:
    read, sigma = tile.floats.read, tile.sigma()
    if isinstance(sigma, Tensor):
        variance = reduced(tile.variance(), CELL)
    else:
        levels = torch.ones_like(read.means[:, :1]) if read.levels is None else read.levels
        variance = (levels * sigma).clamp_max(LARGEST_SIGMA).square_()
    return for_all_blocks(variance[0, 0].cpu().numpy(), tile.x)


class SlidingWindow:
    """Takes frames one by one, and writes each once the last window that holds it is done."""

    def __init__(self, settings: Settings, first: int = 0) -> None:
        """`first` is the number of the first frame, on which the places of the windows depend."""
        self.settings, self.effort = settings, _EFFORTS[settings.quality]
        self.frames: deque[_Frame] = deque()
        self.stop = first  # the number of the next frame
        self._beyond = 0  # frames by which the window reaches past the last one
        self._slab: Tensor | None = None  # kept, since new memory costs more than the work in it

    def add(self, tile: Tile) -> None:
        """`tile` holds one frame, which is not to be kept if only its neighbours are wanted."""
        if max(tile.job.extent[-2:]) > LONGEST_SIDE:
            raise ValueError(f"a frame may have at most {LONGEST_SIDE:,} pixels a side")
        last = self.frames[-1] if self.frames and tile.layers["like_noise"][0] else None
        self.frames.append(_Frame(tile, last))
        self._advance()

    def drain(self) -> None:
        while self.frames:
            self._beyond += 1
            self._advance()

    def _advance(self) -> None:
        self.stop += 1
        if self.stop % self.effort.hop:
            return
        frames, kept = list(self.frames), max(WINDOW - self.effort.hop - self._beyond, 0)
        self.frames = deque(frames[max(len(frames) - kept, 0) :])
        starts = [index for index, frame in enumerate(frames) if not (index and frame.follows)]
        for start, stop in pairwise([*starts, len(frames)]):
            run = frames[start:stop]
            joins = len(run) > 1 and any(frame.is_wanted for frame in run)
            for frame in _denoised(run, self.effort, self._room(run)) if joins else run:
                if frame.is_wanted and frame not in self.frames:
                    frame.write()

    def _room(self, frames: list[_Frame]) -> Tensor:
        if self._slab is None:
            self._slab = frames[0].tile.x.new_empty(WINDOW + 1, *frames[0].tile.x.shape[1:])
        return self._slab[: len(frames) + 1]


def _related_by_motion(last: _Frame, frame: _Frame) -> bool:
    flow = Motion(last.sketch, frame.sketch).there(frame.draft.device)
    terms = [Term(last.draft[0]), Term(frame.draft[0], flow)]
    both = Planes(blend(last.draft.new_empty(2, *last.draft.shape[1:]), np.eye(2), terms)[0])
    return links.are_related(samples.blocks_of(samples.mosaics_of(both, _SAMPLED_BLOCKS)))[0]


def _plane_variances(waves: np.ndarray, frames: list[_Frame]) -> np.ndarray:
    """The noise to remove from each plane, as a multiple of a frame's.

    What frames repeat adds up in the first planes. The others keep a frame's whole noise, since a
    codec that repeats the finest noise may renew the rest.
    """
    fading = np.cumsum([math.log(max(frame.repeated, 1e-9)) for frame in frames])
    correlation = np.exp(-np.abs(fading - fading[:, None]))
    return ((waves @ correlation) * waves).sum(1).clip(1)


def _denoised(frames: list[_Frame], effort: _Effort, slab: Tensor) -> Iterator[_Frame]:
    """Each frame of a window, as soon as it has the window's change.

    `slab` has room for a plane for each frame, which every step overwrites, and for their mean.
    """
    count, middle, planes, mean = len(frames), frames[len(frames) // 2], slab[:-1], slab[-1]
    waves, each = dct_matrix(count), np.eye(count)
    motions = motions_from(count // 2, [frame.sketch for frame in frames])
    flows = [motion.there(slab.device) for motion in motions]
    variance = np.mean(list(map(Motion.aligned, motions, (one.variance for one in frames))), 0)
    noisy, drafts = (frame.tile.x[0] for frame in frames), [frame.draft[0] for frame in frames]

    def terms(
        images: Iterable[Tensor], weights: Iterable[np.ndarray], flows: Iterable[Any] = repeat(None)
    ) -> list[Term]:
        return list(map(Term, images, flows, (on_device(one, slab.device) for one in weights)))

    # What only one frame shows is taken out of it and of its draft, so that it leaves no ghost.
    around_mean = np.vstack([each - 1 / count, each.mean(0)])
    distances = blend(slab, around_mean, list(map(Term, drafts, flows)))[1]
    own = _own_shares(distances[:-1].cpu().numpy(), variance)
    brightness = map(Motion.aligned, motions, (one.brightness for one in frames))
    np.maximum(own, _flashes(np.array(list(brightness)), variance), out=own)
    blend(planes, np.hstack([waves, -waves]), [*map(Term, noisy, flows), *terms(planes, own)])

    sigmas = slab.new_tensor(_SMOOTHED * np.sqrt(_plane_variances(waves, frames))).view(-1, 1, 1, 1)
    _denoise_planes(planes[:1], sigmas[:1], variance, middle, effort.mean)
    kept = [np.ones_like(variance)]
    for some in cut(slice(1, count), max(CPU_TILE // mean[0].numel(), 1)):
        energies = _denoise_planes(planes[some], sigmas[some], variance, middle, effort.changes)
        kept += [_unfaded_share(energy, variance) for energy in energies.cpu().numpy()]

    # Back from planes to frames, less what was left of the drafts.
    left = terms(drafts, 1 - own, flows) + terms(repeat(mean), own)
    blend(planes, np.hstack([waves.T, -each, -each]), terms(planes, kept) + left)
    del drafts, left
    for frame, change, motion, share in zip(frames, planes, motions, own, strict=True):
        if frame.is_wanted:
            frame.add(change, motion, count * (1 - share))
            yield frame


def _denoise_planes(
    planes: Tensor, sigmas: Tensor, variance: np.ndarray, like: _Frame, quality: str
) -> Tensor:
    """In place. `sigmas` multiply each cell's noise. Returns the results' mean squares in those."""
    read = fused.read_in(planes, backend=like.settings.backend)
    whole = variance[: read.means.shape[2], : read.means.shape[3]]
    read = read._replace(levels=on_device(np.sqrt(whole), planes.device).change)
    results = like.run_model(read, sigmas, quality)
    return blend(planes, np.eye(len(planes)), list(map(Term, results)))[1]


def _unfaded_share(energy: np.ndarray, variance: np.ndarray) -> np.ndarray:
    faint = _FAINT**2 / 2 * variance
    return np.square(1 - faint / np.maximum(averaged(energy, _FAINT_CELLS) + faint, 1e-30))


def _own_shares(distances: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """From 0 to 1: how far each draft stands out, by its squared `distances` from their mean."""
    distances = distances.clip(None, LARGEST_SIGMA**2)
    usual = np.maximum(distances.mean(0) + _STANDING_OUT * variance, 1e-30)
    return (distances / usual).clip(1, 2) - 1


def _flashes(brightness: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The same for what is too faint in each pixel, and clear in their mean `brightness`."""
    sizes = np.abs(brightness - brightness.mean(0)).clip(None, LARGEST_SIGMA)
    usual = math.pi / 2 * averaged(sizes.mean(0), 2 * _FLASH_CELLS + 1) ** 2
    usual = np.maximum(usual, variance / (CELL * _FLASH_CELLS) ** 2 + 1e-30)
    return np.array([spread_out(one) for one in (sizes**2 / (_FLASH * usual)).clip(1, 2) - 1])
