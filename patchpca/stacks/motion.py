"""Following motion with OpenCV's dense inverse search, and the other uses of OpenCV on frames.

Images are float32 (H, W, c). Motion, and whatever else varies slowly, is kept at half their size.
"""

import math
from typing import NamedTuple

import numpy as np

try:
    import cv2
except ImportError as error:
    raise ImportError("time_axis needs OpenCV: pip install 'patchpca[video]'") from error

_SMALLEST_SIDE = 48  # that the search is given, since its pyramid needs some levels
_CONTRAST = 44  # grey levels for one standard deviation
_DESCENTS, _REFINEMENTS = 8, 3  # iterations of the search
# Motion has to fit better than no motion does, by this factor and over this area.
_STILL_BIAS, _COMPARED = 1.12, (9, 9)
_LEFT_OVER = (
    0.06  # the share of σ that denoising leaves in flat parts, which is not worth following
)
_FAINT_AREA = (7, 7)
_ROUND_TRIP = 0.4  # how far from its start a place may end up, when it is moved there and back


def interleaved(planar: np.ndarray) -> np.ndarray:
    """(c, H, W) as an image."""
    return cv2.merge(list(planar)).reshape(*planar.shape[1:], -1)


def separated(image: np.ndarray, planar: np.ndarray) -> np.ndarray:
    """The inverse of `interleaved`, written into `planar`."""
    cv2.split(image, list(planar))
    return planar


def resized(plane: np.ndarray, like: np.ndarray) -> np.ndarray:
    """At the height and width of `like`, which are about half or twice its own."""
    return cv2.resize(plane, like.shape[1::-1])


def spread(plane: np.ndarray, like: np.ndarray) -> np.ndarray:
    """A plane of half the size as an image of the shape of `like`."""
    return cv2.merge([resized(plane, like)] * like.shape[2]).reshape(like.shape)


def fade_faint_parts(plane: np.ndarray, variance: np.ndarray) -> None:
    """Bring `plane` (c, H, W) towards 0 wherever its mean square is less than `variance`."""
    energy = resized(np.einsum("chw,chw->hw", plane, plane), variance)
    energy = np.maximum(cv2.blur(energy, _FAINT_AREA), 1e-30)
    share = np.square(energy / (energy + len(plane) / 2 * variance))
    plane *= resized(share, plane[0])


def _grey(image: np.ndarray, like: np.ndarray) -> np.ndarray:
    channels = image.shape[2]
    return cv2.transform(resized(image, like), np.full((1, channels), 1 / channels))


def local_distance(image: np.ndarray, other: np.ndarray, like: np.ndarray) -> np.ndarray:
    """The mean squared difference around each place, at the half size of `like`."""
    difference = image - other
    return cv2.GaussianBlur(_grey(np.square(difference, out=difference), like), (3, 3), 0)


class Sketch(NamedTuple):
    """A denoised frame in grey, at half size, with a standard brightness and contrast."""

    grey: np.ndarray
    sigma: float  # of the noise that the frame had, in these units


def sketch_of(frame: np.ndarray, sigma: float) -> Sketch:
    grey = _grey(frame, frame[::2, ::2])
    mean, deviation = (value.item() for value in cv2.meanStdDev(grey))
    contrast = _CONTRAST / (math.hypot(deviation, sigma) or 1)
    return Sketch((grey - mean) * contrast, sigma * contrast)


def _flow(
    reference: np.ndarray, other: np.ndarray, sigma: float, is_fine: bool, guess: np.ndarray | None
) -> np.ndarray:
    height, width = reference.shape
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    search.setFinestScale(0 if is_fine else 1)
    search.setGradientDescentIterations(_DESCENTS)
    search.setVariationalRefinementIterations(_REFINEMENTS)
    margins = 0, max(_SMALLEST_SIDE - height, 0), 0, max(_SMALLEST_SIDE - width, 0)
    first, second = (
        cv2.copyMakeBorder(
            (one + 128).clip(0, 255).astype(np.uint8), *margins, cv2.BORDER_REPLICATE
        )
        for one in (reference, other)
    )
    if guess is not None:
        guess = cv2.copyMakeBorder(guess, *margins, cv2.BORDER_REPLICATE)
    flow = np.ascontiguousarray(search.calc(first, second, guess)[:height, :width])  # type: ignore[arg-type]
    # The search follows the noise where nothing moves, and spills over the edges of what does.
    moved, still = (
        cv2.blur(np.square(one - reference), _COMPARED) for one in (_sampled(other, flow), other)
    )
    moves = _STILL_BIAS * moved + (_LEFT_OVER * sigma) ** 2 < still
    return cv2.copyTo(flow, moves.view(np.uint8))


class Motion:
    """Where each pixel of a reference frame lies in another."""

    def __init__(
        self, reference: Sketch, other: Sketch, is_fine: bool, guess: np.ndarray | None = None
    ) -> None:
        """Fine motion takes three times as long to find, and carries changes back more sharply."""
        self._way_back = cv2.INTER_CUBIC if is_fine else cv2.INTER_LINEAR
        flow = None if other is reference else _flow(reference.grey, *other, is_fine, guess)
        self.flow = flow if flow is not None and flow.any() else None

    def aligned(self, *images: np.ndarray) -> list[np.ndarray]:
        """The other frame's images, as the reference would show them."""
        if self.flow is None:
            return list(images)
        flow = resized(2 * self.flow, images[0])
        return [_sampled(image, flow) for image in images]

    def aligned_sketch(self, plane: np.ndarray) -> np.ndarray:
        return plane if self.flow is None else _sampled(plane, self.flow, cv2.INTER_NEAREST)

    def returned(self, image: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `aligned` and of `aligned_sketch`.

        The weight becomes 0 at the places that the reference does not show.
        """
        if self.flow is None:
            return image, weight
        back = -_sampled(self.flow, -self.flow, cv2.INTER_NEAREST)
        there = _sampled(self.flow, back, cv2.INTER_NEAREST)
        shown = cv2.inRange(there + back, (-_ROUND_TRIP,) * 2, (_ROUND_TRIP,) * 2)
        weight = _sampled(weight, back, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT)
        moved = _sampled(image, resized(2 * back, image), self._way_back)
        return moved, cv2.copyTo(weight, shown)


def motions_from(middle: int, sketches: list[Sketch], is_fine: bool) -> list[Motion]:
    """From one frame to each. A search starts where the motion to a nearer frame points."""
    found: dict[int, Motion] = {}
    for index in sorted(range(len(sketches)), key=lambda index: abs(index - middle)):
        distance, guess = abs(index - middle), None
        if (
            distance > 1
            and (nearer := found[index + (1 if index < middle else -1)].flow) is not None
        ):
            guess = nearer * (distance / (distance - 1))
        found[index] = Motion(sketches[middle], sketches[index], is_fine, guess)
    return [found[index] for index in range(len(sketches))]


def _sampled(
    image: np.ndarray,
    flow: np.ndarray,
    method: int = cv2.INTER_CUBIC,
    border: int = cv2.BORDER_REPLICATE,
) -> np.ndarray:
    moved = cv2.remap(image, flow, None, method | cv2.WARP_RELATIVE_MAP, borderMode=border)
    return moved.reshape(image.shape)
