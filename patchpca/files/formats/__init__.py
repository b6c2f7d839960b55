"""The table of formats, and opening and saving a document in any of them.

A format's module has `read(file, options) -> Document` and `write(path, document)`. It is imported
only when a file needs it.
"""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

from patchpca.atomic import atomic_path
from patchpca.files.document import Document, ReadOptions


class Format(NamedTuple):
    module: str
    extensions: tuple[str, ...]
    signature: bytes | None  # a pattern for a file's first bytes; None for a folder


FORMATS = {
    "PNG": Format("png", (".png", ".apng"), rb"\x89PNG"),
    "JPEG": Format("jpeg", (".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8\xff"),
    "WebP": Format("webp", (".webp",), rb"RIFF....WEBP"),
    "TIFF": Format("tiff", (".tif", ".tiff", ".btf", ".tf8"), rb"II[*+]\x00|MM\x00[*+]"),
    "NumPy": Format("npy", (".npy",), rb"\x93NUMPY"),
    "Zarr": Format("zarr_store", (".zarr",), None),
}
BY_EXTENSION = {suffix: name for name, format in FORMATS.items() for suffix in format.extensions}
EXTENSIONS = ", ".join(format.extensions[0] for format in FORMATS.values())


def is_zarr(path: Path) -> bool:
    return any(os.access(path / name, os.F_OK) for name in ("zarr.json", ".zarray", ".zgroup"))


def format_of(path: Path) -> str | None:
    """The format that the name of `path` promises."""
    return "Zarr" if is_zarr(path) else BY_EXTENSION.get(path.suffix.lower())


def output_format(path: Path) -> str:
    if format := format_of(path):
        return format
    raise ValueError(f"cannot tell the format of '{path}': end it in one of {EXTENSIONS}")


def _module(format: str) -> Any:
    return import_module(f"{__name__}.{FORMATS[format].module}")


def _identify(file: IO[bytes]) -> str:
    """The format of the file's content, whatever its name."""
    from PIL import Image

    start = file.read(64)
    file.seek(0)
    for name, format in FORMATS.items():
        if format.signature and re.match(format.signature, start, re.DOTALL):
            return name
    with suppress(OSError):
        raise ValueError(f"it holds a {Image.open(file).format} image, which cannot be read")
    raise ValueError("it is truncated, damaged or not an image")


@contextmanager
def opened(path: Path, options: ReadOptions) -> Iterator[Document]:
    """The file as a document, whose pixels can be loaded until the block ends."""
    is_store = format_of(path) == "Zarr"
    if not is_store and not path.is_file():
        raise OSError("it is not an ordinary file")
    try:
        with nullcontext() if is_store else path.open("rb") as file:
            yield _module(_identify(file) if file else "Zarr").read(file or path, options)
    except (LookupError, ArithmeticError, EOFError, SyntaxError, struct.error, zlib.error) as error:
        raise ValueError(f"it is truncated or damaged ({error!r})") from error


def write(partial: Path, document: Document, format: str) -> None:
    _module(format).write(partial, document)


@contextmanager
def destination(path: Path, format: str, overwrite: bool) -> Iterator[Path]:
    """Where to `write`, so that `path` appears whole or not at all."""
    if path.is_dir() and not (format == "Zarr" and (is_zarr(path) or not any(path.iterdir()))):
        raise IsADirectoryError(f"'{path}' is a folder, and is never replaced")
    if path.is_file() and format == "Zarr":
        raise NotADirectoryError(f"'{path}' is a file, and a Zarr store is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path, overwrite) as partial:
        yield partial
