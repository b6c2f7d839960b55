"""Choosing an encoder, and settings with which its loss cannot be seen."""

import struct
from typing import Any, NamedTuple

import av

from patchpca.files.video import CONTAINERS, hidden_tags, planes, y4m


class Encoder(NamedTuple):
    title: str
    options: dict[str, str]


ENCODERS = {
    "libx264": Encoder("H.264", {"crf": "14", "preset": "fast"}),
    "libx265": Encoder("H.265", {"crf": "14", "preset": "fast"}),
    "libvpx-vp9": Encoder("VP9", {"crf": "14", "b": "0", "cpu-used": "3", "row-mt": "1"}),
    "prores_ks": Encoder("ProRes", {}),  # which is HQ, or 4444 with full chroma
    "ffv1": Encoder("FFV1", {"level": "3"}),
    "rawvideo": Encoder("y4m", {}),
}
X26 = ("libx264", "libx265")
_PACKED_FOR_FFV1 = {"gbrp": "bgr0", "gbrap": "bgra"}
_LOOKAHEAD = 8  # frames; more would take much memory, and save few bits at this quality
_SHORTEST_SIDE = 16  # for x265


def pixel_format(encoder: str, frame: Any) -> str | None:
    """The format in which `encoder` takes `frame` with all of its depth, chroma and alpha."""
    name = frame.format.name
    if encoder == "rawvideo":
        return y4m.color_space(frame)
    is_odd = planes.is_subsampled(frame) and (frame.width % 2 or frame.height % 2)
    if encoder in X26 and (is_odd or min(frame.width, frame.height) < _SHORTEST_SIDE):
        return None
    if planes.has_alpha(frame) and encoder not in ("ffv1", "prores_ks"):
        return None  # few players would find it
    taken = {format.name for format in av.Codec(encoder, "w").video_formats or ()}
    # A "j" says only that the range is full, which the stream's tag says too.
    alike = (name, name.replace("yuvj", "yuv"), _PACKED_FOR_FFV1.get(name))
    return next((one for one in alike if one in taken), None)


def choose(container: str, stream: Any, frame: Any) -> str:
    """The input's own codec if possible, and otherwise a lossless one for a lossless input."""
    codec = stream.codec_context.codec
    wanted = "ffv1" if codec.lossless and not codec.lossy else None
    if planes.bits(frame) > 8 and not frame.interlaced_frame:
        wanted = wanted or "libx265"  # more players take it, but it knows no fields
    able = [name for name in CONTAINERS[container].encoders.split() if pixel_format(name, frame)]
    if not able:
        what = f"{frame.width}×{frame.height} {frame.format.name} frames"
        raise ValueError(f"{container} cannot hold {what}; write a .mkv file instead")
    return min(able, key=lambda name: (av.Codec(name, "w").id != codec.id, name != wanted))


def options(encoder: str, container: str, frame: Any, threads: int) -> dict[str, str]:
    chosen = ENCODERS[encoder].options | {"threads": str(threads)}
    if frame.interlaced_frame and encoder == "prores_ks":
        chosen["flags"] = "+ildct"
    if container == "AVI":  # it has no times of display, so frames must stay in order
        chosen["bf"] = "0"
    if encoder in X26:
        is_265, chosen["a53cc"] = encoder == "libx265", "1"  # closed captions
        extras = [f"rc-lookahead={_LOOKAHEAD}", *_light_levels(frame, is_265)]
        extras += ["log-level=none", f"pools={threads}"] * is_265
        if frame.interlaced_frame and not is_265:
            extras.append("bff=1" if hidden_tags.is_bottom_first(frame) else "tff=1")
        chosen[f"{encoder[3:]}-params"] = ":".join(extras)
    return chosen


def _light_levels(frame: Any, is_265: bool) -> list[str]:
    """HDR10's description of the mastering display and of the brightest content."""
    found = []
    if display := frame.side_data.get("MASTERING_DISPLAY_METADATA"):
        *parts, has_primaries, has_luminance = struct.unpack_from("22i", display)
        if has_primaries and has_luminance:
            units = [50_000] * 8 + [10_000] * 2
            values = [round(unit * parts[2 * i] / parts[2 * i + 1]) for i, unit in enumerate(units)]
            text = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*values)
            found.append(f"{'master-display' if is_265 else 'mastering-display'}={text}")
    if content := frame.side_data.get("CONTENT_LIGHT_LEVEL"):
        peak, average = struct.unpack_from("2I", content)
        found.append(f"{'max-cll' if is_265 else 'cll'}={peak},{average}")
    return found
