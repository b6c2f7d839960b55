"""Finding the images in folders."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from patchpca.files.formats import EXTENSIONS, format_of, is_zarr


def is_folder(path: Path) -> bool:
    """Whether `path` is a folder to look inside. A Zarr store is one image."""
    return path.is_dir() and not is_zarr(path)


def walk(folder: Path, outside: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file and Zarr store below `folder` that is not hidden, in order of name.

    Folders in `outside` are left out. A folder that cannot be listed is yielded itself.
    """
    outside |= {folder.resolve()}  # a link back up would never end
    try:
        entries = sorted(folder.iterdir())
    except PermissionError:
        yield folder
        return
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if not is_folder(entry):
            yield entry
        elif entry.resolve() not in outside:
            yield from walk(entry, outside)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files among `paths` and the images anywhere inside its folders. None is an error."""
    paths = [Path(path) for path in paths]
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder named '{path}'")
        found += filter(format_of, walk(path)) if is_folder(path) else [path]
    if not found:
        places = ", ".join(f"'{path}'" for path in paths)
        raise FileNotFoundError(f"there are no images ({EXTENSIONS}) in {places}")
    return list(dict.fromkeys(found))
