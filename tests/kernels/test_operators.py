"""The operators as torch sees them: registration, gradients, compilation, threads and checks."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from patchpca import AdaptivePatchPCA, available_backends, ops
from patchpca.ops import dispatch
from patchpca.ops.backends import simd, torch_eager
from patchpca.ops.backends.torch_eager import fft, unfold
from patchpca.validation.cases import Case, random_prior

needs_simd = pytest.mark.skipif(bool(simd.unavailable()), reason=str(simd.unavailable()))

CASES = [
    Case("stencil", (2, 3, 9, 11), 3, sigma="per sample"),
    Case("stencil", (2, 1, 21, 19), 2, border="valid", sigma="per sample"),
    Case("shrink", (2, 2, 8, 10), 3, 2, "valid", "map"),
    Case("shrink separable", (2, 3, 9, 11), 8, 0, sigma="per sample"),
]


def fixed_rule(prior):
    return ops.FixedRule(prior.mean, prior.eigenvalues, prior.eigenvectors)


def indices(count):
    return torch.arange(-1, count - 1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("border", "mode"), [("zero", "constant"), ("reflect",) * 2, ("circular",) * 2]
)
def test_stencil_is_a_convolution(border, mode):
    x, taps, bias = torch.randn(2, 3, 17, 19), torch.randn(1, 3, 3, 5, 5), torch.randn(1, 3)
    expected = F.conv2d(F.pad(x, (2,) * 4, mode), taps[0], bias[0])
    torch.testing.assert_close(ops.stencil(x, taps, bias, border), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("border", ["reflect", "circular", "valid"])
def test_shrink_at_stride_one_agrees_with_stencil(border):
    prior, x = random_prior(3, 5), torch.rand(1, 3, 60, 50)
    prior.border = border
    patchwise = ops.shrink(x, torch.full((1, 1, 1, 1), 0.25), fixed_rule(prior), 1, border)
    torch.testing.assert_close(patchwise, prior(x, 0.25), atol=3e-6, rtol=0)


def test_opcheck_stencil():
    x, taps, bias = (
        torch.randn(s, requires_grad=True) for s in [(2, 2, 6, 7), (2, 2, 2, 3, 3), (1, 2)]
    )
    outcome = torch.library.opcheck(
        torch.ops.patchpca.stencil, (x, indices(8), indices(9), taps, bias, "auto")
    )
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("adaptive", [False, True])
def test_opcheck_shrink(adaptive):
    rule = (
        next(AdaptivePatchPCA.load("gray").passes()).rule
        if adaptive
        else fixed_rule(random_prior(1, 8))
    )
    x, sigma = torch.rand(2, 1, 9, 9, requires_grad=True), torch.rand(2, 3, 4, requires_grad=True)
    arguments = x, indices(16), indices(20), sigma, list(rule), 4, [4, 5, 8, 9], rule.name, "auto"
    assert set(torch.library.opcheck(torch.ops.patchpca.shrink, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_match_finite_differences(case):
    x, sigma = (t.double().requires_grad_() for t in case.inputs(torch.float64, "cpu"))
    assert torch.autograd.gradcheck(case.model(), (x, sigma), fast_mode=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_small_tiles_give_the_same_values_and_gradients(monkeypatch, case):
    model = case.model()
    x, sigma = case.inputs(torch.float64, "cpu")
    x = x.repeat(1, 1, 3, 4).requires_grad_()
    sigma = (sigma.repeat(1, 1, 3, 4) if sigma.ndim == 4 else sigma).double().requires_grad_()

    def run():
        out = model(x, sigma)
        return out, *torch.autograd.grad(out.square().sum(), (x, sigma))

    whole = run()
    for module in (fft, unfold):
        monkeypatch.setattr(module, "tile_numbers", lambda x: 300)
    torch.testing.assert_close(run(), whole, atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize("value", [0, 1e-30, 1e30, math.inf])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_stay_finite_at_the_ends_of_sigma(case, value):
    x, sigma = case.inputs(torch.float32, "cpu")
    x, sigma = x.requires_grad_(), sigma.fill_(value).requires_grad_()
    out = case.model()(x, sigma)
    assert all(t.isfinite().all() for t in (out, *torch.autograd.grad(out.sum(), (x, sigma))))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_compiles_to_one_graph_with_gradients(case):
    torch.compiler.reset()
    model = case.model()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    x, sigma = (t.requires_grad_() for t in case.inputs(torch.float32, "cpu"))
    outs = [run(x, sigma) for run in (compiled, model)]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (x, sigma)) for out in outs))
    for number, extra in ((0.1, 0), (0.2, 3), (0.3, 5)):  # the later ones are traced as symbols
        larger = F.pad(x.detach(), (0, extra, 0, 2 * extra))
        torch.testing.assert_close(compiled(larger, number), model(larger, number))


@needs_simd
def test_compiles_with_inductor():
    prior, (x, sigma) = CASES[0].model(), CASES[0].inputs(torch.float32, "cpu")
    torch.testing.assert_close(torch.compile(prior, fullgraph=True)(x, sigma), prior(x, sigma))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_empty_batch_stays_empty(case):
    assert case.model()(torch.zeros(0, *case.shape[1:]), 0.1).shape == (0, *case.shape[1:])


@needs_simd
@pytest.mark.parametrize("case", [CASES[0], CASES[3]], ids=str)
def test_threads_change_no_bit(case):
    model, x, before = case.model(), torch.rand(1, 3, 300, 700), torch.get_num_threads()
    try:
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(model(x, 0.1))
        with ThreadPoolExecutor(3) as pool:
            results += list(pool.map(lambda sigma: model(x, sigma), [0.1, 0.2] * 3))[::2]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@needs_simd
def test_auto_leaves_float64_and_very_large_filters_to_torch():
    x = torch.zeros(1, 3, 64, 64)
    assert dispatch.for_stencil("auto", x, 13) is simd
    assert dispatch.for_stencil("auto", x.double(), 13) is torch_eager
    assert dispatch.for_stencil("auto", torch.zeros(1, 64, 256, 256), 61) is torch_eager


@needs_simd
def test_a_named_backend_runs_or_says_why():
    prior, x = random_prior(1, 3), torch.rand(1, 1, 8, 8)
    prior.backend = "simd"
    with pytest.raises(RuntimeError, match=r"'simd' cannot run.*float32 and x is torch\.float64"):
        prior(x.double(), 0.1)
    prior.backend = "cuda"
    with pytest.raises(RuntimeError, match=r"'cuda' cannot run.*(GPU|nvcc)"):
        prior(x, 0.1)
    assert list(available_backends()) == ["reference", "simd", "cuda", "triton", "torch"]


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(2, 2, 6, 7, dtype=torch.int32), "float32 or float64"),
        (0, torch.zeros(2, 2, 0, 7), "above 0"),
        (1, torch.arange(8), "int32"),
        (1, indices(2), "smaller than"),
        (2, indices(18)[::2], "contiguous"),
        (3, torch.zeros(3, 2, 2, 3, 3), r"taps must be \(2 or 1"),
        (3, torch.zeros(1, 2, 2, 3, 3, dtype=torch.float64), "taps is torch.float64"),
        (4, torch.zeros(1, 1), "bias must be"),
        (5, "fast", "backend must be one of"),
    ],
)
def test_nothing_reaches_the_stencil_unchecked(position, value, message):
    arguments = [
        torch.zeros(2, 2, 6, 7),
        indices(8),
        indices(9),
        torch.zeros(1, 2, 2, 3, 3),
        torch.zeros(1, 2),
        "auto",
    ]
    arguments[position] = value
    with pytest.raises((TypeError, ValueError), match=message):
        torch.ops.patchpca.stencil(*arguments)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, indices(8), "whole patch grid"),
        (3, torch.zeros(1, 2, 2), "sigma must be"),
        (4, [torch.zeros(9)], "takes 3 tensors, not 1"),
        (7, "adaptive", "takes 8 tensors, not 3"),
        (7, "other", "rule must be one of"),
        (4, [torch.zeros(9), torch.zeros(9), torch.zeros(9, 8)], "basis must be"),
        (4, [torch.zeros(10), torch.zeros(9), torch.zeros(9, 9)], "mean must be"),
        (5, 0, "stride"),
        (6, [-1, 0, 5, 5], "holds the crop"),
        (6, [3, 0, 5, 5], "holds the crop"),
    ],
)
def test_nothing_reaches_shrink_unchecked(position, value, message):
    rule = list(fixed_rule(random_prior(1, 3)))
    arguments = [
        torch.zeros(1, 1, 5, 5),
        indices(7),
        indices(7),
        torch.ones(1, 1, 1),
        rule,
        2,
        [1, 1, 5, 5],
        "fixed",
        "auto",
    ]
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        torch.ops.patchpca.shrink(*arguments)


def test_source_indices_outside_the_image_read_as_zero():
    wild = torch.tensor([-(2**31), 2**31 - 1, 4], dtype=torch.int32)
    out = torch.ops.patchpca.stencil(
        torch.ones(1, 1, 4, 4), wild, wild, torch.ones(1, 1, 1, 3, 3), torch.ones(1, 1), "auto"
    )
    assert out.item() == 1


def test_import_leaves_torch_alone_and_a_cpu_call_leaves_cuda_alone():
    program = """
import sys, patchpca
assert "torch" not in sys.modules
import torch
patchpca.PatchPCA.load("gray", 3)(torch.zeros(1, 1, 4, 4), 0.1)
print(torch.cuda.is_initialized(), *(f"patchpca.{m}" in sys.modules for m in ("_cuda", "kernels")))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False"] * 3
    )
