"""JPEG: a new picture between the file's own metadata segments and whatever followed it."""

import io
import re
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from patchpca.files import convert
from patchpca.files.document import Document, ReadOptions, photo
from patchpca.files.formats import ifd

QUALITY = 95

_END, _SCAN, _COMMENT, _APP2, _ADOBE = 0xD9, 0xDA, 0xFE, 0xE2, 0xEE
_DESCRIPTIVE = {*range(0xE0, 0xF0), _COMMENT} - {_ADOBE}  # Adobe's says how pixels are stored
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # restart markers are part of a scan
_LONGEST_METADATA = 65504
_PICTURE_INDEX = 0xB002
_FILLER = bytes(range(255)) * 4  # holds no marker


class Segment(NamedTuple):
    marker: int
    body: bytes
    start: int


class Original(NamedTuple):
    segments: list[Segment]
    picture_length: int
    trailer: bytes  # a phone's HDR gain map, depth map or film clip, or a camera's preview


def _segments(data: bytes) -> Iterator[Segment]:
    position = 2
    while found := _MARKER.search(data, position):
        marker, position = found[0][1], found.end()
        end = position + int.from_bytes(data[position : position + 2])
        yield Segment(marker, data[position + 2 : end], found.start())
        if marker == _END:
            return
        position = end
    raise ValueError("it is truncated")


def read(file: IO[bytes], options: ReadOptions) -> Document:
    data = file.read()
    *segments, end = _segments(data)
    trailer = data[end.start + 2 :]
    if trailer.startswith(b"\xff\xd8\xff"):
        list(_segments(trailer))  # a second picture has to be whole too
    header = JpegImageFile(io.BytesIO(data))
    info, scans = header.info, sum(segment.marker == _SCAN for segment in segments)
    dpi = info["dpi"] if info.get("jfif_unit") in (1, 2) else None
    icc, xmp = info.get("icc_profile"), info.get("xmp")
    metadata = ifd.metadata(info.get("exif"), dpi, icc=icc, xmp=xmp, lossy=True)
    original = Original([s for s in segments if s.marker in _DESCRIPTIVE], end.start + 2, trailer)
    options.check_size(shape := (1, header.height, header.width, len(header.mode)))
    decode = partial(_decode, data[: end.start], scans)
    return photo("JPEG", shape, decode, metadata, original, cmyk=header.mode == "CMYK")


def _decode(picture: bytes, scans: int) -> np.ndarray:
    """libjpeg paints what is missing grey and goes on, so a picture cut short has to be caught."""

    def decode(ending: bytes) -> np.ndarray:
        image = JpegImageFile(io.BytesIO(picture + ending + b"\xff\xd9"))
        return np.atleast_3d(np.asarray(image))

    pixels = decode(b"")
    may_be_short = scans > 1 or np.isin(pixels[-1, -1], (127, 128)).all()
    if may_be_short and not np.array_equal(pixels, decode(_FILLER)):  # a whole one reads no further
        raise ValueError("it is truncated")
    return pixels


def write(path: Path, document: Document) -> None:
    (frame,) = convert.frames(
        document, "JPEG", (8,), 65_500, alpha=False, cmyk=True, animates=False
    )
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[frame.shape[2]]
    image = Image.frombytes(mode, frame.shape[1::-1], frame.tobytes())
    described = {} if document.format == "JPEG" else _metadata_options(document)
    # Pillow lets other threads run while it encodes into a file, but not into memory.
    image.save(path, "JPEG", quality=QUALITY, subsampling=0, **described)
    # Pillow does not notice when the disk takes only a part of its last block.
    if not path.read_bytes().endswith(b"\xff\xd9"):
        raise OSError("only a part of the JPEG could be written: the disk may be full")
    if document.format == "JPEG":
        path.write_bytes(_spliced(path.read_bytes(), document.original))


def _spliced(encoded: bytes, original: Original) -> bytes:
    tables = next(s.start for s in _segments(encoded) if s.marker not in _DESCRIPTIVE)
    length = 2 + sum(4 + len(segment.body) for segment in original.segments) + len(encoded) - tables
    head = bytearray(encoded[:2])
    for marker, body, start in original.segments:
        if marker == _APP2 and body.startswith(b"MPF\0"):
            growth = (length - len(head)) - (original.picture_length - start)
            body = body[:4] + _moved_index(body[4:], length, growth)
        head += struct.pack(">2BH", 0xFF, marker, len(body) + 2) + body
    return b"".join([head, encoded[tables:], original.trailer])


def _moved_index(index: bytes, first_length: int, growth: int) -> bytes:
    """The index of the pictures in the trailer, now that they lie `growth` bytes further on."""
    if (table := ifd.find(ifd.read_exif(index), _PICTURE_INDEX)) is None:
        return index
    entries = table.copy().reshape(-1, 16).view("<u4" if index.startswith(b"II") else ">u4")
    entries[0, 1] = first_length  # a row has the kind, length, offset and links of a picture
    entries[1:, 2] = entries[1:, 2].astype(int) + growth
    return index.replace(table.tobytes(), entries.tobytes())


def _metadata_options(document: Document) -> dict:
    metadata = document.metadata
    dpi = metadata.dpi if metadata.dpi and max(metadata.dpi) < 2**16 - 1 else (0, 0)
    whole = metadata.dpi == tuple(map(round, dpi))  # JFIF holds only whole numbers
    exif = metadata.exif if whole else ifd.exif_with_dpi(metadata)
    for name, body in (("EXIF", exif), ("XMP", metadata.xmp)):
        if len(body or b"") > _LONGEST_METADATA:
            raise convert.cannot_hold("JPEG", f"over 64 kB of {name}")
    exif = ifd.EXIF_PREFIX + exif if exif else b""
    return {"exif": exif, "xmp": metadata.xmp, "icc_profile": metadata.icc, "dpi": dpi}
