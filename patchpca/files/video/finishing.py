"""Putting into a written file what FFmpeg's muxers have no way to write."""

import struct
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO

from patchpca.files.nesting import Part, children
from patchpca.files.video.structure import XMP_BOX_ID, leaves

_TAG_BOXES = (b"udta", b"meta")  # in the movie's header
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
            # Samsung's data counts its offsets from the file's end, so it too can be moved.
            if part.kind == b"sefd" or (part.kind == b"uuid" and part.read(old, 16) == XMP_BOX_ID):
                new.write(_whole(old, part))
        new.truncate()


def complete_avi(path: Path, delays: dict[int, int], date: str, source: Path | None) -> None:
    """Record the capture date, the tags of an AVI `source`, and the streams' delays in ticks."""
    added = b""
    if source:  # FFmpeg would drop some, and put its own name in place of the camera's
        with source.open("rb") as old:
            added = b"".join(_whole(old, p) for p in leaves(old, "chunk") if p.kind == b"INFO")
    with suppress(ValueError):  # if there is no date
        added += b"IDIT\x1a\0\0\0" + datetime.fromisoformat(date).ctime().encode() + b"\n\0"
    with path.open("rb+") as file:
        parts = list(leaves(file, "chunk"))
        for index, header in enumerate(part for part in parts if part.kind == b"strh"):
            file.seek(header.body + _STREAM_START)
            file.write(struct.pack("<I", delays.get(index, 0)))
        # FFmpeg writes its own tags and then some padding, which both make room.
        own, padding, *_ = (
            p for p in parts if p.parent == b"RIFF" and p.kind in (b"INFO", b"JUNK")
        )
        start = own.start if source else padding.start
        if (rest := padding.end - start - len(added) - 8) >= 0:
            file.seek(start)
            file.write(added + struct.pack("<4sI", b"JUNK", rest) + bytes(rest))
