"""Whether a file ends before its container says it does. FFmpeg takes that as a normal end."""

import os
import struct
from pathlib import Path
from typing import IO

_ESSENTIAL_BOXES = (b"moov", b"moof", b"mdat")  # phones append data of their own after these
_SEGMENT = 0x18538067


def is_truncated(path: Path, container: str) -> bool:
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if container in ("MP4", "QuickTime"):
            return _boxes_overrun(file, size)
        if container in ("Matroska", "WebM"):
            return _elements_overrun(file, size)
        if container == "AVI":
            return _chunks_overrun(file, size)
        return container == "MPEG-TS" and all(size % packet for packet in (188, 192))


def _boxes_overrun(file: IO[bytes], size: int) -> bool:
    while len(header := file.read(16)) == 16:
        length, kind, long_length = struct.unpack(">I4sQ", header)
        length = long_length if length == 1 else length
        if length < 8:  # 0 is "up to the end"
            break
        if (end := file.tell() - 16 + length) > size:
            return kind in _ESSENTIAL_BOXES
        file.seek(end)
    return False


def _chunks_overrun(file: IO[bytes], size: int) -> bool:
    while file.read(4) == b"RIFF":
        length = int.from_bytes(file.read(4), "little")
        if length == 2**32 - 1:  # it was written to a pipe
            break
        if file.tell() + length > size:
            return True
        file.seek(length + length % 2, os.SEEK_CUR)
    return False


def _elements_overrun(file: IO[bytes], size: int) -> bool:
    """A live recording leaves some lengths unknown, and then the elements inside them tell."""
    while file.tell() < size:
        (name, _), (marked, marker) = _number(file), _number(file)
        length = 0 if marked == 2 * marker - 1 else marked - marker
        if not marked or file.tell() + length > size:
            return True
        if name == _SEGMENT and length:
            break
        file.seek(length, os.SEEK_CUR)
    return False


def _number(file: IO[bytes]) -> tuple[int, int]:
    """One of Matroska's numbers, with the leading bit that marks its width, and that bit alone."""
    first = file.read(1)
    width = 9 - int.from_bytes(first).bit_length()
    whole = first + file.read(width - 1)
    return int.from_bytes(whole) if len(whole) == width < 9 else 0, 1 << 7 * width
