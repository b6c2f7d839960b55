"""WebP, still or animated. Pillow writes it, since libvips would rewrite the EXIF."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from patchpca.files import convert
from patchpca.files.document import Document
from patchpca.files.formats import ifd, vips

QUALITY = 95


def read(data: bytes, max_megapixels: float) -> Document:
    if 8 + int.from_bytes(data[4:8], "little") > len(data):
        raise ValueError("it is truncated")
    document = vips.read(data, "WebP", max_megapixels)
    # Finding the name of the lossless chunk by chance costs only a larger output.
    return replace(document, metadata=replace(document.metadata, lossy=b"VP8L" not in data))


def write(path: Path, document: Document) -> None:
    from PIL import Image

    convert.check_fits(document, "WebP")
    metadata = document.metadata
    if metadata.icc and document.full_size[0].color == "gray":
        raise convert.cannot_hold("WebP", "a grey ICC profile")
    options: dict[str, Any] = {
        "icc_profile": metadata.icc,
        "exif": ifd.with_dpi(metadata.exif, metadata.dpi) or b"",
        "xmp": metadata.xmp or b"",
    }
    # In a lossless file "quality" is the effort spent on making it small.
    options |= {"quality": QUALITY} if metadata.lossy else {"lossless": True, "quality": 25}
    images = [
        Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame)
        for frame in convert.frames(document)
    ]
    if len(images) > 1:
        if len(images) != len(metadata.durations):
            raise convert.cannot_hold("WebP", "a cover image that is not part of the animation")
        options |= {"duration": metadata.durations, "loop": metadata.plays, "method": 4}
        options |= {"save_all": True, "append_images": images[1:]}
    images[0].save(path, "WEBP", exact=True, **options)
