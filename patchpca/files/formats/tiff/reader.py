"""Reading TIFF page by page, so that pages of any size and kind, and pyramids, all survive."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import nextafter, prod
from typing import IO, Any, NamedTuple

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffFileError

from patchpca.files.document import (
    TRAILER,
    Color,
    Document,
    Metadata,
    Raster,
    ReadOptions,
    decoding,
    quoted,
)
from patchpca.files.formats import ifd
from patchpca.files.formats.tiff import series

XMP, ICC, PHOTOSHOP_LAYERS, GDAL_NODATA = 700, 34675, 37724, 42113
# Olympus SIS, MetaMorph and Zeiss LSM point from these to other parts of the file.
MICROSCOPE_TAGS = {33560, 33628, 33629, 33630, 33631, 34412}
JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG)
# How the pixels are stored, which tifffile states anew.
STORAGE_TAGS = {*TIFF.TAG_FILTERED, 254, 282, 283, 288, 289, 292, 293, 296, 320, 347, 50674}
STORAGE_TAGS |= {*range(512, 522), 530, 531}
YCBCR_TAGS = {529, 532}  # what the samples mean, unless a JPEG decoder has made RGB of them
POINTER_KINDS = (13, 18)

_WIDTH, _EXIF_THUMBNAIL, _METAMORPH_PLANES = 256, 513, 33629
_REPEATED_BYTES = 4  # that GDAL writes again after each tile
_COLORS: dict[int, Color] = {
    PHOTOMETRIC.MINISWHITE: "gray",
    PHOTOMETRIC.MINISBLACK: "gray",
    PHOTOMETRIC.RGB: "rgb",
    PHOTOMETRIC.PALETTE: "gray",
    PHOTOMETRIC.MASK: "gray",
    PHOTOMETRIC.SEPARATED: "cmyk",
    PHOTOMETRIC.YCBCR: "separate",
    PHOTOMETRIC.CIELAB: "separate",
    PHOTOMETRIC.ICCLAB: "separate",
}
# The tags of a page that EXIF has too.
_EXIF_TAGS = (270, 271, 272, 274, 282, 283, 296, 305, 306, 315, 318, 319, 33432, 34665, 34853)


class Page(NamedTuple):
    parsed: Any  # tifffile's page
    tags: list[ifd.Tag]
    raster: Raster  # of its first plane, as its tags describe it
    expanded: bool  # from a palette or from under 8 bits
    planes: int  # more than one if further planes follow its own, with no pages for them

    @property
    def is_one_block(self) -> bool:
        """Whether its samples lie in the file as they do in memory."""
        parsed = self.parsed
        return parsed.is_final and not self.expanded and sum(parsed.databytecounts) >= parsed.nbytes

    @property
    def is_pinned(self) -> bool:
        """Whether its file has parts that are found only if nothing moves."""
        return self.planes > 1 or any(tag.code in MICROSCOPE_TAGS for tag in self.tags)

    @property
    def has_private_directory(self) -> bool:
        """Whether a maker's tag points to further tags, which cannot be moved to a new file."""
        others = (tag for tag in self.tags if not (tag.children or tag.code in STORAGE_TAGS))
        return any(tag.kind in POINTER_KINDS and tag.code not in MICROSCOPE_TAGS for tag in others)


class Original(NamedTuple):
    pages: list[Page]
    as_pages: Callable[[np.ndarray], np.ndarray] | None = None  # if they were read as one raster


def open_tiff(file: IO[bytes]) -> TiffFile:
    # tifffile would otherwise skip the tags of ScanImage's pages, and open a set's other files.
    return TiffFile(file, is_scanimage=False, _multifile=False)


def read(file: IO[bytes], options: ReadOptions) -> Document:
    try:
        tiff = open_tiff(file)
        pages = list(_with_scales(_pages(tiff)))
    except TiffFileError as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error
    rasters: list[Raster] = []
    for page in pages:
        parsed = page.parsed
        options.check_size(page.raster.shape)
        options.check_size((prod(parsed.chunks) // parsed.shaped[4], parsed.shaped[4]))
        rasters += [replace(page.raster, load=partial(_load, page, i)) for i in range(page.planes)]
    offsets = [page.parsed.offset for page in pages if page.raster.scale == 1]
    as_array = partial(series.axes_and_shape, tiff, offsets, [r for r in rasters if r.scale == 1])
    document = Document("TIFF", rasters, as_array, _metadata(pages[0]), Original(pages))
    dropped = ("Photoshop layers",) * any(PHOTOSHOP_LAYERS in page.parsed.tags for page in pages)
    stays_whole = any(p.is_pinned for p in pages) or all(p.is_one_block for p in pages)
    if (dropped or not stays_whole) and _has_trailer(tiff, pages):
        dropped += (TRAILER,)
    if any(page.has_private_directory for page in pages):
        dropped += ("private tags",) * (bool(dropped) or not all(p.is_one_block for p in pages))
    document = replace(document, own_metadata=_own_metadata(pages), dropped=dropped)
    if options.axes or (options.along and (document.planes > 1 or rasters[0].has_bands)):
        document, as_pages = series.with_axes(document, options)
        return replace(document, original=Original(pages, as_pages))
    # tifffile saves a stack of three or four planes as colour unless it is told otherwise.
    first = pages[0].parsed
    if first.is_shaped and first.shaped[0] > 1 and rasters[0].color == "rgb":
        document = replace(document, hint="if these are separate planes, pass --axes")
    return document


def _has_trailer(tiff: TiffFile, pages: list[Page]) -> bool:
    """Whether anything follows the last of its tags and pixels."""
    ends = [ifd.end_of(page.tags) for page in pages]
    for parsed in (page.parsed for page in pages):
        ends += map(sum, zip(parsed.dataoffsets, parsed.databytecounts, strict=True))
    if has_thumbnail(pages):
        tags = ifd.read(tiff, tiff.pages[-1].offset)
        picture = (ifd.find(tags, code) for code in (_EXIF_THUMBNAIL, _EXIF_THUMBNAIL + 1))
        ends += [ifd.end_of(tags), sum(value.item(0) for value in picture if value is not None)]
    tiff.filehandle.seek(max(ends) + _REPEATED_BYTES)
    return any(tiff.filehandle.read())


def has_thumbnail(pages: list[Page]) -> bool:
    """Whether the file has one in EXIF's manner, which is not among `pages`."""
    return len(pages[0].parsed.parent.pages) > sum(not page.parsed.is_subifd for page in pages)


def _own_metadata(pages: list[Page]) -> tuple[str, ...]:
    codes = {tag.code for page in pages for tag in page.tags}
    codes -= {*STORAGE_TAGS, *_EXIF_TAGS, ICC, XMP, PHOTOSHOP_LAYERS, *YCBCR_TAGS}
    names = tuple(quoted(TIFF.TAGS.get(code, str(code))) for code in sorted(codes))
    return ("OME metadata",) * pages[0].parsed.is_ome + names


def _pages(tiff: TiffFile) -> Iterator[Page]:
    parsed_pages = list(map(_with_tags, tiff.pages))
    if not parsed_pages:
        raise ValueError("it is truncated or has no pages")
    file, form = tiff.filehandle, tiff.tiff
    file.seek(tiff.pages.next_page_offset or 0)
    (following,) = struct.unpack(form.offsetformat, file.read(form.offsetsize))
    if following not in (0, *(parsed.offset for parsed in parsed_pages)):
        raise ValueError(f"it is truncated or damaged after page {len(parsed_pages)}")
    counts = _planes_without_pages(tiff, parsed_pages)
    for index, parsed in enumerate(parsed_pages):
        if index and _EXIF_THUMBNAIL in parsed.tags and _WIDTH not in parsed.tags:
            continue
        yield _page(parsed, counts.get(parsed.offset, 1))
        if len(parsed.pages or ()) < len(parsed.subifds or ()):
            raise ValueError("it is truncated")
        yield from (_page(sub_page, 1) for sub_page in parsed.pages or ())


def _with_tags(frame: Any) -> Any:
    """Of an LSM file, tifffile gives pages without tags, whose strips it has found again."""
    parsed = frame.aspage()
    parsed.dataoffsets, parsed.databytecounts = frame.dataoffsets, frame.databytecounts
    return parsed


def _with_scales(pages: Iterator[Page]) -> Iterator[Page]:
    full_width = 0
    for page in pages:
        parsed = page.parsed
        is_smaller = (parsed.is_reduced or parsed.is_subifd) and parsed.imagewidth < full_width
        if is_smaller or (full_width and parsed.is_reduced and parsed.parent.is_lsm):
            scale = min(parsed.imagewidth / full_width, nextafter(1, 0))
            page = page._replace(raster=replace(page.raster, scale=scale))
        else:
            full_width = parsed.imagewidth
        yield page


def _planes_without_pages(tiff: TiffFile, pages: list[Any]) -> dict[int, int]:
    """By a page's offset, how many planes it stands for, as in ImageJ's stacks of over 4 GB."""
    first = pages[0]
    if len(pages) == 1 and _METAMORPH_PLANES in first.tags:
        return {first.offset: max(first.tags[_METAMORPH_PLANES].count, 1)}
    if tiff.is_imagej and len(pages) == 1 and first.is_final:
        # A plane that was taken out of a stack may still have the stack's description.
        goes_on = first.offset < first.dataoffsets[0] < tiff.filehandle.size - first.nbytes - 1
        return {first.offset: int((tiff.imagej_metadata or {}).get("images", 1)) if goes_on else 1}
    if any('"truncated": true' in page.description for page in pages):
        truncated = [one for one in tiff.series if one.is_truncated]
        return {one.keyframe.offset: one.size // one.keyframe.size for one in truncated}
    return {}


def _page(page: Any, planes: int) -> Page:
    if page.dtype is None or page.dtype.kind not in "buif":
        found = page.dtype or f"{page.bitspersample}-bit"
        raise ValueError(f"it holds {found} values, and only integers and real floats are denoised")
    if page.photometric not in _COLORS:
        found = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"it holds {found} data, which has to be developed into an image first")
    if 0 in page.shaped or not page.dataoffsets:
        raise ValueError("it has a page with no pixels")
    if len(page.dataoffsets) != len(page.databytecounts):
        raise ValueError("it is damaged (its strips and their lengths differ in number)")
    if page.compression not in TIFF.DECOMPRESSORS:
        found = getattr(page.compression, "name", page.compression)
        raise ValueError(f"its compression, {found}, cannot be read: save it with another first")
    if planes > 1 and not page.is_final:
        raise ValueError("it is a compressed MetaMorph stack: save it without compression first")
    ends = [sum(part) for part in zip(page.dataoffsets, page.databytecounts, strict=True)]
    if planes > 1:
        ends.append(page.dataoffsets[0] + planes * page.nbytes)
    if max(ends) > page.parent.filehandle.size:
        raise ValueError("it is truncated")
    low_bit = not isinstance(page.bitspersample, int) or page.bitspersample < 8
    expanded = low_bit or (page.photometric == PHOTOMETRIC.PALETTE and not _is_tinted(page))
    return Page(page, ifd.read(page.parent, page.offset), _raster(page, expanded), expanded, planes)


def _is_tinted(page: Any) -> bool:
    """Whether a palette only colours measured intensities, as a microscope's lookup table does."""
    if page.parent.is_ome or any(code in page.parent.pages.first.tags for code in MICROSCOPE_TAGS):
        return True
    steps = np.abs(np.diff(_palette(page).astype(int), axis=0)).max(axis=1)
    return page.parent.is_imagej and np.median(steps) <= 8


def _palette(page: Any) -> np.ndarray:
    """(entries, 3) in 8 bits, which is all that some programs fill."""
    colors = page.colormap.T
    return (colors >> 8 if colors.max() > 255 else colors).astype(np.uint8)


def _raster(page: Any, expanded: bool) -> Raster:
    separate, depth, height, width, samples = page.shaped
    samples *= separate
    color = _COLORS[page.photometric]
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression in JPEG_COMPRESSIONS:
        color = "rgb"
    elif page.photometric == PHOTOMETRIC.PALETTE and expanded:
        color, samples = "rgb", samples + 2
    elif (color == "cmyk" and samples - len(page.extrasamples) != 4) or (
        color == "rgb" and samples < 3
    ):
        color = "separate"
    extras = page.extrasamples or (
        (EXTRASAMPLE.UNASSALPHA,) if (color, samples) == ("rgb", 4) else ()
    )
    alpha = tuple(i for i, extra in enumerate(extras, samples - len(extras)) if extra)
    if page.parent.is_lsm and samples > 1 and not page.is_reduced:  # it calls its channels RGB
        color, alpha = "separate", ()
    dtype = np.dtype(np.uint8) if expanded else page.dtype
    packed = not expanded and dtype.kind == "u" and page.bitspersample < 8 * dtype.itemsize
    return Raster(
        shape=(*([depth] if depth > 1 else []), height, width, samples),
        dtype=dtype,
        load=page.asarray,  # `read` gives each plane its own
        color=color,
        alpha=(0,) if page.photometric == PHOTOMETRIC.MASK else alpha,
        premultiplied=EXTRASAMPLE.ASSOCALPHA in extras,
        inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
        largest=2**page.bitspersample - 1 if packed else None,
        nodata=page.nodata if GDAL_NODATA in page.tags and not expanded else None,
    )


def _load(whole: Page, plane: int) -> np.ndarray:
    page = whole.parsed
    if whole.planes > 1:
        file, dtype = page.parent.filehandle, page.parent.byteorder + page.dtype.char
        stored = file.read_array(dtype, page.size, page.dataoffsets[0] + plane * page.nbytes)
    else:
        with decoding(prod(page.chunks) * page.dtype.itemsize):
            stored = page.asarray(squeeze=False)
    separate, depth, *_ = page.shaped
    stored = stored.reshape(page.shaped)
    pixels = np.moveaxis(stored[..., 0], 0, -1) if separate > 1 else stored[0]
    pixels = pixels if depth > 1 else pixels[0]
    if page.photometric == PHOTOMETRIC.CIELAB:
        return flip_lab_signs(pixels)
    return _expand(pixels, page) if whole.expanded else pixels


def flip_lab_signs(pixels: np.ndarray) -> np.ndarray:
    """Turn CIELAB's a and b, which are signed and so jump at grey, into offset values or back."""
    if pixels.dtype.kind == "u":
        pixels = pixels.copy()
        pixels[..., 1:3] ^= 1 << (8 * pixels.dtype.itemsize - 1)
    return pixels


def _expand(pixels: np.ndarray, page: Any) -> np.ndarray:
    if not isinstance(page.bitspersample, int):
        return pixels  # tifffile has widened RGB 565 already
    pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
    widened = np.linspace(0, 255, 2**page.bitspersample).round().astype(np.uint8)[pixels]
    if page.photometric == PHOTOMETRIC.PALETTE:
        return np.concatenate([_palette(page)[pixels[..., 0]], widened[..., 1:]], axis=-1)
    return widened


def _metadata(page: Page) -> Metadata:
    found = ifd.find(page.tags, ICC), ifd.find(page.tags, XMP)
    exif = [tag for tag in page.tags if tag.code in _EXIF_TAGS]
    if page.parsed.is_shaped or page.parsed.is_ome:  # these describe the TIFF, not the picture
        exif = [tag for tag in exif if tag.code != 270]
    icc, xmp = (None if values is None else values.tobytes() for values in found)
    size = sum(page.parsed.databytecounts) * (page.parsed.compression in JPEG_COMPRESSIONS)
    subsampling = {(2, 1): "422", (2, 2): "420"}.get(page.parsed.subsampling, "444")
    coding = {"lossy_bytes": size, "subsampling": subsampling}
    return ifd.metadata(ifd.pack_exif(exif), xmp, None, icc=icc, **coding)
