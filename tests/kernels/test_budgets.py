"""The compiled GPU kernels: their spills, residency, instruction counts and versions."""

import ctypes
import re
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from math import ceil

import pytest

pytest.importorskip("triton")

import emulation
import occupancy
import offline
import torch
from emulation import SHARED_LIMIT
from instructions import parse

from patchpca.validation.models import random_prior

pytestmark = pytest.mark.xdist_group("compiled")

HEADLINE_PATCHES = (2160 + 6) * (3840 + 6)
# An mma multiplies 16 patches by 8×8 numbers of the basis. Analysis and synthesis take three each.
NEEDED_MMA = 2 * 3 * ceil(147 / 8) ** 2 / 16
MOST_SPARE_WORK = 1.35  # with the padding, and the patches that tiles share
SEPARABLE_PATCHES = (2160 // 4 + 1) * (3840 // 4 + 1)
RGB_SEPARABLE = "shrink_separable_kernelILi3ELb0E"
RGB_FIXED = "shrink_fixed_kernelILi2ELi10ELi1E"


@cache
def triton_kernels(capability):
    return offline.in_compiler_process(offline.compile_usual, capability)


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels(capability):
    kernels = triton_kernels(capability)
    assert {kernel["name"] for kernel in kernels} == offline.kernel_names()
    for kernel in kernels:
        which = kernel["name"], kernel["constants"]
        # Without wgmma the bases pass through registers, and a few addresses no longer fit.
        is_tight = capability == 80 and kernel is offline.headline_kernel(kernels, "separable")
        assert kernel["stack"] <= 32 * is_tight, which
        # None needs maxnreg, under which ptxas takes far more registers than a kernel needs.
        assert not kernel["maxnreg"], which
        assert kernel["shared"] <= SHARED_LIMIT, which
        assert kernel["tensor_cores"] == kernel["name"].startswith("shrink"), which


def test_triton_compiles_once_whatever_the_image_size():
    counts = offline.in_compiler_process(offline.count_compilations, 90)
    assert counts[0] == counts[-1] == dict.fromkeys(offline.kernel_names(), 1)


@pytest.fixture(scope="module")
def extension():
    if not (spec := find_spec("patchpca._cuda")):
        pytest.skip("installed without nvcc")
    return spec.origin


@cache
def built_cards():
    """An nvcc from before sm_120 leaves that card to the PTX."""
    is_old = shutil.which("nvcc") and "sm_120" not in subprocess.getoutput("nvcc --list-gpu-code")
    return (75, 80, 86, 90) if is_old else (75, 80, 86, 90, 120)


def test_cuda_kernels_do_not_spill(extension):
    """Their shared memory is dynamic: the emulator holds every launch to the limit."""
    usage = offline.dump("-res-usage", extension)
    assert set(re.findall(r"arch = (sm_\d+)", usage)) == {f"sm_{card}" for card in built_cards()}
    kernels = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    assert len(kernels) == usage.count("Function ") > 0
    assert not [name for name, stack, local in kernels if int(stack) or int(local)]


@cache
def cuda_functions(extension, option="-sass"):
    """What cuobjdump prints of each kernel, by its card and its mangled name."""
    parts = re.split(r"arch = sm_(\d+)", offline.dump(option, extension))
    return {
        (int(card), text.split()[0]): text
        for card, code in zip(parts[1::2], parts[2::2], strict=True)
        for text in re.split("Function :?", code)[1:]
    }


def cuda_function(extension, name, capability, option="-sass"):
    if capability not in built_cards():
        pytest.skip(f"this nvcc cannot build for sm_{capability}")
    functions = cuda_functions(extension, option).items()
    (text,) = [
        text for (card, mangled), text in functions if card == capability and name in mangled
    ]
    return text


@cache
def cuda_launch(rule):
    """How the rule's kernel is launched on RGB 3840×2160."""
    library = emulation.shared_library()
    with emulation.planned(library, offline.H100_MULTIPROCESSORS, f"shrink_{rule}") as plan:
        if rule == "fixed":
            offline.run_headline_shrink("cuda")
        else:
            offline.run_separable("cuda", (1, 3, 2160, 3840))
    return plan


@emulation.needs_compiler
@pytest.mark.parametrize("capability", [80, 86, 89, 90, 120])
def test_the_cuda_rgb_separable_kernel_keeps_8_warps_resident(extension, capability):
    runs = 86 if capability == 89 else capability
    usage = cuda_function(extension, RGB_SEPARABLE, runs, "-res-usage")
    registers, static = map(int, re.search(r"REG:(\d+) .* SHARED:(\d+)", usage).groups())
    launch = cuda_launch("separable")
    print(f"{registers} registers, {launch.shared_bytes} bytes of shared memory")
    assert static == 1024 * (capability >= 90)  # from sm_90 on, it lists what the driver reserves
    assert occupancy.resident_warps(capability, launch.threads, registers, launch.shared_bytes) >= 8


def check_fixed_rule(sass, patches_a_warp, in_products, around_them):
    """The budgets are the instructions for each mma in the loops that multiply, and those for each
    patch in the rest of the code that a row of patches runs."""
    (row,) = parse(sass).multiplying_loops()
    products = [loop.counts() for loop in row.products()]
    for_each_mma = sum(it.total() for it in products) / sum(it["MMA"] for it in products)
    rest = (row.counts().total() - sum(it.total() for it in products)) / patches_a_warp
    print(f"{for_each_mma:.2f} instructions for each mma, and {rest:.0f} a patch around them")
    assert for_each_mma <= in_products and rest <= around_them


@pytest.mark.parametrize(("capability", "budgets"), [(80, (2.95, 110)), (90, (1.7, 121))])
def test_instructions_of_the_triton_fixed_rule(capability, budgets):
    kernel = offline.headline_kernel(triton_kernels(capability), "fixed")
    check_fixed_rule(kernel["sass"], 16, *budgets)
    constants, rows = kernel["constants"], kernel["sizes"]["tile_rows"] + 6
    computed = kernel["blocks"] * rows * constants["PATCHES"] / HEADLINE_PATCHES
    assert 1 <= computed * constants["D"] * constants["M"] / 152**2 <= MOST_SPARE_WORK


@pytest.mark.parametrize("capability", [80, 90])
def test_instructions_of_the_cuda_fixed_rule(extension, capability):
    check_fixed_rule(cuda_function(extension, RGB_FIXED, capability), 32, 2.05, 38)


@emulation.needs_compiler
def test_the_cuda_fixed_rule_runs_few_more_mma_than_it_needs():
    library, prior = emulation.shared_library(), random_prior(3, 7)
    prior.backend, take_products = "cuda", ctypes.CDLL(str(library)).take_products
    with emulation.emulated(library):
        take_products()
        prior(torch.zeros(1, 3, 1, 2), torch.ones(1, 1, 1, 2))
    launch = cuda_launch("fixed")
    a_warp_and_row = take_products() / 7 / (launch.threads // 32)
    mma = a_warp_and_row * launch.blocks * launch.threads // 32 * launch.rows / HEADLINE_PATCHES
    assert 1 <= mma / NEEDED_MMA <= MOST_SPARE_WORK


def separable_instructions(sass, blocks, threads, rows):
    """For each patch. The one loop that multiplies runs once for each row of patches."""
    kernel = parse(sass)
    (row,) = kernel.multiplying_loops()
    a_warp = kernel.counts().total() + (rows - 1) * row.counts().total()
    return a_warp * blocks * threads / 32 / SEPARABLE_PATCHES


@emulation.needs_compiler
@pytest.mark.parametrize("capability", [80, 90])
def test_instructions_of_the_separable_rule(extension, capability):
    """With every part of the fusion, though no pass has all of them."""
    launch, sass = cuda_launch("separable"), cuda_function(extension, RGB_SEPARABLE, capability)
    cuda = separable_instructions(sass, launch.blocks, launch.threads, launch.rows)
    kernel = offline.headline_kernel(triton_kernels(capability), "separable")
    sizes = kernel["blocks"], kernel["threads"], kernel["sizes"]["steps"]
    triton = separable_instructions(kernel["sass"], *sizes)
    print(f"a patch takes {cuda:.0f} instructions in CUDA and {triton:.0f} in Triton")
    assert cuda <= 250 and triton <= 305


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
def test_the_cuda_separable_rule_fetches_its_next_rows_while_it_computes(extension, capability):
    """A thread asks for its next 24 numbers with two channels' products still to come."""
    sass = cuda_function(extension, RGB_SEPARABLE, capability)
    order = "".join(name[0] for name in re.findall(r"\b(LDG|HMMA)\b", sass))
    assert re.search("HL{24,}H{40,}", order), order


def test_cuda_shrink_uses_tensor_cores_and_no_atomics(extension):
    functions = cuda_functions(extension)
    shrinking = {key: text for key, text in functions.items() if "shrink" in key[1]}
    assert {card for card, _ in shrinking} == set(built_cards())
    for (card, _), text in shrinking.items():
        assert ("BPT.TRAP" if card == 75 else "HMMA") in text
    assert not any(re.search(r"\b(ATOM[SG]?|REDG?)\b", text) for text in functions.values())


def test_later_cards_get_ptx(extension):
    assert "sm_90.ptx" in offline.dump("-lptx", extension)
