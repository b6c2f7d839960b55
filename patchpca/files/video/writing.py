"""Encoding frames beside copies of the input's other streams."""

import struct
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch
from av.video.frame import PictureType

from patchpca.files.video import CONTAINERS, PIPE, encoders, hidden_tags, y4m
from patchpca.files.video.other_streams import RICH_CONTAINERS, OtherStreams
from patchpca.files.video.reading import Reader

_MOST_THREADS = 8  # each holds frames of its own
_COLOR_TAGS = ("colorspace", "color_primaries", "color_trc")
_UNSPECIFIED = 2
_TOP_FIRST, _BOTTOM_FIRST = 4, 5  # FFmpeg's orders of interleaved fields
# What a frame can carry and PyAV cannot hand to an encoder or a container.
_UNWRITABLE = {
    "DOVI_METADATA": "Dolby Vision metadata",
    "DYNAMIC_HDR_PLUS": "HDR10+ metadata",
    "AMBIENT_VIEWING_ENVIRONMENT": "HDR viewing conditions",
    "SPHERICAL": "360° layout",
    "STEREO3D": "3-D layout",
    "ICC_PROFILE": "ICC profile",
}
_ONLY_IN_X26 = {
    "MASTERING_DISPLAY_METADATA": "HDR light levels",
    "CONTENT_LIGHT_LEVEL": "HDR light levels",
    "A53_CC": "closed captions",
}


class Writer:
    """Settles at once what the output will hold, so that a refusal comes before any work."""

    def __init__(self, reader: Reader, container: str) -> None:
        self._reader, self._container = reader, container
        self._muxer = CONTAINERS[container].muxer
        self.encoder = encoders.choose(container, reader.stream, reader.first)
        self.others = OtherStreams(reader, container)
        self.left_out = " and ".join(dict.fromkeys([*self._lost_tags(), *self.others.left_out]))

    def _lost_tags(self) -> Iterator[str]:
        reader, first, container = self._reader, self._reader.first, self._container
        lost = _UNWRITABLE | ({} if self.encoder in encoders.X26 else _ONLY_IN_X26)
        yield from (title for kind, title in lost.items() if kind in first.side_data)
        if container not in RICH_CONTAINERS:
            yield from ["rotation"] * ("DISPLAYMATRIX" in first.side_data)
            yield from ["chapters"] * bool(reader.file.chapters())
        if container == "y4m" and any(getattr(first, tag) != _UNSPECIFIED for tag in _COLOR_TAGS):
            yield "colour tags"
        if first.interlaced_frame and self.encoder in ("libx265", "libvpx-vp9"):
            yield "interlacing"
        if reader.aspect != 1 and container in ("Matroska", "WebM"):
            yield from ["pixel aspect ratio"] * (self.encoder in ("libvpx-vp9", "prores_ks"))
        if ("alpha_mode", "1") in ((k.lower(), v) for k, v in reader.stream.metadata.items()):
            yield "alpha"  # FFmpeg's own VP9 decoder passes over it

    def write(self, path: Path, frames: Iterator[Any]) -> int:
        """Write `frames` and the packets that wait beside them. Returns the count of frames."""
        if self._container == "y4m":
            with nullcontext(sys.stdout.buffer) if path == PIPE else path.open("wb") as file:
                count = y4m.write(file, self._reader, frames)
        else:
            count = self._encode(path, frames)
        if path != PIPE:
            self._read_back(path, count)
        return count

    def _encode(self, path: Path, frames: Iterator[Any]) -> int:
        reader, target = self._reader, str(path.absolute())
        options = self.others.muxer_options(path.suffix)
        if self.encoder == "ffv1" and reader.aspect != 1:  # it takes that from the frames alone
            frames = hidden_tags.with_aspect(frames, reader.aspect)
        with av.open(
            target, "w", self._muxer, container_options=options, metadata_errors="surrogateescape"
        ) as file:
            file.metadata.update(reader.file.metadata)
            file.set_chapters(reader.file.chapters())
            for old in sorted([reader.stream, *self.others.copied], key=lambda one: one.index):
                if old is reader.stream:
                    main = self._add_main(file)
                else:
                    self.others.add(file, old)
            file.start_encoding()
            return self._mux(file, main, frames)

    def _add_main(self, file: Any) -> Any:
        reader = self._reader
        old: Any = reader.stream
        first = reader.first
        threads = min(torch.get_num_threads(), _MOST_THREADS)
        options = encoders.options(self.encoder, self._container, first, threads)
        options["chroma_sample_location"] = hidden_tags.chroma_location(old)
        base = 1 / reader.rate if self._container == "AVI" else old.time_base
        new: Any = file.add_stream(self.encoder, reader.rate, options, time_base=base)
        new.metadata.update(_still_true(old.metadata))
        new.disposition = old.disposition.value
        new.width, new.height = first.width, first.height
        new.pix_fmt = encoders.pixel_format(self.encoder, first)
        new.field_order, new.thread_type = old.field_order, "AUTO"
        if first.interlaced_frame and not old.field_order:
            new.field_order = _BOTTOM_FIRST if hidden_tags.is_bottom_first(first) else _TOP_FIRST
        for tag in ("color_range", *_COLOR_TAGS):
            setattr(new, tag, getattr(first, tag))
        if old.sample_aspect_ratio:
            new.sample_aspect_ratio = old.sample_aspect_ratio
        if matrix := first.side_data.get("DISPLAYMATRIX"):
            new.set_display_matrix(struct.unpack("9i", matrix))
        if self.encoder == "libx265" and self._container in ("MP4", "QuickTime"):
            new.codec_tag = "hvc1"  # Apple's players take no other
        return new

    def _origin(self) -> Fraction:
        """The input's time at which the output begins.

        A broadcast's clock starts anywhere, and other containers would show that as a long pause.
        """
        source, target = self._reader.container, self._container
        restarts = (source == "MPEG-TS" and target != source) or target == "AVI"
        return Fraction((self._reader.file.start_time or 0) * restarts, av.time_base)

    def _mux(self, file: Any, main: Any, frames: Iterator[Any]) -> int:
        durations: dict[int, int] = {}  # encoders forget how long a frame lasts
        origin, base = self._origin(), main.codec_context.time_base
        count, last = 0, None

        def send(frame: Any) -> None:
            for packet in main.encode(frame):
                packet.duration = durations.pop(packet.pts, 0)
                file.mux(packet)
            self.others.copy_waiting(file, origin)

        for frame in frames:
            # A container with a fixed rate may put two frames on one tick.
            time = round((frame.pts * frame.time_base - origin) / base)
            last = time if last is None else max(time, last + 1)
            durations[last] = round(frame.duration * frame.time_base / base)
            frame.pts, frame.time_base, frame.pict_type = last, base, PictureType.NONE
            send(frame)
            count += 1
        send(None)
        return count

    def _read_back(self, path: Path, frames: int) -> None:
        with av.open(str(path.absolute()), "r", self._muxer, metadata_errors="ignore") as file:
            found = sum(packet.size > 0 for packet in file.demux(file.streams.video[0]))
        if found != frames:
            raise ValueError(f"the output was not kept, since it has {found} of {frames} frames")


def _still_true(tags: dict[str, str]) -> dict[str, str]:
    stale = ("encoder", "alpha_mode", "bps", "number_of_bytes", "_statistics")
    return {name: text for name, text in tags.items() if not name.lower().startswith(stale)}
