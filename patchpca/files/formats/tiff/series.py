"""A TIFF's pages as one array, and that array with the axes that the user names."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
from tifffile import TiffFile

from patchpca.files import axis_letters, convert
from patchpca.files.document import Document, Raster, ReadOptions, squeezed


def outline(tiff: TiffFile) -> list[tuple]:
    """The series that the file's metadata describes. tifffile knows many makers' kinds of it."""
    with suppress(Exception):  # metadata that it cannot follow is copied all the same
        return [
            (level.kind, level.axes, level.shape, str(level.dtype))
            for series in tiff.series
            for level in series.levels
            if series.kind not in ("generic", "uniform")  # these only group pages that are alike
        ]
    return []


def axes_and_shape(
    tiff: TiffFile, offsets: list[int], rasters: list[Raster]
) -> tuple[str, tuple[int, ...]]:
    """`rasters` are the full-size planes, and `offsets` those of their pages."""
    first = rasters[0]
    if any((raster.shape, raster.dtype) != (first.shape, first.dtype) for raster in rasters):
        raise ValueError("one array cannot hold pages of different sizes or types; write a .tif")
    series = tiff.series[0]
    if [-1 if page is None else page.offset for page in series] == offsets:
        stored = axis_letters.as_stored(series.axes, first.shape[-1])
        if stored.endswith(("YX", "YXS", "YXC")):
            shape = axis_letters.raster_shape(stored, series.shape)
            if shape[-3:] == first.shape[-3:] and prod(shape) == len(rasters) * prod(first.shape):
                return series.axes, series.shape
    samples = "C" if first.color == "separate" else "S"
    return squeezed("IZYX" + samples, (len(rasters), *(1, *first.shape)[-4:]))


def with_axes(
    document: Document, options: ReadOptions
) -> tuple[Document, Callable[[np.ndarray], np.ndarray] | None]:
    """`document` as `options.axes` describe it, whatever its tags say, and ready for `along`.

    If that takes the pages as one raster, the function turns its pixels back into pages.
    """
    first, (own, shape) = document.full_size[0], document.axes_and_shape()
    own = axis_letters.as_stored(own, first.shape[-1])
    axes = axis_letters.resolve(options.axes or own, shape)
    if not options.axes and first.has_bands and "C" not in axes:
        axes = axes.replace("S", "C")
    load = partial(convert.stacked, document)
    whole = axis_letters.to_raster(axes, shape, first.dtype, load, options.along)
    if not options.axes and whole.shape[-1] == first.shape[-1]:
        whole = replace(whole, color=first.color, alpha=first.alpha)
    named = replace(document, axes_and_shape=lambda: (axes, shape), hint="")
    meaning = partial(
        replace,
        color=whole.color,
        alpha=whole.alpha,
        premultiplied=first.premultiplied and bool(whole.alpha),
    )
    same_order = axis_letters.raster_order(axes) == axis_letters.raster_order(own)
    if same_order and whole.shape[-3:] == first.shape[-3:] and not whole.along:
        # Each page can still be read alone.
        rasters = [meaning(r) if r.shape[-1] == first.shape[-1] else r for r in document.rasters]
        return replace(named, rasters=rasters), None

    def as_pages(pixels: np.ndarray) -> np.ndarray:
        array = axis_letters.from_raster(pixels, axes).transpose(axis_letters.raster_order(own))
        return array.reshape(-1, *first.shape)

    options.check_size(whole.shape)
    reduced = [raster for raster in document.rasters if raster.scale < 1]
    rasters = [meaning(first, shape=whole.shape, load=whole.load, along=whole.along), *reduced]
    return replace(named, rasters=rasters), as_pages
