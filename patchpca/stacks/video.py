"""Denoising across frames.

Each frame is first denoised alone, which gives its draft. Overlapping windows of frames are then
aligned to their middle one and transformed along time, so that what they share gathers in a few
planes. The model for pictures denoises each plane, and what that changes in the drafts is carried
back along the motion. Where no window shows a place, the draft stands.
"""

from collections import deque
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.inference import Settings
from patchpca.arrays.tiling import CPU_TILE
from patchpca.dct import dct_matrix
from patchpca.noise.description import PlaneNoise
from patchpca.stacks import samples
from patchpca.stacks.motion import Motion, blurred, resized, sketch_of
from patchpca.stacks.stack import Shown, Stack, Target, cut, strengthened, units_for

WINDOW = 8  # frames
_SMOOTHED = 0.95  # the share of the noise's deviation that is left after interpolation
_DRAFT_WEIGHT = 0.1  # beside the windows, each of which weighs its number of frames
# A draft stands out where its squared distance from the window's mean, over this side, passes the
# usual distance in the window by this share of the noise's variance.
_STANDING_SIDE, _STANDING_OUT = 5, 0.3
_MIXED_AT_ONCE = 2**16


class _Effort(NamedTuple):
    hop: int  # frames from one window to the next
    draft: str  # the qualities for the drafts, for a window's mean and for its other planes
    mean: str
    changes: str
    has_fine_motion: bool


_EFFORTS = {
    "fast": _Effort(4, "fast", "fast", "fast", False),
    "balanced": _Effort(4, "fast", "balanced", "fast", False),
    "best": _Effort(2, "balanced", "best", "balanced", True),
}


def _interleaved(planar: Tensor) -> np.ndarray:
    """(c, H, W) as (H, W, c), which is what OpenCV moves quickly."""
    return torch.stack(planar.unbind(), 2).numpy()


class _Frame:
    def __init__(
        self, layer: Stack, noise: PlaneNoise, out: Tensor | None, settings: Settings
    ) -> None:
        self.layer, self.given, self.out, self.settings = layer, noise, out, settings
        self.noise = strengthened(noise, settings)
        self.blocks = samples.blocks_of(samples.mosaics_of(layer))
        self.follows = False  # whether it is denoised together with the frame before
        self.change: Tensor | None = None  # the windows' weighted changes to the draft
        self.weight = np.full((1, 1), _DRAFT_WEIGHT, np.float32)

    def make_draft(self, like: "_Frame | None") -> None:
        """In the units of the frame that it is `like`, if any."""
        own = units_for(self.layer, self.noise.sigma or 1, self.settings)
        self.shown: Shown = Shown(
            self.layer, [self.noise], own if like is None else like.shown.units, self.settings
        )
        x = self.shown.pixels()
        variance = self.shown.variance(x)
        quality = _EFFORTS[self.settings.quality].draft
        self.draft = _interleaved(self.denoised(x, variance.sqrt(), quality)[0])
        self.sketch = sketch_of(self.draft)
        self.variance = resized(variance[0, 0].numpy(), self.sketch)

    def denoised(self, x: Tensor, sigma: Tensor, quality: str) -> Tensor:
        """Planes (N, c, H, W) whose noise has the shape of this frame's."""
        settings, channels = self.settings, x.shape[1]
        model = replace(settings, quality=quality).model_for(channels)
        shape = self.noise.shape(channels, max(settings.chroma, 1))
        return model.on_pixels(x.to(settings.device), sigma, shape, None)[1].cpu()

    def add(self, change: np.ndarray, weight: np.ndarray) -> None:
        self.weight = self.weight + weight
        weights = torch.from_numpy(resized(weight, change))
        planar = torch.from_numpy(change).permute(2, 0, 1)
        if self.change is None:
            self.change = torch.zeros(planar.shape)
        self.change.addcmul_(planar, weights)

    def write(self) -> None:
        if self.out is None:
            return
        x = self.shown.pixels()
        if self.change is None:
            result = self.denoised(x, self.shown.variance(x).sqrt(), self.settings.quality)
        else:
            change = self.change.div_(torch.from_numpy(resized(self.weight, self.draft)))
            # The draft has the frame's total, and motion would shift a little of it.
            sizes = change.abs()
            excess = change.sum((1, 2), keepdim=True) / sizes.sum((1, 2), keepdim=True)
            change.addcmul_(sizes, excess.nan_to_num_(), value=-1)
            result = change.add_(torch.from_numpy(self.draft).permute(2, 0, 1))[None]
        self.shown.write(x, result, Target(self.out, tuple(slice(0, n) for n in x[:, 0].shape)))


class Film:
    """Takes frames one by one, and writes each once the last window that holds it is done."""

    def __init__(self, settings: Settings, first: int = 0) -> None:
        """`first` is the number of the first frame, on which the places of the windows depend."""
        self.settings, self.effort = settings, _EFFORTS[settings.quality]
        self.frames: deque[_Frame] = deque()
        self.stop = first  # the number of the next frame
        self._beyond = 0  # frames by which the window reaches past the last one

    @torch.no_grad()
    def add(self, layer: Stack, noise: PlaneNoise, out: Tensor | None) -> None:
        """`layer` holds one frame. `out` (1, c, H, W) is None if only its neighbours are wanted."""
        frame = _Frame(layer.as_tensors(torch.device("cpu")), noise, out, self.settings)
        if not self.frames:
            frame.make_draft(None)
        else:
            last = self.frames[-1]
            blocks, noises = torch.cat([last.blocks, frame.blocks]), np.array([last.given, noise])
            (alike,), (related,) = samples.neighbours(blocks, noises, layer.sigma_map is not None)
            frame.make_draft(last if alike else None)
            frame.follows = alike and (related or _related_by_motion(last, frame))
        self.frames.append(frame)
        self._advance()

    @torch.no_grad()
    def finish(self) -> None:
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
            if stop - start > 1 and any(frame.out is not None for frame in frames[start:stop]):
                _denoise_window(frames[start:stop], self.effort)
        while self.frames and len(self.frames) + self._beyond > WINDOW - self.effort.hop:
            self.frames.popleft().write()


def _related_by_motion(last: _Frame, frame: _Frame) -> bool:
    (moved,) = Motion(last.sketch, frame.sketch, False).aligned(frame.draft)
    pair = np.stack([last.draft, moved]).transpose(0, 3, 1, 2)
    return samples.are_related(samples.blocks_of(samples.mosaics_of(Stack(pair))))[0]


def _denoise_window(frames: list[_Frame], effort: _Effort) -> None:
    middle = frames[len(frames) // 2]
    motions = [
        None if frame is middle else Motion(middle.sketch, frame.sketch, effort.has_fine_motion)
        for frame in frames
    ]
    height, width, channels = middle.draft.shape
    noisy, drafts = torch.empty(2, len(frames), channels, height, width)
    variance = np.zeros_like(middle.variance)
    for index, (frame, motion) in enumerate(zip(frames, motions, strict=True)):
        images = [_interleaved(frame.shown.pixels()[0]), frame.draft]
        images = images if motion is None else motion.aligned(*images)
        for slab, image in zip((noisy, drafts), images, strict=True):
            slab[index] = torch.from_numpy(image).permute(2, 0, 1)
        variance += frame.variance if motion is None else motion.aligned_sketch(frame.variance)
    variance = torch.from_numpy(resized(variance / len(frames), middle.draft))

    trust = _set_aside_what_stands_out(noisy, drafts, variance)
    waves = torch.from_numpy(dct_matrix(len(frames))).float()
    _mix(waves, noisy)
    sigma = _SMOOTHED * variance.sqrt()[None, None]
    noisy[:1] = middle.denoised(noisy[:1], sigma, effort.mean)
    for planes in cut(slice(1, len(frames)), CPU_TILE // (height * width) + 1):
        noisy[planes] = middle.denoised(noisy[planes], sigma, effort.changes)
    _mix(waves.T, noisy)

    for frame, motion, planar in zip(frames, motions, noisy.sub_(drafts).mul_(trust), strict=True):
        change, shown = _interleaved(planar), np.ones_like(frame.sketch)
        if motion is not None:
            change, shown = motion.returned(change)
        frame.add(change, len(frames) * shown)


def _set_aside_what_stands_out(noisy: Tensor, drafts: Tensor, variance: Tensor) -> Tensor:
    """Take what only one frame shows out of both, so that it leaves no ghost in the others.

    Returns (frames, 1, H, W), which falls from 1 to 0 at those places.
    """
    mean, distances = drafts.mean(0), torch.empty_like(drafts[:, 0])
    for draft, distance in zip(drafts, distances, strict=True):
        squares = (draft - mean).square_().mean(0)
        distance.copy_(torch.from_numpy(blurred(squares.numpy(), _STANDING_SIDE)))
    usual = distances.mean(0).add_(variance, alpha=_STANDING_OUT).clamp_min_(1e-30)
    shares = distances.div_(usual).sub_(1).clamp_(0, 1)
    for frame, draft, share in zip(noisy, drafts, shares, strict=True):
        own = (draft - mean).mul_(share)
        frame -= own
        draft -= own
    return shares.neg_().add_(1)[:, None]


def _mix(matrix: Tensor, slab: Tensor) -> None:
    """Multiply along the frames, in place."""
    for part in slab.flatten(1).split(_MIXED_AT_ONCE, 1):
        part.copy_(matrix @ part)


def denoise(stack: Stack, noises: np.ndarray, target: Target, settings: Settings) -> None:
    """Frames are never cut, so `target` keeps all rows and columns."""
    film, wanted = Film(settings, target.origin[0]), target.keep[0]
    for index, noise in enumerate(noises):
        own = index - wanted.start
        out = target.out[own : own + 1] if wanted.start <= index < wanted.stop else None
        film.add(stack.part(slice(index, index + 1)), noise, out)
    film.finish()
