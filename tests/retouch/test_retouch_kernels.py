"""The kernels of retouching, against their plain torch."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from retouch_cases import blurred, medley

from patchpca.ops.backends import triton_launch
from patchpca.ops.dispatch import BACKENDS
from patchpca.retouch import restore_tone, tone
from patchpca.retouch.regions import classify
from patchpca.retouch.totals import constrain_step


def on(backend, step, *operands):
    """What the kernel returns, or else its first operand. That is copied, with its strides."""
    if reason := BACKENDS[backend].unavailable():
        pytest.skip(reason)
    device = "cuda" if backend == "triton" and not triton_launch.interpreted() else "cpu"
    operands = [it.to(device) if torch.is_tensor(it) else it for it in operands]
    first = operands[0].new_empty_strided(operands[0].shape, operands[0].stride())
    returned = step.on(backend)(first.copy_(operands[0]), *operands[1:])
    return (first if returned is None else returned).cpu()


def assert_constrained_alike(backend, x, limits):
    result, sigma = blurred(x, 2), torch.rand(x.shape[3]).add(0.5).expand(x.shape)
    found = on(backend, constrain_step, result.mT.contiguous().mT, x, sigma, *limits)
    constrain_step.definition(result, x, sigma, *limits)
    torch.testing.assert_close(found, result, atol=2e-5, rtol=0)


@pytest.mark.parametrize("seed", range(30))
def test_simd_agrees_at_any_size(seed):
    draw = np.random.default_rng(seed)
    height, width = draw.integers(1, 200), draw.choice([1, 5, 63, 64, 65, 128, 255, 256, 300])
    x = medley(height + 3, width + 3, seed)[..., 1:-2, 2:-1]
    sigma = torch.rand(x.shape) + 0.5
    assert torch.equal(on("simd", classify, x, sigma), classify.definition(x, sigma))
    assert_constrained_alike("simd", x, (0.5, 5.0) if seed % 2 else (-math.inf, math.inf))


def test_simd_threads_that_share_a_plane_change_no_bit():
    x, before, found = medley(700, 130, 0)[:, :1], torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            found.append(on("simd", constrain_step, blurred(x), x, 1, 0.0, 6.0))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


@pytest.mark.parametrize("tall", [False, True])
def test_triton_agrees_across_its_windows(tall):
    x = medley(70, 200, 3)[:, :1]
    x[..., 1:68, 100:190] = torch.rand(67, 90) < torch.logspace(-3, -1.3, 90)
    x = (x.mT if tall else x)[..., 1:, :-1]
    if tall:
        assert_constrained_alike("triton", x, (0.5, 5.0))
    else:
        expected = classify.definition(x, 1)
        assert expected.flatten().bincount().min() > 500
        assert torch.equal(on("triton", classify, x, 1), expected)


@pytest.fixture
def random_network(monkeypatch):
    monkeypatch.setattr(tone, "shipped_network", tone.ToneNetwork().requires_grad_(False).to)


@pytest.mark.parametrize("backend", ["simd", "triton"])
@pytest.mark.parametrize("size", [(14, 75), (1, 1), (70, 3)], ids=str)
def test_each_image_has_its_own_limits(random_network, backend, size):
    limits = torch.tensor([[-2, 17], [math.nan, math.nan], [0, 12]])
    clean = torch.linspace(-5, 20, math.prod(size)).view(size).expand(3, 3, *size)
    noisy = (clean + 4 * torch.randn(clean.shape)).clamp(-2, 17)
    noisy[..., 0, 0] = -2
    noisy[2].clamp_(0, 12)
    denoised = noisy.lerp(clean.clamp(-1, 17.5), 0.5)
    alone = (restore_tone.definition(denoised[[i]], noisy[[i]], limits[[i]]) for i in range(3))
    expected = torch.cat(list(alone))
    assert ((expected - denoised).abs().amax((1, 2, 3)) > 1e-3).tolist() == [True, False, True]
    for found in (
        restore_tone.definition(denoised, noisy, limits),
        on(backend, restore_tone, denoised, noisy, limits),
    ):
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
        assert torch.equal(found[1], denoised[1])


def test_triton_runs_the_tone_network_only_near_clipped_pixels(random_network):
    if triton_launch.unavailable() or not triton_launch.interpreted():
        pytest.skip("needs Triton's interpreter")
    from patchpca.kernels import tone as kernels

    noisy, limits = 1 + torch.rand(1, 3, 32, 4 * kernels.CELLS.value), torch.tensor([[0.0, 3]])
    for clipped, programs in ((False, 0), (True, 3)):  # each takes one of the eight rows of cells
        noisy[0, 2, 17, 50] = 3 if clipped else 2
        with mock.patch.object(kernels, "_inputs", wraps=kernels._inputs) as inputs:
            found = on("triton", restore_tone, blurred(noisy), noisy, limits)
        assert inputs.call_count == programs
        torch.testing.assert_close(found, restore_tone.definition(blurred(noisy), noisy, limits))
