"""Following motion with OpenCV's dense inverse search.

Motion is found in sketches of the noisy frames, never in what a model made of them. The search
takes hard decisions, which would turn one backend's rounding into a different result.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.ops import fused
from patchpca.ops.backends import Coarse
from patchpca.ops.steps.blending import CELL, Term
from patchpca.stacks.blending import blend
from patchpca.support.precision import CPU

try:
    import cv2
except ImportError as error:
    raise ImportError("time_axis needs OpenCV: pip install 'patchpca[video]'") from error

_SMALLEST_SIDE = 36  # that the search is given, since its pyramid needs some levels
_CONTRAST = 44  # grey levels for one standard deviation
_PATCH, _PATCH_STRIDE = 12, 8  # in blocks
_DESCENTS, _REFINEMENTS = 8, 2  # iterations of the search
_STIFFNESS = 30  # of the flow
# Motion has to fit better than no motion does, over about 20 pixels a side: by the first share of
# its own misfit and of the usual one, which is mostly noise. Over 8 pixels it may fit worse, by the
# second share of the usual misfit.
_STILL_BIAS, _CHANCE = 0.05, 0.1
_SMOOTHED = 0.8  # the share of the noise's variance that is left after interpolation
_ROUND_TRIP = 0.8  # how many pixels from its start a place may end up, moved there and back


class Sketch(NamedTuple):
    """A frame in grey, with a standard brightness and contrast."""

    halved: Tensor  # (1, h, w), on the CPU
    block: int  # the side of the squares for which motion is found: 2 or 4 pixels
    blocks: np.ndarray  # their means, as bytes


def sketches_of(x: Tensor, block: int) -> Iterator[Sketch]:
    """`x` is (N, c, H, W)."""
    for grey in for_all_blocks(fused.read_in(x, 2).means.sum(1), x, 2):
        mean, deviation = (value.item() for value in cv2.meanStdDev(grey))
        grey -= mean
        grey *= _CONTRAST / (deviation or 1)
        blocks = cv2.resize(grey, [-(-size // block) for size in x.shape[:1:-1]])
        blocks = (blocks + 128).clip(0, 255).astype(np.uint8)
        yield Sketch(torch.from_numpy(grey[None]), block, blocks)


def for_all_blocks(planes: Tensor, x: Tensor, scale: int = CELL) -> np.ndarray:
    """From a value for each whole block of `x`. A partial block gets its neighbour's."""
    down, across = (
        -(-size // scale) - has for size, has in zip(x.shape[2:], planes.shape[-2:], strict=True)
    )
    return F.pad(planes, (0, across, 0, down), "replicate").cpu().numpy()


def on_device(planes: np.ndarray, device: torch.device, scale: int = CELL) -> list[Coarse]:
    """Values for each block, (count, h, w) or (count, 2, h, w), as weights or flows for `blend`."""
    shape = len(planes), 1, planes.shape[1] if planes.ndim == 4 else 1, *planes.shape[-2:]
    tensor = torch.from_numpy(np.ascontiguousarray(planes, np.float32).reshape(shape))
    return [Coarse(one, scale) for one in tensor.to(device).unbind()]


def averaged(planes: np.ndarray, side: int) -> np.ndarray:
    """Each of (count, h, w). Not as a running sum, in which a large value would spoil the next."""
    weights, means = np.array([1 / side] * side), np.empty(planes.shape, planes.dtype)
    for plane, mean in zip(planes, means, strict=True):
        cv2.sepFilter2D(plane, -1, weights, weights, mean)
    return means


def spread_out(plane: np.ndarray) -> np.ndarray:
    """Each value becomes the largest beside it."""
    return cv2.dilate(plane, np.empty(0))


def _resized(image: np.ndarray, like: np.ndarray) -> np.ndarray:
    return cv2.resize(image, like.shape[1::-1])


def _flows(reference: Sketch, others: list[Sketch]) -> list[np.ndarray]:
    """(h, w, 2) in blocks, to frames that lie ever farther. Each search starts from the last."""
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    search.setFinestScale(0)
    search.setPatchSize(_PATCH)
    search.setPatchStride(_PATCH_STRIDE)
    search.setGradientDescentIterations(_DESCENTS)
    search.setVariationalRefinementIterations(_REFINEMENTS)
    search.setVariationalRefinementAlpha(_STIFFNESS)
    height, width = reference.blocks.shape
    margins = 0, max(_SMALLEST_SIDE - height, 0), 0, max(_SMALLEST_SIDE - width, 0)
    first, *rest = (
        cv2.copyMakeBorder(one.blocks, *margins, cv2.BORDER_REPLICATE)
        for one in (reference, *others)
    )
    flows: list[np.ndarray] = []
    for nearer, other in enumerate(rest):
        guess: Any = flows[-1] * ((nearer + 1) / nearer) if nearer else None
        flows.append(search.calc(first, other, guess))
    return [flow[:height, :width] for flow in flows]


def _clear_still_parts(reference: Sketch, others: list[Sketch], flows: np.ndarray) -> None:
    """The search follows the noise where nothing moves, and spills over the edges of what does."""
    count, size = len(others), reference.halved.shape[1:]
    coarse = np.array([cv2.resize(flow, [-(-side // 2) for side in size[::-1]]) for flow in flows])
    shifts = on_device(coarse.transpose(0, 3, 1, 2) * (reference.block / 2), CPU, 2)
    images = [other.halved for other in others]
    terms = [*map(Term, images, shifts), *map(Term, images), Term(reference.halved)]
    matrix = np.eye(2 * count, 2 * count + 1)
    matrix[:, -1] = -1
    misfits = blend(reference.halved.new_empty(2 * count, 1, *size), matrix, terms)[1].numpy()
    moved, leads = misfits[:count], misfits[count:] - misfits[:count]
    some = np.sort(moved[:, ::2, ::2].reshape(count, -1))
    usual = some[:, some.shape[1] // 2, None, None]
    near, alone = leads - _STILL_BIAS * (moved + usual), leads + _CHANCE * usual
    for flow, around, own in zip(flows, near, alone, strict=True):
        moves = _resized(np.minimum(cv2.GaussianBlur(around, (3, 3), 0), own), flow) > 0
        flow[:] = cv2.copyTo(flow, moves.view(np.uint8))


class Motion:
    """Where each pixel of a reference frame lies in another. Planes have a value for each cell."""

    def __init__(self, flow: np.ndarray | None, block: int, device: torch.device) -> None:
        # The flows that show the other frame as the reference would, and the reverse.
        self.there: Coarse | None = None
        self.back: Coarse | None = None
        self.noise_left: Any = 1  # the share of its variance in each cell, once that is aligned
        if flow is None or not flow.any():
            return
        back = -_sampled(flow, -flow)
        both = np.multiply(np.transpose([flow, back], (0, 3, 1, 2)), block, order="C")
        self.there, self.back = on_device(both, device, block)
        most = _ROUND_TRIP / block
        shown = cv2.inRange(_sampled(flow, back) + back, (-most, -most), (most, most))
        self._cells = flow, back, shown * np.float32(1 / 255)
        if block < CELL:
            size = [-(-side * block // CELL) for side in shown.shape[::-1]]
            flow, back, shown = (cv2.resize(one, size) for one in self._cells)
            self._cells = flow * (block / CELL), back * (block / CELL), shown
        self.noise_left = 1 - np.float32(1 - _SMOOTHED) * (self._cells[0][..., 0] != 0)

    def aligned(self, planes: np.ndarray) -> np.ndarray:
        """(h, w) or (h, w, count)."""
        return planes if self.there is None else _sampled(planes, self._cells[0])

    def returned(self, weight: np.ndarray) -> np.ndarray:
        """The inverse of `aligned`, with 0 at the places that the reference does not show."""
        if self.there is None:
            return weight
        return self._cells[2] * _sampled(weight, self._cells[1], cv2.BORDER_CONSTANT)


def motions_from(middle: int, sketches: list[Sketch], device: torch.device) -> list[Motion]:
    """From one frame to each."""
    reference, earlier, later = sketches[middle], sketches[:middle], sketches[middle + 1 :]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # one search keeps few cores busy
        before, after = pool.map(partial(_flows, reference), (earlier[::-1], later))
    flows = np.array([*before[::-1], *after])
    _clear_still_parts(reference, earlier + later, flows)
    each = *flows[:middle], None, *flows[middle:]
    return [Motion(flow, reference.block, device) for flow in each]


def _sampled(image: np.ndarray, flow: np.ndarray, border: int = cv2.BORDER_REPLICATE) -> np.ndarray:
    method = cv2.INTER_NEAREST | cv2.WARP_RELATIVE_MAP
    return cv2.remap(image, flow, None, method, borderMode=border)
