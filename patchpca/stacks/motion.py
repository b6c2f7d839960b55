"""Following motion from a reference frame to another, with OpenCV's dense inverse search."""

import numpy as np

try:
    import cv2
except ImportError as error:
    raise ImportError("time_axis needs OpenCV: pip install 'patchpca[video]'") from error

_SMALLEST_SIDE = 48  # that the search is given, since its pyramid needs some levels
_CONTRAST = 44  # grey levels for one standard deviation
_COMPARED = (11, 11)  # the area, at half size, over which motion has to beat no motion
_STILL_BIAS = 1.05


def sketch_of(frame: np.ndarray) -> np.ndarray:
    """A denoised frame (H, W, c) in grey, at half size, with a standard brightness and contrast."""
    height, width = (-(-size // 2) for size in frame.shape[:2])
    small = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
    grey = small.reshape(height, width, -1) @ np.ones(frame.shape[2], np.float32)
    grey -= grey.mean()
    return grey * np.float32(_CONTRAST / (grey.std(dtype=np.float64) or 1))


def blurred(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.blur(image, (side, side))


class Motion:
    """Where each pixel of the reference lies in another frame. Images are float32 (H, W, c)."""

    def __init__(self, reference: np.ndarray, other: np.ndarray, is_fine: bool) -> None:
        """Takes the frames' sketches. A fine search is three times as slow."""
        height, width = reference.shape
        search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        search.setFinestScale(0 if is_fine else 1)
        margins = 0, max(_SMALLEST_SIDE - height, 0), 0, max(_SMALLEST_SIDE - width, 0)
        first, second = (
            cv2.copyMakeBorder(
                (one + 128).clip(0, 255).astype(np.uint8), *margins, cv2.BORDER_REPLICATE
            )
            for one in (reference, other)
        )
        flow = np.ascontiguousarray(search.calc(first, second, None)[:height, :width])  # type: ignore[call-overload]
        # The search follows the noise where nothing moves, and spills over the edges of what does.
        moved, still = (
            cv2.blur(np.square(one - reference), _COMPARED)
            for one in (_sampled(other, flow), other)
        )
        self.flow = cv2.copyTo(flow, (_STILL_BIAS * moved < still).view(np.uint8))

    def aligned(self, *images: np.ndarray) -> list[np.ndarray]:
        """The other frame's images, as the reference would show them."""
        flow = _enlarged(2 * self.flow, images[0])
        return [_sampled(image, flow) for image in images]

    def aligned_sketch(self, image: np.ndarray) -> np.ndarray:
        """The same for a positive image of a sketch's size."""
        return _sampled(image, self.flow, cv2.INTER_NEAREST)

    def returned(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `aligned`, and a sketch that is 1 where the reference shows the place."""
        back = -_sampled(self.flow, -self.flow, cv2.INTER_LINEAR)
        # A place outside the reference gets a flow that cannot lead back to it.
        there = cv2.remap(
            self.flow, back, None, cv2.INTER_NEAREST | cv2.WARP_RELATIVE_MAP,  # type: ignore[call-overload]
            borderMode=cv2.BORDER_CONSTANT, borderValue=(1e6, 1e6),
        )  # fmt: skip
        shown = cv2.inRange(there + back, (-0.4, -0.4), (0.4, 0.4)) / np.float32(255)  # type: ignore[call-overload]
        return _sampled(image, _enlarged(2 * back, image)), shown


def resized(image: np.ndarray, like: np.ndarray) -> np.ndarray:
    """An image of one channel, (H, W), at the size of another."""
    return cv2.resize(image, like.shape[1::-1], interpolation=cv2.INTER_AREA)


def _enlarged(flow: np.ndarray, like: np.ndarray) -> np.ndarray:
    return cv2.resize(flow, like.shape[1::-1])


def _sampled(image: np.ndarray, flow: np.ndarray, method: int = cv2.INTER_CUBIC) -> np.ndarray:
    method |= cv2.WARP_RELATIVE_MAP
    moved = cv2.remap(image, flow, None, method, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
    return moved.reshape(image.shape)
