"""`denoise_frames`: video of any length, in constant memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np
import torch

from patchpca import array_types
from patchpca.arrays.arguments import checked_settings
from patchpca.arrays.inference import Settings
from patchpca.arrays.planes import Color, read_axes
from patchpca.forking import survive_forks
from patchpca.noise.description import Noise, PlaneNoise, noise_of_planes
from patchpca.stacks import methods, persistence, samples
from patchpca.stacks.stack import Stack, plain_torch


def denoise_frames(
    frames: Iterable[np.ndarray],
    sigma: float | Noise | None = None,
    *,
    strength: float = 1.0,
    chroma: float = 1.0,
    grain: float = 0.0,
    quality: str = "balanced",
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
    settings = checked_settings(None, strength, chroma, grain, quality, None, device, backend)
    return _denoised(_alike(frames), sigma, color, settings)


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


class _Reader:
    """Reads one group of frames after another, as `methods.read` reads those of an array."""

    def __init__(self, given: PlaneNoise | None) -> None:
        self.given = given
        self.mosaics: list[Stack] = []
        self.crops: list[Stack] = []

    def read(self, frames: list[Stack]) -> Iterator[tuple[PlaneNoise, np.void]]:
        """Each frame's noise and link."""
        has_leader, crops, given = bool(self.mosaics), None, None
        self.mosaics = [*self.mosaics[-1:], *map(samples.mosaics_of, frames)]
        if self.given is None:
            self.crops = [*self.crops[-persistence.LAG :], *map(persistence.crops_of, frames)]
            crops = _joined(self.crops)
        else:
            given = np.full(len(frames), self.given)
        size = frames[0].pixels.shape[2:]
        found = methods.read_group(_joined(self.mosaics), crops, size, given, has_leader)
        return zip(*found, strict=True)


def _joined(frames: list[Stack]) -> tuple[np.ndarray | None, ...]:
    parts = zip(*frames, strict=True)
    return tuple(None if part[0] is None else np.concatenate(part) for part in parts)


def _denoised(
    frames: Iterator[np.ndarray], sigma: float | Noise | None, color: Color, settings: Settings
) -> Iterator[np.ndarray]:
    from patchpca.stacks.video import Film

    if (first := next(frames, None)) is None:
        return
    survive_forks()
    axes = read_axes(first, -1 if first.ndim == 3 and first.shape[2] > 4 else "auto", color)
    shape, frames = axes.planes(first).shape, chain([first], frames)
    given = None if sigma is None else noise_of_planes(sigma, shape)
    films = [Film(settings) for _ in range(shape[0])]
    waiting: deque[np.ndarray] = deque()
    readers = [_Reader(None if given is None else given[index]) for index in range(len(films))]

    def layer(frame: np.ndarray, channels: int) -> Stack:
        alpha = axes.visibility(frame)
        return Stack(axes.planes(frame)[channels][None], None if alpha is None else alpha[None])

    def written() -> Iterator[np.ndarray]:
        while len(waiting) > len(films[0].frames):
            yield array_types.in_byte_order_of(first, waiting.popleft())

    while group := deque(islice(frames, samples.GROUP)):
        readings = [
            reader.read([layer(frame, channels) for frame in group])
            for channels, reader in enumerate(readers)
        ]
        while group:
            frame = group.popleft()
            waiting.append(out := array_types.empty_like(frame))
            if axes.has_alpha:
                axes.alpha(out)[...] = axes.alpha(frame)
            for channels, (film, reading) in enumerate(zip(films, readings, strict=True)):
                with plain_torch(settings.device):
                    film.add(layer(frame, channels), *next(reading), layer(out, channels).pixels)
            yield from written()
    with plain_torch(settings.device):
        for film in films:
            film.finish()
    yield from written()
