"""Walking through the parts of a container, to see what FFmpeg passes over."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from patchpca.files.nesting import Part, children

SYNTAX = {"MP4": "box", "QuickTime": "box", "AVI": "chunk"}
SYNTAX |= {"Matroska": "element", "WebM": "element"}
TS_PACKET_SIZES = (188, 192, 204)  # plain, with a camcorder's clock, and with error correction
XMP_BOX_ID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")

_SEGMENT = bytes.fromhex("18538067")
_BOXES = b"moov trak edts mdia minf stbl udta meta ilst"
# Segment, Info, Tracks, TrackEntry, Video and Audio, then the levels of Chapters and of Tags.
_ELEMENTS = "18538067 1549a966 1654ae6b ae e0 e1 1043a770 45b9 b6 80 1254c367 7373 67c8"
_PADDING, _OUTER_PARENTS = (b"free", b"skip", b"JUNK"), (b"", b"RIFF", b"hdrl")
# By kind, where the parts inside it begin. Those that hold frames or an index are not entered.
_NESTING = {
    "box": dict.fromkeys(_BOXES.split(), 0) | {b"stsd": 8},
    "chunk": dict.fromkeys([b"RIFF", b"hdrl", b"strl"], 0),
    "element": dict.fromkeys(map(bytes.fromhex, _ELEMENTS.split()), 0),
}
# The fields that a track's description has before its boxes, by the track's kind and their version.
_DESCRIPTION_SIZES = {b"vmhd": (78, 78, 78), b"smhd": (28, 44, 64)}


def leaves(
    file: IO[bytes], syntax: str, of: Part | None = None, skip: int = 0, track: bytes = b""
) -> Iterator[Part]:
    """The innermost parts that describe the file and its tracks."""
    for part in children(file, syntax, of, skip):
        track = part.kind if part.kind in _DESCRIPTION_SIZES else track
        if part.parent == b"stsd":
            if track:
                version = int.from_bytes(part.read(file, 10)[8:])
                yield from leaves(file, syntax, part, _DESCRIPTION_SIZES[track][min(version, 2)])
        elif part.kind in _NESTING[syntax] and part.kind != part.parent:
            has_version = part.kind == b"meta" and not any(part.read(file, 4))  # not in QuickTime
            yield from leaves(
                file, syntax, part, _NESTING[syntax][part.kind] + 4 * has_version, track
            )
        else:
            yield part


def is_used_padding(file: IO[bytes], part: Part) -> bool:
    """Some cameras keep their settings or their route where other files have a filler."""
    body = part.read(file) if part.kind in _PADDING and part.parent in _OUTER_PARENTS else b""
    return len(set(body)) > 1 and not body.startswith(b"odml")  # room for a long AVI's header


def is_truncated(path: Path, container: str) -> bool:
    """Whether a file ends before its container says it does. FFmpeg takes that as a normal end."""
    size = path.stat().st_size
    if container not in SYNTAX:
        return container == "MPEG-TS" and all(size % packet for packet in TS_PACKET_SIZES)
    with path.open("rb") as file:
        for kind, _, body, end, _ in children(file, SYNTAX[container]):
            if end > size:  # phones append data of their own, in any form
                return (
                    kind in (b"moov", b"moof", b"mdat", b"RIFF") or SYNTAX[container] == "element"
                )
            if kind == _SEGMENT and end > body:
                break
    return False
