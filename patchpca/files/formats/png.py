"""PNG and animated PNG: new pixel chunks among the file's own descriptive ones."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from patchpca.files import convert
from patchpca.files.document import Document, Metadata, Raster
from patchpca.files.formats import ifd, vips
from patchpca.files.limits import check_size

Chunk = tuple[bytes, bytes]

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_INCH = 0.0254
_PALETTE = 3
_FRAME_CONTROL = struct.Struct(">5I2H2B")
# Chunks that the standard calls unsafe to copy, but that say nothing of how pixels are stored.
_STILL_TRUE = b"gAMA cHRM sRGB iCCP cICP mDCV cLLI tIME sPLT sCAL pCAL sTER".split()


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


def read(data: bytes, max_megapixels: float) -> Document:
    document = vips.read(data, "PNG", max_megapixels)
    raster, metadata = document.rasters[0], document.metadata
    chunks = [(kind, b"" if kind in (b"IDAT", b"fdAT") else body) for kind, body in _chunks(data)]
    named = dict(chunks)
    if exif := named.get(b"eXIf", b"").removeprefix(vips.EXIF_PREFIX):  # it may follow the pixels
        metadata = replace(
            metadata, exif=exif, orientation=ifd.orientation(ifd.readable_tags(exif))
        )
    if named.get(b"pHYs", b"")[8:] == b"\x01":
        x, y = struct.unpack(">2I", named[b"pHYs"][:8])
        metadata = replace(metadata, dpi=(x * _INCH, y * _INCH))
    if b"acTL" in named:
        controls = [_FRAME_CONTROL.unpack(body) for kind, body in chunks if kind == b"fcTL"]
        durations = tuple(round(1000 * c[5] / (c[6] or 100)) for c in controls)
        metadata = replace(metadata, durations=durations, plays=int.from_bytes(named[b"acTL"][4:]))
        raster = _animation(data, raster, len(controls) + _has_cover(chunks))
        check_size(raster.shape, max_megapixels)
    return replace(vips.document_of("PNG", raster, metadata), original=chunks)


def _has_cover(chunks: list[Chunk]) -> bool:
    """Whether the first image is only for viewers that cannot animate."""
    return next(kind for kind, _ in chunks if kind in (b"IDAT", b"fcTL")) == b"IDAT"


def _animation(data: bytes, first: Raster, count: int) -> Raster:
    shape = (count, *first.shape[1:])

    def load() -> np.ndarray:
        import imagecodecs

        return imagecodecs.apng_decode(data).reshape(shape)

    return replace(first, shape=shape, load=load)


def write(path: Path, document: Document) -> None:
    convert.check_fits(document, "PNG")
    with path.open("wb") as file:
        file.write(_SIGNATURE)
        for kind, body in _new_chunks(document):
            file.write(len(body).to_bytes(4) + kind + body + _checksum(kind, body))


def _new_chunks(document: Document) -> Iterator[Chunk]:
    metadata, raster = document.metadata, document.full_size[0]
    height, width = raster.shape[-3:-1]
    delays = _delays(document)
    cover = document.planes - len(delays)
    sequence = iter(range(2**31))
    for index, frame in enumerate(convert.frames(document)):
        encoded = vips.encode(frame, raster.color, ".png", compression=4, filter="paeth")
        header, *rest = _chunks(encoded)
        if index == 0:
            yield header
            same_format = document.format == "PNG"
            yield from _kept(document.original, header[1]) if same_format else _described(metadata)
            if delays:
                yield b"acTL", struct.pack(">2I", len(delays), metadata.plays)
        if index >= cover:
            delay = delays[index - cover]
            yield b"fcTL", _FRAME_CONTROL.pack(next(sequence), width, height, 0, 0, *delay, 0, 0)
        for body in (body for kind, body in rest if kind == b"IDAT"):
            yield (b"fdAT", next(sequence).to_bytes(4) + body) if index else (b"IDAT", body)
    yield b"IEND", b""


def _delays(document: Document) -> list[tuple[int, ...]]:
    """Each frame's time on screen, as a fraction of a second."""
    durations = document.metadata.durations
    if durations and document.format == "PNG":
        return [_FRAME_CONTROL.unpack(b)[5:7] for kind, b in document.original if kind == b"fcTL"]
    return [(ms, 1000) if ms < 2**16 else (round(ms / 1000), 1) for ms in durations]


def _kept(chunks: list[Chunk], new_header: bytes) -> Iterator[Chunk]:
    named = dict(chunks)
    depth, kind_of_pixel = named[b"IHDR"][8:10]
    stored_alike = new_header[8:10] == named[b"IHDR"][8:10]
    for kind, body in chunks:
        safe_to_copy = kind[:1].islower() and kind[3:].islower()
        if safe_to_copy or kind in _STILL_TRUE or (kind == b"sBIT" and stored_alike):
            yield kind, body
        elif kind == b"bKGD" and kind_of_pixel == _PALETTE:
            entry = named[b"PLTE"][3 * body[0] : 3 * body[0] + 3].ljust(3, b"\0")
            yield kind, struct.pack(">3H", *entry)
        elif kind == b"bKGD":
            yield kind, (body[1] * 255 // (2**depth - 1) % 256).to_bytes(2) if depth < 8 else body


def _described(metadata: Metadata) -> Iterator[Chunk]:
    if metadata.icc:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc)
    if metadata.exif:
        yield b"eXIf", metadata.exif
    if metadata.xmp:
        yield b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + metadata.xmp
    if metadata.dpi:
        x, y = (round(dots / _INCH) for dots in metadata.dpi)
        if max(x, y) >= 2**31:
            raise convert.cannot_hold("PNG", "so small a pixel size")
        yield b"pHYs", struct.pack(">2IB", x, y, 1)
