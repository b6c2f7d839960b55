"""Denoising across frames.

Each frame is first denoised alone, which gives its draft. Overlapping windows of frames are then
aligned to their middle one and transformed along time, so that what they share gathers in a few
planes. The model for pictures denoises those. The other planes hold little but noise, and are the
drafts' own, faded where they are weak. What that changes in the drafts is carried back along the
motion. Where no window shows a place, the draft stands.
"""

import math
from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import pairwise, repeat

import numpy as np
from torch import Tensor

from patchpca.arrays.pictures import CPU_TILE
from patchpca.arrays.planes import Planes, cut
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import LARGEST_SIGMA, Tile
from patchpca.ops import fused
from patchpca.ops.steps.blending import CELL, Term
from patchpca.stacks import links, samples
from patchpca.stacks.blending import blend
from patchpca.stacks.frames import EFFORTS, FLASH_CELLS, Batch, Frame
from patchpca.stacks.motion import Motion, averaged, motions_from, on_device, spread_out
from patchpca.stacks.video import LONGEST_SIDE, WINDOW
from patchpca.support.dct import dct_matrix

# A model leaves faint blotches, which would flicker. Changes below this share of σ are faded out.
_FAINT, _FAINT_CELLS = 0.12, 3
_DRAFT_NOISE, _AT_REST = 0.14, 3  # weights in `_noise_shares`, chosen on clips at σ = 6 and 20
# A draft stands out where its squared distance from the window's mean passes the usual distance in
# the window by this share of the noise's variance.
_STANDING_OUT = 0.3
_FLASH = 7  # a faint flash shows once its square is this many times the usual one
_SAMPLED_BLOCKS = 64  # from which cuts are found
_BATCH = 2**18  # pixels, with which a step's work outweighs its Python


class SlidingWindow:
    """Takes frames in their order, and writes each once the last window that holds it is done."""

    def __init__(self, settings: Settings, first: int = 0) -> None:
        """`first` is the number of the first frame, on which the places of the windows depend."""
        self.effort = EFFORTS[settings.quality]
        self.frames: deque[Frame] = deque()
        self.stop = first  # the number of the next frame
        self._beyond = 0  # frames by which the window reaches past the last one
        self._slab: Tensor | None = None  # kept, since new memory costs more than the work in it

    def add(self, tile: Tile) -> None:
        """`tile` holds the next frames. Those that are not to be kept only serve the others."""
        if max(size := tile.job.extent[-2:]) > LONGEST_SIDE:
            raise ValueError(f"a frame may have at most {LONGEST_SIDE:,} pixels a side")
        for part in tile.split(_batch_numbers(tile.layers, max(_BATCH // math.prod(size), 1))):
            last = self.frames[-1] if self.frames and part.layers["like_noise"][0] else None
            units = None if last is None else last.batch.tile.conversion.units
            for frame in Batch(part, units).frames():
                frame.follows = last is not None and _are_related(last, frame)
                self.frames.append(last := frame)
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
            for frame in _denoised(run, self._room(run)) if joins else run:
                if frame.ends_batch and frame not in self.frames:
                    frame.batch.write()

    def _room(self, frames: list[Frame]) -> Tensor:
        """For the planes of a window's drafts, and then those of its noisy frames."""
        like, count = frames[0].noisy, len(frames)
        modelled = frames[count // 2].batch.modelled
        if self._slab is None or len(self._slab) < WINDOW + modelled:
            self._slab = like.new_empty(WINDOW + modelled, *like.shape)
        return self._slab[: count + min(modelled, count)]


def _batch_numbers(layers: np.ndarray, longest: int) -> np.ndarray:
    """A frame that starts afresh is alone, since it sets the units of those that follow."""
    places, noises = np.arange(len(layers)), layers["noise"]
    is_alone = ~layers["like_noise"] | (places == 0)
    starts = is_alone | np.roll(is_alone, 1) | (noises != np.roll(noises, 1))
    return np.cumsum(starts | (places % longest == 0))


def _are_related(last: Frame, frame: Frame) -> bool:
    if frame.layer["related"]:
        return True
    flow = motions_from(0, [last.sketch, frame.sketch], frame.draft.device)[1].there
    terms = [Term(last.draft), Term(frame.draft, flow)]
    both = Planes(blend(last.draft.new_empty(2, *last.draft.shape), np.eye(2), terms)[0])
    return links.are_related(samples.blocks_of(samples.mosaics_of(both, _SAMPLED_BLOCKS)))[0]


def _plane_variances(waves: np.ndarray, frames: list[Frame]) -> np.ndarray:
    """The noise to remove from each plane, as a multiple of a frame's.

    What frames repeat adds up in the first planes. The others keep a frame's whole noise, since a
    codec that repeats the finest noise may renew the rest.
    """
    fading = np.cumsum([math.log(max(frame.layer["repeated"], 1e-9)) for frame in frames])
    correlation = np.exp(-np.abs(fading - fading[:, None]))
    return ((waves @ correlation) * waves).sum(1).clip(1)


@cache
def _matrices(count: int, modelled: int) -> tuple[np.ndarray, ...]:
    """The slow waves of a window, and the matrices of its three blends."""
    waves = dct_matrix(count)
    slow, mean = waves[:modelled], np.diag(np.arange(count) == 0)[:, :modelled]
    return (
        slow,
        np.vstack([np.eye(count) - 1 / count, slow]),
        # The distances lack the drafts' mean. The noisy frames add their excess over the drafts.
        np.block([[waves, mean, 0 * waves], [slow, mean[:modelled] - np.eye(modelled), slow]]),
        np.hstack([slow.T, -waves.T]),
    )


def _denoised(frames: list[Frame], slab: Tensor) -> Iterator[Frame]:
    """Each frame of a window, as soon as it has the window's change. Each step works in `slab`."""
    count, batch, device = len(frames), frames[len(frames) // 2].batch, slab.device
    planes, noisy, modelled = slab[:count], slab[count:], len(slab) - count
    slow, to_distances, to_planes, to_changes = _matrices(count, modelled)
    motions = motions_from(count // 2, [frame.sketch for frame in frames], device)
    flows = [motion.there for motion in motions]
    cells = np.array(list(map(Motion.aligned, motions, (frame.cells for frame in frames))))
    variance, brightness = cells[..., 0].mean(0), cells[..., 1]
    variance *= sum(motion.noise_left for motion in motions) / count

    def weighted(images: Tensor, weights: np.ndarray) -> list[Term]:
        return list(map(Term, images, repeat(None), on_device(weights, device)))

    # The drafts' distances from their mean, and their slow planes.
    drafts = list(map(Term, (frame.draft for frame in frames), flows))
    distances = blend(slab, to_distances, drafts)[1]
    own = _own_shares(distances[:count].cpu().numpy(), variance)
    np.maximum(own, _flashes(brightness, variance), out=own)

    # All the planes of the drafts, and the slow ones of the noisy frames. What only one frame shows
    # is taken out of both, so that it leaves no ghost.
    terms = [*weighted(planes, 1 - own), *map(Term, noisy)]
    terms += map(Term, (frame.noisy for frame in frames), flows)
    energies = blend(slab, to_planes, terms)[1][modelled:count].cpu().numpy()
    del drafts, terms

    sigmas = slab.new_tensor(np.sqrt(_plane_variances(slow, frames))).view(-1, 1, 1, 1)
    cleaned = [Term(_through_model(noisy[:1], sigmas[:1], variance, batch, batch.effort.mean)[0])]
    for some in cut(slice(1, modelled), max(CPU_TILE // slab[0, 0].numel(), 1)):
        results = _through_model(noisy[some], sigmas[some], variance, batch, batch.effort.changes)
        left = blend(noisy[some], np.eye(len(results)), list(map(Term, results)))[1]
        faint = _faint_shares(left.cpu().numpy(), variance)
        cleaned += weighted(noisy[some], np.square(1 - faint))

    # From what changes in each plane to what changes in each frame.
    removed = weighted(planes[modelled:], _noise_shares(energies, faint[-1], variance))
    terms = [*cleaned, *map(Term, planes[:modelled]), *removed]
    blend(planes, to_changes, terms)
    del cleaned, results, terms
    for frame, change, motion, share in zip(frames, planes, motions, own, strict=True):
        if frame.is_wanted:
            frame.add(change, motion, count * (1 - share))
        yield frame


def _through_model(
    planes: Tensor, sigmas: Tensor, variance: np.ndarray, like: Batch, quality: str
) -> Tensor:
    """`sigmas` multiply each cell's noise."""
    read = fused.read_in(planes, backend=like.settings.backend)
    whole = variance[: read.means.shape[2], : read.means.shape[3]]
    read = read._replace(levels=on_device(np.sqrt(whole[None]), planes.device)[0].change)
    return like.run_model(read, sigmas, quality)


def _faint_shares(energies: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Near 1 where the model has left next to nothing of a plane, and near 0 elsewhere."""
    faint = _FAINT**2 / 2 * variance
    return faint / np.maximum(averaged(energies, _FAINT_CELLS) + faint, 1e-30)


def _noise_shares(energies: np.ndarray, faint: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """How much of each of the drafts' fast planes is noise that the drafts have kept.

    They keep most in busy parts, where all those planes have some energy. Where the model found a
    slower plane `faint`, the scene is at rest, and what is usual in the fast ones is only noise.
    """
    energies = energies / np.maximum(variance, energies / LARGEST_SIGMA + 1e-30)
    around = averaged(energies, _FAINT_CELLS)
    usual = around.sum(0) / max(len(around), 1)
    noise = _DRAFT_NOISE * np.sqrt(usual) + _AT_REST * faint**2 * usual
    return noise / (energies * around + noise + 1e-30)


def _own_shares(distances: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """From 0 to 1: how far each draft stands out, by its squared `distances` from their mean."""
    distances = distances.clip(None, LARGEST_SIGMA**2)
    usual = np.maximum(distances.mean(0) + _STANDING_OUT * variance, 1e-30)
    return (distances / usual).clip(1, 2) - 1


def _flashes(brightness: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The same for what is too faint in each pixel, and clear in their mean `brightness`."""
    sizes = np.abs(brightness - brightness.mean(0)).clip(None, LARGEST_SIGMA)
    usual = math.pi / 2 * averaged(sizes.mean(0)[None], 2 * FLASH_CELLS + 1) ** 2
    usual = np.maximum(usual, variance / (CELL * FLASH_CELLS) ** 2 + 1e-30)
    return np.array([spread_out(one) for one in (sizes**2 / (_FLASH * usual)).clip(1, 2) - 1])
