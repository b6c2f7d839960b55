"""Who may read and write an output."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_GROUP, _OTHERS = 0o070, 0o007
_ACCESS_LIST = "system.posix_acl_access"


def check_writable(path: Path) -> None:
    """A rename would replace a read-only file, and the superuser may write to any."""
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"'{path}' is read-only, and is not replaced")


def inherit(new: Path, old: Path) -> None:
    """Give `new` the owner, mode and extended attributes of `old`, as far as the system allows."""
    status = old.stat()
    for entry in (new, *new.rglob("*")):
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):  # either may be refused alone
            with suppress(OSError, AttributeError):
                os.chown(entry, *owner)
    shutil.copystat(old, new)
    os.utime(new)
    restrict(new, old)  # in case the group could not be kept


def restrict(path: Path, source: Path) -> None:
    """Take from the group and from others whatever `source` does not allow them."""
    status, limit = path.stat(), source.stat()
    allowed = limit.st_mode & (_GROUP | _OTHERS)
    if status.st_gid != limit.st_gid or _access_list(source) not in (None, _access_list(path)):
        # The bits for the group stand for other people here, so they get what everyone has.
        everyone = allowed >> 3 & allowed & _OTHERS
        allowed = everyone << 3 | everyone
    if path.is_dir():
        allowed |= (allowed & 0o044) >> 2  # whoever may read a file may enter a folder made of it
    if excess := status.st_mode & (_GROUP | _OTHERS) & ~allowed:
        path.chmod(status.st_mode & ~excess)


def restrict_to_all(path: Path, source: Path) -> None:
    """`restrict` by `source` and, if it is a folder, by each kind of permission inside it."""
    kinds = {}
    for entry in filter(Path.exists, source.rglob("*")):
        status = entry.stat()
        kinds[status.st_mode, status.st_gid] = entry
    for entry in (source, *kinds.values()):
        restrict(path, entry)


def _access_list(path: Path) -> bytes | None:
    with suppress(OSError, AttributeError):
        return os.getxattr(path, _ACCESS_LIST)
    return None


def make_folder(path: Path, like: Path) -> None:
    """Make `path` and any missing parents, no more open than `like` and its parents."""
    if not path.is_dir():
        make_folder(path.parent, like.parent)
        path.mkdir(exist_ok=True)
        restrict(path, like)
