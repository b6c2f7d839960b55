"""The compiled GPU kernels: their spills, shared memory, instruction counts and versions."""

import re
from functools import cache
from importlib.util import find_spec
from math import ceil

import pytest

pytest.importorskip("triton")

import emulation
import offline
from emulation import SHARED_LIMIT
from instructions import Loop, executed, parse

from patchpca import AdaptivePatchPCA

pytestmark = pytest.mark.xdist_group("compiled")

HEADLINE_PATCHES = (2160 + 6) * (3840 + 6)
# An mma multiplies 16 patches by 8×8 numbers of the basis. Analysis and synthesis take three each.
NEEDED_MMA = 2 * 3 * ceil(147 / 8) ** 2 / 16


@cache
def triton_kernels(capability):
    return offline.in_compiler_process(offline.compile_usual, capability)


def check_instructions(per_warp, warps, budget):
    """`budget` is in multiples of the tensor-core instructions that a patch needs."""
    mma, total = (count * warps / HEADLINE_PATCHES for count in (per_warp["MMA"], per_warp.total()))
    print(f"{total:.0f} instructions a patch, {total / NEEDED_MMA:.2f} times the needed mma")
    assert NEEDED_MMA <= mma <= 1.35 * NEEDED_MMA  # padding, and patches that tiles share
    assert total <= budget * NEEDED_MMA


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels(capability):
    kernels = triton_kernels(capability)
    assert {kernel["name"] for kernel in kernels} == {
        "stencil_kernel",
        "split_basis_kernel",
        "shrink_fixed_kernel",
        "shrink_adaptive_kernel",
    }
    for kernel in kernels:
        which = kernel["name"], kernel["constants"]
        assert kernel["stack"] == 0, which
        assert kernel["shared"] <= SHARED_LIMIT, which
        assert kernel["tensor_cores"] == kernel["name"].startswith("shrink"), which


@pytest.mark.parametrize(("capability", "products", "budget"), [(80, 6, 4.5), (90, 2, 3)])
def test_instructions_of_the_triton_fixed_rule(capability, products, budget):
    (kernel,) = [it for it in triton_kernels(capability) if it["sizes"].get("out_width") == 3840]
    tile_rows, steps = (
        kernel["sizes"]["tile_rows"],
        kernel["sizes"]["d"] // kernel["constants"]["AT_ONCE"],
    )
    rows = tile_rows + 6
    read_rows, overlap_add = Loop((rows + 6) / rows), Loop(2)
    march = Loop(rows, read_rows, *products * [Loop(steps)], overlap_add)
    check_instructions(executed(parse(kernel["sass"]), march), kernel["warps"], budget)


def test_triton_compiles_once_whatever_the_image_size():
    counts = offline.in_compiler_process(offline.count_compilations, 90)
    once = dict.fromkeys(("stencil_kernel", "split_basis_kernel", "shrink_fixed_kernel"), 1)
    strides = {it.grid.stride for it in AdaptivePatchPCA.load("gray").passes()}
    assert counts[0] == counts[-1] == once | {"shrink_adaptive_kernel": len(strides)}


@pytest.fixture(scope="module")
def extension():
    if not (spec := find_spec("patchpca._cuda")):
        pytest.skip("installed without nvcc")
    return spec.origin


def test_cuda_kernels_do_not_spill(extension):
    """Their shared memory is dynamic: the emulator holds every launch to the limit."""
    usage = offline.dump("-res-usage", extension)
    assert set(re.findall(r"arch = (sm_\d+)", usage)) == {"sm_75", "sm_80", "sm_90"}
    kernels = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    assert len(kernels) == usage.count("Function ") > 0
    assert not [name for name, stack, local in kernels if int(stack) or int(local)]


@cache
def cuda_functions(extension):
    return offline.dump("-sass", extension).split("Function : ")[1:]


@emulation.needs_compiler
@pytest.mark.parametrize("capability", [80, 90])
def test_instructions_of_the_cuda_fixed_rule(extension, capability):
    with emulation.planned(emulation.shared_library(), offline.H100_MULTIPROCESSORS) as plan:
        offline.run_headline_shrink("cuda")
    assert plan.width == 4 * 32 + 6  # four warps, with two groups of patches each
    (sass,) = [
        text
        for text in cuda_functions(extension)
        if f"shrink_fixed_kernelILi2ELi{plan.tiles}ELi1E" in text.partition("\n")[0]
        and re.search(rf"EF_CUDA_SM{capability}\b", text)
    ]

    def over(count, *inner):
        """A loop that shares `count` items among the block's four warps."""
        return Loop(ceil(count / 32) / 4, *inner)

    channels = Loop(3)
    clear_sums, copy_eigenvalues = over(3 * 7 * 148), over(8 * plan.tiles * plan.chunks)
    pad_places = over(8 * 7 * plan.column_steps)
    read_rows = over(plan.width, Loop((plan.rows + 6) / plan.rows, channels))
    place_numbers = over(8 * plan.analysis_steps)
    chunks = Loop(plan.chunks, Loop(plan.analysis_steps), Loop(7, Loop(plan.column_steps)))
    write_rows = over(plan.width, channels, channels)
    # The rows above a tile only clear their sums. Every row is counted as if it did both.
    clear_rows = over(plan.width, channels)
    march = Loop(plan.rows, read_rows, place_numbers, chunks, write_rows, clear_rows)
    per_warp = executed(parse(sass), clear_sums, copy_eigenvalues, pad_places, march)
    check_instructions(per_warp, plan.warps, budget=3)


def test_cuda_shrink_uses_tensor_cores_and_no_atomics(extension):
    functions = cuda_functions(extension)
    shrinking = [text for text in functions if "shrink" in text.partition("\n")[0]]
    assert len(shrinking) == 3 * (6 + 2)  # for three cards: six of the fixed rule, two adaptive
    for text in shrinking:
        assert ("BPT.TRAP" if re.search(r"EF_CUDA_SM75\b", text) else "HMMA") in text
    assert not any(re.search(r"\b(ATOM[SG]?|REDG?)\b", text) for text in functions)


def test_later_cards_get_ptx(extension):
    assert "sm_90.ptx" in offline.dump("-lptx", extension)
