"""A video on its way from a reader, through the denoiser, to a writer."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

import patchpca
from patchpca.files import comparison
from patchpca.files.denoised import DenoiseOptions
from patchpca.files.document import Metadata, Raster, ReadOptions
from patchpca.files.memory import return_free_memory
from patchpca.files.region import Region

try:
    from patchpca.files.video import encoders, other_streams, planes, reading, writing
except ModuleNotFoundError as error:
    raise ImportError("video needs the video extra: pip install 'patchpca[video]'") from error

_MEASURED, _MEASURED_EVERY = 6, 50  # frames in a row, for the figure that is printed
_SAMPLED = 16  # the first frames, in which a region's noise is measured
_RARE_MATRICES = {3, 8, *range(10, 256)}  # H.273's numbers for YCgCo, ICtCp and others
_ORIENTATIONS = {-90: 6, 90: 8, 180: 3, -180: 3}  # EXIF's, by degrees counter-clockwise


class DenoisedVideo:
    def __init__(
        self,
        source: Path,
        container: str | None,
        read: ReadOptions,
        options: DenoiseOptions,
        crf: int | None,
    ) -> None:
        if read.along not in (None, "T"):
            raise ValueError(f"a video is denoised along T, and has no axis {read.along}")
        self._options, self._reader = options, reading.Reader(source, read)
        try:
            self._writer = writing.Writer(self._reader, container or self._reader.container, crf)
        except BaseException:
            self._reader.close()  # Windows cannot move or replace a file that is open
            raise
        self.rehearse, self.close = self._writer.rehearse, self._reader.close
        self.comparison: comparison.Comparison | None = None
        self._variances: list[float] = []
        self.summary = self.left_out = ""
        self.removed_little = True  # until a frame shows otherwise

    def write(self, path: Path, advance: Callable[[float | None], None], compare: bool) -> None:
        count, self.left_out = self._writer.write(path, self._frames(advance, compare))
        self.summary = self._summary(count)

    @property
    def sigma(self) -> float:
        """As given, or else of the luma or the RGB of a sample of the frames."""
        given = self._options.sigma
        return given if isinstance(given, float | int) else math.sqrt(np.mean(self._variances))

    def _summary(self, count: int) -> str:
        reader, first, copied = self._reader, self._reader.first, self._writer.others.copied
        codec = encoders.title_of(reader.stream)
        parts = [reader.container, f"{first.width}×{first.height}"]
        parts += [f"{planes.bits(first)}-bit {codec}" + " interlaced" * first.interlaced_frame]
        parts += [f"{count} frame" + "s" * (count > 1)]
        parts += ["alpha copied"] * planes.has_alpha(first)
        parts += dict.fromkeys(f"{other_streams.name_of(one)} copied" for one in copied)
        parts += [f"{self.left_out} left out"] * bool(self.left_out)
        return ", ".join([*parts, f"written as {encoders.ENCODERS[self._writer.encoder].title}"])

    def _frames(self, advance: Callable[[float | None], None], compare: bool) -> Iterator[Any]:
        from patchpca.stacks import denoise_frames

        arguments = self._options.arguments()
        del arguments["rician"]
        del arguments["model"]
        reader, compared, measured, given = self._reader, {}, {}, arguments.pop("sigma")

        def denoised(part: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
            noise = given
            if isinstance(given, Region):
                noise = self._noise_in(given, first := list(islice(part, _SAMPLED)))
                part = chain(iter(first), part)
                del first
            yield from denoise_frames(part, sigma=noise, **arguments)

        def watched() -> Iterator[Any]:
            has_middle, clip = False, []
            for index, frame in enumerate(reader.frames):
                if given is None and index % _MEASURED_EVERY == 0:
                    measured[frame.pts] = _brightness(frame)
                if given is None and index % _MEASURED_EVERY < _MEASURED:
                    clip.append(_brightness(frame))
                if len(clip) == _MEASURED:
                    self._measure(clip)
                is_late = (reader.share_done(frame) or 0) >= 0.5
                if compare and (index == 0 or (is_late and not has_middle)):
                    compared[frame.pts], has_middle = _rgb(frame), is_late
                yield frame
            if clip and not self._variances:
                self._measure(clip)

        is_idle = not (arguments["strength"] or arguments.get("remove_outliers"))
        for frame in watched() if is_idle else planes.denoised(reader.first, watched(), denoised):
            if (before := measured.pop(frame.pts, None)) is not None:
                self.removed_little &= comparison.removed_little(before, _brightness(frame))
            if (before := compared.pop(frame.pts, None)) is not None:
                raster = Raster(before.shape, before.dtype, before.copy, "rgb")
                metadata = Metadata(orientation=_ORIENTATIONS.get(frame.rotation, 1))
                self.comparison = comparison.compare(before, _rgb(frame), raster, metadata)
            advance(reader.share_done(frame))
            return_free_memory()
            yield frame

    def _measure(self, clip: list[np.ndarray]) -> None:
        noise = patchpca.estimate_noise(np.stack(clip), channel_axis=-1, time_axis=0)
        self._variances.append(noise.sigma**2)
        clip.clear()

    def _noise_in(self, region: Region, frames: list[np.ndarray]) -> "patchpca.Noise":
        """Of one part of the frames, such as a field or the chroma, which may be smaller."""
        first = self._reader.first
        size = first.height, first.width
        box = region.stored(size, _ORIENTATIONS.get(first.rotation, 1))
        rows, cols = (
            slice(part.start * own // whole, part.stop * own // whole)
            for part, own, whole in zip(box, frames[0].shape, size, strict=False)
        )
        noise = patchpca.Noise.from_sample(
            np.stack([one[rows, cols] for one in frames]), time_axis=0
        )
        self._variances = self._variances or [noise.sigma**2]  # the first part is the brightness
        return noise


def _brightness(frame: Any) -> np.ndarray:
    """A copy of the luma or the RGB."""
    return np.dstack(planes.views(frame)[: 3 if frame.format.is_rgb else 1])


def _rgb(frame: Any) -> np.ndarray:
    if frame.colorspace in _RARE_MATRICES:  # FFmpeg cannot make RGB of these, so show the luma
        return np.dstack([(planes.views(frame)[0] >> planes.bits(frame) - 8).astype(np.uint8)] * 3)
    return frame.to_ndarray(format="rgb24").copy()
