"""Following motion with OpenCV's dense inverse search.

Motion is found in sketches of the noisy frames, never in what a model made of them. The search
takes hard decisions, which would turn one backend's rounding into a different result.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.ops.backends import Coarse
from patchpca.ops.steps.blending import CELL
from patchpca.resampling import reduced

try:
    import cv2
except ImportError as error:
    raise ImportError("time_axis needs OpenCV: pip install 'patchpca[video]'") from error

_SMALLEST_SIDE = 24  # that the search is given, since its pyramid needs some levels
_CONTRAST = 44  # grey levels for one standard deviation
_BLUR = 0.5  # in pixels of a sketch, so that interpolating it takes little more noise away
_DESCENTS, _REFINEMENTS = 8, 2  # iterations of the search
_STIFFNESS = 60  # of the flow
# Motion has to fit better than no motion does, over this many pixels a side: by this share of its
# own misfit, and as much of the usual one, which is mostly noise.
_COMPARED, _STILL_BIAS = 18, 0.1
_ROUND_TRIP = 0.8  # how many pixels from its start a place may end up, moved there and back


class Sketch(NamedTuple):
    """A frame in grey, with a standard brightness and contrast."""

    halved: np.ndarray
    block: int  # the side of the squares for which motion is found: 2 or 4 pixels
    blocks: np.ndarray  # their means, as bytes


def sketch_of(x: Tensor, block: int) -> Sketch:
    """`x` is (1, c, H, W)."""
    grey = for_all_blocks(reduced(x.sum(1, keepdim=True), 2)[0, 0].cpu().numpy(), x, 2)
    mean, deviation = (value.item() for value in cv2.meanStdDev(grey))
    grey = (grey - mean) * (_CONTRAST / (deviation or 1))
    blocks = cv2.resize(grey, [-(-size // block) for size in x.shape[:1:-1]])
    blocks = (blocks + 128).clip(0, 255).astype(np.uint8)
    return Sketch(cv2.GaussianBlur(grey, (3, 3), _BLUR), block, blocks)


def for_all_blocks(plane: np.ndarray, x: Tensor, scale: int = CELL) -> np.ndarray:
    """From a value for each whole block of `x`. A partial block gets its neighbour's."""
    down, across = (
        -(-size // scale) - has for size, has in zip(x.shape[2:], plane.shape, strict=True)
    )
    return cv2.copyMakeBorder(plane, 0, down, 0, across, cv2.BORDER_REPLICATE)


def on_device(planes: np.ndarray, device: torch.device, scale: int = CELL) -> Coarse:
    """A value for each block, (h, w) or (count, h, w), as a flow or a weight for `blend`."""
    tensor = torch.from_numpy(np.ascontiguousarray(planes, np.float32))
    return Coarse(tensor.view(1, -1, *planes.shape[-2:]).to(device), scale)


def averaged(plane: np.ndarray, side: int) -> np.ndarray:
    """Not as a running sum, in which one large value would spoil those after it."""
    weights = np.full(side, 1 / side)
    return cv2.sepFilter2D(plane, -1, weights, weights)


def spread_out(plane: np.ndarray) -> np.ndarray:
    """Each value becomes the largest beside it."""
    return cv2.dilate(plane, np.ones((3, 3), np.uint8))


def _resized(image: np.ndarray, like: np.ndarray) -> np.ndarray:
    return cv2.resize(image, like.shape[1::-1])


def _flow(reference: Sketch, other: Sketch, guess: np.ndarray | None) -> np.ndarray:
    """(h, w, 2), in blocks."""
    (height, width), block = reference.blocks.shape, reference.block
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    search.setFinestScale(0)
    search.setGradientDescentIterations(_DESCENTS)
    search.setVariationalRefinementIterations(_REFINEMENTS)
    search.setVariationalRefinementAlpha(_STIFFNESS)
    margins = 0, max(_SMALLEST_SIDE - height, 0), 0, max(_SMALLEST_SIDE - width, 0)
    inputs: list[Any] = [
        None if one is None else cv2.copyMakeBorder(one, *margins, cv2.BORDER_REPLICATE)
        for one in (reference.blocks, other.blocks, guess)
    ]
    flow = np.ascontiguousarray(search.calc(*inputs)[:height, :width])
    # The search follows the noise where nothing moves, and spills over the edges of what does.
    aligned = _sampled(other.halved, _resized(flow * (block / 2), other.halved), cv2.INTER_CUBIC)
    moved, still = (
        averaged(_resized(np.square(one - reference.halved), flow), _COMPARED // block | 1)
        for one in (aligned, other.halved)
    )
    moves = still - moved > _STILL_BIAS * (moved + np.median(moved[::4, ::4]))
    return cv2.copyTo(flow, moves.view(np.uint8))


class Motion:
    """Where each pixel of a reference frame lies in another. Planes have a value for each cell."""

    def __init__(self, reference: Sketch, other: Sketch, guess: np.ndarray | None = None) -> None:
        flow = None if other is reference else _flow(reference, other, guess)
        self.block = other.block
        self.flow = flow if flow is not None and flow.any() else None
        if self.flow is not None:
            self._back = -_sampled(self.flow, -self.flow)
            missed, most = _sampled(self.flow, self._back) + self._back, _ROUND_TRIP / self.block
            self._shown = cv2.inRange(missed, (-most, -most), (most, most))

    def there(self, device: torch.device) -> Coarse | None:
        """The flow that shows the other frame as the reference would."""
        return None if self.flow is None else self._in_pixels(self.flow, device)

    def back(self, device: torch.device) -> Coarse | None:
        return None if self.flow is None else self._in_pixels(self._back, device)

    def _in_pixels(self, flow: np.ndarray, device: torch.device) -> Coarse:
        return on_device(
            np.multiply(flow.transpose(2, 0, 1), self.block, order="C"), device, self.block
        )

    def aligned(self, plane: np.ndarray) -> np.ndarray:
        return plane if self.flow is None else _sampled(plane, self._for_cells(self.flow, plane))

    def returned(self, weight: np.ndarray) -> np.ndarray:
        """The inverse of `aligned`, with 0 at the places that the reference does not show."""
        if self.flow is None:
            return weight
        shown = _resized(self._shown, weight) * np.float32(1 / 255)
        return shown * _sampled(
            weight, self._for_cells(self._back, weight), border=cv2.BORDER_CONSTANT
        )

    def _for_cells(self, flow: np.ndarray, plane: np.ndarray) -> np.ndarray:
        return _resized(flow, plane) * (self.block / CELL)


def motions_from(middle: int, sketches: list[Sketch]) -> list[Motion]:
    """From one frame to each. A search starts where the motion to a nearer frame points."""

    def outwards(others: list[Sketch]) -> list[Motion]:
        found: list[Motion] = []
        for distance, other in enumerate(others, 1):
            nearer = found[-1].flow if found else None
            guess = None if nearer is None else nearer * (distance / (distance - 1))
            found.append(Motion(sketches[middle], other, guess))
        return found

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # one search keeps few cores busy
        before, after = pool.map(outwards, (sketches[:middle][::-1], sketches[middle + 1 :]))
    return [*before[::-1], Motion(sketches[middle], sketches[middle]), *after]


def _sampled(
    image: np.ndarray,
    flow: np.ndarray,
    method: int = cv2.INTER_NEAREST,
    border: int = cv2.BORDER_REPLICATE,
) -> np.ndarray:
    return cv2.remap(image, flow, None, method | cv2.WARP_RELATIVE_MAP, borderMode=border)
