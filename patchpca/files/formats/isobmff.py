"""The boxes that AVIF and HEIC files are made of, as far as their metadata needs them.

The `meta` box lists items, such as the picture, its alpha and its EXIF. `iloc` says where each
lies, `ipco` holds properties, and `ipma` says which item has which of them.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_VERSION = bytes(4)  # version 0 and no flags, which many boxes begin with
_LOCATION = struct.Struct(">3H2I")  # an item, its file, its one extent, and that extent's place
_ALPHA = (b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", b"urn:mpeg:hevc:2015:auxid:1")
_ESSENTIAL = (b"clap", b"irot", b"imir")  # a reader must apply these or refuse the picture


class Box(NamedTuple):
    kind: bytes
    body: bytes


def boxes(data: bytes) -> Iterator[Box]:
    position = 0
    while position + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, position)
        start = position + 8
        if size == 1:
            size, start = int.from_bytes(data[start : start + 8]), start + 8
        end = position + size if size else len(data)
        if not start <= end <= len(data):
            if kind in (b"meta", b"mdat"):
                raise ValueError("it is truncated")
            return  # phones append data of their own
        yield Box(kind, data[start:end])
        position = end


def _packed(*parts: tuple[bytes, bytes]) -> bytes:
    return b"".join((len(body) + 8).to_bytes(4) + kind + body for kind, body in parts)


def _associations(body: bytes) -> Iterator[tuple[int, list[int]]]:
    """Each item with the numbers of its properties, which count from 1."""
    item_size, size, position = 4 if body[0] else 2, 1 + (body[3] & 1), 8
    for _ in range(int.from_bytes(body[4:8])):
        item, count = body[position : position + item_size], body[position + item_size]
        start = position + item_size + 1
        position = start + count * size
        numbers = (int.from_bytes(body[i : i + size]) for i in range(start, position, size))
        yield int.from_bytes(item), [number % 2 ** (8 * size - 1) for number in numbers]


def properties(data: bytes) -> tuple[list[Box], list[Box]]:
    """The properties of the main picture, and those of all items."""
    meta = dict(boxes(dict(boxes(data))[b"meta"][4:]))
    container = dict(boxes(meta[b"iprp"]))
    every = list(boxes(container[b"ipco"]))
    numbers = dict(_associations(container[b"ipma"]))[int.from_bytes(meta[b"pitm"][4:])]
    return [every[number - 1] for number in numbers if number], every


def extras(data: bytes) -> tuple[str, ...]:
    """What the file holds beside its pictures and their alpha."""
    top, (_, every) = dict(boxes(data)), properties(data)
    auxiliary = [body[4:] for kind, body in every if kind == b"auxC"]
    has_maps = b"tmap" in top[b"ftyp"] or not all(name.startswith(_ALPHA) for name in auxiliary)
    return ("gain or depth map",) * has_maps + ("film",) * (b"mpvd" in top or b"moov" in top)


def picture_count(data: bytes) -> int:
    """How many items are pictures of their own, and not a tile, an alpha or a thumbnail."""
    meta = dict(boxes(dict(boxes(data))[b"meta"][4:]))
    container = dict(boxes(meta[b"iprp"]))
    sizes = {at for at, box in enumerate(boxes(container[b"ipco"]), 1) if box.kind == b"ispe"}
    pictures = {item for item, numbers in _associations(container[b"ipma"]) if sizes & {*numbers}}
    references = meta.get(b"iref", _VERSION)
    size = 4 if references[0] else 2
    for kind, body in boxes(references[4:]):
        if kind in (b"auxl", b"thmb"):
            pictures.discard(int.from_bytes(body[:size]))
        elif kind == b"dimg":
            starts = range(size + 2, len(body), size)
            pictures -= {int.from_bytes(body[at : at + size]) for at in starts}
    return len(pictures)


def with_metadata(encoded: bytes, added: list[Box], exif: bytes | None, xmp: bytes | None) -> bytes:
    """A still picture as libavif writes it, with more properties and with EXIF and XMP."""
    top = dict(boxes(encoded))
    meta, payload = dict(boxes(top[b"meta"][4:])), top[b"mdat"]
    payload_start = len(encoded) - len(payload)
    extents = [
        (item, offset - payload_start, length)
        for item, _, _, offset, length in _LOCATION.iter_unpack(meta[b"iloc"][8:])
    ]
    infos, references = meta[b"iinf"][6:], meta.pop(b"iref", _VERSION)
    for description, body in (
        (b"ExifExif\0", exif and bytes(4) + exif),  # the offset of its header comes first
        (b"mimeXMP\0application/rdf+xml\0", xmp),
    ):
        if body:
            item = len(extents) + 1
            extents.append((item, len(payload), len(body)))
            payload += body
            infos += _packed((b"infe", b"\2\0\0\0" + struct.pack(">2H", item, 0) + description))
            references += _packed((b"cdsc", struct.pack(">3H", item, 1, 1)))  # it describes item 1
    meta[b"iinf"] = _VERSION + len(extents).to_bytes(2) + infos
    if references != _VERSION:
        meta[b"iref"] = references
    meta[b"iprp"] = _with_properties(meta.pop(b"iprp"), added)

    def head(start: int) -> bytes:
        entries = [_LOCATION.pack(item, 0, 1, start + at, length) for item, at, length in extents]
        meta[b"iloc"] = meta[b"iloc"][:6] + len(extents).to_bytes(2) + b"".join(entries)
        return _packed((b"ftyp", top[b"ftyp"]), (b"meta", _VERSION + _packed(*meta.items())))

    return head(len(head(0)) + 8) + _packed((b"mdat", payload))


def _with_properties(body: bytes, added: list[Box]) -> bytes:
    """Item 1, the picture, gets all of `added`. Its alpha is cropped and turned with it."""
    container = dict(boxes(body))
    old, first = container[b"ipma"], len(list(boxes(container[b"ipco"]))) + 1
    new, position = old[:8], 8
    for item, numbers in _associations(old):
        more = bytes(
            number | 0x80 * (box.kind in _ESSENTIAL)
            for number, box in enumerate(added, first)
            if item == 1 or box.kind in _ESSENTIAL
        )
        end = position + 3 + len(numbers)
        new += struct.pack(">HB", item, len(numbers) + len(more)) + old[position + 3 : end] + more
        position = end
    return _packed((b"ipco", container[b"ipco"] + _packed(*added)), (b"ipma", new))
