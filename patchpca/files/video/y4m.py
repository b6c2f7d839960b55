"""Writing y4m. Through PyAV it would lose the shape of the pixels and the place of the chroma."""

import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from patchpca.files.video import planes

_FULL_RANGE = 2


def color_space(frame: Any) -> str | None:
    """y4m's name for the pixel format, if it has one."""
    name = frame.format.name.removesuffix("le")
    if name in ("yuv420p", "yuvj420p"):
        return "420jpeg" if "j" in name else "420mpeg2"
    if re.fullmatch(r"yuvj?4(11|22|44)p|yuv4(20|22|44)p\d+|gray(9|10|12|16)?", name):
        return re.sub(r"yuvj?|p$", "", name).replace("gray", "mono")
    return None


def header(stream: Any, frame: Any) -> bytes:
    rate, aspect = stream.guessed_rate or 25, stream.sample_aspect_ratio or 1
    fields = "p" if not frame.interlaced_frame else "b" if planes.is_bottom_first(stream) else "t"
    return (
        f"YUV4MPEG2 W{frame.width} H{frame.height} F{rate.numerator}:{rate.denominator} I{fields} "
        f"A{aspect.numerator}:{aspect.denominator} C{color_space(frame)} "
        f"XCOLORRANGE={'FULL' if frame.color_range == _FULL_RANGE else 'LIMITED'}"
    ).encode()


def write(file: IO[bytes], header: bytes, frames: Iterator[Any]) -> int:
    """Returns the count of frames."""
    count = 0
    file.write(header + b"\n")
    for frame in frames:
        file.write(b"FRAME\n")
        file.writelines(np.ascontiguousarray(plane).data for plane in planes.views(frame))
        file.flush()
        count += 1
    return count
