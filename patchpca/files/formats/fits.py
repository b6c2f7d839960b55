"""FITS files. The science images are denoised, and masks, errors and tables are copied."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from patchpca.files import axis_letters, convert
from patchpca.files.document import Document, Raster, ReadOptions, decoding
from patchpca.files.formats import gzipped
from patchpca.files.formats.sample_block import Scaling

try:
    from astropy.io import fits
except ImportError as error:
    raise ImportError("FITS needs the science extra: pip install 'patchpca[science]'") from error

_STORED = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}  # by BITPIX
_TYPES = "u1 i1 u2 i2 u4 i4 u8 i8 f4 f8"
_MOST_AXES = 999
_UNNAMED = ("", "COMPRESSED_IMAGE")  # fpack and astropy give the latter to any that has no name


def read(file: IO[bytes], options: ReadOptions) -> Document:
    units, rest = _units(file)
    images = _science_images(units)
    for image in filter(_is_compressed, images):
        if "ZSCALE" not in image.compressed_data.names:  # lossless, which astropy would forget
            image.quantize_level = 0
    axes = [options.axes or "Q" * (len(image.shape) - 2) + "YX" for image in images]
    rasters = [_raster(*pair, options) for pair in zip(images, axes, strict=True)]
    options.check_size((sum(int(np.prod(image.shape)) for image in images), 1))

    def axes_and_shape() -> tuple[str, tuple[int, ...]]:
        if len(images) > 1:
            raise ValueError("it holds several images, which only another .fits can hold")
        return axes[0], images[0].shape

    others = [unit.name or "unnamed" for unit in units if unit.size and unit not in images]
    copied = ("header", *(f"{name} extension" for name in dict.fromkeys(others)))
    copied += ("non-standard data",) * any(rest)
    original = units, rest, images, axes
    return Document("FITS", rasters, axes_and_shape, original=original, copied=copied)


def _units(file: IO[bytes]) -> tuple[Any, bytes]:
    """The units as far as they follow the standard, and the bytes after them."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    with decoding(0):
        parsed = fits.open(file, memmap=False, do_not_scale_image_data=True)
    found = []
    with suppress(OSError):  # for what is no header at all
        for unit in parsed:
            found.append(unit)
            if not hasattr(unit, "fileinfo"):  # astropy cannot tell where it ends
                break
    if not (units := [unit for unit in found if hasattr(unit, "fileinfo")]):
        raise ValueError("its header says that it does not follow the FITS standard, or is damaged")
    last = units[-1].fileinfo()
    file.seek(min(end := last["datLoc"] + last["datSpan"], size))
    rest = file.read()
    # Some programs leave out the last padding. astropy passes over a header that is cut short.
    lacks_data = size < min(end, last["datLoc"] + units[-1].size)
    if lacks_data or (rest and found == units and b"XTENSION".startswith(rest[:8])):
        raise ValueError("it is truncated")
    return fits.HDUList(units), rest


def _is_compressed(unit: Any) -> bool:
    return isinstance(unit, fits.CompImageHDU)


def _science_images(units: Any) -> list[Any]:
    """Those named SCI, or else the first image and those like it, such as CCD2 after CCD1."""

    def kind(image: Any) -> tuple[str, int]:
        return re.sub(r"\d", "", image.name), image.header["BITPIX"]

    images = [one for one in units if one.is_image and not isinstance(one, fits.GroupsHDU)]
    images = [image for image in images if len(image.shape) > 1 and all(image.shape)]
    if not images:
        raise ValueError("it holds no image")
    named = [image for image in images if image.name == "SCI"]
    if named or images[0].name in _UNNAMED:  # nothing then tells a second image from an error map
        return named or images[:1]
    return [image for image in images if kind(image) == kind(images[0])]


def _scaling(header: Any) -> Scaling:
    stored = np.dtype(_STORED[header["BITPIX"]])
    return Scaling(stored, header.get("BSCALE", 1), header.get("BZERO", 0))


def _raster(image: Any, axes: str, options: ReadOptions) -> Raster:
    scaling, shape = _scaling(image.header), image.shape

    def load() -> np.ndarray:
        with decoding(image.size):
            return scaling.values(image.data)

    axes = axis_letters.resolve(axes, shape)
    raster = axis_letters.to_raster(axes, shape, scaling.dtype, load, options.along)
    raster = replace(raster, scaling=scaling.of_integers)
    if scaling.stored.kind == "f" or "BLANK" not in image.header:
        return raster
    blank = np.array([image.header["BLANK"]]).astype(scaling.stored)
    return replace(raster, nodata=scaling.values(blank).item())


def write(path: Path, document: Document) -> None:
    checksum, rest = False, b""
    if document.format == "FITS":
        units, rest, images, axes = document.original
        checksum = any(map(_is_compressed, images))  # their tables are made anew, with none
        for image, letters, raster in zip(images, axes, document.rasters, strict=True):
            values = axis_letters.from_raster(raster.load(), letters)
            image.data[...] = _scaling(image.header).store(values)
            if "CHECKSUM" in image.header or "DATASUM" in image.header:
                image.add_checksum()
    else:
        units = fits.PrimaryHDU(convert.as_grey_stack(document, "FITS", _TYPES, _MOST_AXES))
    with gzipped.created(path) as file:
        units.writeto(file, output_verify="ignore", checksum=checksum)
        file.write(rest)
