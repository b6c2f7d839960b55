"""The very source that nvcc builds, executed on the CPU."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import emulation
import pytest
from emulation import CASES, build, emulated, failures

from patchpca.ops.backends import native
from patchpca.validation.cases import OPERATORS, Case, cases

pytestmark = [emulation.needs_compiler, pytest.mark.xdist_group("emulator")]


@pytest.fixture
def library():
    return emulation.shared_library()


def cut_down(case):
    n, channels, height, width = case.shape
    return replace(case, shape=(min(n, 2), channels, min(height, case.patch_size + 3), width))


RANDOM = [cut_down(case) for operator in OPERATORS for case in cases(operator)[-8:]]
LIMITS = [
    Case("stencil", (1, 1, 40, 70), 31),
    Case("stencil", (2, 5, 35, 66), 8, sigma="per sample"),
    Case("shrink", (1, 2, 16, 20), 16, 16),
    Case("shrink", (1, 512, 1, 2), 1, 1, sigma="map"),
    Case("shrink", (1, 3, 3, 130), 7, 1, sigma="map", offset=1000),
    Case("shrink", (1, 12, 5, 6), 4, 3),
    Case("shrink separable", (1, 3, 9, 500), 8, 0, sigma="map", weights="random"),
    *(
        Case("shrink separable", (2, channels, 9, 61), 8, 0, sigma="map", weights="random")
        for channels in (2, 4, 7, 15, 16)
    ),
]


@pytest.mark.parametrize("case", CASES + RANDOM + LIMITS, ids=str)
def test_matches_the_reference_in_either_order_of_warps(library, case):
    with emulated(library):
        assert not failures(case)


@pytest.mark.parametrize("case", CASES[::4], ids=str)
def test_matches_the_reference_with_the_tiles_of_a_large_card(library, case):
    with emulated(library, multiprocessors=132):
        assert not failures(case, repeat=False)


@pytest.mark.parametrize("dtype", native.PIXEL_TYPES, ids=str)
def test_the_passes_on_each_side(library, dtype):
    with emulated(library):
        assert not emulation.pixel_failures(dtype)


FAULTS = {
    "no barrier before pixels are overwritten": (
        "shrink_separable.h",
        "band.wait_for_team();",
        "",
        "shrink separable",
    ),
    "no barrier between patch columns": (
        "band.h",
        "(x + 1) % stride() == 0 || x + 1 == p()",
        "x + 1 == p()",
        "shrink",
    ),
    "no barrier after loading the tile": (
        "stencil.h",
        "__syncthreads();\n\n#pragma unroll 1",
        "\n#pragma unroll 1",
        "stencil",
    ),
    "stencil halo one short": (
        "stencil.h",
        "col < kStencilWidth + side - 1",
        "col < kStencilWidth + side - 2",
        "stencil",
    ),
    "shrink halo one short": (
        "band.h",
        "max(top_ - plan_.reach, 0)",
        "max(top_ - plan_.reach + 1, 0)",
        "shrink",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, fault):
    name, right, wrong, operator = FAULTS[fault]
    source = shutil.copytree(emulation.ROOT / "csrc", tmp_path / "csrc")
    text = (source / "cuda" / name).read_text()
    assert text.count(right) == 1
    (source / "cuda" / name).write_text(text.replace(right, wrong))
    with emulated(build(tmp_path, source, ["-O0"])):
        assert any(failures(case) for case in CASES if case.operator == operator)


def test_no_stray_access_under_asan(tmp_path):
    # Stack checks cannot follow the fibers. Shared memory and every tensor are on the heap.
    library = build(tmp_path, flags=["-O1", "-fsanitize=address", "--param=asan-stack=0"])
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    run = subprocess.run(
        [sys.executable, emulation.__file__, library],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr[-3000:]
