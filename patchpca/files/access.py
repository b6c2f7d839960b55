"""Opening and saving a document in whichever format its file has."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from patchpca.atomic import atomic_path
from patchpca.files.document import Document, Reading
from patchpca.files.finding import EXTENSIONS, FORMATS, format_of, is_zarr
from patchpca.files.formats import jpeg, npy, png, vips, webp

_READERS = {"PNG": png.read, "JPEG": jpeg.read, "WebP": webp.read}
# By name, so that tifffile and Zarr are imported only for their own files.
_WRITERS = {
    "PNG": "png",
    "JPEG": "jpeg",
    "WebP": "webp",
    "NumPy": "npy",
    "TIFF": "tiff_write",
    "Zarr": "zarr_store",
}


@contextmanager
def opened(path: Path, reading: Reading) -> Iterator[Document]:
    """The file as a document, whose pixels can be loaded until the block ends."""
    format = format_of(path)
    if format is None:
        raise ValueError(f"its extension is not one of {EXTENSIONS}")
    if format != "Zarr" and not path.is_file():
        raise OSError("it is not an ordinary file")
    try:
        if format == "Zarr":
            from patchpca.files.formats import zarr_store

            yield zarr_store.read(path, reading)
        elif format == "TIFF":
            from patchpca.files.formats import tiff_read

            with tiff_read.open_file(path) as tiff:
                yield tiff_read.read(tiff, reading.max_megapixels)
        elif format == "NumPy":
            yield npy.read(path, reading)
        else:
            data = path.read_bytes()
            yield _READERS[vips.identify(data)](data, reading.max_megapixels)
    except (LookupError, ArithmeticError, EOFError, struct.error) as error:
        raise ValueError(f"it seems damaged ({type(error).__name__}: {error})") from error


def output_format(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"cannot tell the format of '{path}': end it in {EXTENSIONS}")
    return FORMATS[path.suffix.lower()]


def check_replaceable(path: Path, format: str) -> None:
    """A file replaces only a file, and a Zarr store only a store."""
    if path.is_dir() and not (format == "Zarr" and (is_zarr(path) or not any(path.iterdir()))):
        raise IsADirectoryError(f"'{path}' is a folder, and is never replaced")
    if path.is_file() and format == "Zarr":
        raise NotADirectoryError(f"'{path}' is a file, and a Zarr store is a folder")


def write(partial: Path, document: Document, format: str) -> None:
    import_module(f"patchpca.files.formats.{_WRITERS[format]}").write(partial, document)


@contextmanager
def destination(path: Path, format: str, overwrite: bool) -> Iterator[Path]:
    """Where to `write`, so that `path` appears whole or not at all."""
    check_replaceable(path, format)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path, overwrite) as partial:
        yield partial
