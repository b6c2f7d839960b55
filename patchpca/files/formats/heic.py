"""HEIC, through pillow-heif. Its decoder turns the pixels upright."""

from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from patchpca.files import convert
from patchpca.files.document import Document, ReadOptions, photo
from patchpca.files.formats import ifd, isobmff

try:
    import pillow_heif
except ImportError as error:
    raise ImportError("HEIC needs the heic extra: pip install 'patchpca[heic]'") from error

QUALITY = 90

_IDENTITY, _BT601 = 0, 6  # colour matrices
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_STILL_TRUE = (
    "chroma",
    "metadata",
    "pixel_aspect_ratio",
    "content_light_level",
    "mastering_display_colour_volume",
    "ambient_viewing_environment",
    "nominal_diffuse_white_luminance",
)


def read(file: IO[bytes], options: ReadOptions) -> Document:
    data = file.read()
    dropped = isobmff.extras(data)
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
        lossy=nclx.get("matrix_coefficients") != _IDENTITY,
    )

    kept = {name: info[name] for name in _STILL_TRUE if info.get(name)}
    document = photo("HEIC", shape, lambda: np.asarray(image), metadata, kept, info["bit_depth"])
    dropped += ("further pictures",) * (len(images) > 1)
    raster = replace(document.rasters[0], premultiplied=image.premultiplied_alpha)
    return replace(document, rasters=[raster], dropped=dropped)


def write(path: Path, document: Document) -> None:
    metadata = document.metadata
    frame, bits = convert.still_frame(document, "HEIC", 16_384)
    options: dict[str, Any] = {
        "icc_profile": metadata.icc,
        "exif": (exif := ifd.exif_with_dpi(metadata)) and ifd.EXIF_PREFIX + exif,
        "xmp": metadata.xmp,
        "bit_depth": bits,
        "quality": QUALITY,
        "matrix_coefficients": _BT601,
        "full_range_flag": 1,
    }
    primaries, transfer = convert.cicp(metadata)
    options |= {"color_primaries": primaries, "transfer_characteristics": transfer}
    options |= document.original if document.format == "HEIC" else {}
    if not metadata.lossy:
        options |= {"quality": -1, "chroma": 444}
        options |= {"matrix_coefficients": _IDENTITY} if frame.shape[2] > 2 else {}
    mode = _MODES[frame.shape[2]] + (f";{bits}" if bits > 8 else "")
    # The encoder turns the picture as its EXIF says.
    pillow_heif.from_bytes(mode, frame.shape[1::-1], frame.tobytes()).save(path, **options)
