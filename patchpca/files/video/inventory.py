"""Listing what a video holds beside its streams' data, so that an output can be checked against it.

Only what is known to be mere storage goes unlisted. Whatever else an output lacks is thus noticed,
even if neither FFmpeg nor this module knows what it means.
"""

import re
import struct
from collections.abc import Hashable, Iterable, Iterator
from typing import IO, Any

from patchpca.files.document import TRAILER, quoted
from patchpca.files.nesting import Part, children
from patchpca.files.video import PIPE, hidden_tags, structure
from patchpca.files.video.reading import Reader

Item = tuple[Hashable, str]  # what tells it from others, and its name for the user

COLOR_TAGS = ("colorspace", "color_primaries", "color_trc")
_UNSPECIFIED = 2
_LONGEST_PADDING = 0.25  # seconds of sound that an encoder adds, and an edit list then hides
_SERVICE_TABLE, _TABLE_BYTES = 0x11, 2**22  # MPEG-TS repeats it every two seconds at most

# Parts that are storage, or whose content FFmpeg shows and is listed from there.
_UNDERSTOOD = {
    "box": "ftyp mdat free skip wide moof mfra mvex sidx styp mvhd iods tkhd tapt load tref elst "
    "mdhd hdlr vmhd smhd gmhd nmhd sthd dinf stts ctts cslg stss stps sdtp stsc stsz stz2 stco "
    "co64 sgpd sbgp avcC hvcC vpcC av1C glbl d263 pasp colr clap fiel btrt mdcv clli SmDm CoLL "
    "esds wave chan chnl dac3 dec3 dOps dfLa alac pcmC srat damr chpl name loci covr cprt desc "
    "ldes aART gnre trkn disk ©nam ©ART ©alb ©cmt ©day ©gen ©too ©swr ©enc ©wrt ©xyz ©mak ©mod "
    "©cpy ©lyr ©grp",
    "chunk": "avih strh strf strn vprp indx odml JUNK movi idx1 INFO IDIT",
    # By their numbers in Matroska's specification.
    "element": "1a45dfa3 114d9b74 1c53bb6b 1f43b675 1941a469 ec bf e7 a3 a0 a7 ab "
    "73a4 2ad7b1 4489 4461 7ba9 4d80 5741 d7 73c5 83 b9 88 55aa 55ab 55ac 55ad 55ae 55af 9c 6de7 "
    "23e383 23314f 55ee 536e 22b59c 22b59d 86 63a2 258688 aa 56aa 56bb 6d80 9a 9d 53c0 b0 ba 54aa "
    "54bb 54cc 54dd 54b0 54ba 54b2 2eb524 2383e3 55b0 7670 b5 78b5 9f 6264 45bc 45db 73c4 91 92 "
    "4598 85 437c 437d 437e 63c0 45a3 447a 447b 4484 44b4 4487",
}
_UNDERSTOOD_KINDS = {
    syntax: {bytes.fromhex(k) if syntax == "element" else k.encode("latin-1") for k in text.split()}
    for syntax, text in _UNDERSTOOD.items()
}
_STORAGE_TAGS = re.compile(
    "major_brand|minor_version|compatible_brands|encoder|handler_name|vendor_id|duration|bps"
    "|number_of_.*|_statistics.*"
)
_CODEC_PRIVATE, _STYLED_WEB_VTT = b"\x63\xa2", re.compile(rb"(?s).{,3}WEBVTT.*(STYLE|REGION)")
_LANGUAGE = b"\x22\xb5\x9d"  # with its region, as in pt-BR. FFmpeg reads only an older element
# Matroska's titles of the file, a track and a chapter, and a tag's value.
_TEXTS = (b"\x7b\xa9", b"\x53\x6e", b"\x85", b"\x44\x87")
_IPOD_MARK = bytes.fromhex("6b6840f25f244fc5ba39a51bcf0323f3")  # says only how the frames are coded
_NO_VALUE = re.compile("|und|Lavf.*|1970-01-01T00:00:00.*")  # as FFmpeg fills in unknown ones
_RESPELLED_TAGS = ("creation_time", "language", "location")  # each container has its own form
_NAMES = {
    "DISPLAYMATRIX": "rotation",
    "A53_CC": "closed captions",
    "SEI_UNREGISTERED": "camera data",
    "ICC_PROFILE": "ICC profile",
    "DYNAMIC_HDR_PLUS": "HDR10+ metadata",
    "creation_time": "capture date",
    "alpha_mode": "alpha",  # FFmpeg's own VP9 decoder passes over it
    "timecode": "timecode",
    "XMP": "XMP",
    "sefd": "Samsung's slow-motion data",
    "0xb6": "nested chapters",
    "0x67c8": "nested tags",
    "0x4485": "binary tags",
    "0x45dd": "order of chapters",
    **dict.fromkeys(["MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"], "HDR light levels"),
    **dict.fromkeys(["DOVI_METADATA", "DOVI_RPU_BUFFER", "dvcC", "dvvC"], "Dolby Vision metadata"),
    **dict.fromkeys(["AMBIENT_VIEWING_ENVIRONMENT", "amve"], "HDR viewing conditions"),
    **dict.fromkeys(["SPHERICAL", "sv3d"], "360° layout"),
    **dict.fromkeys(["STEREO3D", "st3d", "vexu", "0x53b8"], "3-D layout"),
}


def of(reader: Reader, others: Iterable[Any]) -> dict[Hashable, str]:
    """What is in the file, in the frames read so far, and in the tags of `others`."""
    items = [*_of_picture(reader), *((kind, _name(kind)) for kind in reader.side_data)]
    for tags in (reader.file.metadata, reader.tags, *(stream.metadata for stream in others)):
        items += _of_tags(tags)
    if reader.path != PIPE:
        with reader.path.open("rb") as file:
            items += _of_structure(file, reader)
    if _has_cuts(reader):
        items.append(("cuts", "footage that was trimmed off"))
    return dict(items)


def _name(kind: str) -> str:
    return _NAMES.get(kind) or quoted(kind)


def _of_picture(reader: Reader) -> Iterator[Item]:
    for tag in COLOR_TAGS:
        if getattr(reader.first, tag) != _UNSPECIFIED:
            yield (tag, getattr(reader.first, tag)), "colour tags"
    aspect: Any = reader.aspect
    if aspect == 1 and reader.stream.codec_context.name == "ffv1":
        aspect = hidden_tags.aspect(reader.first) or 1
    for name, value in {
        "interlacing": reader.first.interlaced_frame,
        "pixel aspect ratio": aspect != 1,
        "pixels outside the crop": hidden_tags.crop(reader.stream),
        "chapters": len(reader.file.chapters()),
        "camera data in the DV frames": reader.stream.codec_context.name == "dvvideo",
    }.items():
        if value:
            yield (name, value), name


def _of_tags(tags: dict[str, str]) -> Iterator[Item]:
    for key, text in tags.items():
        key = re.sub("-[a-z]{3}$", "", key.lower())  # a language may follow
        key = "title" if key == "name" else key
        if not (_STORAGE_TAGS.fullmatch(key) or _NO_VALUE.fullmatch(text)):
            yield key, _name(key)
            if key not in _RESPELLED_TAGS:
                yield (key, text), _name(key)


def _of_structure(file: IO[bytes], reader: Reader) -> Iterator[Item]:
    if reader.container == "MPEG-TS" and _has_service_name(file.read(_TABLE_BYTES)):
        yield "service", "channel's name"
    if not (syntax := structure.SYNTAX.get(reader.container)):
        return
    tags = [one.metadata for one in (reader.file, *reader.file.streams)]
    tags += [chapter["metadata"] for chapter in reader.file.chapters()]
    shown = {text.encode(errors="surrogateescape") for one in tags for text in one.values()}
    for part in structure.leaves(file, syntax):
        if part.kind == b"elst":
            body = part.read(file)
            rates = struct.iter_unpack(">16xi" if body[:1] == b"\1" else ">8xi", body[8:])
            if any(rate != 2**16 for (rate,) in rates):  # FFmpeg plays all edits at one speed
                yield "speed", "changes of speed"
        elif part.kind == _CODEC_PRIVATE and _STYLED_WEB_VTT.match(body := part.read(file)):
            yield body, "styles of its subtitles"
        elif part.kind in _TEXTS:  # of several with one name, FFmpeg shows only the last
            if (text := part.read(file, part.end).rstrip(b"\0")) and text not in shown:
                yield text, "further titles or tags"
        elif part.kind == _LANGUAGE and b"-" in (body := part.read(file)):
            yield body, "region of a language"
        elif part.kind == b"IDIT" and any(part.read(file)):  # FFmpeg knows few ways to spell it
            yield "creation_time", _name("creation_time")
        elif part.kind == b"keys":  # the names of tags, whose values are in boxes named by number
            for key in children(file, syntax, part, skip=8):
                name = key.read(file).decode(errors="replace").lower()
                if not _STORAGE_TAGS.fullmatch(name):
                    yield name, _name(name)
        elif not _is_understood(file, syntax, part):
            name = f"0x{part.kind.hex()}" if syntax == "element" else part.kind.decode("latin-1")
            is_trailer = not part.parent and not re.fullmatch("[ -~]+", name)
            if any(body := part.read(file)):  # zeros are padding, or a flag that is off
                name = "XMP" if body.startswith(structure.XMP_BOX_ID) else name
                yield (part.kind, body), TRAILER if is_trailer else _name(name)


def _is_understood(file: IO[bytes], syntax: str, part: Part) -> bool:
    if part.kind in _UNDERSTOOD_KINDS[syntax]:
        return not structure.is_used_padding(file, part)
    is_numbered_tag = part.parent == b"ilst" and part.kind.startswith(b"\0")
    return is_numbered_tag or part.read(file, len(_IPOD_MARK)) == _IPOD_MARK


def _has_service_name(start: bytes) -> bool:
    """FFmpeg gives every stream that it writes the name Service01."""
    table = re.search(b"G\x40%c..\x42(.{182})" % _SERVICE_TABLE, start, re.DOTALL)
    return bool(table and b"Service01" not in table[1])


def _has_cuts(reader: Reader) -> bool:
    """Whether an edit list hides any frame, or more sound than an encoder's padding."""
    if structure.SYNTAX.get(reader.container) != "box":
        return False
    with reader.opened({"ignore_editlist": "1"}) as uncut:
        for whole, edited in zip(uncut.streams, reader.file.streams, strict=True):
            shown = len({entry.pos for entry in edited.index_entries if not entry.is_discard})
            hidden = 1 - shown / (len(whole.index_entries) or 1)
            seconds = hidden * (whole.duration or 0) * whole.time_base
            if whole.index_entries and seconds > (0 if whole.type == "video" else _LONGEST_PADDING):
                return True
    return False
