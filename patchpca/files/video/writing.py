"""Encoding frames beside copies of the input's other streams."""

import io
import struct
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import av
import torch
from av.video.frame import PictureType

from patchpca.files.video import CONTAINERS, PIPE, encoders, y4m
from patchpca.files.video.reading import Reader, is_cover

_MOST_THREADS = 8  # each holds frames of its own
_COLOR_TAGS = ("color_range", "colorspace", "color_primaries", "color_trc")
_LIGHT_LEVELS = ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL")
# What a frame can carry and PyAV cannot hand to an encoder or a container.
_UNWRITABLE = {
    "DOVI_METADATA": "Dolby Vision metadata",
    "DYNAMIC_HDR_PLUS": "HDR10+ metadata",
    "SPHERICAL": "360° layout",
    "STEREO3D": "3-D layout",
    "ICC_PROFILE": "ICC profile",
}
_ROTATING = ("MP4", "QuickTime", "Matroska", "WebM")


class Writer:
    """Settles at once what the output will hold, so that a refusal comes before any work."""

    def __init__(self, reader: Reader, container: str) -> None:
        self._reader, self._container = reader, container
        self._muxer = CONTAINERS[container].muxer
        self.encoder = encoders.choose(container, reader.stream, reader.first)
        self.copied: list[Any] = []
        left_out = list(self._lost_tags())
        for stream in reader.file.streams:
            if stream.index == reader.stream.index or self._is_made_anew(stream):
                continue
            if self._holds(stream):
                self.copied.append(stream)
            elif (
                stream.type in ("audio", "subtitle") and stream.codec_context and container != "y4m"
            ):
                suffix = CONTAINERS[reader.container].extensions[0]
                advice = suffix if container != reader.container else ".mkv"
                raise ValueError(
                    f"{container} cannot hold its {stream.codec_context.name} {name_of(stream)}; "
                    f"write a {advice} file instead"
                )
            else:
                left_out.append(name_of(stream))
        self.left_out = " and ".join(dict.fromkeys(left_out))

    def _lost_tags(self) -> Iterator[str]:
        reader, side_data = self._reader, self._reader.first.side_data
        yield from (title for kind, title in _UNWRITABLE.items() if kind in side_data)
        if self.encoder not in encoders.X26 and any(kind in side_data for kind in _LIGHT_LEVELS):
            yield "HDR light levels"
        if self._container not in _ROTATING:
            yield from ["rotation"] * ("DISPLAYMATRIX" in side_data)
            yield from ["chapters"] * bool(reader.file.chapters())
        is_stretched = reader.stream.sample_aspect_ratio not in (None, 1)
        if is_stretched and self._container in ("Matroska", "WebM"):
            yield from ["pixel aspect ratio"] * (self.encoder in ("libvpx-vp9", "prores_ks"))
        if ("alpha_mode", "1") in ((k.lower(), v) for k, v in reader.stream.metadata.items()):
            yield "alpha"  # FFmpeg's own VP9 decoder passes over it

    def _is_made_anew(self, stream: Any) -> bool:
        """MP4 keeps a timecode and chapters in tracks, which are written from the metadata."""
        if stream.type != "data" or self._container not in _ROTATING:
            return False
        is_timecode = "timecode" in stream.metadata and "timecode" in self._reader.stream.metadata
        is_chapters = self._reader.file.chapters() and stream.name == "bin_data"
        return not _is_telemetry(stream) and bool(is_timecode or is_chapters)

    def _holds(self, stream: Any) -> bool:
        if self._container == "y4m" or is_cover(stream):
            return False
        if stream.type == "data":  # FFmpeg would write other kinds without their descriptions
            return _is_telemetry(stream) and self._container in ("MP4", "QuickTime")
        if stream.type == "attachment":
            return self._container == "Matroska"
        with suppress(ValueError, av.FFmpegError), av.open(io.BytesIO(), "w", self._muxer) as trial:
            trial.add_stream_from_template(stream, opaque=True)
            trial.start_encoding()
            return True
        return False

    def write(self, path: Path, frames: Iterator[Any]) -> int:
        """Write `frames` and the packets that wait beside them. Returns the count of frames."""
        reader = self._reader
        reader.wanted = {stream.index for stream in self.copied}
        if self._container == "y4m":
            header = reader.y4m_header or y4m.header(reader.stream, reader.first)
            with nullcontext(sys.stdout.buffer) if path == PIPE else path.open("wb") as file:
                count = y4m.write(file, header, frames)
        else:
            count = self._encode(str(path.absolute()), frames)
        if path != PIPE:
            self._read_back(path, count)
        return count

    def _encode(self, target: str, frames: Iterator[Any]) -> int:
        reader, options = self._reader, {}
        # Tags such as com.apple.quicktime.model have no box of their own.
        if self._container in ("MP4", "QuickTime") and any("." in k for k in reader.file.metadata):
            options["movflags"] = "use_metadata_tags"
        with av.open(
            target, "w", self._muxer, container_options=options, metadata_errors="surrogateescape"
        ) as file:
            file.metadata.update(reader.file.metadata)
            file.set_chapters(reader.file.chapters())
            streams = {}
            for old in sorted([reader.stream, *self.copied], key=lambda stream: stream.index):
                is_main = old is reader.stream
                new = self._add_main(file) if is_main else file.add_stream_from_template(old, True)
                new.metadata.update(_still_true(old.metadata) if is_main else old.metadata)
                new.disposition = old.disposition.value
                streams[old.index] = new
            return self._mux(file, streams, frames)

    def _add_main(self, file: Any) -> Any:
        old: Any = self._reader.stream
        first = self._reader.first
        rate = old.guessed_rate or old.average_rate or 25
        threads = min(torch.get_num_threads(), _MOST_THREADS)
        options = encoders.options(self.encoder, self._container, old, first, threads)
        base = 1 / rate if self._container == "AVI" else old.time_base
        new: Any = file.add_stream(self.encoder, rate, options, time_base=base)
        new.width, new.height = first.width, first.height
        new.pix_fmt = encoders.pixel_format(self.encoder, first)
        new.field_order, new.thread_type = old.field_order, "AUTO"
        for tag in _COLOR_TAGS:
            setattr(new, tag, getattr(first, tag))
        if old.sample_aspect_ratio:
            new.sample_aspect_ratio = old.sample_aspect_ratio
        if matrix := first.side_data.get("DISPLAYMATRIX"):
            new.set_display_matrix(struct.unpack("9i", matrix))
        if self.encoder == "libx265" and self._container in ("MP4", "QuickTime"):
            new.codec_tag = "hvc1"  # Apple's players take no other
        return new

    def _mux(self, file: Any, streams: dict[int, Any], frames: Iterator[Any]) -> int:
        main, waiting = streams[self._reader.stream.index], self._reader.waiting
        durations: dict[int, int] = {}  # encoders forget how long a frame lasts
        count, last = 0, None

        def send(frame: Any) -> None:
            for packet in main.encode(frame):
                packet.duration = durations.pop(packet.pts, 0)
                file.mux(packet)
            while waiting:
                if (packet := waiting.popleft()).stream.index in streams:
                    packet.stream = streams[packet.stream.index]
                    file.mux(packet)

        for frame in frames:
            base = main.codec_context.time_base
            scale = frame.time_base / base
            # A container with a fixed rate may put two frames on one tick.
            time = round(frame.pts * scale)
            last = time if last is None else max(time, last + 1)
            durations[last] = round(frame.duration * scale)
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


def name_of(stream: Any) -> str:
    names = {"subtitle": "subtitles", "video": "further video", "audio": "audio"}
    return "cover picture" if is_cover(stream) else names.get(stream.type, f"{stream.type} streams")


def _is_telemetry(stream: Any) -> bool:
    return "GoPro MET" in stream.metadata.get("handler_name", "")


def _still_true(tags: dict[str, str]) -> dict[str, str]:
    stale = ("encoder", "alpha_mode", "bps", "number_of_bytes", "_statistics")
    return {name: text for name, text in tags.items() if not name.lower().startswith(stale)}
