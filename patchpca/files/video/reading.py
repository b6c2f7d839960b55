"""Decoding a video's frames, and setting the packets of its other streams aside."""

import math
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
from av.sidedata.sidedata import SideDataContainer
from av.stream import Disposition

from patchpca.files import formats
from patchpca.files.document import ReadOptions
from patchpca.files.video import CONTAINERS, PIPE, container_of, hidden_tags, planes
from patchpca.files.video.structure import is_truncated

_DAMAGED = "it is truncated or damaged"
_LONGEST_STEP_BACK = 1  # second
_LONGEST_HEADER = 512  # bytes, of y4m
_AHEAD = 4  # frames that are decoded while others are denoised
_LONGEST_SIDE = 32_766  # that OpenCV can warp
_WIDEST_INTERLEAVE = 2  # seconds by which sound may be stored after its picture
_ENCODER_NOTES = (b"x264 - core", b"x265 (build")  # after the 16 bytes that identify a message
_TIMECODES = ("GOP_TIMECODE", "S12M_TIMECODE")  # which FFmpeg also gives as a tag


class _StandardInput:
    """Counts its bytes, since only they tell that the last frame was cut short."""

    def __init__(self) -> None:
        self.start = b"" if sys.stdin.isatty() else sys.stdin.buffer.readline(_LONGEST_HEADER)
        if not self.start.startswith(b"YUV4MPEG2 "):
            raise ValueError("'-' takes y4m from a pipe, such as ffmpeg -i FILE -f yuv4mpegpipe -")
        self.count = 0

    def read(self, size: int) -> bytes:
        data = self.start[self.count : self.count + size] or sys.stdin.buffer.read(size)
        self.count += len(data)
        return data


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise ValueError(f"{_DAMAGED} ({error.strerror})") from error


class Reader:
    """`frames` gives the main picture in a planar format. Other packets collect in `waiting`."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        if not (container := container_of(path)):
            formats.first_bytes(path)  # names the cause if it cannot be read at all
            raise ValueError("it is truncated, damaged or not a video")
        if path != PIPE and is_truncated(path, container):
            raise ValueError("it is truncated")
        self.container, self.path, self.part = container, path, options.frames
        self._pipe = _StandardInput() if path == PIPE else None
        self.file = self.opened()
        pictures = [one for one in self.file.streams.video if not is_cover(one)]
        if not (pictures and pictures[0].codec_context):
            raise ValueError("it has no video stream that can be decoded")
        self.stream = pictures[0]
        self.rate = Fraction(self.stream.guessed_rate or self.stream.average_rate or 25)
        self.aspect = Fraction(self.stream.sample_aspect_ratio or 1)  # of a pixel
        options.check_size((self.stream.height, self.stream.width, 1))
        if max(self.stream.height, self.stream.width) > _LONGEST_SIDE:
            raise ValueError(f"its frames have a side of over {_LONGEST_SIDE:,} pixels, the limit")
        self.wanted = {stream.index for stream in self.file.streams}
        self.waiting: deque[av.Packet] = deque()
        self.side_data: set[str] = set()  # the kinds that the frames so far have carried
        # Not FFmpeg's own threads, which drop damaged last frames without an error.
        self._decoder = ThreadPoolExecutor(1)
        frames = self._in_order(self._decoded())
        self._begin(self._only(self.part, frames) if self.part else frames)
        self.tags = dict(self.stream.metadata)
        timecode = self.first.metadata.get("timecode", "")
        if timecode.strip("0:;") and "timecode" not in map(str.lower, self.tags):
            self.tags["timecode"] = timecode

    def _begin(self, frames: Iterator[Any]) -> None:
        if (first := next(frames, None)) is None:
            if self.part and self.part.start:
                raise ValueError(f"it ends before frame {self.part.start}")
            raise ValueError("it is truncated or has no frames")
        self.first, self.frames = first, chain([first], frames)
        self.start: Fraction = first.pts * first.time_base

    def opened(self, options: dict[str, str] | None = None) -> Any:
        # With the format named, a file cannot pose as a playlist that leads to other files.
        source, muxer = self._pipe or str(self.path.absolute()), CONTAINERS[self.container].muxer
        with _naming_damage():
            return av.open(source, "r", muxer, options, metadata_errors="surrogateescape")

    def cut_margins(self, left: int, top: int, right: int, bottom: int) -> None:
        window = f"iw-{left + right}:ih-{top + bottom}:{left}:{top}"
        self._begin(hidden_tags.filtered(self.frames, "crop", window))

    @property
    def y4m_header(self) -> bytes | None:
        if self.container != "y4m":
            return None
        start = self._pipe.start if self._pipe else formats.first_bytes(self.path)
        return start.partition(b"\n")[0]

    def close(self) -> None:
        self._decoder.shutdown()
        self.file.close()

    def share_done(self, frame: Any) -> float | None:
        length = (self.file.duration or 0) / av.time_base
        if self.part:
            rest = length - self.part.start / self.rate if length else math.inf
            length = min(rest, ((self.part.stop or math.inf) - self.part.start) / self.rate)
        return float(frame.time - self.start) / length if 0 < length < math.inf else None

    def _only(self, part: slice, frames: Iterator[Any]) -> Iterator[Any]:
        """Frames can be counted exactly only by decoding them, so it does not seek."""
        end = 0.0
        for index, frame in enumerate(frames):
            if index <= part.start:
                self.waiting = deque(one for one in self.waiting if not is_over(one, frame.time))
            if part.start <= index < (part.stop or math.inf):
                end = frame.time
                yield frame
            elif index > part.start and frame.time > end + _WIDEST_INTERLEAVE * bool(self.wanted):
                return

    def _decoded(self) -> Iterator[Any]:
        end, ahead = 0, 0
        decoding: deque[Future[list[Any]]] = deque()
        with _naming_damage():
            for packet in self.file.demux():
                if packet.is_corrupt:
                    raise ValueError(_DAMAGED)
                if packet.stream.index == self.stream.index:
                    end = max(end, (packet.pos or 0) + packet.size)
                    # An empty packet with a time repeats a frame, and would end the decoding.
                    if packet.size or packet.dts is None:
                        decoding.append(self._decoder.submit(packet.decode))
                    while len(decoding) > ahead:
                        for frame in decoding.popleft().result():
                            yield frame
                            ahead = _AHEAD  # only now, since the decoder's tags were being read
                elif packet.size and packet.stream.index in self.wanted:
                    self.waiting.append(packet)
            for rest in decoding:
                yield from rest.result()
        size = self._pipe.count if self._pipe else self.file.size
        if self.container == "y4m" and end < size:
            raise ValueError("it is truncated")

    def _in_order(self, frames: Iterator[Any]) -> Iterator[Any]:
        """With the rising timestamps and the one size that an encoder needs."""
        base, last, length, layout = self.stream.time_base, None, 0, None
        delay = 0
        for frame in frames:
            if frame.is_corrupt:
                raise ValueError(_DAMAGED)
            layout = layout or (frame.width, frame.height, frame.format.name)
            if layout != (frame.width, frame.height, frame.format.name):
                raise ValueError("its frames change their size or format: split it there first")
            time = frame.best_effort_timestamp
            if self.container == "AVI":  # it has times only for decoding, which may run ahead
                delay = (frame.dts or 0) - (self.stream.start_time or 0) if last is None else delay
                time = None if frame.dts is None else frame.dts - delay
            if last is not None:
                time = last + length if time is None else time
                if (last - time) * base > _LONGEST_STEP_BACK:
                    raise ValueError("its timestamps jump back: split it there first")
                time = max(time, last + 1)
            self.side_data |= side_data_kinds(frame) - {"encoder's note", *_TIMECODES}
            frame = planes.planar(frame)
            frame.pts, frame.time_base = time or 0, base
            last, length = frame.pts, frame.duration
            yield frame


def side_data_kinds(frame: Any) -> set[str]:
    """As FFmpeg names them. Those that hold only zeros say nothing."""
    # `frame.side_data` would tie the frame into a cycle, which keeps its pixels in memory.
    found = SideDataContainer(frame)[:]  # type: ignore[call-arg]
    entries = ((entry.type.name, bytes(entry)) for entry in found)
    return {
        "encoder's note" if data.startswith(_ENCODER_NOTES, 16) else kind
        for kind, data in entries
        if any(data)
    }


def is_over(packet: Any, time: float | Fraction) -> bool:
    if packet.pts is None or is_cover(packet.stream):
        return False
    return (packet.pts + (packet.duration or 0)) * packet.time_base <= time


def is_cover(stream: Any) -> bool:
    return Disposition.attached_pic in stream.disposition
