"""Tags that PyAV does not expose, which are reached through FFmpeg's muxers and filters."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av

from patchpca.files.video import structure

# Matroska's ChromaSitingHorz and ChromaSitingVert: 1 is on the first luma sample, and 2 is halfway.
_SITING = re.compile(rb"\x55\xb7\x81(.)\x55\xb8\x81(.)")
_LOCATIONS = {b"\1\2": "left", b"\2\2": "center", b"\1\1": "topleft", b"\2\1": "top"}
_CROPS = (b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa")


def _matroska_header(stream: Any) -> bytes:
    header, options = io.BytesIO(), {"allow_raw_vfw": "1"}
    with suppress(ValueError, av.FFmpegError), av.open(header, "w", "matroska", options) as trial:
        trial.add_stream_from_template(stream, opaque=True)
        trial.start_encoding()
    return header.getvalue()


def chroma_location(stream: Any) -> str:
    """Where the chroma samples lie, as a Matroska header made for `stream` tells."""
    found = _SITING.search(_matroska_header(stream))
    return _LOCATIONS.get(b"".join(found.groups()) if found else b"", "unspecified")


def crop(stream: Any) -> tuple[int, ...]:
    """The pixels that the container hides at the left, top, right and bottom, if it hides any."""
    header = io.BytesIO(_matroska_header(stream))
    values = {part.kind: part.read(header) for part in structure.leaves(header, "element")}
    margins = tuple(int.from_bytes(values.get(kind, b"")) for kind in _CROPS)
    return margins if any(margins) else ()


def is_bottom_first(frame: Any) -> bool:
    """Only the frames of DV and of some other codecs say which field comes first."""
    graph = _graph(frame, "select", "eq(interlace_type,BOTTOMFIRST)")
    graph.push(frame)
    with suppress(av.BlockingIOError):
        return graph.pull() is not None
    return False


def aspect(frame: Any) -> float:
    """The shape of its pixels, to three decimals. FFV1 in Matroska has it nowhere else."""
    with suppress(av.FFmpegError):
        return next(filtered(iter([frame]), "scale", "w=1000*sar:h=2:eval=frame")).width / 1000
    return 0


def filtered(frames: Iterator[Any], name: str, arguments: str) -> Iterator[Any]:
    """`frames` through one of FFmpeg's filters, which must give a frame for each."""
    graph = None
    for frame in frames:
        graph = graph or _graph(frame, name, arguments)
        graph.push(frame)
        yield graph.pull()


def _graph(frame: Any, name: str, arguments: str) -> Any:
    graph = av.filter.Graph()
    source = graph.add_buffer(None, frame.width, frame.height, frame.format, None, frame.time_base)
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink")).configure()
    return graph
