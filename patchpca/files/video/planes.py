"""Denoising the planes of video frames as they are stored, with no resampling of the result."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from patchpca.ops import fused
from patchpca.support.array_types import as_tensor
from patchpca.support.dct import dct_matrix

Denoiser = Callable[[Iterator[np.ndarray]], Iterator[np.ndarray]]

FULL_RANGE = 2  # as FFmpeg numbers it
_SAMPLINGS = {(1, 1): "444", (2, 1): "422", (2, 2): "420", (4, 1): "411", (4, 4): "410"}
# The denoiser takes three channels as RGB and turns them by this matrix into luma and chroma.
# Its transpose therefore hands Y, U and V over as they are, in floats and with no loss.
_OPPONENT = dct_matrix(3).astype(np.float32)


class Part(NamedTuple):
    """Samples that make up one sequence for the denoiser."""

    take: Callable[[Any], np.ndarray]
    put: Callable[[Any, np.ndarray, int], None]  # the frame, its result and its number


def bits(frame: Any) -> int:
    return max(component.bits for component in frame.format.components)


def has_alpha(frame: Any) -> bool:
    return any(component.is_alpha for component in frame.format.components)


def _subsampling(format: Any) -> tuple[int, int]:
    return 4 // format.chroma_width(4), 4 // format.chroma_height(4)


def is_subsampled(frame: Any) -> bool:
    return _subsampling(frame.format) != (1, 1)


def planar(frame: Any) -> Any:
    """`frame` with a plane for each component. Packed samples are only moved."""
    format, depth, alpha = frame.format, bits(frame), "a" * has_alpha(frame)
    if format.is_bayer or depth > 16 or "f16" in format.name or format.name.startswith("xyz"):
        raise ValueError(f"its pixel format, {format.name}, cannot be denoised")
    if format.name.startswith("gray"):  # FFmpeg shows it so, and a decoder may add chroma to it
        frame.color_range = frame.color_range or FULL_RANGE
    if format.has_palette:
        name = "gbrap" if frame.to_ndarray(format="rgba")[..., 3].min() < 255 else "gbrp"
    elif len(frame.planes) == len(format.components) and depth >= 8 and not format.is_big_endian:
        return frame
    elif format.is_rgb or (alpha and len(format.components) == 2):
        name = f"gbr{alpha}p"
    elif len(format.components) == 1:
        name = "gray"
    else:
        name = f"yuv{alpha}{_SAMPLINGS[_subsampling(format)]}p"
    return frame.reformat(format=name + f"{depth}le" * (depth > 8))


def views(frame: Any, rows: slice = slice(None)) -> list[np.ndarray]:
    """The planes other than alpha, in the frame's own memory: Y, U and V, or R, G and B."""
    dtype = np.dtype("<u2" if bits(frame) > 8 else "u1")
    found = []
    for component in frame.format.components:
        if not component.is_alpha:
            plane = frame.planes[component.plane]
            lines = np.frombuffer(plane, dtype).reshape(plane.height, -1)
            found.append(lines[:: 1 if plane.line_size > 0 else -1, : plane.width][rows])
    return found


def _store(plane: np.ndarray, values: np.ndarray, frame: Any, number: int) -> None:
    """Into a `plane` of the frame that has this `number`."""
    out, result = (as_tensor(one)[None, None] for one in (plane.copy(), values.astype(np.float32)))
    fused.write_out(out, out.clone(), result, (number, 0, 0), limits=(0, 2 ** bits(frame) - 1))
    plane[...] = out[0, 0].numpy()


def _take_stored(frame: Any, rows: slice, count: int) -> np.ndarray:
    planes = views(frame, rows)
    return np.stack(planes, axis=-1) if count > 1 else planes[0].copy()


def _put_stored(frame: Any, clean: np.ndarray, number: int, rows: slice) -> None:
    for index, values in enumerate(np.atleast_3d(clean).transpose(2, 0, 1)):
        views(frame, rows)[index][...] = np.minimum(values, 2 ** bits(frame) - 1)


def _take_chroma(frame: Any, rows: slice) -> np.ndarray:
    """With a reduced luma, scaled to keep its noise, that shows edges and where things move."""
    luma, u, v = views(frame, rows)
    (across, down), (height, width) = _subsampling(frame.format), u.shape
    lacking = height * down - luma.shape[0], width * across - luma.shape[1]
    luma = np.pad(luma, [(0, max(count, 0)) for count in lacking], "edge").astype(np.float32)
    total = sum(luma[y::down, x::across][:height] for y, x in np.ndindex(down, across))
    middle = np.float32(2 ** (bits(frame) - 1))
    return np.stack([total / (down * across) ** 0.5, u - middle, v - middle], axis=-1) @ _OPPONENT


def _put_chroma(frame: Any, clean: np.ndarray, number: int, rows: slice) -> None:
    for plane, axis in zip(views(frame, rows)[1:], _OPPONENT[1:], strict=True):
        _store(plane, clean @ axis + 2 ** (bits(frame) - 1), frame, number)


def _parts(frame: Any) -> Iterator[Part]:
    count = len(views(frame))
    is_yuv = count == 3 and not frame.format.is_rgb
    # The two fields of an interlaced frame show different moments.
    for rows in (slice(0, None, 2), slice(1, None, 2)) if frame.interlaced_frame else [slice(None)]:
        take = partial(_take_stored, rows=rows, count=1 if is_yuv else count)
        yield Part(take, partial(_put_stored, rows=rows))
        if is_yuv:
            yield Part(partial(_take_chroma, rows=rows), partial(_put_chroma, rows=rows))


def denoised(first: Any, frames: Iterator[Any], denoise: Denoiser) -> Iterator[Any]:
    """`frames`, which begin with `first`, each changed in place so that it keeps its tags."""
    parts = list(_parts(first))
    # itertools.tee would hold on to dozens of frames that every reader has passed.
    queues: list[deque[Any]] = [deque() for _ in range(len(parts) + 1)]

    def branch(own: deque[Any]) -> Iterator[Any]:
        while own or (frame := next(frames, None)) is not None:
            if not own:
                for queue in queues:
                    queue.append(frame)
            yield own.popleft()

    results = [denoise(map(part.take, branch(queues[i]))) for i, part in enumerate(parts, 1)]
    for number, (frame, *cleaned) in enumerate(zip(branch(queues[0]), *results, strict=True)):
        frame.make_writable()  # the decoder may still predict from it
        for part, clean in zip(parts, cleaned, strict=True):
            part.put(frame, clean, number)
        yield frame
