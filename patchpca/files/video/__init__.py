"""Video files, which are streamed a frame at a time. Only this table can be used without PyAV."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchpca.files import formats
from patchpca.files.formats import unsupported

PIPE = Path("-")  # standard input or output, which carries y4m


class Container(NamedTuple):
    muxer: str  # as FFmpeg names it
    extensions: tuple[str, ...]
    signature: bytes  # a pattern for a file's first bytes
    encoders: str  # the preferred one first


CONTAINERS = {
    "QuickTime": Container(
        "mov", (".mov",), rb"....(ftypqt|moov|mdat|wide|free|skip)", "libx264 libx265 prores_ks"
    ),
    "MP4": Container("mp4", (".mp4", ".m4v"), rb"....ftyp", "libx264 libx265 libvpx-vp9"),
    "WebM": Container("webm", (".webm",), rb"\x1aE\xdf\xa3.{,48}webm", "libvpx-vp9"),
    "Matroska": Container(
        "matroska", (".mkv",), rb"\x1aE\xdf\xa3", "libx264 libx265 libvpx-vp9 ffv1 prores_ks"
    ),
    "AVI": Container("avi", (".avi",), rb"RIFF....AVI ", "libx264 ffv1"),
    "y4m": Container("yuv4mpegpipe", (".y4m",), rb"YUV4MPEG2 ", "rawvideo"),
    "MPEG-TS": Container(
        "mpegts",
        (".mts", ".m2ts", ".ts"),
        rb"(G.{187}){2}G|(G.{203}){2}G|(....G.{187}){2}",
        "libx264 libx265",
    ),
}
_BY_EXTENSION = {suffix: name for name, one in CONTAINERS.items() for suffix in one.extensions}
EXTENSIONS = ", ".join(sorted(one.extensions[0] for one in CONTAINERS.values()))


def container_for(path: Path) -> str | None:
    """The container that the name of `path` promises."""
    return "y4m" if path == PIPE else _BY_EXTENSION.get(path.suffix.lower())


def container_of(path: Path) -> str | None:
    """The container that `path` is, whatever its name."""
    if path == PIPE:
        return "y4m"
    # HEIC and some camera raw formats are MP4 inside.
    if not (formats.content_format(path) or unsupported.advice_for_name(path)):
        with suppress(OSError):
            start = formats.first_bytes(path)
            for name, container in CONTAINERS.items():
                if re.match(container.signature, start, re.DOTALL):
                    return name
    return None


def is_video(path: Path) -> bool:
    return bool(container_of(path) or (container_for(path) and not formats.content_format(path)))
