"""Decoding PNG, JPEG and WebP, and encoding their pixels, with libvips."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from patchpca.files.axes import squeezed
from patchpca.files.document import Color, Document, Metadata, Raster
from patchpca.files.formats import ifd
from patchpca.files.limits import check_size

EXIF_PREFIX = b"Exif\0\0"

_LOADERS = {"pngload_buffer": "PNG", "jpegload_buffer": "JPEG", "webpload_buffer": "WebP"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "PNG": {"fail_on": "error", "unlimited": True},  # or it stops at 50 text chunks
    "JPEG": {"fail_on": "warning"},  # libjpeg only warns as it fills a gap with grey
    "WebP": {"fail_on": "error", "n": -1},
}
# Warnings that cameras' own files raise, with every pixel intact.
_HARMLESS = ("extraneous bytes", "Invalid SOS parameters", "unknown JFIF", "Unknown Adobe")
_one_at_a_time = threading.Lock()  # libvips keeps one error message for all threads


@cache
def _pyvips() -> Any:
    import pyvips

    pyvips.cache_set_max(0)  # its cache would keep the last hundred files in memory
    return pyvips


def _load(data: bytes, format: str, use: Callable[[Any], Any]) -> Any:
    pyvips = _pyvips()

    def attempt(**changes: str) -> Any:
        options = _OPTIONS[format] | changes
        return use(pyvips.Image.new_from_buffer(data, "", access="sequential", **options))

    with _one_at_a_time:
        try:
            try:
                return attempt()
            except pyvips.Error as error:
                if not any(warning in error.detail for warning in _HARMLESS):
                    raise
                return attempt(fail_on="error")
        except pyvips.Error as error:
            detail = error.detail.strip().partition("\n")[0] or "its pixels cannot be decoded"
            raise ValueError(f"it is truncated or damaged ({detail})") from error


def identify(data: bytes) -> str:
    """The format that libvips finds in `data`, whatever the file was named."""
    pyvips = _pyvips()
    with _one_at_a_time:
        try:
            loader = pyvips.Image.new_from_buffer(data, "").get("vips-loader")
        except pyvips.Error as error:
            raise ValueError("it is truncated, damaged or not an image") from error
    if loader not in _LOADERS:
        found = loader.partition("load")[0].upper()
        raise ValueError(f"it holds a {found} image, which is not what its extension says")
    return _LOADERS[loader]


def read(data: bytes, format: str, max_megapixels: float) -> Document:
    """The pixels, and the metadata that the three formats have in common."""
    header = _load(data, format, lambda image: image)
    check_size((header.height, header.width, header.bands), max_megapixels)

    def field(name: str, default: Any = None) -> Any:
        return header.get(name) if header.get_typeof(name) else default

    count = header.height // header.get_page_height()
    shape = (count, header.get_page_height(), header.width, header.bands)
    dtype = np.dtype(np.uint16 if header.format == "ushort" else np.uint8)
    color: Color = "rgb" if header.bands > 2 else "gray"
    alpha = () if header.bands % 2 else (header.bands - 1,)
    if header.interpretation == "cmyk":
        color, alpha = "cmyk", ()

    def load() -> np.ndarray:
        memory = _load(data, format, lambda image: image.write_to_memory())
        return np.frombuffer(memory, dtype).reshape(shape)

    exif = field("exif-data", b"").removeprefix(EXIF_PREFIX) or None
    metadata = Metadata(
        icc=field("icc-profile-data"),
        exif=exif,
        dpi=ifd.dpi(ifd.readable_tags(exif)),
        xmp=field("xmp-data"),
        orientation=field("orientation", 1),
        durations=tuple(field("delay", ())) if count > 1 else (),
        plays=field("loop", 0),
    )
    return document_of(format, Raster(shape, dtype, load, color, alpha), metadata)


def document_of(format: str, raster: Raster, metadata: Metadata) -> Document:
    """A document of the frames in `raster`, (T, H, W, S)."""
    return Document(format, [raster], lambda: squeezed("TYXS", raster.shape), metadata)


def encode(plane: np.ndarray, color: Color, extension: str, **options: Any) -> bytes:
    """`plane` (H, W, S) as a file without metadata."""
    pyvips = _pyvips()
    deep = plane.dtype.itemsize == 2
    spaces = {"gray": "grey16" if deep else "b-w", "rgb": "rgb16" if deep else "srgb"}
    height, width, samples = plane.shape
    image = pyvips.Image.new_from_memory(
        np.ascontiguousarray(plane).data, width, height, samples, "ushort" if deep else "uchar"
    ).copy(interpretation=spaces.get(color, color))
    return bytes(image.write_to_buffer(extension, keep="none", **options))
