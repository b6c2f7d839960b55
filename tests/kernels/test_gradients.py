"""What the SIMD kernel for the adaptive rule's gradients promises beyond `patchpca validate`."""

import math

import pytest
import torch

from patchpca import ops
from patchpca.ops.backends import simd
from patchpca.rules import SeparableRule

pytestmark = pytest.mark.skipif(bool(simd.unavailable()), reason="the SIMD kernels are not built")


def gradients(x, sigma, learns=range(10), backend="simd", **options):
    rule = SeparableRule.random(x.shape[1], 8, torch.Generator().manual_seed(0))
    leaves = [one.requires_grad_() for one in (x.clone(), sigma.clone())]
    leaves += [list(rule)[index].requires_grad_() for index in learns]
    result = ops.shrink(*leaves[:2], rule, 4, backend=backend, **options)
    grad = torch.randn(x.shape[3], generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(result, leaves, grad.expand(x.shape))


def assert_like_torch(*arguments, **options):
    pairs = (gradients(*arguments, backend=name, **options) for name in ("simd", "torch"))
    for found, expected in zip(*pairs, strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm() + 1e-12


@pytest.mark.parametrize("field", range(10), ids=SeparableRule.fields())
def test_each_weight_may_learn_alone(field):
    x, sigma = torch.rand(2, 2, 9, 14), 0.1 + torch.rand(2, 1, 9, 14)
    assert_like_torch(x, sigma, [field], border="circular", offset=(1, 3))


@pytest.mark.parametrize("end", [0, 1e-30, 1e30, math.inf])
def test_the_ends_of_sigma_and_flat_patches(end):
    x, sigma = torch.rand(2, 1, 30, 17), torch.tensor([end, 0.1]).view(2, 1, 1, 1)
    x[..., :14, :] = 0
    assert_like_torch(x, sigma)


def test_a_nan_reaches_only_the_pixels_that_share_a_patch_with_it():
    x = torch.rand(3, 1, 60, 40)
    x[1, 0, 30, 0] = x[1, 0, 59, 39] = math.nan
    spoilt = gradients(x, torch.full((3, 1, 1, 1), 0.1), [])[0].isnan()
    assert spoilt[1, 0, 24:36, :8].all() and spoilt[1, 0, 52:, 32:].all()
    assert spoilt.sum() == 12 * 8 + 8 * 8


def test_threads_change_no_bit():
    x, sigma, before = torch.rand(2, 1, 150, 300), torch.ones(2, 1, 1, 1), torch.get_num_threads()
    try:
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(gradients(x, sigma))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
