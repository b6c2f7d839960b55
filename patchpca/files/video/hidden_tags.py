"""Tags that PyAV does not expose, which are reached through FFmpeg's muxers and filters."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av

# Matroska's ChromaSitingHorz and ChromaSitingVert: 1 is on the first luma sample, and 2 is halfway.
_SITING = re.compile(rb"\x55\xb7\x81(.)\x55\xb8\x81(.)")
_LOCATIONS = {b"\1\2": "left", b"\2\2": "center", b"\1\1": "topleft", b"\2\1": "top"}


def chroma_location(stream: Any) -> str:
    """Where the chroma samples lie, as a Matroska header made for `stream` tells."""
    header, options = io.BytesIO(), {"allow_raw_vfw": "1"}
    with suppress(ValueError, av.FFmpegError), av.open(header, "w", "matroska", options) as trial:
        trial.add_stream_from_template(stream, opaque=True)
        trial.start_encoding()
    found = _SITING.search(header.getvalue())
    return _LOCATIONS.get(b"".join(found.groups()) if found else b"", "unspecified")


def is_bottom_first(frame: Any) -> bool:
    """Only the frames of DV and of some other codecs say which field comes first."""
    graph = _graph(frame, "select", "eq(interlace_type,BOTTOMFIRST)")
    graph.push(frame)
    with suppress(av.BlockingIOError):
        return graph.pull() is not None
    return False


def with_aspect(frames: Iterator[Any], aspect: Fraction) -> Iterator[Any]:
    """`frames`, each marked with this shape of its pixels."""
    graph = None
    for frame in frames:
        graph = graph or _graph(frame, "setsar", f"{aspect}:max={2**31 - 1}")
        graph.push(frame)
        yield graph.pull()


def _graph(frame: Any, name: str, arguments: str) -> Any:
    graph = av.filter.Graph()
    source = graph.add_buffer(None, frame.width, frame.height, frame.format, None, frame.time_base)
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink")).configure()
    return graph
