"""Writing y4m. Through PyAV it would lose the shape of the pixels and the place of the chroma."""

import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from patchpca.files.video import hidden_tags, planes
from patchpca.files.video.reading import Reader

_BY_CHROMA_LOCATION = {"center": "420jpeg", "topleft": "420paldv"}


def color_space(frame: Any, chroma_location: str = "left") -> str | None:
    """y4m's name for the pixel format, if it has one."""
    name = frame.format.name.removesuffix("le")
    if name in ("yuv420p", "yuvj420p"):
        return _BY_CHROMA_LOCATION.get(chroma_location, "420mpeg2")
    if re.fullmatch(r"yuvj?4(11|22|44)p|yuv4(20|22|44)p\d+|gray(9|10|12|16)?", name):
        return re.sub(r"yuvj?|p$", "", name).replace("gray", "mono")
    return None


def _header(reader: Reader) -> bytes:
    frame, rate, aspect = reader.first, reader.rate, reader.aspect
    fields = ("b" if hidden_tags.is_bottom_first(frame) else "t") if frame.interlaced_frame else "p"
    colors = color_space(frame, hidden_tags.chroma_location(reader.stream))
    return (
        f"YUV4MPEG2 W{frame.width} H{frame.height} F{rate.numerator}:{rate.denominator} I{fields} "
        f"A{aspect.numerator}:{aspect.denominator} C{colors} "
        f"XCOLORRANGE={'FULL' if frame.color_range == planes.FULL_RANGE else 'LIMITED'}"
    ).encode()


def write(file: IO[bytes], reader: Reader, frames: Iterator[Any]) -> int:
    """Returns the count of frames. One that lasts longer than the fixed rate allows is repeated."""
    count, last = 0, None
    file.write((reader.y4m_header or _header(reader)) + b"\n")
    for frame in frames:
        place = round((frame.pts - reader.first.pts) * frame.time_base * reader.rate)
        for shown in [last] * (place - count) + [frame]:
            file.write(b"FRAME\n")
            file.writelines(np.ascontiguousarray(plane).data for plane in planes.views(shown))
            count += 1
        file.flush()
        last = frame
    return count
