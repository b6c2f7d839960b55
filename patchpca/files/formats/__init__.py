"""The table of formats, and reading a file of any of them.

A format's module has `read(file, options) -> Document` and `write(path, document)`. It is imported
only when a file needs it.
"""

import gzip
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

from patchpca.files.document import Document, ReadOptions
from patchpca.files.formats import gzipped, unsupported


class Format(NamedTuple):
    module: str
    extensions: tuple[str, ...]
    signature: bytes | None  # a pattern for a file's first bytes; None for a folder


FORMATS = {
    "PNG": Format("png", (".png", ".apng"), rb"\x89PNG"),
    "JPEG": Format("jpeg", (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"), rb"\xff\xd8\xff"),
    "WebP": Format("webp", (".webp",), rb"RIFF....WEBP"),
    "AVIF": Format("avif", (".avif",), rb"....ftyp(....){0,8}avi[fs]"),
    "HEIC": Format("heic", (".heic", ".heif", ".hif"), rb"....ftyp(....){0,8}(hei[cxms]|hev[cx])"),
    "TIFF": Format(
        "tiff", (".tif", ".tiff", ".btf", ".tf8", ".stk", ".lsm"), rb"II[*+]\x00|MM\x00[*+]"
    ),
    "NumPy": Format("npy", (".npy",), rb"\x93NUMPY"),
    "Zarr": Format("zarr_store", (".zarr",), None),
    "NIfTI": Format("nifti", (".nii", ".nii.gz"), rb".{344}n\+1\x00|....n\+2\x00"),
    "MRC": Format("mrc", (".mrc", ".mrcs", ".mrc.gz", ".map.gz"), rb".{208}MAP[ \x00]"),
    "FITS": Format("fits", (".fits", ".fit", ".fts", ".fz", ".fits.gz"), rb"SIMPLE  ="),
}
BY_EXTENSION = {suffix: name for name, format in FORMATS.items() for suffix in format.extensions}
EXTENSIONS = ", ".join(format.extensions[0] for format in FORMATS.values())
_GZIPPED = {name for suffix, name in BY_EXTENSION.items() if suffix.endswith(".gz")}
_START_BYTES = 512

# What the libraries raise when a header holds nonsense.
_PARSER_ERRORS = (
    LookupError,
    ArithmeticError,
    TypeError,
    EOFError,
    SyntaxError,
    struct.error,
    zlib.error,
    gzip.BadGzipFile,
    TokenError,
)


def module(format: str) -> Any:
    return import_module(f"{__name__}.{FORMATS[format].module}")


def is_zarr(path: Path) -> bool:
    return any(os.access(path / name, os.F_OK) for name in ("zarr.json", ".zarray", ".zgroup"))


def format_of(path: Path) -> str | None:
    """The format that the name of `path` promises."""
    suffixes = path.suffixes[-2 if gzipped.is_named(path) else -1 :]
    return "Zarr" if is_zarr(path) else BY_EXTENSION.get("".join(suffixes).lower())


def output_format(path: Path) -> str:
    if format := format_of(path):
        return format
    raise ValueError(f"cannot tell the format of '{path}': end it in one of {EXTENSIONS}")


def first_bytes(path: Path) -> bytes:
    if path.is_dir():  # `walk` yields a folder only if it cannot list it
        raise PermissionError("there is no permission to look inside it")
    if not path.is_file():
        raise OSError("it is not an ordinary file")
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def _match(path: Path, start: bytes) -> str | None:
    if is_gzipped := start.startswith(gzipped.SIGNATURE):
        with suppress(*_PARSER_ERRORS), gzip.open(path) as file:
            start = file.read(_START_BYTES)
    for name, format in FORMATS.items():
        if is_gzipped and name not in _GZIPPED:
            continue
        if format.signature and re.match(format.signature, start, re.DOTALL):
            # Most raw formats are TIFF inside, with a small preview for a first page.
            return None if name == "TIFF" and unsupported.advice_for_name(path) else name
    return None


def content_format(path: Path) -> str | None:
    """The format of what `path` holds, whatever its name, if it can be read."""
    with suppress(OSError):
        return "Zarr" if is_zarr(path) else _match(path, first_bytes(path))
    return None


def is_picture(path: Path) -> bool:
    """Whether `path` has to be either denoised or reported."""
    return bool(format_of(path) or unsupported.advice_for_name(path) or content_format(path))


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except _PARSER_ERRORS as error:
        raise ValueError(f"it is truncated or damaged ({error!r})") from error


@contextmanager
def opened(path: Path, options: ReadOptions) -> Iterator[Document]:
    """The file as a document, whose pixels can be loaded until the block ends."""
    with ExitStack() as files:
        source: Any = path
        if not (format := content_format(path)):
            if format_of(path) == "Zarr":
                raise ValueError("it is not a Zarr store: it has no zarr.json, .zarray or .zgroup")
            raise ValueError(unsupported.explain(path, first_bytes(path)))
        if format != "Zarr":
            source = files.enter_context(gzipped.opened(path))
        with _naming_damage():
            document = module(format).read(source, options)
        rasters = [replace(one, load=_naming_damage()(one.load)) for one in document.rasters]
        yield replace(document, rasters=rasters)
