"""`denoise_frames`: video of any length, in constant memory."""

import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice

import numpy as np
import torch

from patchpca.arrays import progress
from patchpca.arrays.axes import ChannelAxis, Color, read_axes
from patchpca.arrays.method import Group
from patchpca.arrays.planes import Planes, whole_box
from patchpca.arrays.settings import Settings, checked_settings
from patchpca.arrays.source import Source
from patchpca.arrays.tile import Job, Tile
from patchpca.noise.description import Noise
from patchpca.stacks.video import Video
from patchpca.support import array_types
from patchpca.support.forking import survive_forks
from patchpca.support.precision import CPU, plain_torch


def denoise_frames(
    frames: Iterable[np.ndarray],
    sigma: float | Noise | None = None,
    *,
    strength: float = 1.0,
    chroma: float = 1.0,
    grain: float = 0.0,
    quality: str = "balanced",
    remove_outliers: bool = False,
    color: Color = "auto",
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> Iterator[np.ndarray]:
    """Denoise frames as they come, with the result of `denoise(np.stack(frames), time_axis=0)`.

    The frames are (H, W) or (H, W, C), all of one shape and type. Each is copied, so a reader may
    use its buffer again. At most 24 are held at a time. `sigma` describes one frame, and the other
    arguments are those of `denoise`.

    >>> noisy = np.random.default_rng(0).normal(100, 10, (12, 64, 64))
    >>> bool(np.std(list(denoise_frames(iter(noisy)))) < 1)
    True
    """
    if color == "spectral":
        raise ValueError("color='spectral' cannot be combined with denoising across frames")
    options = strength, chroma, grain, quality, remove_outliers, None, device, backend
    return _streamed(_alike(frames), sigma, color, checked_settings(None, *options))


def _alike(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    first = None
    for number, frame in enumerate(frames):
        if not isinstance(frame, np.ndarray):
            raise TypeError(f"a frame must be a NumPy array, not {type(frame).__name__}")
        array_types.check_image(frame, "a frame")
        if frame.ndim not in (2, 3) or not frame.size:
            raise ValueError(f"a frame must be (H, W) or (H, W, C), not {frame.shape}")
        kind = f"{frame.dtype} {frame.shape}"
        if kind != (first := first or kind):
            raise ValueError(f"frame {number} is {kind}, and those before it are {first}")
        yield frame.copy()


def _streamed(
    frames: Iterator[np.ndarray], sigma: float | Noise | None, color: Color, settings: Settings
) -> Iterator[np.ndarray]:
    from patchpca.stacks.windows import SlidingWindow

    if (first := next(frames, None)) is None:
        return
    survive_forks()
    channel_axis: ChannelAxis = -1 if first.ndim == 3 and first.shape[2] > 4 else "auto"
    clip = Source.of(first[None], read_axes(first[None], channel_axis, color, time_axis=0), sigma)
    if clip.sigma_map is not None:
        raise ValueError("denoise_frames takes one sigma or a Noise, and no map")
    if settings.changes_nothing:
        for frame in chain([first], frames):
            progress.listener.get()(math.prod(clip.planes().extent))
            yield frame
        return
    frames, (groups, _, *size) = chain([first], frames), clip.planes().extent
    # Channels that are denoised apart each have a window of their own.
    method, windows = Video(), [SlidingWindow(settings) for _ in range(groups)]
    extent = (groups, sys.maxsize, *size)
    sampled: list[list[Planes]] = []
    waiting: deque[np.ndarray] = deque()
    numbers = count()

    def planes_of(frame: np.ndarray) -> Planes:
        return clip._replace(image=frame[None]).planes()

    def written() -> Iterator[np.ndarray]:
        while len(waiting) > len(windows[0].frames):
            yield array_types.in_byte_order_of(first, waiting.popleft())

    while group := deque(islice(frames, method.group_size)):
        leaders = sampled[-method.leaders :]
        sampled = [*leaders, *(method.samples(planes_of(one), sigma is None) for one in group)]
        joined, layers = [_joined(each) for each in zip(*sampled, strict=True)], []
        for index in range(groups):
            given = None if clip.given is None else clip.given[index].repeat(len(group))
            own = [sample.at(index) for sample in joined]
            with plain_torch(CPU):
                layers.append(method.analyse(Group(own, len(leaders), given, tuple(size), False)))
        for place in range(len(group)):
            frame, number = group.popleft(), next(numbers)
            waiting.append(out := array_types.empty_like(frame))
            if clip.axes.has_alpha:
                out[..., 3] = frame[..., 3]
            held = (slice(0, groups), slice(number, number + 1), *whole_box(tuple(size)))
            job = Job(
                planes_of(frame),
                held,
                planes_of(out).pixels,
                held,
                settings,
                extent,
                clip.numbering(extent),
            )
            for index, window in enumerate(windows):
                box = (slice(index, index + 1), *held[1:])
                with plain_torch(settings.device):
                    window.add(Tile(job, box, box, layers[index][place : place + 1]))
            yield from written()
    with plain_torch(settings.device):
        for window in windows:
            window.drain()
    yield from written()


def _joined(frames: tuple[Planes, ...]) -> Planes:
    parts = zip(*frames, strict=True)
    return Planes(*(None if part[0] is None else np.concatenate(part, -4) for part in parts))
