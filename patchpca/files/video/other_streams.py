"""The streams beside the main picture: which of them an output can hold, and copying them."""

import io
import math
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av

from patchpca.files.video import CONTAINERS, structure
from patchpca.files.video.reading import Reader, is_cover, is_over

# These keep rotation, chapters and timecodes.
RICH_CONTAINERS = ("MP4", "QuickTime", "Matroska", "WebM")
# FFmpeg writes any other codec into MPEG-TS as private data, which nothing can play.
_BROADCAST = {"aac", "aac_latm", "mp2", "mp3", "opus", "s302m", "dvb_subtitle", "dvb_teletext"}
_BLU_RAY_ONLY = {"pcm_bluray", "hdmv_pgs_subtitle"}
_BLU_RAY = _BLU_RAY_ONLY | {"ac3", "eac3", "dts", "truehd", "mpeg2video", "h264", "hevc"}
_COVER_TYPES = {"mjpeg": "jpeg", "png": "png"}
_PRE_ROLL = 0.03  # seconds of hidden sound that a decoder needs in order to start
_CODEC_ID = b"\x86"  # Matroska's element


def name_of(stream: Any) -> str:
    names = {"subtitle": "subtitles", "video": "further video", "audio": "audio"}
    return "cover picture" if is_cover(stream) else names.get(stream.type, f"{stream.type} streams")


def as_written(tags: dict[str, str]) -> dict[str, str]:
    """FFmpeg reads an MP4 track's title as its name, and writes it only as a title."""
    return {"title" if key == "name" else key: text for key, text in tags.items()}


def _codec(stream: Any) -> str | None:
    """None if it is unknown, or if a broadcast announces a sound that it does not send."""
    context = stream.codec_context
    is_known = context and (stream.type != "audio" or context.sample_rate)
    return context.codec.canonical_name if is_known else None


def _is_telemetry(stream: Any) -> bool:
    return "GoPro MET" in stream.metadata.get("handler_name", "")


def _unrecognised_web_vtt(reader: Reader) -> set[int]:
    """The streams that are WebVTT as MKVToolNix stores it. FFmpeg knows only WebM's way."""
    if reader.container != "Matroska" or all(map(_codec, reader.file.streams.subtitles)):
        return set()
    with reader.path.open("rb") as file:
        names = [p.read(file) for p in structure.leaves(file, "element") if p.kind == _CODEC_ID]
    return {index for index, name in enumerate(names) if name.startswith(b"S_TEXT/WEBVTT")}


class OtherStreams:
    """Sorts them into `copied` and `left_out`. Sound or subtitles with no place are an error."""

    def __init__(self, reader: Reader, container: str) -> None:
        self._reader, self._container = reader, container
        is_mp4 = container in ("MP4", "QuickTime")
        self.copies_tag_boxes = is_mp4 and container == reader.container and not reader.part
        # Tags such as com.apple.quicktime.model have no box of their own.
        has_dots = any("." in name for name in reader.file.metadata)
        self._has_free_tags = is_mp4 and has_dots and not self.copies_tag_boxes
        self._web_vtt = _unrecognised_web_vtt(reader)
        self.delays: dict[int, int] = {}  # that an AVI's header has to record
        self.copied: list[Any] = []
        self.left_out: list[str] = []
        self._copies: dict[int, Any] = {}
        self._begun: set[int] = set()
        self._last_times: dict[int, int] = {}
        for stream in reader.file.streams:
            if stream.index == reader.stream.index or self._is_made_anew(stream):
                continue
            if self._holds(stream):
                self.copied.append(stream)
            elif stream.type in ("audio", "subtitle") and _codec(stream) and container != "y4m":
                suffix = CONTAINERS[reader.container].extensions[0]
                advice = suffix if container != reader.container else ".mkv"
                raise ValueError(
                    f"{container} cannot hold its {stream.codec_context.name} {name_of(stream)}; "
                    f"write a {advice} file instead"
                )
            else:
                self.left_out.append(name_of(stream))
        reader.wanted = {stream.index for stream in self.copied}

    def muxer_options(self, suffix: str) -> dict[str, str]:
        if self._container == "MPEG-TS":
            codecs = set(map(_codec, self.copied))
            is_blu_ray = codecs & _BLU_RAY_ONLY or (suffix.lower() != ".ts" and codecs <= _BLU_RAY)
            return {"mpegts_m2ts_mode": "1" if is_blu_ray else "0"}
        return {"movflags": "use_metadata_tags"} if self._has_free_tags else {}

    def _is_made_anew(self, stream: Any) -> bool:
        """MP4 keeps a timecode and chapters in tracks, which are written from the metadata."""
        if stream.type != "data" or self._container not in RICH_CONTAINERS:
            return False
        is_timecode = "timecode" in stream.metadata and "timecode" in self._reader.stream.metadata
        is_chapters = self._reader.file.chapters() and stream.name == "bin_data"
        return not _is_telemetry(stream) and bool(is_timecode or is_chapters)

    def _holds(self, stream: Any) -> bool:
        container, codec = self._container, _codec(stream)
        if is_cover(stream):
            has_place = container in ("MP4", "Matroska") and not self._has_free_tags
            return has_place and codec in _COVER_TYPES
        if stream.type == "data":  # FFmpeg would write other kinds without their descriptions
            return _is_telemetry(stream) and container in ("MP4", "QuickTime")
        if stream.index in self._web_vtt:
            return container in ("Matroska", "WebM")
        if stream.type == "video" and self._reader.part:  # it cannot be cut without decoding
            return False
        if stream.type == "attachment":
            return container == "Matroska"
        if container == "y4m" or (container == "MPEG-TS" and codec not in _BROADCAST | _BLU_RAY):
            return False
        muxer = CONTAINERS[container].muxer
        with suppress(ValueError, av.FFmpegError), av.open(io.BytesIO(), "w", muxer) as trial:
            trial.add_stream_from_template(stream, opaque=True)
            trial.start_encoding()
            return True
        return False

    def add(self, file: Any, old: Any) -> None:
        if is_cover(old) and self._container == "Matroska":
            (picture,) = (one for one in self._reader.waiting if one.stream.index == old.index)
            kind = _COVER_TYPES[old.codec_context.name]
            name = old.metadata.get("filename", f"cover.{kind.replace('jpeg', 'jpg')}")
            file.add_attachment(name, f"image/{kind}", bytes(picture)).metadata.update(old.metadata)
            return
        if old.index in self._web_vtt:
            new = file.add_mux_stream("webvtt")
        else:
            new = file.add_stream_from_template(old, opaque=True)
        self._copies[old.index] = new
        new.metadata.update(as_written(old.metadata))
        new.disposition = old.disposition.value
        if self._container == "MP4" and old.type == "audio" and "channels" in old.layout.name:
            new.layout = f"{old.channels}c"  # a camera's PCM names no layout, and MP4 needs one
        if self._container == "AVI" and _codec(old) in ("mp3", "ac3"):
            # With the input's block size, players would take the wrong times from the byte counts.
            new.options = {"block_align": "0"}
            new.codec_context.open()

    def copy_waiting(self, file: Any, origin: Fraction, until: float) -> None:
        """Write the packets read so far that begin before `until`, earlier by `origin` seconds."""
        waiting = self._reader.waiting
        for packet in [waiting.popleft() for _ in range(len(waiting))]:
            if (packet.pts or 0) * packet.time_base >= until:
                waiting.append(packet)
            elif (new := self._copies.get(packet.stream.index)) and not self._is_cut(packet):
                if not packet.is_discard:
                    self._begun.add(packet.stream.index)
                if packet.stream.index in self._web_vtt and any(packet.iter_sidedata()):
                    self.left_out.append("placing of its subtitles")
                if packet.dts is not None and packet.pts is not None:
                    self._retime(packet, new, origin)
                packet.stream = new
                file.mux(packet)

    def _is_cut(self, packet: Any) -> bool:
        """Whether it lies before the wanted part, or an edit list hides it."""
        old = packet.stream
        if self._reader.part and is_over(packet, self._reader.start):
            return True
        if not packet.is_discard or old.type == "video":  # later frames are built on hidden ones
            return False
        lead = ((old.start_time or 0) - packet.pts - packet.duration) * packet.time_base
        return old.index in self._begun or lead > _PRE_ROLL

    def _retime(self, packet: Any, new: Any, origin: Fraction) -> None:
        time = packet.dts - round(origin / packet.time_base)
        if self._container == "AVI":  # it counts a stream's packets, and has no times for them
            ratio = new.time_base / packet.time_base
            time -= round(self.delays.setdefault(new.index, max(round(time / ratio), 0)) * ratio)
        if new.type == "audio":  # recordings stumble, and most muxers need rising times
            tick = math.ceil(new.time_base / packet.time_base)
            time = max(time, self._last_times.get(new.index, time - tick) + tick)
        elif new.type == "subtitle" and self._reader.part and time < 0:  # it began before the part
            packet.duration, time = max(packet.duration + time, 0), 0
        packet.pts, packet.dts = packet.pts + time - packet.dts, time
        self._last_times[new.index] = time
