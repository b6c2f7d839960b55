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

pytestmark = pytest.mark.xdist_group("compiled")

HEADLINE_PATCHES = (2160 + 6) * (3840 + 6)
# An mma multiplies 16 patches by 8×8 numbers of the basis. Analysis and synthesis take three each.
NEEDED_MMA = 2 * 3 * ceil(147 / 8) ** 2 / 16
SEPARABLE_PATCHES = (2160 // 4 + 1) * (3840 // 4 + 1)
# What a multiprocessor of an H100 has. Each block takes 1 KiB of the shared memory besides its own.
REGISTERS, SHARED_MEMORY = 2**16, 228 * 1024
TRITON_KERNELS = {
    f"{name}_kernel"
    for name in (
        *("stencil", "split_basis", "shrink_fixed", "shrink_separable"),
        *("read_in", "write_out", "block_statistics", "block_features"),
        *("cell_statistics", "tone_shift", "shifted", "flatness", "restore_regions"),
    )
}


@cache
def triton_kernels(capability):
    return offline.in_compiler_process(offline.compile_usual, capability)


def headline_kernel(capability, rule):
    (kernel,) = [
        it
        for it in triton_kernels(capability)
        if it["name"] == f"shrink_{rule}_kernel" and it["sizes"]["out_width"] == 3840
    ]
    return kernel


def check_instructions(per_warp, warps, budget):
    """`budget` is in multiples of the tensor-core instructions that a patch needs."""
    mma, total = (count * warps / HEADLINE_PATCHES for count in (per_warp["MMA"], per_warp.total()))
    print(f"{total:.0f} instructions a patch, {total / NEEDED_MMA:.2f} times the needed mma")
    assert NEEDED_MMA <= mma <= 1.35 * NEEDED_MMA  # padding, and patches that tiles share
    assert total <= budget * NEEDED_MMA


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels(capability):
    kernels = triton_kernels(capability)
    assert {kernel["name"] for kernel in kernels} == TRITON_KERNELS
    for kernel in kernels:
        which = kernel["name"], kernel["constants"]
        # Without wgmma the bases pass through registers, and about 20 addresses no longer fit.
        is_tight = capability == 80 and which == ("shrink_separable_kernel", {"CHANNELS": 3})
        assert kernel["stack"] <= 96 * is_tight, which
        assert kernel["shared"] <= SHARED_LIMIT, which
        assert kernel["tensor_cores"] == kernel["name"].startswith("shrink"), which


@pytest.mark.parametrize(("capability", "products", "budget"), [(80, 6, 4.5), (90, 2, 3)])
def test_instructions_of_the_triton_fixed_rule(capability, products, budget):
    kernel = headline_kernel(capability, "fixed")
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
    assert counts[0] == counts[-1] == dict.fromkeys(TRITON_KERNELS, 1)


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


def cuda_function(extension, name, capability):
    (sass,) = [
        text
        for text in cuda_functions(extension)
        if name in text.partition("\n")[0] and re.search(rf"EF_CUDA_SM{capability}\b", text)
    ]
    return sass


def planned(kernel):
    return emulation.planned(emulation.shared_library(), offline.H100_MULTIPROCESSORS, kernel)


@emulation.needs_compiler
@pytest.mark.parametrize("capability", [80, 90])
def test_instructions_of_the_cuda_fixed_rule(extension, capability):
    with planned("shrink_fixed") as plan:
        offline.run_headline_shrink("cuda")
    assert plan.width == 4 * 32 + 6  # four warps, with two groups of patches each
    sass = cuda_function(extension, f"shrink_fixed_kernelILi2ELi{plan.tiles}ELi1E", capability)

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


RGB_SEPARABLE = "shrink_separable_kernelILi3ELb0E"


@emulation.needs_compiler
@pytest.mark.parametrize("capability", [80, 90])
def test_instructions_of_the_separable_rule(extension, capability):
    """With every part of the fusion, though no pass has all of them."""
    with planned("shrink_separable") as plan:
        offline.run_separable("cuda", (1, 3, 2160, 3840))
    # The block's 128 threads share out the colours, both bases, the hidden layers, their biases
    # and the channels' weights.
    weights = (Loop(ceil(count / 32) / 4) for count in (9, 256, 128, 256, 64, 768))
    code = parse(cuda_function(extension, RGB_SEPARABLE, capability))
    cuda = executed(code, *weights, Loop(plan.tile_rows + 2)).total() * plan.warps
    kernel = headline_kernel(capability, "separable")
    triton = (
        executed(parse(kernel["sass"]), Loop(kernel["sizes"]["steps"])).total() * kernel["warps"]
    )
    print(f"a patch takes {cuda / SEPARABLE_PATCHES:.0f} instructions in CUDA")
    print(f"and {triton / SEPARABLE_PATCHES:.0f} in Triton, {triton / cuda:.2f} times as many")
    assert cuda <= 290 * SEPARABLE_PATCHES
    assert triton <= 1.5 * cuda
    for registers, shared in ((255, plan.shared_bytes), (kernel["registers"], kernel["shared"])):
        assert 2 * 128 * registers <= REGISTERS and 2 * (shared + 1024) <= SHARED_MEMORY
    assert kernel["warps_in_block"] == 4


@pytest.mark.parametrize("capability", [80, 90])
def test_the_cuda_separable_rule_fetches_its_next_rows_while_it_computes(extension, capability):
    """Each step waits for its rows, asks for a thread's next 24 numbers, and then multiplies."""
    sass = cuda_function(extension, RGB_SEPARABLE, capability)
    letters = {"LDGSTS": "f", "DEPBAR": "w", "HMMA": "m"}
    order = "".join(letters[name] for name in re.findall(r"\b(LDGSTS|DEPBAR|HMMA)\b", sass))
    assert re.fullmatch("f{24}wf{24}m+", order)


def test_cuda_shrink_uses_tensor_cores_and_no_atomics(extension):
    functions = cuda_functions(extension)
    shrinking = [text for text in functions if "shrink" in text.partition("\n")[0]]
    assert len(shrinking) == 3 * (6 + 3)  # for three cards: fixed and separable
    for text in shrinking:
        assert ("BPT.TRAP" if re.search(r"EF_CUDA_SM75\b", text) else "HMMA") in text
    assert not any(re.search(r"\b(ATOM[SG]?|REDG?)\b", text) for text in functions)


def test_later_cards_get_ptx(extension):
    assert "sm_90.ptx" in offline.dump("-lptx", extension)
