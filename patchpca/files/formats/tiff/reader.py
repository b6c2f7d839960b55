"""Reading TIFF page by page, so that pages of any size and kind, and pyramids, all survive."""

import struct
from dataclasses import replace
from functools import partial
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffFileError

from patchpca.files.document import Color, Document, Metadata, Raster, ReadOptions, squeezed
from patchpca.files.formats import ifd

XMP, ICC, GDAL_NODATA = 700, 34675, 42113
JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG)

_STRIP_OFFSETS = 273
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


class PageBlock(NamedTuple):
    """A page, and the planes that lie in one block with its own, as readers of stacks expect."""

    page: Any
    tags: list[ifd.Tag]
    expanded: bool  # from a palette or from under 8 bits
    planes: int = 1
    repeated: frozenset[int] | None = None  # the tags of the further planes, if they have pages

    @property
    def truncated(self) -> bool:
        return self.planes > 1 and self.repeated is None


def read(file: IO[bytes], options: ReadOptions) -> Document:
    try:
        # Of these two kinds of file, tifffile would otherwise skip most pages' tags.
        tiff = TiffFile(file, is_scanimage=False, is_lsm=False)
    except TiffFileError as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error
    blocks = _blocks(tiff)
    rasters: list[Raster] = []
    full_width = blocks[0].page.imagewidth
    for block in blocks:
        page, raster = block.page, _raster(block)
        options.check_size(raster.shape)
        options.check_size((prod(page.chunks) // page.shaped[4], page.shaped[4]))
        if (page.is_reduced or page.is_subifd) and page.imagewidth < full_width:
            raster = replace(raster, scale=page.imagewidth / full_width)
        else:
            full_width = page.imagewidth
        rasters += [replace(raster, load=partial(_load, block, i)) for i in range(block.planes)]
    as_array = partial(_axes_and_shape, tiff, [raster for raster in rasters if raster.scale == 1])
    return Document("TIFF", rasters, as_array, _metadata(blocks[0]), blocks)


def _blocks(tiff: TiffFile) -> list[PageBlock]:
    pages: list[Any] = list(tiff.pages)
    if not pages:
        raise ValueError("it is truncated or has no pages")
    file, form = tiff.filehandle, tiff.tiff
    file.seek(tiff.pages.next_page_offset or 0)
    (following,) = struct.unpack(form.offsetformat, file.read(form.offsetsize))
    if following not in (0, *(page.offset for page in pages)):
        raise ValueError(f"it is truncated or damaged after page {len(pages)}")
    counts = _planes_without_pages(tiff, pages)
    blocks: list[PageBlock] = []
    for page in pages:
        block = _block(page, counts.get(page.offset, 1))
        if blocks and _continues(blocks[-1], block):
            repeated = frozenset(tag.code for tag in block.tags)
            blocks[-1] = blocks[-1]._replace(planes=blocks[-1].planes + 1, repeated=repeated)
            continue
        sub_pages = [_block(sub_page, 1) for sub_page in page.pages or ()]
        if len(sub_pages) < len(page.subifds or ()):
            raise ValueError("it is truncated")
        blocks += [block, *sub_pages]
    return blocks


def _continues(block: PageBlock, following: PageBlock) -> bool:
    """Whether `following` is the next plane of `block`, and has nothing of its own to say."""
    first, page = block.page, following.page
    if not first.is_final or first.hash != page.hash or first.is_subifd or page.subifds:
        return False
    if page.dataoffsets[0] != first.dataoffsets[0] + block.planes * first.nbytes:
        return False
    known = {(tag.code, tag.values.tobytes()) for tag in block.tags}
    own = [tag for tag in following.tags if (tag.code, tag.values.tobytes()) not in known]
    return following.planes == 1 and all(tag.code == _STRIP_OFFSETS for tag in own)


def _planes_without_pages(tiff: TiffFile, pages: list[Any]) -> dict[int, int]:
    """By a page's offset, how many planes it stands for, as in ImageJ's stacks of over 4 GB."""
    first = pages[0]
    if tiff.is_imagej and len(pages) == 1 and first.is_final:
        # A plane that was taken out of a stack may still have the stack's description.
        goes_on = first.offset < first.dataoffsets[0] < tiff.filehandle.size - first.nbytes - 1
        return {first.offset: int((tiff.imagej_metadata or {}).get("images", 1)) if goes_on else 1}
    if tiff.is_stk or any('"truncated": true' in page.description for page in pages):
        truncated = [series for series in tiff.series if series.is_truncated]
        return {one.keyframe.offset: one.size // one.keyframe.size for one in truncated}
    return {}


def _block(page: Any, planes: int) -> PageBlock:
    if page.dtype is None or page.dtype.kind not in "buif":
        found = page.dtype or f"{page.bitspersample}-bit"
        raise TypeError(f"it holds {found} values, and only integers and real floats are denoised")
    if page.photometric not in _COLORS:
        found = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"it holds {found} data, which has to be developed into an image first")
    if 0 in page.shaped or not page.dataoffsets:
        raise ValueError("it has a page with no pixels")
    ends = [sum(part) for part in zip(page.dataoffsets, page.databytecounts, strict=True)]
    if planes > 1:
        ends.append(page.dataoffsets[0] + planes * page.nbytes)
    if max(ends) > page.parent.filehandle.size:
        raise ValueError("it is truncated")
    low_bit = not isinstance(page.bitspersample, int) or page.bitspersample < 8
    expanded = low_bit or (page.photometric == PHOTOMETRIC.PALETTE and not _is_tinted(page))
    return PageBlock(page, ifd.read(page.parent, page.offset), expanded, planes)


def _is_tinted(page: Any) -> bool:
    """Whether a palette only colours measured intensities, as a microscope's lookup table does."""
    steps = np.abs(np.diff(_palette(page).astype(int), axis=0)).max(axis=1)
    return page.parent.is_ome or (page.parent.is_imagej and np.median(steps) <= 8)


def _palette(page: Any) -> np.ndarray:
    """(entries, 3) in 8 bits, which is all that some programs fill."""
    colors = page.colormap.T
    return (colors >> 8 if colors.max() > 255 else colors).astype(np.uint8)


def _raster(block: PageBlock) -> Raster:
    page = block.page
    separate, depth, height, width, samples = page.shaped
    samples *= separate
    color = _COLORS[page.photometric]
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression in JPEG_COMPRESSIONS:
        color = "rgb"
    elif page.photometric == PHOTOMETRIC.PALETTE and block.expanded:
        color, samples = "rgb", samples + 2
    elif color == "cmyk" and samples - len(page.extrasamples) != 4:
        color = "separate"
    extras = page.extrasamples or (
        (EXTRASAMPLE.UNASSALPHA,) if (color, samples) == ("rgb", 4) else ()
    )
    alpha = tuple(i for i, extra in enumerate(extras, samples - len(extras)) if extra)
    dtype = np.dtype(np.uint8) if block.expanded else page.dtype
    packed = not block.expanded and dtype.kind == "u" and page.bitspersample < 8 * dtype.itemsize
    return Raster(
        shape=(*([depth] if depth > 1 else []), height, width, samples),
        dtype=dtype,
        load=partial(_load, block, 0),
        color=color,
        alpha=(0,) if page.photometric == PHOTOMETRIC.MASK else alpha,
        premultiplied=EXTRASAMPLE.ASSOCALPHA in extras,
        inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
        largest=2**page.bitspersample - 1 if packed else None,
        nodata=page.nodata if GDAL_NODATA in page.tags and not block.expanded else None,
    )


def _load(block: PageBlock, plane: int) -> np.ndarray:
    page = block.page
    if block.planes > 1:
        file, dtype = page.parent.filehandle, page.parent.byteorder + page.dtype.char
        stored = file.read_array(dtype, page.size, page.dataoffsets[0] + plane * page.nbytes)
    else:
        stored = page.asarray(squeeze=False)
    separate, depth, *_ = page.shaped
    stored = stored.reshape(page.shaped)
    pixels = np.moveaxis(stored[..., 0], 0, -1) if separate > 1 else stored[0]
    pixels = pixels if depth > 1 else pixels[0]
    if page.photometric == PHOTOMETRIC.CIELAB:
        return flip_lab_signs(pixels)
    return _expand(pixels, page) if block.expanded else pixels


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


def _axes_and_shape(tiff: TiffFile, rasters: list[Raster]) -> tuple[str, tuple[int, ...]]:
    first, series = rasters[0], tiff.series[0]
    if any((raster.shape, raster.dtype) != (first.shape, first.dtype) for raster in rasters):
        raise ValueError("one array cannot hold pages of different sizes or types; write a .tif")
    offsets = [-1 if page is None else page.offset for page in series]
    in_order = offsets == [page.offset for page in tiff.pages]
    whole = series.size == len(rasters) * prod(first.shape)
    if in_order and whole and series.axes.endswith(("YX", "YXS")):
        return series.axes, series.shape
    return squeezed("IZYXS", (len(rasters), *(1, *first.shape)[-4:]))


def _metadata(block: PageBlock) -> Metadata:
    found = ifd.find(block.tags, ICC), ifd.find(block.tags, XMP)
    exif = [tag for tag in block.tags if tag.code in _EXIF_TAGS]
    if block.page.is_shaped or block.page.is_ome:  # these describe the TIFF, not the picture
        exif = [tag for tag in exif if tag.code != 270]
    icc, xmp = (None if values is None else values.tobytes() for values in found)
    lossy = block.page.compression in JPEG_COMPRESSIONS
    return ifd.metadata(ifd.pack_exif(exif), icc=icc, xmp=xmp, lossy=lossy)
