"""What can differ between systems and compilers, other than the kernels' arithmetic."""

import ctypes
import platform
import sys

import numpy as np
import pytest
import skimage
import torch
from numpy._core._multiarray_umath import __cpu_features__

import patchpca
from patchpca.ops import dispatch
from patchpca.ops.backends import native, simd, triton_launch

pytestmark = pytest.mark.skipif(bool(simd.unavailable()), reason="needs the native module")


def test_every_instruction_set_that_numpy_finds_is_offered():
    needs = {"avx512": ("AVX512F", "AVX512DQ", "AVX512VL"), "avx2": ("AVX2", "FMA3")}
    found = [name for name, each in needs.items() if all(map(__cpu_features__.get, each))]
    narrowest = "neon" if platform.machine() in ("aarch64", "arm64") else "portable"
    assert simd.instruction_sets() == (*found, narrowest)


def test_a_photo_is_denoised_on_two_threads_as_plain_torch_does_it():
    clean = skimage.data.astronaut()[100:228, 150:278].astype(np.float32)
    noisy = clean + np.random.default_rng(0).normal(0, 25, clean.shape).astype(np.float32)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        result = patchpca.denoise(noisy, backend="simd")
    finally:
        torch.set_num_threads(threads)
    assert (result - clean).std() < 10
    np.testing.assert_allclose(result, patchpca.denoise(noisy, backend="torch"), atol=0.01)


def test_a_lack_of_memory_in_a_kernel_is_an_exception():
    """It has to unwind through the module's own C++ library, beside that of torch."""
    x, indices = torch.zeros(1, 1, 8, 8), torch.arange(8, dtype=torch.int32)
    source = native.source_fields(x, indices, indices)
    target, place, patch, sigma = (x, 8, 8), (0, 0), (512, 1), (x, 0, 0, 0)
    with pytest.raises(MemoryError):  # a copy of the basis would take a petabyte
        simd.run("shrink_fixed", *source, *target, *place, *patch, *sigma, x, x, x, 2**30)


@pytest.mark.parametrize("fault", [OSError("no such library"), AttributeError("no such function")])
def test_without_the_threads_of_torch_plain_torch_serves_and_says_why(monkeypatch, fault):
    def broken(name):
        raise fault

    monkeypatch.setattr(ctypes, "CDLL", broken)
    monkeypatch.setattr(simd, "unavailable", simd.unavailable.__wrapped__)
    monkeypatch.setattr(simd, "launch", None)
    monkeypatch.setattr(dispatch, "_warned", set())
    noisy = torch.randn(64, 64)
    with pytest.warns(UserWarning, match=f"'torch' backend on cpu: .*{fault}") as caught:
        assert patchpca.denoise(noisy).std() < 0.5
    assert len(caught) == 1


def test_a_triton_that_does_not_import_is_passed_over(monkeypatch):
    monkeypatch.setattr(triton_launch, "find_spec", lambda name: name)
    monkeypatch.setattr(triton_launch, "interpreted", lambda: False)
    monkeypatch.setattr(triton_launch.gpu, "unavailable", lambda refusal: None)
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    assert "Triton cannot start" in triton_launch.unavailable.__wrapped__()
