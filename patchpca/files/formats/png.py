"""PNG and animated PNG: new pixel chunks among the file's own descriptive ones."""

import logging
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import imagecodecs

from patchpca.files import convert
from patchpca.files.document import TRAILER, Document, Metadata, ReadOptions, photo, quoted
from patchpca.files.formats import ifd, thumbnails

# libpng warns of descriptive chunks, which are copied as they are.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())

Chunk = tuple[bytes, bytes]

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_INCH = 0.0254
_PALETTE = 3
_UNSPECIFIED = 2
_SAMPLES = {0: 1, 2: 3, _PALETTE: 3, 4: 2, 6: 4}  # by the header's kind of pixel
_LONGEST_METADATA = 2**27
_XMP = b"XML:com.adobe.xmp\0"
_EXIF_KEYWORDS = (b"Raw profile type exif", b"Raw profile type APP1")
_FRAME_CONTROL = struct.Struct(">5I2H2B")
# Chunks that the standard calls unsafe to copy, but that say nothing of how pixels are stored.
_STILL_TRUE = b"gAMA cHRM sRGB iCCP cICP mDCV cLLI tIME sPLT sCAL pCAL sTER orNT".split()
# Chunks that say how they are stored, and that are made anew or no longer needed.
_STORAGE = b"IHDR PLTE IDAT IEND tRNS sBIT hIST iDOT acTL fcTL fdAT".split()
_CONVERTED = (b"iCCP", b"cICP", b"sRGB", b"eXIf", b"pHYs")
_NAMES = {b"caBX": "Content Credentials", b"tEXt": "text", b"zTXt": "text", b"iTXt": "text"}


def _checksum(kind: bytes, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(kind)).to_bytes(4)


def _chunks(data: bytes) -> Iterator[Chunk]:
    position, kind = len(_SIGNATURE), b""
    while kind != b"IEND":
        end = position + 12 + int.from_bytes(data[position : position + 4])
        if end > len(data):
            raise ValueError("it is truncated")
        kind, body = data[position + 4 : position + 8], data[position + 8 : end - 4]
        if kind[:1].isupper() and _checksum(kind, body) != data[end - 4 : end]:
            raise ValueError("it is damaged (a checksum does not match)")
        yield kind, body
        position = end


def read(file: IO[bytes], options: ReadOptions) -> Document:
    data = file.read()
    chunks = list(_chunks(data))
    length = len(_SIGNATURE) + sum(12 + len(body) for _, body in chunks)
    chunks = [(kind, b"" if kind in (b"IDAT", b"fdAT") else body) for kind, body in chunks]
    named = dict(chunks)
    width, height, depth, kind_of_pixel = struct.unpack_from(">2I2B", named[b"IHDR"])
    samples = _SAMPLES[kind_of_pixel]
    samples += samples % 2 and b"tRNS" in named
    # An image before the first frame's control chunk is a cover, for viewers that cannot animate.
    order = [kind for kind, _ in chunks if kind in (b"IDAT", b"fcTL")]
    count = len(_delays(chunks)) + (order[0] == b"IDAT") if b"acTL" in named else 1
    options.check_size(shape := (count, height, width, samples))
    decode = imagecodecs.apng_decode if count > 1 else imagecodecs.png_decode
    document = photo("PNG", shape, lambda: decode(data), _metadata(chunks), chunks, depth)
    others = [
        c[0]
        for c in chunks
        if not (c[0] in (*_STORAGE, *_CONVERTED) or _xmp(c) or _exif_in_text(c))
    ]
    names = {kind: _NAMES.get(kind) or quoted(kind) for kind in others}
    dropped = [name for kind, name in names.items() if not (_is_copied(kind) or kind == b"bKGD")]
    dropped += [TRAILER] * any(data[length:])
    return replace(document, own_metadata=tuple(names.values()), dropped=tuple(dropped))


def _is_copied(kind: bytes) -> bool:
    """The case of its first and last letters says whether it stays true when the pixels change."""
    return (kind[:1].islower() and kind[3:].islower()) or kind in _STILL_TRUE


def _delays(chunks: list[Chunk]) -> list[tuple[int, int]]:
    """Each frame's time on screen, as a fraction of a second."""
    return [_FRAME_CONTROL.unpack(body)[5:7] for kind, body in chunks if kind == b"fcTL"]


def _metadata(chunks: list[Chunk]) -> Metadata:
    # Pillow's parser would decode the pixels to reach the chunks after them, and limits text.
    named = dict(chunks)
    icc = _inflated(named[b"iCCP"].partition(b"\0")[2][1:]) if b"iCCP" in named else None
    x, y, in_metres = struct.unpack(">2IB", named.get(b"pHYs", bytes(9)))
    return ifd.metadata(
        named.get(b"eXIf") or next(filter(None, map(_exif_in_text, chunks)), None),
        next(filter(None, map(_xmp, chunks)), None),
        (x * _INCH, y * _INCH) if in_metres else None,
        icc=icc,
        cicp=tuple(named[b"cICP"][:2]) if b"cICP" in named else None,
        durations=tuple(round(1000 * time / (unit or 100)) for time, unit in _delays(chunks)),
        plays=int.from_bytes(named.get(b"acTL", b"")[4:]),
    )


def _xmp(chunk: Chunk) -> bytes | None:
    kind, body = chunk
    if kind != b"iTXt" or not body.startswith(_XMP):
        return None
    text = body[len(_XMP) + 2 :].split(b"\0", 2)[2]
    return _inflated(text) if body[len(_XMP)] else text


def _exif_in_text(chunk: Chunk) -> bytes | None:
    """GIMP and ImageMagick store EXIF as lines of text: a name, a length, then hexadecimal."""
    kind, (keyword, _, text) = chunk[0], chunk[1].partition(b"\0")
    if kind in (b"tEXt", b"zTXt") and keyword in _EXIF_KEYWORDS:
        with suppress(ValueError, IndexError, zlib.error):  # damaged text is copied as it is
            digits = (_inflated(text[1:]) if kind == b"zTXt" else text).split(b"\n", 3)[3]
            exif = bytes.fromhex(digits.decode()).removeprefix(ifd.EXIF_PREFIX)
            return exif if exif.startswith((b"II", b"MM")) else None
    return None


def _exif_as_text(exif: bytes) -> Chunk:
    body = ifd.EXIF_PREFIX + exif
    text = "\n".join(["", "exif", f"{len(body):8}", body.hex("\n", -36), ""])
    return b"zTXt", _EXIF_KEYWORDS[0] + bytes(2) + zlib.compress(text.encode())


def _inflated(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _LONGEST_METADATA)


def write(path: Path, document: Document) -> None:
    with path.open("wb") as file:
        file.write(_SIGNATURE)
        for kind, body in _new_chunks(document):
            file.write(len(body).to_bytes(4) + kind + body + _checksum(kind, body))


def _new_chunks(document: Document) -> Iterator[Chunk]:
    metadata, same_format = document.metadata, document.format == "PNG"
    delays = [(ms, 1000) if ms < 2**16 else (round(ms / 1000), 1) for ms in metadata.durations]
    delays = _delays(document.original) if same_format else delays
    cover = document.planes - len(delays)
    sequence = iter(range(2**31))
    for index, frame in enumerate(
        convert.frames(document, "PNG", (8, 16), 1_000_000, any_colors=True)
    ):
        height, width = frame.shape[:2]
        packed = frame.ravel().reshape(frame.shape)  # the encoder checks even unused strides
        encoded = bytes(imagecodecs.png_encode(packed, 4, filter=imagecodecs.PNG.FILTER.PAETH))
        header, *rest = _chunks(encoded)
        if index == 0:
            yield header
            yield from _kept(document.original, header[1]) if same_format else _described(metadata)
            if delays:
                yield b"acTL", struct.pack(">2I", len(delays), metadata.plays)
        if index >= cover:
            delay = delays[index - cover]
            yield b"fcTL", _FRAME_CONTROL.pack(next(sequence), width, height, 0, 0, *delay, 0, 0)
        for body in (body for kind, body in rest if kind == b"IDAT"):
            yield (b"fdAT", next(sequence).to_bytes(4) + body) if index else (b"IDAT", body)
    yield b"IEND", b""


def _kept(chunks: list[Chunk], new_header: bytes) -> Iterator[Chunk]:
    named = dict(chunks)
    depth, kind_of_pixel = named[b"IHDR"][8:10]
    stored_alike = new_header[8:10] == named[b"IHDR"][8:10]
    for kind, body in chunks:
        if kind == b"eXIf":
            yield kind, thumbnails.drop_from_exif(body.removeprefix(ifd.EXIF_PREFIX))
        elif (exif := _exif_in_text((kind, body))) and exif != thumbnails.drop_from_exif(exif):
            yield _exif_as_text(thumbnails.drop_from_exif(exif))
        elif (xmp := _xmp((kind, body))) and xmp != thumbnails.drop_from_xmp(xmp):
            yield kind, _XMP + bytes(4) + thumbnails.drop_from_xmp(xmp)
        elif _is_copied(kind) or (kind == b"sBIT" and stored_alike):
            yield kind, body
        elif kind == b"bKGD" and kind_of_pixel == _PALETTE:
            entry = named[b"PLTE"][3 * body[0] : 3 * body[0] + 3].ljust(3, b"\0")
            yield kind, struct.pack(">3H", *entry)
        elif kind == b"bKGD":
            yield kind, (body[1] * 255 // (2**depth - 1) % 256).to_bytes(2) if depth < 8 else body


def _described(metadata: Metadata) -> Iterator[Chunk]:
    if metadata.icc:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc)
    elif metadata.cicp and _UNSPECIFIED not in metadata.cicp:
        yield b"cICP", bytes([*metadata.cicp, 0, 1])  # RGB in the full range
    if metadata.exif:
        yield b"eXIf", metadata.exif
    if metadata.xmp:
        yield b"iTXt", _XMP + bytes(4) + metadata.xmp
    if metadata.dpi:
        x, y = (round(dots / _INCH) for dots in metadata.dpi)
        if max(x, y) >= 2**31:
            raise convert.cannot_hold("PNG", "so small a pixel size")
        yield b"pHYs", struct.pack(">2IB", x, y, 1)
