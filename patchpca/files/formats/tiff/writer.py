"""Writing TIFF: a TIFF's own pages again with all their tags, or another format's stack."""

import os
from collections.abc import Container, Iterator, Sequence
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffWriter

from patchpca.files import convert
from patchpca.files.axis_letters import raster_order
from patchpca.files.document import COLOR_SAMPLES, Document, Raster
from patchpca.files.formats import ifd, jpeg
from patchpca.files.formats.tiff.reader import (
    ICC,
    JPEG_COMPRESSIONS,
    XMP,
    PageBlock,
    flip_lab_signs,
)

_DESCRIPTION = 270
_BYTE, _UNDEFINED = 1, 7
_CLASSIC_BYTES = 2**32 - 2**26  # leaves room for the tags
_LOSSLESS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "ZSTD", "LZMA")
_PHOTOMETRICS = {"rgb": "rgb", "cmyk": "separated"}
# How the pixels are stored, which tifffile states anew.
_STORAGE_TAGS = {*TIFF.TAG_FILTERED, 254, 282, 283, 288, 289, 292, 293, 296, 320, 347, 50674}
_STORAGE_TAGS |= {*range(512, 522), 530, 531}
_YCBCR_TAGS = {529, 532}  # what the samples mean, unless a JPEG decoder has made RGB of them
_POINTER_TAGS = {33560, 33628, 33629, 33630, 33631, 34412}  # Olympus, MetaMorph and Zeiss
_POINTER_KINDS = (13, 18)
_DEPTH_TAGS = {280, 281, 301, 340, 341}  # not true of a palette's or low-bit page's 8-bit copy


def write(path: Path, document: Document) -> None:
    if document.format == "TIFF":
        _write_again(path, document)
    else:
        _write_stack(path, document)


def _bytes(rasters: Sequence[Raster]) -> int:
    return sum(prod(raster.shape) * raster.dtype.itemsize for raster in rasters)


def _write_again(path: Path, document: Document) -> None:
    blocks: list[PageBlock] = document.original
    source, rasters = blocks[0].page.parent, iter(document.rasters)
    growth = 1.5 if blocks[0].page.compression == COMPRESSION.LZW else 1  # it can, on noise
    # ImageJ's stacks of over 4 GB stay classic TIFF, with only their first page's tags.
    one_page = len(blocks) == 1 and blocks[0].truncated
    big = source.is_bigtiff or (growth * _bytes(document.rasters) > _CLASSIC_BYTES and not one_page)
    with TiffWriter(path, byteorder=source.byteorder, bigtiff=big, ome=False) as writer:
        for block in blocks:
            tags = [_renamed(tag, source.filename, path.name) for tag in _still_true(block)]
            options = _tag_options(writer, tags, block.repeated or ())
            _write_block(writer, block, list(islice(rasters, block.planes)), options)


def _still_true(block: PageBlock) -> Iterator[ifd.Tag]:
    for tag in block.tags:
        if tag.code in _YCBCR_TAGS and block.page.compression in JPEG_COMPRESSIONS:
            continue
        if block.expanded and tag.code == _DESCRIPTION:
            text = tag.values.tobytes().replace(b' Type="bit"', b' Type="uint8"')
            if not (text.startswith(b'{"shape":') and block.page.colormap is not None):
                yield ifd.tag(tag.code, tag.kind, text)
        elif not (block.expanded and tag.code in _DEPTH_TAGS):
            yield tag


def _renamed(tag: ifd.Tag, old: str, new: str) -> ifd.Tag:
    """OME-XML names the file that holds each plane, which must not stay the noisy one."""
    if tag.code != _DESCRIPTION:
        return tag
    before, after = (
        os.fsencode('FileName="' + escape(name, {'"': "&quot;"}) + '"') for name in (old, new)
    )
    return ifd.tag(tag.code, tag.kind, tag.values.tobytes().replace(before, after))


def _tag_options(writer: TiffWriter, tags: list[ifd.Tag], repeated: Container[int]) -> dict:
    options: dict[str, Any] = {"software": False, "extratags": []}
    if found := ifd.resolution(tags):
        options["resolution"] = tuple(dots.as_integer_ratio() for dots in found[0])
        options["resolutionunit"] = found[1] if 1 <= found[1] <= 5 else 1
    dropped = _STORAGE_TAGS | _POINTER_TAGS
    tags = [t for t in tags if t.children or not (t.code in dropped or t.kind in _POINTER_KINDS)]
    for tag in ifd.linked(writer.filehandle, tags, writer.tiff):
        # tifffile takes a pointer to EXIF only by name.
        code = TIFF.TAGS[tag.code] if tag.code in TIFF.TAG_FILTERED else tag.code
        values = tag.values.tobytes() if tag.values.itemsize == 1 else tag.values.ravel().tolist()
        once = tag.code not in repeated
        options["extratags"].append((code, tag.kind, len(tag.values), values, once))
    return options


def _write_block(
    writer: TiffWriter, block: PageBlock, rasters: list[Raster], options: dict
) -> None:
    page, raster = block.page, rasters[0]
    planar = page.shaped[0] > 1

    def stored(raster: Raster) -> np.ndarray:
        pixels = raster.load()
        if page.photometric == PHOTOMETRIC.CIELAB:
            pixels = flip_lab_signs(pixels)
        elif page.photometric == PHOTOMETRIC.MASK and page.bitspersample == 1:
            pixels = pixels > 0
        if pixels.shape[-1] == 1:
            return pixels[..., 0]
        return np.moveaxis(pixels, -1, 0) if planar else pixels

    options |= _pixel_options(block, raster) | _compression_options(block, raster)
    options |= {"metadata": None, "subfiletype": page.subfiletype}
    options["subifds"] = 0 if page.is_subifd else len(page.pages or ())
    if raster.shape[-1] > 1:
        options["planarconfig"] = "separate" if planar else "contig"
    first = stored(raster)
    if block.planes == 1 or block.truncated:
        writer.write(first, **options)
        for following in rasters[1:]:
            writer.filehandle.seek(0, os.SEEK_END)
            writer.filehandle.write_array(
                stored(following), first.dtype.newbyteorder(page.parent.byteorder)
            )
    else:
        planes = (stored(one) if index else first for index, one in enumerate(rasters))
        writer.write(planes, shape=(len(rasters), *first.shape), dtype=first.dtype, **options)


def _pixel_options(block: PageBlock, raster: Raster) -> dict[str, Any]:
    page = block.page
    options = {"photometric": page.photometric, "volumetric": page.imagedepth > 1}
    if raster.color == "rgb":
        options["photometric"] = "rgb"
    elif page.colormap is not None and not block.expanded:
        options["colormap"] = page.colormap
    if page.extrasamples:
        options["extrasamples"] = page.extrasamples
    if raster.largest:
        options["bitspersample"] = page.bitspersample
    if page.is_tiled and not any(side % 16 for side in page.tile[-2:]):
        options["tile"] = page.tile
    return options


def _compression_options(block: PageBlock, raster: Raster) -> dict[str, Any]:
    page = block.page
    if raster.largest or block.planes > 1:  # tifffile compresses no packed samples
        return {}
    plain = raster.color in ("gray", "rgb") and raster.shape[-1] == COLOR_SAMPLES[raster.color]
    if page.compression in JPEG_COMPRESSIONS and plain and raster.dtype == np.uint8:
        options = {"compression": "jpeg", "compressionargs": {"level": jpeg.QUALITY}}
        return options | ({"subsampling": (1, 1)} if page.shaped[4] == 3 else {})
    if getattr(page.compression, "name", None) in _LOSSLESS:
        predictor = page.predictor > 1 and page.compression != COMPRESSION.NONE
        return {"compression": page.compression, "predictor": predictor and not block.expanded}
    return {"compression": "zlib"}


def _write_stack(path: Path, document: Document) -> None:
    metadata, (axes, shape) = document.metadata, document.axes_and_shape()
    (raster,) = document.full_size
    tags = ifd.read_exif(ifd.exif_with_dpi(metadata))
    for code, kind, body in ((ICC, _UNDEFINED, metadata.icc), (XMP, _BYTE, metadata.xmp)):
        if body:
            tags = [tag for tag in tags if tag.code != code] + [ifd.tag(code, kind, body)]

    samples, planar = raster.shape[-1], axes.endswith("SYX")
    order = list(range(len(axes))) if planar else raster_order(axes)
    axes, shape = "".join(axes[i] for i in order), tuple(shape[i] for i in order)
    options: dict[str, Any] = {"photometric": _PHOTOMETRICS.get(raster.color, "minisblack")}
    if samples > 1:
        options["planarconfig"] = "separate" if planar else "contig"
        options["extrasamples"] = [
            EXTRASAMPLE.UNASSALPHA if sample in raster.alpha else EXTRASAMPLE.UNSPECIFIED
            for sample in range(max(1, COLOR_SAMPLES[raster.color]), samples)
        ]
    is_ome = path.stem.lower().endswith(".ome")
    if (description := ifd.find(tags, _DESCRIPTION)) is not None and not is_ome:
        options["description"] = description.tobytes().rstrip(b"\0")
    tags = [tag for tag in tags if tag.code not in {_DESCRIPTION, *_YCBCR_TAGS}]

    options["metadata"] = {"axes": axes}
    dtype = raster.dtype.newbyteorder("=")
    planes = (plane.astype(dtype, copy=False) for plane in convert.planes(raster))
    stored = (np.moveaxis(plane, -1, 0) if planar else plane for plane in planes)
    with TiffWriter(path, bigtiff=_bytes([raster]) > _CLASSIC_BYTES, ome=is_ome) as writer:
        options |= _tag_options(writer, tags, (ICC, ifd.ORIENTATION))
        writer.write(stored, shape=shape, dtype=dtype, **options)
