"""Both GPU backends round to tf32 by integer arithmetic, which must leave a NaN a NaN."""

import ctypes

import numpy as np
import pytest
import torch
from emulation import needs_compiler, shared_library

pytest.importorskip("triton")

import triton
import triton.language as tl

from patchpca.kernels.tiles import to_tf32
from patchpca.ops.backends import triton_launch

NANS = [0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0x7F800001]  # the first is what NVIDIA's cards make
NUMBERS = {1 + 2**-12: 1, -1 - 3 * 2**-12: -1 - 2**-10, 2 - 2**-20: 2, -np.inf: -np.inf}
BITS = np.concatenate([np.uint32(NANS), np.float32(list(NUMBERS)).view(np.uint32)])


def check(rounded):
    assert np.isnan(rounded[: len(NANS)]).all()
    assert rounded[len(NANS) :].tolist() == list(NUMBERS.values())


@needs_compiler
@pytest.mark.xdist_group("emulator")
def test_cuda():
    round_bits = ctypes.CDLL(str(shared_library())).tf32_bits
    check(np.int32([round_bits(ctypes.c_uint32(bits)) for bits in BITS.tolist()]).view(np.float32))


@triton.jit
def round_in_place(x, COUNT: tl.constexpr):
    at = x + tl.arange(0, COUNT)
    tl.store(at, to_tf32(tl.load(at)))


def test_triton():
    if reason := triton_launch.unavailable():
        pytest.skip(reason)
    x = torch.tensor(BITS.view(np.float32), device="cpu" if triton_launch.interpreted() else "cuda")
    round_in_place[(1,)](x, len(x))
    check(x.cpu().numpy())
