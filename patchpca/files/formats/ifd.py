"""Copying tag directories, of which TIFF and EXIF are made, with no value or type changed."""

import io
import struct
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import IO, Literal, NamedTuple

import numpy as np

ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 274, 282, 283, 296
BYTE, ASCII, SHORT, LONG, RATIONAL, UNDEFINED, SIGNED_RATIONAL, LONG8 = 1, 2, 3, 4, 5, 7, 10, 16

_DIRECTORIES = (34665, 34853, 40965)  # EXIF, GPS and interoperability
_DTYPES = dict(
    enumerate(["u1", "u1", "u2", "u4", "u4", "i1", "u1", "i2", "i4", "i4", "f4", "f8", "u4"], 1)
)
_DTYPES |= {16: "u8", 17: "i8", 18: "u8"}


class Dialect(NamedTuple):
    order: Literal["<", ">"]
    big: bool = False

    @property
    def entries(self) -> struct.Struct:
        return struct.Struct(self.order + ("Q" if self.big else "H"))

    @property
    def offset(self) -> struct.Struct:
        return struct.Struct(self.order + ("Q" if self.big else "I"))

    @property
    def entry(self) -> struct.Struct:
        return struct.Struct(self.order + ("HHQ8s" if self.big else "HHI4s"))


class Tag(NamedTuple):
    code: int
    kind: int
    values: np.ndarray  # a fraction is two of them
    children: Sequence["Tag"] = ()  # of a tag that points to another directory

    @property
    def length(self) -> int:
        return len(self.values) // _numbers_per_value(self.kind)


def _numbers_per_value(kind: int) -> int:
    return 2 if kind in (RATIONAL, SIGNED_RATIONAL) else 1


def tag(code: int, kind: int, values: bytes | Sequence[int]) -> Tag:
    return Tag(code, kind, np.array(list(values), _DTYPES[kind]))


def find(tags: Sequence[Tag], code: int) -> np.ndarray | None:
    return next((tag.values for tag in tags if tag.code == code and len(tag.values)), None)


def read(file: IO[bytes], offset: int, dialect: Dialect, depth: int = 0) -> tuple[list[Tag], int]:
    """The directory at `offset`, and the offset of the next. EOFError if it is cut short."""
    size = file.seek(0, io.SEEK_END) or file.tell()

    def take(start: int, length: int) -> bytes:
        if start + length > size:
            raise EOFError
        file.seek(start)
        return file.read(length)

    (count,) = dialect.entries.unpack(take(offset, dialect.entries.size))
    entries = take(offset + dialect.entries.size, count * dialect.entry.size)
    pointer = file.read(dialect.offset.size)
    following = dialect.offset.unpack(pointer)[0] if len(pointer) == dialect.offset.size else size
    tags = []
    for code, kind, length, stored in dialect.entry.iter_unpack(entries):
        if kind not in _DTYPES:
            continue
        dtype = np.dtype(dialect.order + _DTYPES[kind])
        length *= _numbers_per_value(kind) * dtype.itemsize
        if length > len(stored):
            stored = take(dialect.offset.unpack(stored)[0], length)
        values = np.frombuffer(stored[:length], dtype)
        if code not in _DIRECTORIES:
            tags.append(Tag(code, kind, values))
        elif depth < 2 and len(values):
            with suppress(EOFError):  # editors often leave such a pointer behind with no target
                if children := read(file, int(values[0]), dialect, depth + 1)[0]:
                    tags.append(Tag(code, kind, values, children))
    return tags, following


def append(file: IO[bytes], tags: Sequence[Tag], dialect: Dialect) -> int:
    """Write a directory at the end of `file`, and return its offset."""

    def put(data: bytes) -> int:
        file.seek(0, io.SEEK_END)
        file.write(bytes(file.tell() % 2) + data)  # offsets must be even
        return file.tell() - len(data)

    entries = b""
    for tag in sorted(linked(file, tags, dialect), key=lambda tag: tag.code):
        stored = tag.values.astype(dialect.order + _DTYPES[tag.kind]).tobytes()
        if len(stored) > dialect.offset.size:
            stored = dialect.offset.pack(put(stored))
        entries += dialect.entry.pack(tag.code, tag.kind, tag.length, stored)
    return put(dialect.entries.pack(len(tags)) + entries + dialect.offset.pack(0))


def linked(file: IO[bytes], tags: Sequence[Tag], dialect: Dialect) -> list[Tag]:
    """Append the directories that `tags` point to, and return `tags` pointing at those."""
    kind = LONG8 if dialect.big else LONG
    return [
        tag(one.code, kind, [append(file, one.children, dialect)]) if one.children else one
        for one in tags
    ]


def read_exif(exif: bytes | None) -> list[Tag]:
    if not exif:
        return []
    dialect = Dialect("<" if exif.startswith(b"II") else ">")
    try:
        return read(io.BytesIO(exif), dialect.offset.unpack(exif[4:8])[0], dialect)[0]
    except (EOFError, struct.error) as error:
        raise ValueError("its EXIF data is damaged") from error


def pack_exif(tags: Sequence[Tag]) -> bytes | None:
    if not tags:
        return None
    # A camera maker's notes may be in the byte order of what surrounds them.
    swapped = any(tag.values.dtype.byteorder == ">" for tag in tags)
    dialect, file = Dialect(">" if swapped else "<"), io.BytesIO(bytes(8))
    start = dialect.offset.pack(append(file, tags, dialect))
    return (b"MM\0*" if swapped else b"II*\0") + start + file.getvalue()[8:]


def readable_tags(exif: bytes | None) -> list[Tag]:
    """No tags if the EXIF is damaged, as a viewer sees it. It can still be copied whole."""
    with suppress(ValueError):
        return read_exif(exif)
    return []


def orientation(tags: Sequence[Tag]) -> int:
    values = find(tags, ORIENTATION)
    return 1 if values is None else int(values[0])


def resolution(tags: Sequence[Tag]) -> tuple[list[Fraction], int] | None:
    """Pixels per unit along x and y, and the unit: 1 for none, 2 the inch, 3 the centimetre."""
    found = []
    for code in (X_RESOLUTION, Y_RESOLUTION):
        values = find(tags, code)
        if values is None or not values.all():
            return None
        found.append(Fraction(values[0].item()) / Fraction(values[1:].prod().item()))
    unit = find(tags, RESOLUTION_UNIT)
    return found, 2 if unit is None else int(unit[0])


def dpi(tags: Sequence[Tag]) -> tuple[float, float] | None:
    (x, y), unit = resolution(tags) or ((0, 0), 1)
    per_inch = {2: 1.0, 3: 2.54}.get(unit)
    return (float(x * per_inch), float(y * per_inch)) if per_inch else None


def with_dpi(exif: bytes | None, dots: tuple[float, float] | None) -> bytes | None:
    """`exif`, with a pixel size if it has none."""
    if dots is None or not all(dots) or resolution(tags := read_exif(exif)):
        return exif
    x, y = (Fraction(one).limit_denominator(max(1, int(2**31 / max(one, 1)))) for one in dots)
    added = [
        tag(X_RESOLUTION, RATIONAL, x.as_integer_ratio()),
        tag(Y_RESOLUTION, RATIONAL, y.as_integer_ratio()),
        tag(RESOLUTION_UNIT, SHORT, [2]),
    ]
    return pack_exif([one for one in tags if find(added, one.code) is None] + added)
