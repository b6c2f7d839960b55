"""AVIF. imagecodecs codes the pixels at any depth, and Pillow reads the metadata.

Neither writes metadata beside more than 8 bits, so `isobmff` adds it to the encoded file.
"""

import io
from dataclasses import replace
from pathlib import Path
from typing import IO

import imagecodecs
import numpy as np
from PIL.AvifImagePlugin import AvifImageFile

from patchpca.files import convert
from patchpca.files.document import Document, ReadOptions, decoding, photo, quoted
from patchpca.files.formats import ifd, isobmff
from patchpca.files.formats.isobmff import Box

_QUALITIES = range(70, 91, 5)
_LOSSLESS, _SPEED = 100, 8
_IDENTITY = 0  # the colour matrix of a lossless file
_STILL_TRUE = (b"pasp", b"cclv", b"clap", b"irot", b"imir", *isobmff.HDR_PROPERTIES)
# By EXIF orientation: the quarter turns to the left, and then the axis to mirror about.
_TURNS = {3: 2, 5: 1, 6: 3, 7: 3, 8: 1}
_MIRRORS = {2: 1, 4: 0, 5: 0, 7: 0}


def read(file: IO[bytes], options: ReadOptions) -> Document:
    data = file.read()
    if b"moov" in dict(isobmff.boxes(data)):
        raise ValueError("it is an animated AVIF, which cannot be read: convert it to PNG first")
    items = isobmff.Items(data)
    own, every = items.main, items.all_properties
    with decoding(len(data)):
        header = AvifImageFile(io.BytesIO(data))
    flags = next(body[2] for kind, body in own + every if kind == b"av1C")  # a grid's are in tiles
    bits = 8 if not flags & 0x40 else 12 if flags & 0x20 else 10
    samples = (1 if flags & 0x10 else 3) + (header.mode == "RGBA")
    options.check_size(shape := (1, header.height, header.width, samples))
    nclx = next((body[4:10] for kind, body in own if body.startswith(b"nclx")), b"\0\2" * 3)
    primaries, transfer, matrix = np.frombuffer(nclx, ">u2").tolist()
    info = header.info
    metadata = ifd.metadata(
        info.get("exif"),
        info.get("xmp"),
        icc=info.get("icc_profile"),
        cicp=(primaries, transfer),
        lossy_bytes=len(data) * (matrix != _IDENTITY),
        subsampling=("444", "444", "422", "420")[flags >> 2 & 3],
    )
    kept = [box for box in own if box.kind in _STILL_TRUE]
    document = photo("AVIF", shape, lambda: imagecodecs.avif_decode(data), metadata, kept, bits)
    held = tuple(quoted(kind) for kind, _ in kept if kind not in (b"clap", b"irot", b"imir"))
    document = replace(document, own_metadata=held, dropped=items.unwritable(_STILL_TRUE))
    if not (window := items.crop()):
        return document
    rows, columns = (part.stop - part.start for part in window)
    shape = (1, rows, columns, samples)
    shown = photo("AVIF", shape, lambda: imagecodecs.avif_decode(data)[window], metadata, bits=bits)
    lost = (*document.dropped, "pixels outside the crop")
    return replace(document, cropped=replace(shown, own_metadata=held, dropped=lost))


def write(path: Path, document: Document) -> None:
    metadata = document.metadata
    frame, bits = convert.still_frame(document, "AVIF", 32_768)
    primaries, transfer = convert.cicp(metadata)

    def encode(pixels: np.ndarray, quality: int) -> bytes:
        is_subsampled = pixels.shape[2] > 2 and quality < _LOSSLESS
        return bytes(
            imagecodecs.avif_encode(
                pixels,
                quality,
                speed=_SPEED,
                bitspersample=bits,
                pixelformat=f"yuv{metadata.subsampling}" if is_subsampled else None,
                primaries=primaries,
                transfer=transfer,
            )
        )

    quality = convert.quality(document, frame, encode, _QUALITIES)
    encoded = isobmff.Encoded(encode(frame, quality or _LOSSLESS))
    added = [Box(b"colr", b"prof" + metadata.icc)] if metadata.icc else []
    if document.format == "AVIF":
        added += document.original
    else:
        for kind, values in ((b"irot", _TURNS), (b"imir", _MIRRORS)):
            if metadata.orientation in values:
                added.append(Box(kind, bytes([values[metadata.orientation]])))
    encoded.add_properties(added)
    encoded.add_metadata(ifd.exif_with_dpi(metadata), metadata.xmp)
    path.write_bytes(encoded.packed())
