"""Putting into a written file what FFmpeg's muxers have no way to write."""

import struct
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO

from patchpca.files.nesting import Part, children
from patchpca.files.video.structure import XMP_BOX_ID, is_used_padding, leaves

_TAG_BOXES = (b"udta", b"meta")  # in the movie's header
_NOTES = (b"INFO", b"IDIT")  # an AVI's tags and its capture date
_STREAM_START = 28  # the place of dwStart in an AVI stream's header


def _whole(file: IO[bytes], part: Part) -> bytes:
    file.seek(part.start)
    return file.read(part.end - part.start)


def copy_tag_boxes(source: Path, target: Path) -> None:
    """Give an MP4 or QuickTime file the tags, maker's notes and XMP of `source`, byte for byte."""
    with source.open("rb") as old, target.open("rb+") as new:
        top = list(children(old, "box"))
        movie = next(part for part in top if part.kind == b"moov")
        tags = [part for part in children(old, "box", movie) if part.kind in _TAG_BOXES]
        *_, header = children(new, "box")  # FFmpeg writes it last, so no frame has to move
        replaced = {part.kind for part in tags}
        boxes = [_whole(new, p) for p in children(new, "box", header) if p.kind not in replaced]
        boxes += [_whole(old, part) for part in tags]
        new.seek(header.start)
        new.writelines([(8 + sum(map(len, boxes))).to_bytes(4), b"moov", *boxes])
        for part in top:
            is_xmp = part.kind == b"uuid" and part.read(old, 16) == XMP_BOX_ID
            # Samsung's data counts its offsets from the file's end, so it too can be moved.
            if part.kind == b"sefd" or is_xmp or is_used_padding(old, part):
                new.write(_whole(old, part))
        new.truncate()


def avi_notes(date: str, source: Path | None) -> bytes:
    """The chunks with the tags, date and maker's notes of an AVI `source`, or else with `date`."""
    if source:  # FFmpeg would drop some, and put its own name in place of the camera's
        with source.open("rb") as old:
            parts = list(leaves(old, "chunk"))
            kept = (_whole(old, p) for p in parts if p.kind in _NOTES or is_used_padding(old, p))
            return b"".join(chunk + bytes(len(chunk) % 2) for chunk in kept)
    with suppress(ValueError):  # if there is no date
        return b"IDIT\x1a\0\0\0" + datetime.fromisoformat(date).ctime().encode() + b"\n\0"
    return b""


def complete_avi(path: Path, delays: dict[int, int], notes: bytes, keeps_tags: bool) -> None:
    """Record the streams' delays in ticks, and `notes`, for which the padding must have room."""
    with path.open("rb+") as file:
        parts = list(leaves(file, "chunk"))
        for index, header in enumerate(part for part in parts if part.kind == b"strh"):
            file.seek(header.body + _STREAM_START)
            file.write(struct.pack("<I", delays.get(index, 0)))
        # FFmpeg writes its own tags and then some padding, which both make room.
        own, padding, *_ = (
            p for p in parts if p.parent == b"RIFF" and p.kind in (b"INFO", b"JUNK")
        )
        start = file.seek(padding.start if keeps_tags else own.start)
        rest = padding.end - start - len(notes) - 8
        file.write(notes + struct.pack("<4sI", b"JUNK", rest) + bytes(rest))
