"""WebP, still or animated."""

import io
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageSequence
from PIL.WebPImagePlugin import WebPImageFile

from patchpca.files import convert, nesting
from patchpca.files.document import TRAILER, Document, ReadOptions, decoding, photo, quoted
from patchpca.files.formats import ifd

_QUALITIES = range(87, 96, 4)
_CARRIED = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF", b"ICCP", b"EXIF", b"XMP ")


def read(file: IO[bytes], options: ReadOptions) -> Document:
    data = file.read()
    whole = next(nesting.children(file, "chunk"))
    if whole.end > len(data):
        raise ValueError("it is truncated")
    options.check_size((_canvas_pixels(data), 1))
    with decoding(4 * _canvas_pixels(data)):
        image = WebPImageFile(io.BytesIO(data))
    shape = (image.n_frames, image.height, image.width, len(image.mode))
    options.check_size(shape)
    pixels, durations, info = np.empty(shape, np.uint8), [], image.info
    with decoding(pixels[0].nbytes):
        for index, frame in enumerate(ImageSequence.Iterator(image)):
            pixels[index] = frame  # only decoding a frame tells its duration
            durations.append(info["duration"])
    metadata = ifd.metadata(
        info.get("exif"),
        info.get("xmp"),
        icc=info.get("icc_profile"),
        durations=tuple(durations) if len(durations) > 1 else (),
        plays=info["loop"],
        lossy_bytes=len(data) * (b"VP8L" not in data),  # finding it by chance only costs room
        subsampling="444" if b"VP8L" in data else "420",
    )
    kinds = (part.kind for part in nesting.children(file, "chunk", whole))
    dropped = tuple(quoted(kind) for kind in kinds if kind not in _CARRIED)
    dropped += (TRAILER,) * any(data[whole.end :])
    return replace(photo("WebP", shape, lambda: pixels, metadata), dropped=dropped)


def _canvas_pixels(data: bytes) -> int:
    """From the header, since Pillow sets two canvases aside before it tells their size."""
    kind, header = data[12:16], int.from_bytes(data[20:30], "little")
    if kind == b"VP8X":
        return ((header >> 32 & 0xFFFFFF) + 1) * ((header >> 56) + 1)
    if kind == b"VP8L":
        return ((header >> 8 & 0x3FFF) + 1) * ((header >> 22 & 0x3FFF) + 1)
    return (header >> 48 & 0x3FFF) * (header >> 64 & 0x3FFF)


def _image(frame: np.ndarray) -> Image.Image:
    return Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame)


def _encode(frame: np.ndarray, quality: int) -> bytes:
    _image(frame).save(file := io.BytesIO(), "WEBP", quality=quality, exact=True)
    return file.getvalue()


def write(path: Path, document: Document) -> None:
    frames, metadata = list(convert.frames(document, "WebP", (8,), 16_383)), document.metadata
    if metadata.icc and document.full_size[0].color == "gray":
        raise convert.cannot_hold("WebP", "a grey ICC profile")
    options: dict[str, Any] = {
        "icc_profile": metadata.icc,
        "exif": ifd.exif_with_dpi(metadata) or b"",
        "xmp": metadata.xmp or b"",
    }
    quality = convert.quality(document, frames[0], _encode, _QUALITIES)
    # In a lossless file "quality" is the effort spent on making it small.
    options |= {"quality": quality} if quality else {"lossless": True, "quality": 25}
    images = list(map(_image, frames))
    if len(images) > 1:
        if len(images) != len(metadata.durations):
            raise convert.cannot_hold("WebP", "a cover image that is not part of the animation")
        options |= {"duration": metadata.durations, "loop": metadata.plays, "method": 4}
        options |= {"save_all": True, "append_images": images[1:]}
    images[0].save(path, "WEBP", exact=True, **options)
