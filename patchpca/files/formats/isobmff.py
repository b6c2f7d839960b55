"""The boxes that AVIF and HEIC files are made of, as far as their metadata needs them.

The `meta` box lists items, such as the picture, its alpha and its EXIF. `iloc` says where each
lies, `ipco` holds properties, and `ipma` says which item has which of them.
"""

import io
import struct
from collections.abc import Container, Iterator
from typing import NamedTuple

from patchpca.files import nesting
from patchpca.files.document import TRAILER, quoted

HDR_PROPERTIES = (b"clli", b"mdcv", b"amve")

_VERSION = bytes(4)  # version 0 and no flags, which many boxes begin with
_ALPHA = (b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", b"urn:mpeg:hevc:2015:auxid:1")
# A reader must apply these or refuse the picture.
_ESSENTIAL = (b"av1C", b"hvcC", b"clap", b"irot", b"imir")
# The boxes, properties and types of item that every output has anew.
_STORAGE = b"ftyp meta mdat free skip hdlr dinf pitm iinf iref iprp iloc idat ispe pixi colr"
_STORAGE += b" av1C hvcC av01 hvc1 grid Exif"
_NAMES = {b"mpvd": "film", b"moov": "film", b"tmap": "gain or depth map", b"": TRAILER}


class Box(NamedTuple):
    kind: bytes
    body: bytes


def boxes(data: bytes) -> Iterator[Box]:
    for kind, start, body, end, _ in nesting.children(io.BytesIO(data), "box"):
        if end > len(data) and kind in (b"meta", b"mdat"):
            raise ValueError("it is truncated")
        # Phones append data of their own.
        yield Box(kind, data[body:end]) if end <= len(data) else Box(b"", data[start:])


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


class Items:
    """The items of a file, and by their numbers the `properties` of each."""

    def __init__(self, data: bytes) -> None:
        self.top = dict(boxes(data))
        self._meta = dict(boxes(self.top[b"meta"][4:]))
        container = dict(boxes(self._meta[b"iprp"]))
        self.all_properties = list(boxes(container[b"ipco"]))
        self.properties = {
            item: [self.all_properties[number - 1] for number in numbers if number]
            for item, numbers in _associations(container[b"ipma"])
        }
        self.main = self.properties[int.from_bytes(self._meta[b"pitm"][4:])]

    def crop(self) -> tuple[slice, ...]:
        """The rows and columns of the main picture that are shown, if that is not all of them."""
        own = dict(self.main)
        if b"clap" not in own:
            return ()
        sides = struct.unpack(">4x2I", own[b"ispe"])
        values = [top / bottom for top, bottom in struct.iter_unpack(">2i", own[b"clap"])]
        window = []
        for side, shown, shift in zip(sides, values[:2], values[2:], strict=True):
            start = round((side - shown) / 2 + shift)
            if not 0 <= start < start + round(shown) <= side:
                return ()  # viewers pass over such a crop
            window.append(slice(start, start + round(shown)))
        return tuple(window[::-1])

    def unwritable(self, kept: Container[bytes]) -> tuple[str, ...]:
        """What it holds beside the main picture, its alpha, EXIF, XMP and the `kept` properties."""
        infos = self._meta[b"iinf"]
        entries = [body for _, body in boxes(infos[8 if infos[0] else 6 :])]
        maps = (body[4:] for kind, body in self.all_properties if kind == b"auxC")
        kinds = [b"tmap" for name in maps if not name.startswith(_ALPHA)]
        kinds += [kind for kind, body in self.top.items() if any(body)]
        kinds += [*self._meta, *(kind for kind, _ in self.main)]
        kinds += [one[4 + 2 * one[0] :][:4] for one in entries if b"/rdf+xml" not in one]
        lost = (kind for kind in kinds if kind not in _STORAGE.split() and kind not in kept)
        names = tuple(_NAMES.get(kind) or quoted(kind) for kind in lost)
        return names + ("further pictures",) * (len(self._pictures()) > 1)

    def _pictures(self) -> set[int]:
        """The items that are pictures of their own, and not a tile, an alpha or a thumbnail."""
        pictures = {item for item, own in self.properties.items() if b"ispe" in dict(own)}
        references = self._meta.get(b"iref", _VERSION)
        size = 4 if references[0] else 2
        for kind, body in boxes(references[4:]):
            if kind in (b"auxl", b"thmb"):
                pictures.discard(int.from_bytes(body[:size]))
            elif kind == b"dimg":
                starts = range(size + 2, len(body), size)
                pictures -= {int.from_bytes(body[at : at + size]) for at in starts}
        return pictures


class Encoded(Items):
    """A picture as libavif or libheif has just written it, to add to. Item 2 is its alpha."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        locations = self._meta[b"iloc"]  # an item, its file, perhaps a base, and its one extent
        entries = struct.iter_unpack(f">H2x{locations[5] >> 4}s2x2I", locations[8:])
        self.contents = {
            item: data[int.from_bytes(base) + offset :][:length]
            for item, base, offset, length in entries
        }

    def add_properties(self, added: list[Box]) -> None:
        """The picture gets all of them. Its alpha is cropped and turned with it."""
        for own in self.properties.values():
            own += [box for box in added if own is self.main or box.kind in _ESSENTIAL]

    def add_metadata(self, exif: bytes | None, xmp: bytes | None) -> None:
        for description, body in (
            (b"ExifExif\0", exif and bytes(4) + exif),  # the offset of its header comes first
            (b"mimeXMP\0application/rdf+xml\0", xmp),
        ):
            if body:
                self.contents[item := len(self.contents) + 1] = body
                info = _packed((b"infe", b"\2\0\0\0" + struct.pack(">2H", item, 0) + description))
                self._meta[b"iinf"] = _VERSION + item.to_bytes(2) + self._meta[b"iinf"][6:] + info
                describes = _packed((b"cdsc", struct.pack(">3H", item, 1, 1)))
                self._meta[b"iref"] = self._meta.get(b"iref", _VERSION) + describes

    def packed(self) -> bytes:
        every = list(dict.fromkeys(box for own in self.properties.values() for box in own))
        associations = _VERSION + len(self.properties).to_bytes(4)
        for item, own in self.properties.items():
            numbers = (every.index(box) + 1 | 0x80 * (box.kind in _ESSENTIAL) for box in own)
            associations += struct.pack(">HB", item, len(own)) + bytes(numbers)
        meta = self._meta | {b"iprp": _packed((b"ipco", _packed(*every)), (b"ipma", associations))}

        def head(start: int) -> bytes:
            meta[b"iloc"] = _VERSION + b"\x44\0" + len(self.contents).to_bytes(2)
            for item, content in self.contents.items():
                meta[b"iloc"] += struct.pack(">3H2I", item, 0, 1, start, len(content))
                start += len(content)
            return _packed(
                (b"ftyp", self.top[b"ftyp"]), (b"meta", _VERSION + _packed(*meta.items()))
            )

        return head(len(head(0)) + 8) + _packed((b"mdat", b"".join(self.contents.values())))
