"""Saving a document so that nothing is lost: neither its own pixels nor what it replaces."""

import filecmp
import math
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from patchpca.files import formats
from patchpca.files.document import Document, Metadata, ReadOptions, photo
from patchpca.support import permissions
from patchpca.support.atomic import atomic_path


@contextmanager
def destination(
    path: Path, format: str, overwrite: bool, source: Path | None = None
) -> Iterator[Path]:
    """Where to `write`, so that `path` appears whole or not at all. `source` is the input."""
    if path.is_dir() and not (format == "Zarr" and (formats.is_zarr(path) or _is_empty(path))):
        raise IsADirectoryError(f"'{path}' is a folder, and is never replaced")
    if path.is_file() and format == "Zarr":
        raise NotADirectoryError(f"'{path}' is a file, and a Zarr store is a folder")
    if path.is_dir():
        formats.module("Zarr").check_replaceable(path, source)
    if source:
        permissions.make_folder(path.parent, like=source.absolute().parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path, overwrite, source) as partial:
        yield partial


def _is_empty(folder: Path) -> bool:
    return not any(folder.iterdir())


def write(
    partial: Path, document: Document, format: str, options: ReadOptions | None = None
) -> None:
    """Write `document`, which was read with these `options`, and check what was written."""
    formats.module(format).write(partial, document)
    if format != document.format or not options:
        options = ReadOptions(document.axes_and_shape()[0] if format in ("NumPy", "Zarr") else None)
    try:
        with formats.opened(partial, replace(options, max_megapixels=math.inf)) as written:
            missing = _samples(document, with_alpha=False) - _samples(written, with_alpha=True)
    except ValueError as error:
        raise ValueError(f"the output was not kept, since on reading it back {error}") from error
    merges_frames = format == "WebP" and document.planes > 1
    if missing and not merges_frames:
        sides, dtype = next(iter(missing))
        raise ValueError(f"the output was not kept, since it lacks {dtype} planes of size {sides}")


def copy(source: Path, target: Path, overwrite: bool) -> None:
    if not (target.is_file() and filecmp.cmp(source, target, shallow=False)):
        with destination(target, "copy", overwrite, source) as partial:
            shutil.copyfile(source, partial)


def save_pixels(
    path: Path,
    pixels: np.ndarray,
    overwrite: bool,
    source: Path | None = None,
    icc: bytes | None = None,
) -> None:
    """Save 8-bit (H, W, S) in the format that the extension names."""
    format = formats.output_format(path)
    document = photo("pixels", (1, *pixels.shape), lambda: pixels, Metadata(icc))
    with destination(path, format, overwrite, source) as partial:
        write(partial, document, format)


def _samples(document: Document, with_alpha: bool) -> Counter[tuple[tuple[int, ...], str]]:
    """How many planes of one sample there are of each size and type.

    An output may be turned upright, make RGB of grey, or leave out an alpha that is opaque.
    """
    counts: Counter[tuple[tuple[int, ...], str]] = Counter()
    for raster in document.full_size:
        *stack, height, width, samples = raster.shape
        samples -= 0 if with_alpha else len(raster.alpha)
        counts[tuple(sorted((height, width))), raster.dtype.name] += math.prod(stack) * samples
    return counts
