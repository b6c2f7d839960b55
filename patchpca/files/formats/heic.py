"""HEIC, through pillow-heif. Its decoder turns the pixels upright."""

import io
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from patchpca.files import convert
from patchpca.files.document import Document, ReadOptions, photo, quoted
from patchpca.files.formats import ifd, isobmff

try:
    import pillow_heif
except ImportError as error:
    raise ImportError("HEIC needs the heic extra: pip install 'patchpca[heic]'") from error

_QUALITIES, _LOSSLESS = range(50, 91, 5), -1
_ALPHA_ITEM = 2
_SMALLEST_SIDE, _PADDING = 64, 8  # up to which an encoder pads a picture, and then crops it
_IDENTITY, _BT601 = 0, 6  # colour matrices
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_STILL_TRUE = (
    "metadata",
    "pixel_aspect_ratio",
    "content_light_level",
    "mastering_display_colour_volume",
    "ambient_viewing_environment",
    "nominal_diffuse_white_luminance",
)
_PROPERTIES = (b"pasp", b"ndwt", *isobmff.HDR_PROPERTIES)  # the boxes that hold those


def read(file: IO[bytes], options: ReadOptions) -> Document:
    data = file.read()
    items = isobmff.Items(data)
    try:
        images = pillow_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    except ValueError as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error
    image = images[images.primary_index]
    info, (width, height) = dict(image.info), image.size
    pillow_heif.set_orientation(info)
    samples = len(image.mode.partition(";")[0])
    options.check_size(shape := (1, height, width, samples))
    nclx = info.get("nclx_profile", {})
    metadata = ifd.metadata(
        info.get("exif"),
        info.get("xmp"),
        icc=info.get("icc_profile"),
        cicp=(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None,
        lossy_bytes=len(data) * (nclx.get("matrix_coefficients") != _IDENTITY),
        subsampling=str(info.get("chroma") or 444),
    )

    kept = {name: info[name] for name in _STILL_TRUE if info.get(name)}
    document = photo("HEIC", shape, lambda: np.asarray(image), metadata, kept, info["bit_depth"])
    others = [entry["type"].encode() for entry in info.get("metadata", ())]
    held = (*others, *(kind for kind, _ in items.main if kind in _PROPERTIES))
    dropped = items.unwritable((b"clap", b"irot", b"imir", *held))
    sides = np.frombuffer(dict(items.main)[b"ispe"], ">u4")[:0:-1]
    for part, side in zip(items.crop(), sides, strict=False):  # the decoder has applied it
        if side > max(part.stop - part.start + _PADDING, _SMALLEST_SIDE):
            dropped += ("pixels outside the crop",)
    raster = replace(document.rasters[0], premultiplied=image.premultiplied_alpha)
    return replace(
        document, rasters=[raster], own_metadata=tuple(map(quoted, held)), dropped=dropped
    )


def write(path: Path, document: Document) -> None:
    metadata = document.metadata
    frame, bits = convert.still_frame(document, "HEIC", 16_384)
    options: dict[str, Any] = {
        "icc_profile": metadata.icc,
        "exif": (exif := ifd.exif_with_dpi(metadata)) and ifd.EXIF_PREFIX + exif,
        "xmp": metadata.xmp,
        "bit_depth": bits,
        "chroma": metadata.subsampling,
        "matrix_coefficients": _BT601,
        "full_range_flag": 1,
    }
    primaries, transfer = convert.cicp(metadata)
    options |= {"color_primaries": primaries, "transfer_characteristics": transfer}
    options |= document.original if document.format == "HEIC" else {}
    mode = _MODES[frame.shape[2]] + (f";{bits}" if bits > 8 else "")

    def encode(pixels: np.ndarray, quality: int) -> bytes:
        # The encoder turns the picture as its EXIF says.
        image = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
        image.save(file := io.BytesIO(), quality=quality, **options)
        return file.getvalue()

    if not (quality := convert.quality(document, frame, encode, _QUALITIES)):
        options |= {"chroma": 444} | ({"matrix_coefficients": _IDENTITY} if "R" in mode else {})
    data = encode(frame, quality or _LOSSLESS)
    if quality and "A" in mode:  # libheif has one quality for both, so the alpha is coded apart
        only_alpha = np.concatenate([np.zeros_like(frame[..., 1:]), frame[..., -1:]], axis=-1)
        lossy, exact = isobmff.Encoded(data), isobmff.Encoded(encode(only_alpha, _LOSSLESS))
        lossy.contents[_ALPHA_ITEM] = exact.contents[_ALPHA_ITEM]
        lossy.properties[_ALPHA_ITEM] = exact.properties[_ALPHA_ITEM]
        data = lossy.packed()
    path.write_bytes(data)
