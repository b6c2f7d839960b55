"""Triton's kernels load on each kind of card. `make test-oldest` runs this too."""

import pytest

pytest.importorskip("triton")

import emulation
import occupancy
import offline

pytestmark = [emulation.needs_compiler, pytest.mark.xdist_group("compiled")]

TENSOR_MEMORY_COLUMNS = 512
MOST_SPILLED_BYTES = 128  # for each thread


@pytest.fixture(scope="module")
def compiled():
    return dict(offline.in_compiler_process(offline.compile_for_each_card))


def resident_warps(capability, kernel):
    return occupancy.resident_warps(
        capability, kernel["threads"], kernel["registers"], kernel["shared"]
    )


@pytest.mark.parametrize("capability", offline.KINDS_OF_CARD)
def test_every_kernel_fits(compiled, capability):
    assert {kernel["name"] for kernel in compiled[capability]} == offline.kernel_names()
    for kernel in compiled[capability]:
        which = kernel["name"], kernel["constants"]
        assert resident_warps(capability, kernel) > 0, which
        assert kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, which
        assert kernel["stack"] <= MOST_SPILLED_BYTES, which


@pytest.mark.parametrize("capability", occupancy.CARDS)
def test_the_rgb_separable_kernel_keeps_8_warps_resident(compiled, capability):
    kernel = offline.headline_kernel(compiled[capability], "separable")
    print({name: kernel[name] for name in ("registers", "stack", "shared", "tensor_memory")})
    assert resident_warps(capability, kernel) >= 8
    assert kernel["tensor_memory"] * 8 * 32 // kernel["threads"] <= TENSOR_MEMORY_COLUMNS


@pytest.mark.parametrize(
    ("capability", "registers", "shared_bytes", "warps"),
    [(80, 255, 82_944, 8), (80, 255, 82_945, 4), (86, 168, 0, 12), (120, 32, 101_377, 0)],
)
def test_the_calculator_knows_each_limit(capability, registers, shared_bytes, warps):
    assert occupancy.resident_warps(capability, 128, registers, shared_bytes) == warps
