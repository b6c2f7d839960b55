"""JPEG: a new picture between the file's own metadata segments and whatever followed it."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from patchpca.files import convert
from patchpca.files.document import Document, ReadOptions, photo
from patchpca.files.formats import ifd, thumbnails

QUALITY = 95

_END, _SCAN, _COMMENT, _APP2, _ADOBE = 0xD9, 0xDA, 0xFE, 0xE2, 0xEE
_DESCRIPTIVE = {*range(0xE0, 0xF0), _COMMENT} - {_ADOBE}  # Adobe's says how pixels are stored
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # restart markers are part of a scan
_LONGEST_METADATA = 65504
_PICTURE_INDEX = 0xB002
_PREVIEWS = range(0x010001, 0x010006)  # among the kinds of picture in that index
_FRAME_HEADERS = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_READABLE_FRAMES = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA)
_JPEG_LS = b"\xff\xd8\xff\xf7"
_METADATA_CLEANERS = {
    ifd.EXIF_PREFIX: thumbnails.drop_from_exif,
    b"http://ns.adobe.com/xap/1.0/\0": thumbnails.drop_from_xmp,
    b"Photoshop 3.0\0": thumbnails.drop_from_photoshop,
    b"JFIF\0": lambda rest: rest[:7] + bytes(2),  # the last two give a thumbnail's size
}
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
    if data.startswith(_JPEG_LS):
        raise _unreadable("JPEG-LS file")
    *segments, end = _segments(data)
    frame = next((segment for segment in segments if segment.marker in _FRAME_HEADERS), None)
    if frame and frame.body[0] != 8:
        raise _unreadable(f"{frame.body[0]}-bit JPEG")
    if frame and frame.marker not in _READABLE_FRAMES:
        raise _unreadable("JPEG with a rare kind of coding")
    trailer = data[end.start + 2 :]
    if trailer.startswith(b"\xff\xd8\xff"):
        list(_segments(trailer))  # a second picture has to be whole too
    header = JpegImageFile(io.BytesIO(data))
    info, scans = header.info, sum(segment.marker == _SCAN for segment in segments)
    dpi = info["dpi"] if info.get("jfif_unit") in (1, 2) else None
    icc = info.get("icc_profile")
    metadata = ifd.metadata(info.get("exif"), info.get("xmp"), dpi, icc=icc, lossy=True)
    original = Original(list(_without_thumbnails(segments)), end.start + 2, trailer)
    options.check_size(shape := (1, header.height, header.width, len(header.mode)))
    decode = partial(_decode, data[: end.start], scans)
    document = photo("JPEG", shape, decode, metadata, original, cmyk=header.mode == "CMYK")
    has_more = b"\xff\xd8\xff" in trailer or b"ftyp" in trailer
    return replace(document, copied=("attached pictures or film",) * has_more)


def _unreadable(kind: str) -> ValueError:
    return ValueError(f"it is a {kind}, which cannot be read: convert it to TIFF first")


def _without_thumbnails(segments: list[Segment]) -> Iterator[Segment]:
    """The metadata segments."""
    for marker, body, start in segments:
        if marker in _DESCRIPTIVE and not body.startswith(b"JFXX\0"):  # which is only a thumbnail
            for prefix, clean in _METADATA_CLEANERS.items():
                if marker != _COMMENT and body.startswith(prefix):
                    body = prefix + clean(body[len(prefix) :])
            yield Segment(marker, body, start)


def _decode(picture: bytes, scans: int) -> np.ndarray:
    """libjpeg paints what is missing grey and goes on, so a picture cut short has to be caught."""

    def decode(ending: bytes) -> np.ndarray:
        image = JpegImageFile(io.BytesIO(picture + ending + b"\xff\xd9"))
        image.decodermaxblock = len(picture) + len(ending) + 2  # arithmetic coding cannot pause
        return np.atleast_3d(np.asarray(image))

    pixels = decode(b"")
    may_be_short = scans > 1 or np.isin(pixels[-1, -1], (127, 128)).all()
    if may_be_short and not np.array_equal(pixels, decode(_FILLER)):  # a whole one reads no further
        raise ValueError("its pixels end too soon")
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
        path.write_bytes(_spliced(path.read_bytes(), document.original, image))


def _spliced(encoded: bytes, original: Original, image: Image.Image) -> bytes:
    tables = next(s.start for s in _segments(encoded) if s.marker not in _DESCRIPTIVE)
    length = 2 + sum(4 + len(segment.body) for segment in original.segments) + len(encoded) - tables
    head, trailer = bytearray(encoded[:2]), bytearray(original.trailer)
    for marker, body, start in original.segments:
        if marker == _APP2 and body.startswith(b"MPF\0"):
            growth = (length - len(head)) - (original.picture_length - start)
            index = body[4:]
            for kind, size, offset, _ in _pictures(index).tolist()[1:]:
                place = start + 8 + offset - original.picture_length  # offsets count from `index`
                if kind & 0xFFFFFF in _PREVIEWS and place >= 0:
                    trailer[place : place + size] = _renewed(trailer[place : place + size], image)
            body = body[:4] + _moved_index(index, length, growth)
        head += struct.pack(">2BH", 0xFF, marker, len(body) + 2) + body
    return b"".join([head, encoded[tables:], trailer])


def _pictures(index: bytes) -> np.ndarray:
    """A row for each picture in the file, with its kind, length, offset and links."""
    table = ifd.find(ifd.read_exif(index), _PICTURE_INDEX)
    order = "<" if index.startswith(b"II") else ">"
    return np.frombuffer(b"" if table is None else table.tobytes(), order + "u4").reshape(-1, 4)


def _renewed(preview: bytearray, image: Image.Image) -> bytes:
    """A camera's preview made anew from `image`, as long as before so that nothing has to move."""
    if preview.startswith(b"\xff\xd8\xff"):  # an editor may have cut it off
        small = ImageOps.pad(image, JpegImageFile(io.BytesIO(preview)).size)
        for quality in (90, 75, 50, 25, 1):
            small.save(file := io.BytesIO(), "JPEG", quality=quality, optimize=True)
            if file.tell() <= len(preview):  # any marker may have bytes of 0xFF before it
                return file.getvalue()[:-1].ljust(len(preview) - 1, b"\xff") + bytes([_END])
    return bytes(preview)


def _moved_index(index: bytes, first_length: int, growth: int) -> bytes:
    """The index of the pictures in the trailer, now that they lie `growth` bytes further on."""
    table = _pictures(index)
    entries = table.copy()
    entries[:1, 1] = first_length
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
