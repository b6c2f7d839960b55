import os
import struct
from pathlib import Path

import numpy as np
import pytest
from file_samples import noisy

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def source(run):
    previous = os.umask(0o022)
    Path("in").mkdir()
    np.save("in/a.npy", noisy(16, 16))
    yield
    os.umask(previous)


def mode(name):
    return Path(name).stat().st_mode & 0o777


def set_attribute(name, key, value):
    try:
        os.setxattr(name, key, value)
    except (OSError, AttributeError):
        pytest.skip(f"the file system has no {key}")


@pytest.mark.parametrize(
    ("given", "file", "folder"),
    [(0o600, 0o600, 0o700), (0o640, 0o640, 0o750), (0o444, 0o644, 0o755), (0o777, 0o644, 0o755)],
    ids=oct,
)
def test_output_is_no_more_open_than_its_input(denoise, given, file, folder):
    Path("in/a.npy").chmod(given)
    Path("old.png").touch(0o644)
    denoise("in/a.npy", "b.png", "--compare", "sheet.png")
    denoise("in/a.npy", "old.png", "--overwrite")
    assert [mode(name) for name in ("b.png", "old.png", "sheet.png")] == [file] * 3
    pytest.importorskip("zarr")
    denoise("in/a.npy", "b.zarr")
    assert mode("b.zarr") == folder


def test_private_folder_gives_a_private_folder(denoise):
    Path("in/private").mkdir(0o700)
    Path("in/a.npy").rename("in/private/a.npy")
    denoise("in", "out")
    assert (mode("out"), mode("out/private")) == (0o755, 0o700)
    denoise("in/private/a.npy", "out/shared.npy")
    assert mode("out/shared.npy") == 0o644  # as cp leaves it


@pytest.mark.parametrize(("target", "expected"), [("b.zarr", 0o700), ("b.npy", 0o600)])
def test_private_chunks_in_an_open_store_stay_private(denoise, target, expected):
    pytest.importorskip("zarr")
    denoise("in/a.npy", "a.zarr")
    Path("a.zarr/c/0/0").chmod(0o600)
    denoise("a.zarr", target)
    assert (mode("a.zarr"), mode(target)) == (0o755, expected)


def test_access_list_does_not_open_the_output_to_a_group(denoise):
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # one more reader
    access = b"\2\0\0\0" + b"".join(struct.pack("<2Hi", *entry) for entry in entries)
    set_attribute("in/a.npy", "system.posix_acl_access", access)
    denoise("in/a.npy", "b.npy")
    denoise("in/a.npy", "in/a.npy", "--overwrite")
    assert mode("b.npy") == 0o600
    assert os.getxattr("in/a.npy", "system.posix_acl_access") == access


def test_replaced_file_keeps_its_attributes(denoise):
    Path("b.png").touch(0o600)
    os.utime("b.png", (0, 0))
    set_attribute("b.png", "user.rating", b"5")
    denoise("in/a.npy", "b.png", "--overwrite")
    assert (mode("b.png"), os.getxattr("b.png", "user.rating")) == (0o600, b"5")
    assert Path("b.png").stat().st_mtime > 0


def test_owner_is_kept_and_another_group_gains_nothing(denoise):
    try:
        os.chown("in/a.npy", 12345, 54321)
    except OSError:
        pytest.skip("only the superuser can give a file away")
    Path("in/a.npy").chmod(0o640)
    denoise("in/a.npy", "b.npy")
    denoise("in/a.npy", "in/a.npy", "--overwrite")
    status = Path("in/a.npy").stat()
    assert (status.st_uid, status.st_gid, mode("in/a.npy")) == (12345, 54321, 0o640)
    assert mode("b.npy") == 0o600


def test_read_only_target_is_refused(refuse):
    Path("b.png").touch(0o444)
    assert "read-only" in refuse("in/a.npy", "b.png", "--overwrite")
