"""Writing TIFF: a TIFF's own pages again with all their tags, or another format's stack."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, TIFF, TiffWriter

from patchpca.files import convert
from patchpca.files.axis_letters import raster_order
from patchpca.files.document import COLOR_SAMPLES, Document, Raster
from patchpca.files.formats import ifd, thumbnails
from patchpca.files.formats.tiff import ome, patching, series
from patchpca.files.formats.tiff.reader import (
    ICC,
    JPEG_COMPRESSIONS,
    PHOTOSHOP_LAYERS,
    POINTER_KINDS,
    STORAGE_TAGS,
    XMP,
    YCBCR_TAGS,
    Page,
    has_thumbnail,
    open_tiff,
)
from patchpca.files.formats.tiff.storage_options import as_stored, keeps_codec, storage_options

_DESCRIPTION, _PHOTOSHOP_RESOURCES = 270, 34377
_BYTE, _UNDEFINED = 1, 7
_CLASSIC_BYTES = 2**32 - 2**26  # leaves room for the tags
_PHOTOMETRICS = {"rgb": "rgb", "cmyk": "separated"}
_DEPTH_TAGS = {280, 281, 301, 340, 341}  # not true of a palette's or low-bit page's 8-bit copy


def write(path: Path, document: Document) -> None:
    if document.format != "TIFF":
        _write_stack(path, document)
        return
    pages: list[Page] = document.original.pages
    source = pages[0].parsed.parent
    update = partial(_updated, old_name=source.filename, new_name=path.name)
    if _is_patched(document):
        patching.write(path, pages, _planes(document), update)
    else:
        _write_again(path, pages, _planes(document), update, document.metadata.quality)
    with path.open("rb") as file:
        before, after = series.outline(source), series.outline(open_tiff(file))
    if before and before != after and not any(page.expanded for page in pages):
        raise ValueError(
            "the output was not kept, as its series differ from the input's; write another format"
        )


def _is_patched(document: Document) -> bool:
    """Whether to change a copy of the input. A file written anew is smaller if it is compressed."""
    pages: list[Page] = document.original.pages
    can = all(map(keeps_codec, pages)) and not (document.dropped or has_thumbnail(pages))
    must = any(page.is_pinned for page in pages)
    must |= any(page.has_private_directory for page in pages) and not document.dropped
    if must and not can:
        raise ValueError(
            "its stack or its microscope's metadata would be lost; write another format"
        )
    note = ifd.maker_note(pages[0].tags)
    has_far_note = note is not None and note.offset >= ifd.NEAR
    return can and (must or has_far_note or all(page.is_one_block for page in pages))


def _planes(document: Document) -> Iterator[np.ndarray]:
    """The pixels of every plane, in the order of the pages."""
    pages, as_pages = document.original
    loaded = (raster.load() for raster in document.rasters)
    full_size = iter(as_pages(next(loaded))) if as_pages else loaded
    for page in pages:
        for _ in range(page.planes):
            yield next(full_size if page.raster.scale == 1 else loaded)


def _updated(tag: ifd.Tag, old_name: str, new_name: str) -> bytes:
    """The tag's value, with no thumbnail of the noisy picture and no pointer to the noisy file."""
    value = tag.values.tobytes()
    if tag.code == _DESCRIPTION:
        return ome.for_output(value, old_name, new_name)
    if tag.code == XMP and tag.values.itemsize == 1:
        return thumbnails.drop_from_xmp(value)
    if tag.code == _PHOTOSHOP_RESOURCES and tag.values.itemsize == 1:
        return thumbnails.drop_from_photoshop(value) or bytes(2)  # a tag cannot be empty
    return value


def _bytes(rasters: Sequence[Raster]) -> int:
    return sum(prod(raster.shape) * raster.dtype.itemsize for raster in rasters)


def _write_again(
    path: Path,
    pages: list[Page],
    planes: Iterator[np.ndarray],
    update: Callable[[ifd.Tag], bytes],
    quality: int | None,
) -> None:
    source = pages[0].parsed.parent
    growth = 1.5 if pages[0].parsed.compression == COMPRESSION.LZW else 1  # it can, on noise
    big = source.is_bigtiff or growth * _bytes([page.raster for page in pages]) > _CLASSIC_BYTES
    with TiffWriter(path, byteorder=source.byteorder, bigtiff=big, ome=False) as writer:
        for page in pages:
            parsed = page.parsed
            options = _tag_options(writer, list(_still_true(page, update))) | storage_options(
                page, quality
            )
            options["subifds"] = 0 if parsed.is_subifd else len(parsed.pages or ())
            writer.write(as_stored(next(planes), page), subfiletype=parsed.subfiletype, **options)


def _still_true(page: Page, update: Callable[[ifd.Tag], bytes]) -> Iterator[ifd.Tag]:
    untrue = {PHOTOSHOP_LAYERS}  # Photoshop would show these in place of the denoised picture
    untrue |= YCBCR_TAGS if page.parsed.compression in JPEG_COMPRESSIONS else set()
    untrue |= _DEPTH_TAGS if page.expanded else set()
    for tag in page.tags:
        value = update(tag)
        if page.expanded and tag.code == _DESCRIPTION:
            if value.startswith(b'{"shape":') and page.parsed.colormap is not None:
                continue
            value = value.replace(b' Type="bit"', b' Type="uint8"')
        if tag.code not in untrue:
            yield tag if value == tag.values.tobytes() else ifd.tag(tag.code, tag.kind, value)


def _tag_options(writer: TiffWriter, tags: list[ifd.Tag], repeated: Container[int] = ()) -> dict:
    options: dict[str, Any] = {"software": False, "extratags": []}
    if found := ifd.resolution(tags):
        options["resolution"] = tuple(dots.as_integer_ratio() for dots in found[0])
        options["resolutionunit"] = found[1] if 1 <= found[1] <= 5 else 1
    tags = [
        t for t in tags if t.children or not (t.code in STORAGE_TAGS or t.kind in POINTER_KINDS)
    ]
    for tag in ifd.linked(writer.filehandle, tags, writer.tiff):
        # tifffile takes a pointer to EXIF only by name.
        code = TIFF.TAGS[tag.code] if tag.code in TIFF.TAG_FILTERED else tag.code
        values = tag.values.tobytes() if tag.values.itemsize == 1 else tag.values.ravel().tolist()
        once = tag.code not in repeated
        options["extratags"].append((code, tag.kind, len(tag.values), values, once))
    return options


def _write_stack(path: Path, document: Document) -> None:
    metadata, (axes, shape) = document.metadata, document.axes_and_shape()
    (raster,) = document.full_size
    convert.check_colors(document, "TIFF")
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
    tags = [tag for tag in tags if tag.code not in {_DESCRIPTION, *YCBCR_TAGS}]

    options["metadata"] = {"axes": axes}
    dtype = raster.dtype.newbyteorder("=")
    planes = (convert.displayed(plane, raster) for plane in convert.planes(raster))
    planes = (plane.astype(dtype, copy=False) for plane in planes)
    stored = (np.moveaxis(plane, -1, 0) if planar else plane for plane in planes)
    big = _bytes([raster]) > _CLASSIC_BYTES
    byteorder: Any = ">" if ifd.maker_note(tags) and ifd.is_big_endian(tags) else None
    with TiffWriter(path, bigtiff=big, byteorder=byteorder, ome=is_ome) as writer:
        options |= _tag_options(writer, tags, (ICC, ifd.ORIENTATION))
        writer.write(stored, shape=shape, dtype=dtype, **options)
