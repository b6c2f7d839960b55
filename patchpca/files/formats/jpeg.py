"""JPEG: a new picture between the file's own metadata segments and whatever followed it."""

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from patchpca.files import convert
from patchpca.files.document import Document, Metadata
from patchpca.files.formats import ifd, vips

QUALITY = 95

_START, _END, _COMMENT = 0xD8, 0xD9, 0xFE
_JFIF, _APP1, _APP2, _ADOBE = 0xE0, 0xE1, 0xE2, 0xEE
_DESCRIPTIVE = {*range(0xE0, 0xF0), _COMMENT} - {_ADOBE}  # Adobe's says how pixels are stored
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # restart markers are part of a scan
_LONGEST_SEGMENT = 65533
_PICTURE_INDEX = 0xB002


class Segment(NamedTuple):
    marker: int
    body: bytes
    start: int = 0


class Original(NamedTuple):
    segments: list[Segment]
    picture_length: int
    trailer: bytes  # a phone's HDR gain map, depth map or film clip, or a camera's preview


def _segments(data: bytes) -> Iterator[Segment]:
    position = 2
    while found := _MARKER.search(data, position):
        marker, position = found[0][1], found.end()
        if marker == _END:
            yield Segment(marker, b"", found.start())
            return
        end = position + int.from_bytes(data[position : position + 2])
        yield Segment(marker, data[position + 2 : end], found.start())
        position = end
    raise ValueError("it is truncated")


def read(data: bytes, max_megapixels: float) -> Document:
    document = vips.read(data, "JPEG", max_megapixels)
    *segments, end = _segments(data)
    segments = [segment for segment in segments if segment.marker in _DESCRIPTIVE]
    metadata = replace(document.metadata, dpi=_dpi(segments) or document.metadata.dpi, lossy=True)
    original = Original(segments, end.start + 2, data[end.start + 2 :])
    if original.trailer.startswith(bytes([0xFF, _START, 0xFF])):
        list(_segments(original.trailer))  # a second picture has to be whole too
    return replace(document, metadata=metadata, original=original)


def _dpi(segments: list[Segment]) -> tuple[float, float] | None:
    for marker, body, _ in segments:
        if marker == _JFIF and body.startswith(b"JFIF\0") and len(body) >= 12 and body[7] in (1, 2):
            x, y = struct.unpack_from(">2H", body, 8)
            return (x, y) if body[7] == 1 else (x * 2.54, y * 2.54)
    return None


def write(path: Path, document: Document) -> None:
    convert.check_fits(document, "JPEG")
    same_format = document.format == "JPEG"
    original = (
        document.original if same_format else Original([*_described(document.metadata)], 0, b"")
    )
    (frame,) = convert.frames(document)
    color = document.full_size[0].color
    encoded = vips.encode(frame, color, ".jpg", Q=QUALITY, subsample_mode="off")
    tables = next(s.start for s in _segments(encoded) if s.marker not in _DESCRIPTIVE)
    length = 2 + sum(4 + len(segment.body) for segment in original.segments) + len(encoded) - tables
    with path.open("wb") as file:
        file.write(bytes([0xFF, _START]))
        for marker, body, start in original.segments:
            if marker == _APP2 and body.startswith(b"MPF\0"):
                growth = (length - file.tell()) - (original.picture_length - start)
                body = body[:4] + _moved_index(body[4:], length, growth)
            file.write(struct.pack(">2BH", 0xFF, marker, len(body) + 2) + body)
        file.write(encoded[tables:] + original.trailer)


def _moved_index(index: bytes, first_length: int, growth: int) -> bytes:
    """The index of the pictures in the trailer, now that they lie `growth` bytes further on."""
    order = "<" if index.startswith(b"II") else ">"
    for tag in ifd.read_exif(index):
        if tag.code == _PICTURE_INDEX:
            entry, old = struct.Struct(f"{order}4I"), tag.values.tobytes()
            new = b"".join(
                entry.pack(kind, *((size, offset + growth) if offset else (first_length, 0)), links)
                for kind, size, offset, links in entry.iter_unpack(old)
            )
            return index.replace(old, new)
    return index


def _described(metadata: Metadata) -> Iterator[Segment]:
    dpi = [round(dots) for dots in metadata.dpi or ()]
    density = (1, *dpi) if dpi and 0 < min(dpi) <= max(dpi) < 2**16 else (0, 1, 1)
    yield Segment(_JFIF, b"JFIF\0\1\2" + struct.pack(">B2H2x", *density))
    exact = metadata.dpi is None or metadata.dpi == density[1:]
    exif = metadata.exif if exact else ifd.with_dpi(metadata.exif, metadata.dpi)
    for name, prefix, body in (
        ("EXIF", vips.EXIF_PREFIX, exif),
        ("XMP", b"http://ns.adobe.com/xap/1.0/\0", metadata.xmp),
    ):
        if body and len(prefix + body) > _LONGEST_SEGMENT:
            raise convert.cannot_hold("JPEG", f"over 64 kB of {name}")
        if body:
            yield Segment(_APP1, prefix + body)
    icc, room = metadata.icc or b"", _LONGEST_SEGMENT - 14
    starts = range(0, len(icc), room)
    for number, start in enumerate(starts, 1):
        prefix = b"ICC_PROFILE\0" + bytes([number, len(starts)])
        yield Segment(_APP2, prefix + icc[start : start + room])
