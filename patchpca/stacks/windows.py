"""Denoising across frames.

Each frame is first denoised alone, which gives its draft. Overlapping windows of frames are then
aligned to their middle one and transformed along time, so that what they share gathers in a few
planes. The model for pictures denoises each plane, and what that changes in the drafts is carried
back along the motion. Where no window shows a place, the draft stands.
"""

import math
from collections import deque
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.cutting import cut
from patchpca.arrays.finishing import finish
from patchpca.arrays.pictures import CPU_TILE
from patchpca.arrays.planes import Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import Tile
from patchpca.models.adaptive import AdaptivePatchPCA, shipped_model
from patchpca.noise.description import PlaneNoise, shape_of
from patchpca.stacks import links, samples
from patchpca.stacks.motion import (
    Motion,
    fade_faint_parts,
    interleaved,
    local_distance,
    motions_from,
    resized,
    separated,
    sketch_of,
    spread,
)
from patchpca.stacks.video import LONGEST_SIDE, WINDOW
from patchpca.support.dct import dct_matrix
from patchpca.support.precision import CPU

_SMOOTHED = 0.91  # the share of the noise's deviation that is left after interpolation
# A model leaves faint blotches, which would flicker. Changes below this share of σ are faded out.
_FAINT = 0.12
_DRAFT_WEIGHT = 0.1  # beside the windows, each of which weighs its number of frames
# A draft stands out where its squared distance from the window's mean passes the usual distance in
# the window by this share of the noise's variance.
_STANDING_OUT = 0.3
_SAMPLED_BLOCKS = 64  # from which cuts are found
_MIXED_AT_ONCE = 2**12


class _Effort(NamedTuple):
    hop: int  # frames from one window to the next
    draft: str  # the qualities for the drafts, for a window's mean and for its other planes
    mean: str
    changes: str
    has_fine_motion: bool


_EFFORTS = {
    "fast": _Effort(6, "fast", "fast", "fast", False),
    "balanced": _Effort(4, "fast", "balanced", "fast", False),
    "best": _Effort(2, "balanced", "best", "balanced", True),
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
    """Its images are float32 (H, W, c), which is what OpenCV moves quickly."""

    def __init__(self, tile: Tile, last: "_Frame | None") -> None:
        """Make its draft. `last` is the frame before, if that has a like noise."""
        self.tile, self.settings, (layer,) = tile, tile.settings, tile.layers
        self.noise = layer["noise"]
        self.is_wanted = tile.keep[-3].start < tile.keep[-3].stop
        self.repeated = float(layer["repeated"])  # the share of its noise that is `last`'s too
        self.change: np.ndarray | None = None  # the windows' weighted changes to the draft
        tile.device = CPU
        x, variance = tile.prepare(units=last and last.tile.conversion.units), tile.variance()
        # One channel costs less, and loses more by having fewer passes.
        quality = self.settings.quality
        quality = quality if x.shape[1] == 1 or self.noise.is_grey else _EFFORTS[quality].draft
        self.draft = interleaved(self.run_model(x, variance.sqrt(), quality)[0].numpy())
        self.sketch = sketch_of(self.draft, math.sqrt(variance[..., ::8, ::8].median()))
        self.variance = resized(variance[0, 0].numpy(), self.sketch.grey)
        self.weight = np.full_like(self.variance, _DRAFT_WEIGHT)
        # Whether it is denoised together with `last`.
        self.follows = last is not None and (layer["related"] or _related_by_motion(last, self))

    def run_model(self, x: Tensor, sigma: Tensor, quality: str) -> Tensor:
        """Planes (N, c, H, W) whose noise has the shape of this frame's."""
        grey = self.noise.is_grey
        seen = x.mean(1, keepdim=True) if grey else x
        model = _model_for(self.noise, seen.shape[1], replace(self.settings, quality=quality))
        result = model(seen.to(self.settings.device), sigma).cpu()
        return x - seen + result if grey else result

    def add(self, change: np.ndarray, weight: np.ndarray) -> None:
        self.weight += weight
        change *= spread(weight, change)
        self.change = change if self.change is None else np.add(self.change, change, out=change)

    def write(self) -> None:
        x = self.tile.x
        if self.change is None:
            result = self.run_model(x, self.tile.variance().sqrt(), self.settings.quality)
        else:
            result = x.new_empty(x.shape)
            change = torch.from_numpy(separated(self.change, result[0].numpy()))
            change /= torch.from_numpy(resized(self.weight, self.change))
            # The draft has the frame's total, and motion would shift a little of it.
            sizes = change.abs()
            excess = change.sum((1, 2), keepdim=True) / sizes.sum((1, 2), keepdim=True)
            change.addcmul_(sizes, excess.nan_to_num_(), value=-1)
            change += torch.from_numpy(separated(self.draft, sizes.numpy()))
        finish(self.tile, None if self.tile.changes_nothing else result)


def _planar(images: np.ndarray) -> Tensor:
    return torch.from_numpy(images).movedim(-1, -3)


class SlidingWindow:
    """Takes frames one by one, and writes each once the last window that holds it is done."""

    def __init__(self, settings: Settings, first: int = 0) -> None:
        """`first` is the number of the first frame, on which the places of the windows depend."""
        self.settings, self.effort = settings, _EFFORTS[settings.quality]
        self.frames: deque[_Frame] = deque()
        self.stop = first  # the number of the next frame
        self._beyond = 0  # frames by which the window reaches past the last one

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
        frames = list(self.frames)
        starts = [index for index, frame in enumerate(frames) if not (index and frame.follows)]
        for start, stop in pairwise([*starts, len(frames)]):
            if stop - start > 1 and any(frame.is_wanted for frame in frames[start:stop]):
                _denoise_window(frames[start:stop], self.effort)
        while self.frames and len(self.frames) + self._beyond > WINDOW - self.effort.hop:
            if (frame := self.frames.popleft()).is_wanted:
                frame.write()


def _related_by_motion(last: _Frame, frame: _Frame) -> bool:
    (moved,) = Motion(last.sketch, frame.sketch, False).aligned(frame.draft)
    both = Planes(np.moveaxis(np.stack([last.draft, moved]), 3, 1))
    return links.are_related(samples.blocks_of(samples.mosaics_of(both, _SAMPLED_BLOCKS)))[0]


def _plane_variances(waves: np.ndarray, frames: list[_Frame]) -> np.ndarray:
    """The noise to remove from each plane, as a multiple of a frame's.

    What frames repeat adds up in the first planes. The others keep a frame's whole noise, since a
    codec that repeats the finest noise may renew the rest.
    """
    fading = np.cumsum([math.log(max(frame.repeated, 1e-9)) for frame in frames])
    correlation = np.exp(-np.abs(fading - fading[:, None]))
    return ((waves @ correlation) * waves).sum(1).clip(1)


def _denoise_window(frames: list[_Frame], effort: _Effort) -> None:
    middle = frames[len(frames) // 2]
    motions = motions_from(len(frames) // 2, [one.sketch for one in frames], effort.has_fine_motion)
    slab, drafts = np.empty((len(frames), *middle.draft.shape), np.float32), []
    variance = np.zeros_like(middle.variance)
    for plane, frame, motion in zip(slab, frames, motions, strict=True):
        noisy = interleaved(frame.tile.x[0].numpy())
        plane[:], draft = motion.aligned(noisy, frame.draft)
        drafts.append(draft)
        variance += motion.aligned_sketch(frame.variance) / len(frames)
    trusts = _set_aside_what_stands_out(slab, drafts, variance)

    waves = dct_matrix(len(frames)).astype(np.float32)
    levels = torch.tensor(np.sqrt(_plane_variances(waves, frames))).float().view(-1, 1, 1, 1)
    sigma = _SMOOTHED * torch.from_numpy(resized(np.sqrt(variance), middle.draft))[None, None]
    _mix(waves, slab)
    # Each plane's memory is used again for its result, in which the channels lie apart.
    planes = _planar(slab)
    results = torch.from_numpy(slab).view(planes.shape)
    results[:1] = middle.run_model(planes[:1], sigma * levels[:1], effort.mean)
    for some in cut(slice(1, len(frames)), max(CPU_TILE // sigma.numel(), 1)):
        results[some] = middle.run_model(planes[some], sigma * levels[some], effort.changes)
    for result in results[1:].numpy():
        fade_faint_parts(result, _FAINT**2 * variance)
    _mix(waves.T, slab)

    for frame, motion, result in zip(frames, motions, results.numpy(), strict=True):
        change = interleaved(result)
        change -= drafts.pop(0)
        change, shown = motion.returned(change, trusts.pop(0))
        frame.add(change, len(frames) * shown)


def _set_aside_what_stands_out(
    slab: np.ndarray, drafts: list[np.ndarray], variance: np.ndarray
) -> list[np.ndarray]:
    """Take what only one frame shows out of it and its draft, so that it leaves no ghost.

    Returns an image of a sketch's size for each frame, which falls from 1 to 0 at those places.
    """
    mean = sum(drafts[1:], drafts[0]) / len(drafts)
    distances = [local_distance(draft, mean, variance) for draft in drafts]
    usual = np.maximum(np.mean(distances, 0) + _STANDING_OUT * variance, 1e-30)
    shares = [np.minimum(distance, 2 * usual) / usual - 1 for distance in distances]
    for index, share in enumerate(shares):
        if np.maximum(share, 0, out=share).any():
            own = (drafts[index] - mean) * spread(share, mean)
            slab[index] -= own
            drafts[index] = drafts[index] - own
    return [1 - share for share in shares]


def _mix(matrix: np.ndarray, slab: np.ndarray) -> None:
    """Multiply along the frames, in place."""
    rows = slab.reshape(len(slab), -1)
    for start in range(0, rows.shape[1], _MIXED_AT_ONCE):
        part = rows[:, start : start + _MIXED_AT_ONCE]
        part[:] = matrix @ part
