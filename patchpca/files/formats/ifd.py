"""Copying the tag directories (IFDs) that TIFF and EXIF are made of, with no value changed.

tifffile parses them. They are written here, since Pillow's writer changes types and text.
"""

import io
import logging
import struct
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from tifffile import DATATYPE, TIFF, TiffFile, TiffFormat, TiffTag

from patchpca.files.document import Metadata
from patchpca.files.formats import thumbnails

# What tifffile logs of damage is found here too, and raised.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 274, 282, 283, 296
EXIF_PREFIX = b"Exif\0\0"

_DIRECTORIES = (34665, 34853, 40965)  # EXIF, GPS and interoperability
_MAKER_NOTE = 37500
NEAR = 2**16  # a file is padded up to this offset, so that a maker's note can stay in place


class Tag(NamedTuple):
    code: int
    kind: int
    values: np.ndarray  # a row for each value: a fraction's has two numbers
    children: Sequence["Tag"] = ()  # of a tag that points to another directory
    offset: int = 0  # of a camera maker's note, whose own pointers count from the file's start
    entry: int = 0  # where the tag itself was in its file
    order: str = "="  # the byte order of that file
    end: int = 0  # of its directory or its values in that file, whichever is further on


def tag(code: int, kind: int, values: bytes | Sequence[int], order: str = "=") -> Tag:
    """A tag of numbers, or of bytes as a file with this byte order stores them."""
    form = TIFF.DATA_FORMATS[kind].replace("s", "B")
    array: Any = np.frombuffer if isinstance(values, bytes) else np.array
    return Tag(code, kind, array(values, order + form[1]).reshape(-1, int(form[0])))


def find(tags: Sequence[Tag], code: int) -> np.ndarray | None:
    return next((tag.values for tag in tags if tag.code == code and len(tag.values)), None)


def maker_note(tags: Sequence[Tag]) -> Tag | None:
    return next((child for tag in tags for child in tag.children if child.offset), None)


def read(tiff: TiffFile, offset: int, depth: int = 0) -> list[Tag]:
    """The directory at `offset`. Raises EOFError or struct.error if it is cut short."""
    file, form = tiff.filehandle, tiff.tiff
    file.seek(offset)
    (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
    tags, end = [], offset + form.tagnosize + count * form.tagsize + form.offsetsize
    for index in range(count):
        place = offset + form.tagnosize + index * form.tagsize
        entry = TiffTag.fromfile(tiff, offset=place, validate=False)
        if entry.code in _DIRECTORIES:
            with suppress(EOFError, struct.error):  # editors leave pointers with no target behind
                if depth < 2 and entry.valueoffset:
                    children = read(tiff, entry.valueoffset, depth + 1)
                    tags += [Tag(entry.code, entry.dtype, np.empty(0), children)] * bool(children)
        elif entry.dtype in TIFF.DATA_FORMATS:
            inline = entry.valuebytecount <= form.offsetsize
            start = place + form.tagsize - form.offsetsize if inline else entry.valueoffset
            if start + entry.valuebytecount > file.size:
                raise EOFError("a tag lies past the end")
            file.seek(start)
            found = tag(entry.code, entry.dtype, file.read(entry.valuebytecount), form.byteorder)
            is_note = entry.code == _MAKER_NOTE and not inline
            found = found._replace(offset=start * is_note, entry=place, order=form.byteorder)
            tags.append(found._replace(end=max(end, start + entry.valuebytecount)))
    return tags


def end_of(tags: Sequence[Tag]) -> int:
    """Where the last of these tags, or of those that they point to, ended in their file."""
    return max((max(tag.end, end_of(tag.children)) for tag in tags), default=0)


def append(file: Any, tags: Sequence[Tag], form: TiffFormat) -> int:
    """Write a directory at the end of `file`, and return its offset."""

    def put(data: bytes, wanted: int = 0) -> int:
        file.seek(0, io.SEEK_END)
        end = file.tell()
        file.write(bytes(wanted - end if end <= wanted < NEAR else end % 2) + data)  # or be even
        return file.tell() - len(data)

    notes = {tag.code: put(tag.values.tobytes(), tag.offset) for tag in tags if tag.offset}
    entries = struct.pack(form.tagnoformat, len(tags))
    for code, kind, values, *_ in sorted(linked(file, tags, form), key=lambda tag: tag.code):
        stored = values.astype(values.dtype.newbyteorder(form.byteorder)).tobytes()
        if len(stored) > form.offsetsize:
            stored = struct.pack(form.offsetformat, notes.get(code) or put(stored))
        entries += struct.pack(form.tagheaderformat, code, kind, len(values), stored)
    return put(entries + bytes(form.offsetsize))


def linked(file: Any, tags: Sequence[Tag], form: TiffFormat) -> list[Tag]:
    """Append the directories that `tags` point to, and return `tags` pointing at those."""
    kind = DATATYPE.LONG8 if form.is_bigtiff else DATATYPE.LONG
    return [tag(t.code, kind, [append(file, t.children, form)]) if t.children else t for t in tags]


def read_exif(exif: bytes | None) -> list[Tag]:
    if not exif:
        return []
    try:
        tiff = TiffFile(io.BytesIO(exif))
        return read(tiff, tiff.pages.first.offset)
    except (ValueError, TypeError, LookupError, EOFError, struct.error) as error:
        raise ValueError("its EXIF data is damaged") from error


def is_big_endian(tags: Sequence[Tag]) -> bool:
    """A camera maker's note may be in the byte order of what surrounds it, which must then stay."""
    return any(tag.order == ">" or is_big_endian(tag.children) for tag in tags)


def pack_exif(tags: Sequence[Tag]) -> bytes | None:
    swapped = is_big_endian(tags)
    form, file = TIFF.CLASSIC_BE if swapped else TIFF.CLASSIC_LE, io.BytesIO(bytes(8))
    start = struct.pack(form.offsetformat, append(file, tags, form))
    return (b"MM\0*" if swapped else b"II*\0") + start + file.getvalue()[8:] if tags else None


def resolution(tags: Sequence[Tag]) -> tuple[list[Fraction], int] | None:
    """Pixels per unit along x and y, and the unit: 1 for none, 2 the inch, 3 the centimetre."""
    x, y, unit = (find(tags, code) for code in (X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT))
    if x is None or y is None or not (x.all() and y.all()):
        return None
    return [Fraction(*dots[0].tolist()) for dots in (x, y)], 2 if unit is None else unit.item(0)


def metadata(
    exif: bytes | None, xmp: bytes | None, dpi: tuple[float, float] | None = None, **rest: Any
) -> Metadata:
    """Metadata with no thumbnails. `exif` gives the orientation, and the `dpi` if that is None."""
    exif, tags = thumbnails.drop_from_exif((exif or b"").removeprefix(EXIF_PREFIX)) or None, []
    rest["xmp"] = xmp and thumbnails.drop_from_xmp(xmp)
    with suppress(ValueError):  # viewers pass over damaged EXIF, and it can still be copied whole
        tags = read_exif(exif)
    (x, y), unit = resolution(tags) or ((0, 0), 1)
    if dpi is None and (per_inch := {2: 1.0, 3: 2.54}.get(unit)):
        dpi = x * per_inch, y * per_inch
    turn = find(tags, ORIENTATION)
    return Metadata(exif=exif, dpi=dpi, orientation=1 if turn is None else turn.item(0), **rest)


def exif_with_dpi(metadata: Metadata) -> bytes | None:
    """The EXIF, with the pixel size added if it has none."""
    if not (metadata.dpi and all(metadata.dpi)) or resolution(tags := read_exif(metadata.exif)):
        return metadata.exif
    added = [tag(RESOLUTION_UNIT, DATATYPE.SHORT, [2])]
    for code, dots in zip((X_RESOLUTION, Y_RESOLUTION), metadata.dpi, strict=True):
        fraction = Fraction(dots).limit_denominator(max(1, int(2**31 / max(dots, 1))))
        added.append(tag(code, DATATYPE.RATIONAL, fraction.as_integer_ratio()))
    return pack_exif([one for one in tags if find(added, one.code) is None] + added)
