"""Writing that leaves either the whole new file or the old one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from patchpca.support import permissions


def check_unused(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"'{path}' exists already; pass --overwrite to replace it")


@contextmanager
def atomic_path(path: Path, overwrite: bool = True, source: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path with the same name, which replaces `path` if the block succeeds.

    The block may make a file or a folder there. What it replaces passes on its owner, permissions
    and extended attributes, and a symbolic link is written through. The result is no more open
    than `source`, the file or folder that it is made from.
    """
    if not overwrite:
        check_unused(path)
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder named '{path.parent}' to write in")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"there is no permission to write '{path}'")
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"'{path}' is not an ordinary file")
    if target.exists():
        permissions.check_writable(target)
    with TemporaryDirectory(
        dir=target.parent, prefix=".patchpca-", ignore_cleanup_errors=True
    ) as folder:
        partial = Path(folder, path.name)
        yield partial
        _flush(partial)
        if not overwrite:
            check_unused(path)  # writing may have taken hours
        if target.exists() and target.is_dir() == partial.is_dir():
            permissions.inherit(partial, target)
        if source:
            permissions.restrict_to_all(partial, source)
        if target.is_dir() and partial.is_dir():
            _swap_folder(partial, target)
        else:
            partial.replace(target)


def _flush(path: Path) -> None:
    for entry in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
        with entry.open("rb+") as file:
            os.fsync(file.fileno())


def _swap_folder(new: Path, target: Path) -> None:
    # A rename cannot replace a full folder, so the old one steps aside, and back if need be.
    old = new.with_name("old" if new.name != "old" else "older")
    try:
        target.rename(old)
        new.rename(target)
    finally:
        if not target.exists():
            old.rename(target)
