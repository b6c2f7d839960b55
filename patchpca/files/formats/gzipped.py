"""Files that may be wrapped in gzip, as scientific formats often are."""

import gzip
from pathlib import Path
from typing import Any

SIGNATURE = b"\x1f\x8b"


def is_named(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def opened(path: Path) -> Any:
    """A file to read, which is unwrapped if its content needs it."""
    with path.open("rb") as file:
        is_wrapped = file.read(len(SIGNATURE)) == SIGNATURE
    return gzip.open(path) if is_wrapped else path.open("rb")


def created(path: Path) -> Any:
    """A file to write, which is wrapped if its name says so."""
    return gzip.open(path, "wb", compresslevel=4) if is_named(path) else path.open("wb")
