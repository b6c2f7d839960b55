"""Encoding frames beside copies of the input's other streams."""

import math
import struct
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import torch
from av.codec.context import Flags
from av.video.frame import PictureType

from patchpca.files.document import ReadOptions, listed
from patchpca.files.video import CONTAINERS, PIPE, encoders, finishing, hidden_tags, inventory, y4m
from patchpca.files.video.other_streams import RICH_CONTAINERS, OtherStreams, as_written
from patchpca.files.video.reading import Reader

_MOST_THREADS = 8  # each holds frames of its own
_QUEUED = 4  # frames that wait for the encoder, since the denoiser finishes as many at once
_AVI_PADDING = 1016  # the bytes that FFmpeg usually leaves for editors of tags
_TOP_FIRST, _BOTTOM_FIRST = 4, 5  # FFmpeg's orders of interleaved fields


class Writer:
    """Settles at once what the output will hold, so that a refusal comes before any work."""

    def __init__(self, reader: Reader, container: str, crf: int | None) -> None:
        self._reader, self._container, self._crf = reader, container, crf
        self._muxer = CONTAINERS[container].muxer
        # PyAV can pass a crop on only in a copy of the input's stream. Otherwise it is carried out.
        crop = hidden_tags.crop(reader.stream)
        self._copies_stream = bool(crop) and container in RICH_CONTAINERS
        if self._copies_stream:
            self.encoder = encoders.choose(container, reader.stream, reader.first, crf)
            self._copies_stream = encoders.is_same_codec(self.encoder, reader.stream)
        if not self._copies_stream:
            if crop:
                reader.cut_margins(*crop)
            self.encoder = encoders.choose(container, reader.stream, reader.first, crf)
        self._passes_camera_data = encoders.passes_camera_data(self.encoder, reader.first)
        self.others = OtherStreams(reader, container)

    def rehearse(self) -> str:
        """What an output will lack, as far as writing the first frame alone shows."""
        first = self._reader.first
        timing = first.pts, first.time_base
        with TemporaryDirectory() as folder:
            path = Path(folder, "rehearsal")
            self._write(path, iter([first]), [])
            first.pts, first.time_base = timing
            return self._left_out(path, [])

    def write(self, path: Path, frames: Iterator[Any]) -> tuple[int, str]:
        """Write `frames` and the packets beside them. Gives their count, and what was left out."""
        if path == PIPE:
            return y4m.write(sys.stdout.buffer, self._reader, frames), self.rehearse()
        count = self._write(path, frames, self.others.copied)
        with av.open(str(path.absolute()), "r", self._muxer, metadata_errors="ignore") as file:
            found = sum(packet.size > 0 for packet in file.demux(file.streams.video[0]))
        if found != count:
            raise ValueError(f"the output was not kept, since it has {found} of {count} frames")
        return count, self._left_out(path, self.others.copied)

    def _left_out(self, path: Path, others: list[Any]) -> str:
        """What the input holds and the output at `path`, once it is read back, does not."""
        with closing(Reader(path, ReadOptions(max_megapixels=math.inf))) as written:
            kept = set(inventory.of(written, written.file.streams))
        # These may begin after the first frame, which is all that is decoded of the output.
        kept |= {"A53_CC"} if self.encoder in encoders.X26 else set()
        kept |= {"SEI_UNREGISTERED"} if self._passes_camera_data else set()
        lost = [
            name for item, name in inventory.of(self._reader, others).items() if item not in kept
        ]
        return listed(["other frames"] * bool(self._reader.part) + lost + self.others.left_out)

    def _write(self, path: Path, frames: Iterator[Any], others: list[Any]) -> int:
        reader, target = self._reader, str(path.absolute())
        if self._container == "y4m":
            with path.open("wb") as file:
                return y4m.write(file, reader, frames)
        options = self.others.muxer_options(path.suffix)
        if self._container == "AVI":
            source = reader.path if reader.container == "AVI" and not reader.part else None
            notes = finishing.avi_notes(reader.file.metadata.get("creation_time", ""), source)
            options["metadata_header_padding"] = str(len(notes) + _AVI_PADDING)
        if self.encoder == "ffv1" and reader.aspect != 1:  # it takes that from the frames alone
            frames = hidden_tags.filtered(frames, "setsar", f"{reader.aspect}:max={2**31 - 1}")
        with av.open(
            target, "w", self._muxer, container_options=options, metadata_errors="surrogateescape"
        ) as output:
            output.metadata.update(self._still_true(reader.file.metadata))
            output.set_chapters([] if reader.part else reader.file.chapters())
            for old in sorted([reader.stream, *others], key=lambda one: one.index):
                if old is reader.stream:
                    main = self._add_main(output)
                else:
                    self.others.add(output, old)
            output.start_encoding()
            count = self._mux(output, main, frames, bool(others))
        if self.others.copies_tag_boxes:
            finishing.copy_tag_boxes(reader.path, path)
        elif self._container == "AVI":
            finishing.complete_avi(path, self.others.delays, notes, keeps_tags=not source)
        return count

    def _still_true(self, tags: dict[str, str]) -> dict[str, str]:
        stale: tuple[str, ...] = ("encoder", "alpha_mode", "bps", "number_of_bytes", "_statistics")
        stale += ("timecode", "number_of_frames") if self._reader.part else ()
        return {name: text for name, text in tags.items() if not name.lower().startswith(stale)}

    def _add_main(self, file: Any) -> Any:
        reader = self._reader
        old: Any = reader.stream
        first = reader.first
        threads = min(torch.get_num_threads(), _MOST_THREADS)
        options = encoders.options(self.encoder, self._container, reader, self._crf, threads)
        options["chroma_sample_location"] = hidden_tags.chroma_location(old)
        base = 1 / reader.rate if self._container == "AVI" else old.time_base
        if self._copies_stream:
            new = file.add_stream_from_template(old, opaque=False)
            new.options, new.framerate, new.bit_rate = options, reader.rate, 0
            new.flags = Flags.global_header  # or the input's would be kept
        else:
            new = file.add_stream(self.encoder, reader.rate, options, time_base=base)
        new.metadata.update(self._still_true(as_written(reader.tags)))
        new.disposition = old.disposition.value
        new.width, new.height = first.width, first.height
        new.pix_fmt = encoders.pixel_format(self.encoder, first)
        new.field_order, new.thread_type = old.field_order, "AUTO"
        if first.interlaced_frame and not old.field_order:
            new.field_order = _BOTTOM_FIRST if hidden_tags.is_bottom_first(first) else _TOP_FIRST
        for tag in ("color_range", *inventory.COLOR_TAGS):
            setattr(new, tag, getattr(first, tag))
        if old.sample_aspect_ratio:
            new.sample_aspect_ratio = old.sample_aspect_ratio
        if matrix := first.side_data.get("DISPLAYMATRIX"):
            new.set_display_matrix(struct.unpack("9i", matrix))
        if self.encoder == "libx265" and self._container in ("MP4", "QuickTime"):
            new.codec_tag = "hvc1"  # Apple's players take no other
        new.codec_context.open(strict=False)  # PyAV would leave a copied stream's encoder closed
        return new

    def _origin(self) -> Fraction:
        """The input's time at which the output begins.

        A broadcast's clock starts anywhere, and other containers would show that as a long pause.
        """
        if self._reader.part:
            return self._reader.start
        source, target = self._reader.container, self._container
        restarts = (source == "MPEG-TS" and target != source) or target == "AVI"
        return Fraction((self._reader.file.start_time or 0) * restarts, av.time_base)

    def _mux(self, file: Any, main: Any, frames: Iterator[Any], with_others: bool) -> int:
        durations: dict[int, int] = {}  # encoders forget how long a frame lasts
        origin, base = self._origin(), main.codec_context.time_base
        count, last, until = 0, None, math.inf

        encoding: deque[Future[list[Any]]] = deque()

        def store(but: int) -> None:
            while len(encoding) > but:
                for packet in encoding.popleft().result():
                    packet.duration = durations.pop(packet.pts, 0)
                    file.mux(packet)
                if with_others:
                    self.others.copy_waiting(file, origin, until)

        # Frames are encoded while the next ones are denoised. Only this thread writes the file.
        with ThreadPoolExecutor(1) as encoder:
            for frame in frames:
                if self._reader.part:  # the sound ends with the picture
                    until = (frame.pts + frame.duration) * frame.time_base
                # A container with a fixed rate may put two frames on one tick.
                time = round((frame.pts * frame.time_base - origin) / base)
                last = time if last is None else max(time, last + 1)
                durations[last] = round(frame.duration * frame.time_base / base)
                frame.pts, frame.time_base, frame.pict_type = last, base, PictureType.NONE
                encoding.append(encoder.submit(main.encode, frame))
                store(but=_QUEUED)
                count += 1
            encoding.append(encoder.submit(main.encode, None))
            store(but=0)
        return count
