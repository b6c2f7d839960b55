"""JPEG: a new picture between the file's own metadata segments and whatever followed it."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from patchpca.files import convert
from patchpca.files.document import TRAILER, Document, ReadOptions, photo, quoted
from patchpca.files.formats import ifd, thumbnails

_USUAL_QUALITY, _LOWEST_QUALITY = 95, 85  # for another format's picture, and following a JPEG's
_STANDARD_STEPS = 3688  # the sum of the standard's table for luma, which is that of quality 50
_SUBSAMPLINGS = ("444", "422", "420")  # as Pillow numbers them
_END, _SCAN, _COMMENT, _APP2, _ADOBE = 0xD9, 0xDA, 0xFE, 0xE2, 0xEE
_DESCRIPTIVE = {*range(0xE0, 0xF0), _COMMENT} - {_ADOBE}  # Adobe's says how pixels are stored
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # restart markers are part of a scan
_LONGEST_METADATA = 65504
_PICTURE_INDEX = 0xB002
_PREVIEWS = range(0x010001, 0x010006)  # among the kinds of picture in that index
_FRAME_HEADERS = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_READABLE_FRAMES = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA)
_JPEG_LS = b"\xff\xd8\xff\xf7"
_XMP, _PHOTOSHOP = b"http://ns.adobe.com/xap/1.0/\0", b"Photoshop 3.0\0"
_METADATA_CLEANERS = {
    ifd.EXIF_PREFIX: thumbnails.drop_from_exif,
    _XMP: thumbnails.drop_from_xmp,
    _PHOTOSHOP: thumbnails.drop_from_photoshop,
    b"JFIF\0": lambda rest: rest[:7] + bytes(2),  # the last two give a thumbnail's size
}
# Segments that another format's output gets too, or that only say how the file is laid out.
_CONVERTED = (ifd.EXIF_PREFIX, b"JFIF", b"ICC_PROFILE", b"MPF", _XMP)
_FILLER = bytes(range(255)) * 4  # holds no marker


class Segment(NamedTuple):
    marker: int
    body: bytes
    start: int


class Original(NamedTuple):
    segments: list[Segment]
    picture_length: int
    trailer: bytes  # a phone's HDR gain map, depth map or film clip, or a camera's preview
    coding: dict[str, Any]  # Pillow's options for the input's own quality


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
    metadata = ifd.metadata(
        info.get("exif"),
        info.get("xmp"),
        dpi,
        icc=info.get("icc_profile"),
        lossy_bytes=end.start - (frame.start if frame else 0),
        subsampling=_SUBSAMPLINGS[max(get_sampling(header), 0)],
    )
    kept = list(_without_thumbnails(segments))
    original = Original(kept, end.start + 2, trailer, _coding(header))
    options.check_size(shape := (1, header.height, header.width, len(header.mode)))
    decode = partial(_decode, data[: end.start], scans)
    document = photo("JPEG", shape, decode, metadata, original, cmyk=header.mode == "CMYK")
    has_more = b"\xff\xd8\xff" in trailer or b"ftyp" in trailer
    own = [_name(segment) for segment in kept if not segment.body.startswith(_CONVERTED)]
    own += [TRAILER] * (any(trailer) and not has_more)
    copied = ("attached pictures or film",) * has_more
    return replace(document, copied=copied, own_metadata=tuple(own))


def _name(segment: Segment) -> str:
    if segment.marker == _COMMENT:
        return "comment"
    return "IPTC" if segment.body.startswith(_PHOTOSHOP) else quoted(f"APP{segment.marker % 16}")


def _quality(luma_table: Any) -> int:
    """The setting, from 50 up, whose steps are as fine as these."""
    return round(100 - 50 * sum(luma_table) / _STANDARD_STEPS)


def quality_following(start: bytes) -> int:
    """The quality for a new coding of the JPEG data that has this `start`."""
    found = re.search(rb"\xff\xdb..\0(.{64})", start, re.DOTALL)
    return max(_quality(found[1]), _LOWEST_QUALITY) if found else _USUAL_QUALITY


def _coding(header: JpegImageFile) -> dict[str, Any]:
    tables = [header.quantization.get(layer[3]) for layer in header.layer]
    coding = {"progressive": "progressive" in header.info, "optimize": True}
    if not all(tables):  # a lossless JPEG has none
        return coding | {"quality": 100}
    if _quality(tables[0]) < _LOWEST_QUALITY:
        return coding | {"quality": _LOWEST_QUALITY}
    return coding | {"qtables": tables[: 2 if tables[1:2] == tables[2:] else None]}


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
    metadata = document.metadata
    if document.format == "JPEG":
        options = dict(document.original.coding)
        # Pillow's guess at the room for an optimised picture is too small for a very noisy one.
        ImageFile.MAXBLOCK = max(ImageFile.MAXBLOCK, 2 * frame.size + 2**16)
    else:
        options = _metadata_options(document) | {"quality": _USUAL_QUALITY}
    if metadata.quality:
        options |= {"quality": metadata.quality, "qtables": None}
    # Pillow lets other threads run while it encodes into a file, but not into memory.
    image.save(path, "JPEG", subsampling=_SUBSAMPLINGS.index(metadata.subsampling), **options)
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
