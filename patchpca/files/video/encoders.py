"""Choosing an encoder, and settings that follow the input's as far as their loss cannot be seen."""

import struct
from typing import Any, NamedTuple

import av

from patchpca.files.video import CONTAINERS, hidden_tags, planes, y4m
from patchpca.files.video.reading import Reader, side_data_kinds


class Encoder(NamedTuple):
    title: str
    options: dict[str, str]
    highest_crf: int = 0  # 0 if it has no such setting


ENCODERS = {
    "libx264": Encoder("H.264", {"preset": "fast"}, 51),
    "libx265": Encoder("H.265", {"preset": "fast"}, 51),
    "libvpx-vp9": Encoder("VP9", {"b": "0", "cpu-used": "3", "row-mt": "1"}, 63),
    "prores_ks": Encoder("ProRes", {}),  # which is HQ, or 4444 with full chroma
    "ffv1": Encoder("FFV1", {"level": "3"}),
    "rawvideo": Encoder("y4m", {}),
}
X26 = ("libx264", "libx265")
_BEST_CRF, _WORST_CRF = 14, 18  # between them, the input's bit rate decides
_WORST_VP9_CRF = 24  # on its longer scale
_AMPLE_BITS = 1  # for a pixel: the best CRF needs fewer
# By an encoder and the name that FFmpeg gives to the input's profile, the option that keeps it.
_PROFILES = {
    "libx264": {"Constrained Baseline": "baseline", "Baseline": "baseline", "Main": "main"},
    "prores_ks": {"Proxy": "0", "LT": "1", "Standard": "2"},
}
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


def choose(container: str, stream: Any, frame: Any, crf: int | None) -> str:
    """The input's own codec if possible, and otherwise a lossless one for a lossless input."""
    codec = stream.codec_context.codec
    wanted = "ffv1" if codec.lossless and not codec.lossy else None
    if planes.bits(frame) > 8 and not frame.interlaced_frame:
        wanted = wanted or "libx265"  # more players take it, but it knows no fields
    able = [name for name in CONTAINERS[container].encoders.split() if pixel_format(name, frame)]
    if not able:
        what = f"{frame.width}×{frame.height} {frame.format.name} frames"
        raise ValueError(f"{container} cannot hold {what}; write a .mkv file instead")
    if crf is not None:
        able = [name for name in able if ENCODERS[name].highest_crf]
        if not able:
            raise ValueError(f"{container} has no codec for its frames that takes --crf {crf}")
    chosen = min(able, key=lambda name: (not is_same_codec(name, stream), name != wanted))
    title, _, highest = ENCODERS[chosen]
    if (crf or 0) > highest:
        raise ValueError(f"{title} takes --crf from 0 to {highest}, not {crf}")
    return chosen


def is_same_codec(encoder: str, stream: Any) -> bool:
    return av.Codec(encoder, "w").id == stream.codec_context.codec.id


def title_of(stream: Any) -> str:
    if stream.codec_context.name == "rawvideo":
        return "uncompressed"
    titles = (encoder.title for name, encoder in ENCODERS.items() if is_same_codec(name, stream))
    return next(titles, stream.codec_context.codec.canonical_name.removesuffix("video").upper())


def passes_camera_data(encoder: str, frame: Any) -> bool:
    """An old encoder's note would pass along with it, and decoders act on that note."""
    return encoder in X26 and "encoder's note" not in side_data_kinds(frame)


def options(
    encoder: str, container: str, reader: Reader, crf: int | None, threads: int
) -> dict[str, str]:
    frame, stream = reader.first, reader.stream
    chosen = ENCODERS[encoder].options | {"threads": str(threads)}
    if ENCODERS[encoder].highest_crf:
        chosen["crf"] = str(_BEST_CRF if crf is None else crf)
    bit_rate = stream.bit_rate or reader.file.bit_rate or 0
    ample = _AMPLE_BITS * frame.width * frame.height * reader.rate
    follows_rate = crf is None and 1000 < bit_rate < ample
    if follows_rate and encoder == "libvpx-vp9":
        chosen |= {"b": str(bit_rate), "qmax": str(_WORST_VP9_CRF)}
    profile = _PROFILES.get(encoder, {}).get(stream.profile)
    if profile and is_same_codec(encoder, stream) and crf != 0:  # lossless has a profile of its own
        chosen["profile"] = profile
    if frame.interlaced_frame and encoder == "prores_ks":
        chosen["flags"] = "+ildct"
    if container == "AVI":  # it has no times of display, so frames must stay in order
        chosen["bf"] = "0"
    if encoder in X26:
        is_265, chosen["a53cc"] = encoder == "libx265", "1"  # closed captions
        extras = [f"rc-lookahead={_LOOKAHEAD}", *_light_levels(frame, is_265)]
        extras += ["log-level=none", f"pools={threads}"] * is_265
        chosen["udu_sei"] = str(int(passes_camera_data(encoder, frame)))
        if follows_rate:
            extras += [f"vbv-maxrate={bit_rate // 1000}", f"vbv-bufsize={bit_rate // 500}"]
            extras.append(f"crf-max={_WORST_CRF}")
        # In H.264 each field has a whole number of rows of chroma.
        has_whole_fields = frame.height % 2 == frame.format.chroma_height(frame.height) % 2 == 0
        if frame.interlaced_frame and has_whole_fields and not is_265:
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
