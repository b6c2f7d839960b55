"""The compiled GPU kernels: no spills, shared memory that fits, and tensor cores in `shrink`."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytest.importorskip("triton")

import offline
from emulation import SHARED_LIMIT


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels(capability):
    # Another process, since the interpreter takes the compiler's place in this one.
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output(
        [sys.executable, offline.__file__, str(capability)], env=settings
    )
    kernels = json.loads(output)
    assert {kernel["name"] for kernel in kernels} == {
        "stencil_kernel",
        "shrink_fixed_kernel",
        "shrink_adaptive_kernel",
    }
    for kernel in kernels:
        assert kernel["stack"] == 0, kernel
        assert kernel["shared"] <= SHARED_LIMIT, kernel
        assert kernel["tensor_cores"] == kernel["name"].startswith("shrink"), kernel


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


def test_cuda_shrink_uses_tensor_cores_and_no_atomics(extension):
    functions = offline.dump("-sass", extension).split("Function : ")[1:]
    shrinking = [text for text in functions if "shrink" in text.partition("\n")[0]]
    assert len(shrinking) == 9  # three kernels for three cards
    for text in shrinking:
        assert ("BPT.TRAP" if re.search(r"EF_CUDA_SM75\b", text) else "HMMA") in text
    assert not any(re.search(r"\b(ATOM[SG]?|REDG?)\b", text) for text in functions)


def test_later_cards_get_ptx(extension):
    assert "sm_90.ptx" in offline.dump("-lptx", extension)
