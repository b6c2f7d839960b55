"""Files made of nested parts: the boxes of MP4 and HEIF, RIFF's chunks and Matroska's elements."""

import os
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple


class Part(NamedTuple):
    kind: bytes  # empty for bytes that make no part
    start: int
    body: int  # where its header ends
    end: int  # past the end of a file that is truncated
    parent: bytes = b""

    def read(self, file: IO[bytes], most: int = 2**16) -> bytes:
        file.seek(self.body)
        return file.read(max(min(self.end - self.body, most), 0))


def _box(header: bytes, room: int) -> tuple[bytes, int, int]:
    """Its kind, the size of its header, and its whole size."""
    size, kind, long_size = struct.unpack(">I4sQ", header.ljust(16, b"\0"))
    header_size, size = (16, long_size) if size == 1 else (8, size or room)
    return (kind, header_size, size) if size >= header_size and any(kind) else (b"", 0, room)


def _chunk(header: bytes, room: int) -> tuple[bytes, int, int]:
    kind, size, list_kind = struct.unpack_from("<4sI4s", header.ljust(16, b"\0"))
    size = room if size == 2**32 - 1 else 8 + size  # a writer to a pipe leaves it unknown
    size += size % 2 * (size < room)
    if kind in (b"RIFF", b"LIST"):
        return list_kind if kind == b"LIST" else kind, 12, max(size, 12)
    return (kind, 8, size) if any(kind) else (b"", 0, room)


def _element(header: bytes, room: int) -> tuple[bytes, int, int]:
    """The first bit that is set in each of its two numbers marks that number's width."""
    kind = header[: 9 - header[0].bit_length()]
    width = 9 - int.from_bytes(header[len(kind) :][:1]).bit_length()
    if max(len(kind), width) > 8:
        return b"", 0, room + 1
    size = int.from_bytes(header[len(kind) :][:width]) % 2 ** (7 * width)
    # A live recording leaves some sizes unknown. What is inside then counts as following it.
    return kind, len(kind) + width, len(kind) + width + size % (2 ** (7 * width) - 1)


_HEADERS = {"box": _box, "chunk": _chunk, "element": _element}


def children(file: IO[bytes], syntax: str, of: Part | None = None, skip: int = 0) -> Iterator[Part]:
    """The parts directly inside `of`, or inside the file."""
    size = file.seek(0, os.SEEK_END)
    start, end = (of.body + skip, min(of.end, size)) if of else (0, size)
    while start < end:
        file.seek(start)
        kind, header_size, size = _HEADERS[syntax](file.read(16), end - start)
        yield Part(kind, start, start + header_size, start + size, of.kind if of else b"")
        start += size
