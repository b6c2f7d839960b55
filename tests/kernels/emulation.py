"""Builds the CUDA source for the CPU, and puts it in the place of the "cuda" backend's GPU."""

import atexit
import ctypes
import itertools
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from patchpca.ops.backends import cuda, gpu
from patchpca.validation.cases import OPERATORS, cases
from patchpca.validation.measure import backend_kernel, measure
from patchpca.validation.steps import step_cases

ROOT = Path(__file__).parents[2]
SHARED_LIMIT = 99 * 1024  # of the cards that run shrink, sm_86 and sm_89 have the least
STENCIL_SHARED_LIMIT = 48 * 1024  # more needs a request for SHARED_LIMIT, and sm_75 has 64 KiB
CASES = [case for operator in OPERATORS for case in cases(operator) if not case.slow]

needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"
)


def build(folder, source=ROOT / "csrc", flags=("-O2",)):
    library = folder / "emulator.so"
    command = [
        "g++",
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-fno-strict-aliasing",
        "-fno-gnu-unique",
        "-U_FORTIFY_SOURCE",
    ]
    subprocess.run(
        [*command, *flags, f"-I{source}", ROOT / "tests/emulator/library.cpp", "-o", library],
        check=True,
    )
    return library


@cache
def shared_library():
    """The emulator, built once for all the tests of a run."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return build(Path(folder))


@contextmanager
def emulated(library, multiprocessors=1):
    """Launches alternate between the two orders of warps, so a repeat tries the other one."""
    module, backwards = ctypes.CDLL(str(library)), itertools.cycle((0, 1))

    def launch(x, kernel, args):
        shared_bytes = getattr(module, kernel)(args, multiprocessors, next(backwards))
        assert shared_bytes >= 0, "threads diverged at a barrier"
        assert shared_bytes <= (STENCIL_SHARED_LIMIT if kernel == "stencil" else SHARED_LIMIT)

    with (
        patch.multiple(cuda, _launch=launch, unavailable=lambda: None),
        patch.object(gpu, "refuses_device", lambda x, refuses_card: None),
    ):
        yield


class Planned(ctypes.Structure):
    NAMES = "multiprocessors blocks threads shared_bytes rows"
    _fields_ = tuple((name, ctypes.c_int) for name in NAMES.split())


@contextmanager
def planned(library, multiprocessors, kernel):
    """Runs no kernel, and gives a record of how this one would be launched."""
    plan, record = getattr(ctypes.CDLL(str(library)), f"plan_{kernel}"), Planned(multiprocessors)
    with (
        emulated(library),
        patch.object(cuda, "_launch", lambda x, _, args: plan(args, ctypes.byref(record))),
    ):
        yield record


def failures(case, repeat=True):
    results = measure(backend_kernel("cuda"), case, tensor_cores=True, repeat=repeat)
    return [result for result in results if result.share > 1]


def pixel_failures(dtype, slow=True):
    chosen = [case for case in step_cases("read and write", "cuda", dtype) if slow or not case.slow]
    results = (one for case in chosen for one in case.measure("cuda", dtype, torch.device("cpu")))
    return [result for result in results if result.share > 1]


if __name__ == "__main__":  # ASan has to be loaded before Python starts
    with emulated(sys.argv[1]):
        pixels = pixel_failures(torch.uint8, slow=False)
        sys.exit(any(pixels) or any(failures(case, repeat=False) for case in CASES))
