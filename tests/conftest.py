import os
import signal
import sys

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

# A run in the background inherits an ignored Ctrl-C, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


class PlainRootFolder:
    """The root's __init__.py is ComfyUI's entry. Taking the checkout for a package, pytest would
    put the folder above it first on sys.path."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    config.pluginmanager.register(PlainRootFolder())  # this file's own hooks reach only tests/


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Or the chunks of a test's small picture would be merged into one, with no seam to check."""
    if pictures := sys.modules.get("patchpca.arrays.pictures"):
        monkeypatch.setattr(pictures, "CHUNK_SIDE", 0)
