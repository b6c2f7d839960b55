"""Putting new pixels into a copy of a TIFF.

Nothing else moves, so whatever a maker's software keeps in the file can still be found.
"""

import io
import os
import shutil
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import DATATYPE, TiffFile, TiffTag, imwrite

from patchpca.files.formats import ifd
from patchpca.files.formats.tiff.reader import Page
from patchpca.files.formats.tiff.storage_options import as_stored, storage_options

_STRIP_TAGS, _TILE_TAGS = (273, 279), (324, 325)  # the offsets and the lengths


def write(
    path: Path, pages: list[Page], planes: Iterator[np.ndarray], update: Callable[[ifd.Tag], bytes]
) -> None:
    """`update` gives a tag's new value."""
    source = pages[0].parsed.parent
    shutil.copyfile(source.filehandle.path, path)
    with TiffFile(path, mode="r+", is_lsm=False, is_scanimage=False) as copy:
        for page in pages:
            for tag in page.tags:
                if not tag.children and (value := update(tag)) != tag.values.tobytes():
                    _overwrite(copy, tag.entry, value)
            for index, plane in enumerate(islice(planes, page.planes)):
                if page.is_one_block:
                    copy.filehandle.seek(page.parsed.dataoffsets[0] + index * page.parsed.nbytes)
                    dtype = plane.dtype.newbyteorder(source.byteorder)
                    copy.filehandle.write_array(as_stored(plane, page), dtype)
                else:
                    _append(copy, page, as_stored(plane, page))


def _overwrite(copy: TiffFile, entry: int, value: Any, kind: DATATYPE | None = None) -> None:
    TiffTag.fromfile(copy, offset=entry, validate=False).overwrite(value, dtype=kind)


def _append(copy: TiffFile, page: Page, pixels: np.ndarray) -> None:
    """Point the page at new strips or tiles after the file's end, as they may not fit the old."""
    parsed, file, encoded = page.parsed, copy.filehandle, io.BytesIO()
    options: dict[str, Any] = storage_options(page) | {"rowsperstrip": parsed.rowsperstrip or None}
    if parsed.parent.is_lsm:  # which calls any two channels RGB
        options |= {"photometric": "minisblack", "colormap": None, "extrasamples": None}
    imwrite(encoded, pixels, byteorder=copy.byteorder, **options)
    encoded.seek(0)
    new = TiffFile(encoded).pages.first
    if (new.chunks, new.compression) != (parsed.chunks, parsed.compression):
        raise ValueError("its pixels cannot be stored as they were; write another format")
    file.seek(0, os.SEEK_END)
    offsets = []
    for start, length in zip(new.dataoffsets, new.databytecounts, strict=True):
        offsets.append(file.tell())
        file.write(encoded.getbuffer()[start : start + length])
    if file.tell() >= 2**32 and not copy.is_bigtiff:
        raise ValueError("it would grow past the 4 GB that its format allows; write a .zarr")
    kind = DATATYPE.LONG8 if copy.is_bigtiff else DATATYPE.LONG
    offsets_tag, lengths_tag = _TILE_TAGS if parsed.is_tiled else _STRIP_TAGS
    _overwrite(copy, parsed.tags[offsets_tag].offset, offsets, kind)
    if not parsed.parent.is_lsm:  # which gives the lengths before compression
        _overwrite(copy, parsed.tags[lengths_tag].offset, new.databytecounts, kind)
