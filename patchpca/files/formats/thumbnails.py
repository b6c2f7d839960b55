"""Taking out of metadata the thumbnails that would go on showing the noisy picture."""

import re
import struct
from contextlib import suppress

_START, _LENGTH = 513, 514  # the tags that place a JPEG thumbnail
_STRIP_START, _STRIP_LENGTH = 273, 279
_XMP_THUMBNAILS = re.compile(rb"<(xmp|xap):Thumbnails\s*>.*?</\1:Thumbnails>", re.DOTALL)
_PHOTOSHOP_THUMBNAILS = (b"\x04\x09", b"\x04\x0c")


def drop_from_exif(exif: bytes) -> bytes:
    """Unlink the second directory and erase its picture. Nothing else moves."""
    data, order = bytearray(exif), ">" if exif.startswith(b"MM") else "<"

    def number(letter: str, place: int) -> int:
        return struct.unpack_from(order + letter, exif, place)[0]

    with suppress(struct.error):  # damaged EXIF is copied as it is
        first = number("I", 4)
        link = first + 2 + 12 * number("H", first)
        if second := number("I", link):
            entries = range(second + 2, second + 2 + 12 * number("H", second), 12)
            tags = {number("H", entry): number("I", entry + 8) for entry in entries}
            start = tags.get(_START, tags.get(_STRIP_START, 0))
            end = start + tags.get(_LENGTH, tags.get(_STRIP_LENGTH, 0))
            if start:
                data[link : link + 4] = bytes(4)
            # An editor may have left a pointer that now leads into other values.
            if start and exif.startswith(b"\xff\xd8", start):
                data[start:end] = bytes(end - start) if end < len(exif) else b""
    return bytes(data)


def drop_from_xmp(xmp: bytes) -> bytes:
    return _XMP_THUMBNAILS.sub(b"", xmp)


def drop_from_photoshop(resources: bytes) -> bytes:
    """`resources` are blocks of a signature, a number, a name and data, padded to even lengths."""
    kept, start = b"", 0
    while resources.startswith(b"8BIM", start) and start + 12 <= len(resources):
        data = start + 6 + (resources[start + 6] + 2) // 2 * 2 + 4
        end = data + (int.from_bytes(resources[data - 4 : data]) + 1) // 2 * 2
        if end > len(resources) + 1:  # it goes on in a JPEG's next segment
            break
        if resources[start + 4 : start + 6] not in _PHOTOSHOP_THUMBNAILS:
            kept += resources[start:end]
        start = end
    return kept + resources[start:]
