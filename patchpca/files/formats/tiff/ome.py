"""OME-XML, which names the file that holds each plane."""

import os
import re
from xml.sax.saxutils import escape, unescape

_FILE_NAME = re.compile(rb"""(<(?:\w+:)?UUID\s[^>]*?FileName=)(?:"([^"]*)"|'([^']*)')""")
_METADATA_FILE = re.compile(rb"""<(?:\w+:)?BinaryOnly\s[^>]*?MetadataFile=(["'])(.*?)\1""")


def _name(quoted: bytes) -> str:
    return unescape(os.fsdecode(quoted), {"&quot;": '"', "&apos;": "'"})


def other_files(xml: bytes, own_name: str) -> list[str]:
    """The other files of the set that this one is a member of."""
    names = {_name(double or single) for _, double, single in _FILE_NAME.findall(xml)}
    if len(names) == 1:  # it is this file, which may have been renamed since
        names.clear()
    names |= {_name(name) for _, name in _METADATA_FILE.findall(xml)}
    return sorted(names - {own_name})


def for_output(xml: bytes, old_name: str, new_name: str) -> bytes:
    """`xml` with no pointer left to a noisy file."""
    if not (others := other_files(xml, old_name)):
        quoted = os.fsencode('"' + escape(new_name, {'"': "&quot;"}) + '"')
        return _FILE_NAME.sub(lambda found: found[1] + quoted, xml)
    if new_name != old_name:
        raise ValueError(
            f"it is one file of an OME-TIFF set, with '{others[0]}', and the files find each other "
            "by name: denoise the whole set into a folder"
        )
    return xml
