"""The pixels and the options that make tifffile store a page as the input did."""

from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC

from patchpca.files.document import COLOR_SAMPLES
from patchpca.files.formats import jpeg
from patchpca.files.formats.tiff.reader import JPEG_COMPRESSIONS, Page, flip_lab_signs

_JPEG_HEADER = 1024  # bytes, in which a strip has its tables
_LOSSLESS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "ZSTD", "LZMA")


def keeps_codec(page: Page) -> bool:
    """Whether the page's new pixels are stored as its tags already say."""
    parsed = page.parsed
    if page.expanded or (page.raster.largest and parsed.compression != COMPRESSION.NONE):
        return False
    is_plain = parsed.fillorder == 1 and not parsed.is_subsampled
    return is_plain and getattr(parsed.compression, "name", None) in _LOSSLESS


def as_stored(pixels: np.ndarray, page: Page) -> np.ndarray:
    parsed = page.parsed
    if parsed.photometric == PHOTOMETRIC.CIELAB:
        pixels = flip_lab_signs(pixels)
    elif parsed.photometric == PHOTOMETRIC.MASK and parsed.bitspersample == 1:
        pixels = pixels > 0
    if pixels.shape[-1] == 1:
        return pixels[..., 0]
    return np.moveaxis(pixels, -1, 0) if parsed.shaped[0] > 1 else pixels


def storage_options(page: Page, quality: int | None = None) -> dict[str, Any]:
    parsed, raster = page.parsed, page.raster
    options = {"photometric": parsed.photometric, "volumetric": parsed.imagedepth > 1}
    if raster.color == "rgb":
        options["photometric"] = "rgb"
    elif parsed.colormap is not None and not page.expanded:
        options["colormap"] = parsed.colormap
    if raster.shape[-1] > 1:
        options["planarconfig"] = "separate" if parsed.shaped[0] > 1 else "contig"
    if parsed.extrasamples:
        options["extrasamples"] = parsed.extrasamples
    if raster.largest:
        options["bitspersample"] = parsed.bitspersample
    if parsed.is_tiled and not any(side % 16 for side in parsed.tile[-2:]):
        options["tile"] = parsed.tile
    return options | _compression_options(page, quality) | {"metadata": None}


def _compression_options(page: Page, quality: int | None) -> dict[str, Any]:
    parsed, raster = page.parsed, page.raster
    if raster.largest:  # tifffile compresses no packed samples
        return {}
    plain = raster.color in ("gray", "rgb") and raster.shape[-1] == COLOR_SAMPLES[raster.color]
    if parsed.compression in JPEG_COMPRESSIONS and plain and raster.dtype == np.uint8:
        file = parsed.parent.filehandle
        file.seek(parsed.dataoffsets[0])
        quality = quality or jpeg.quality_following(parsed.jpegtables or file.read(_JPEG_HEADER))
        options = {"compression": "jpeg", "compressionargs": {"level": quality}}
        subsampling = parsed.subsampling if parsed.subsampling in ((2, 1), (2, 2)) else (1, 1)
        return options | ({"subsampling": subsampling} if parsed.shaped[4] == 3 else {})
    is_compressed = parsed.compression != COMPRESSION.NONE
    # ImageJ takes uncompressed planes to lie in one block, which rewritten ones do not.
    if getattr(parsed.compression, "name", None) in _LOSSLESS and (
        is_compressed or not parsed.parent.is_imagej
    ):
        predictor = parsed.predictor > 1 and is_compressed and not page.expanded
        return {"compression": parsed.compression, "predictor": predictor}
    return {"compression": "zlib"}
