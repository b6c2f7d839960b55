"""`PatchPCA` as a module."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from patchpca import PatchPCA
from patchpca.ops import taps
from patchpca.ops.taps import gain_span
from patchpca.rules.fixed import wiener_gain
from patchpca.validation.cases import random_prior


def as_reference(prior):
    twin = copy.deepcopy(prior)
    twin.backend = "reference"
    return twin


@pytest.fixture
def prior():
    return random_prior(3, 3)


@pytest.fixture
def x():
    return torch.rand(2, 3, 23, 25)


@pytest.mark.parametrize("p", [*range(1, 18), 24, 31])
def test_every_patch_size(p):
    prior, x = random_prior(1, p), torch.rand(1, 1, 5, 7)
    torch.testing.assert_close(prior(x, 0.2), as_reference(prior)(x.double(), 0.2).float())


def test_many_channels_need_no_table():
    prior, x = random_prior(40, 3), torch.rand(2, 40, 9, 8)
    sigma = torch.tensor([0.1, 0.4])
    torch.testing.assert_close(prior(x, sigma), as_reference(prior)(x.double(), sigma).float())


def test_the_ends_of_sigma(prior, x):
    assert prior.eigenvalues[-1] == 0
    torch.testing.assert_close(prior(x, 0), x)
    torch.testing.assert_close(
        prior(x, math.inf), prior.mean.view(1, 3, 9, 1).mean(2, True).expand_as(x)
    )


def test_every_form_of_sigma_means_the_same(prior, x):
    forms = [
        np.float32(0.25),
        *(torch.full(s, 0.25) for s in [(), (1,), (2,), (2, 1, 1, 1), (2, 1, 23, 25)]),
    ]
    for sigma in [*forms, torch.tensor(0.25, dtype=torch.float64)]:
        torch.testing.assert_close(prior(x, sigma), prior(x, 0.25))


@pytest.mark.parametrize(
    "settings", [{}, {"stride": 2}, {"border": "valid"}, {"border": "circular"}]
)
@pytest.mark.parametrize(
    "components", [0, 1, 5, 27, slice(2, 9), slice(-3, None), slice(1, None, 2)]
)
def test_project(prior, x, settings, components):
    vars(prior).update(settings)
    kept = prior.eigenvectors[:, components if isinstance(components, slice) else slice(components)]
    # With enormous eigenvalues for the kept components, and none for the rest, D is the projection.
    eigenvalues = (torch.arange(27) < kept.shape[1]) * 1e12
    basis = torch.cat([kept, torch.zeros(27, 27 - kept.shape[1])], 1)
    twin = PatchPCA(prior.mean, eigenvalues, basis, 3, backend="reference", **settings)
    torch.testing.assert_close(prior.project(x, components), twin(x, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"stride": 2, "backend": "torch"}, {"border": "valid"}])
def test_half_precision_and_autocast_leave_the_state_alone(prior, x, dtype, settings):
    vars(prior).update(settings)
    expected, rounded = prior(x, 0.002), prior(x.to(dtype), 0.002)
    cast = torch.nn.Sequential(copy.deepcopy(prior)).to(dtype)[0]
    assert torch.equal(cast.eigenvectors, prior.eigenvectors)
    assert rounded.dtype == dtype and torch.equal(cast(x.to(dtype), 0.002), rounded)
    with torch.autocast("cpu", dtype):
        assert torch.equal(cast(x, 0.002), expected)


def test_changed_state_is_never_served_from_an_old_stencil(prior, x):
    other = random_prior(3, 3, seed=1)
    prior(x, 0.1)
    prior.load_state_dict(other.state_dict())
    assert torch.equal(prior(x, 0.1), other(x, 0.1))
    prior.eigenvalues.mul_(4)
    torch.testing.assert_close(prior(x, 0.1), other(x, 0.05))
    prior.mean = prior.mean + 1
    torch.testing.assert_close(prior(x + 1, 0.1), other(x, 0.05) + 1)


def test_swapped_and_trained_state(prior, x):
    for factor in (4, 16, 64, 256):
        swapped = torch.func.functional_call(
            prior, {"eigenvalues": prior.eigenvalues * factor}, (x, 0.5)
        )
        torch.testing.assert_close(swapped, as_reference(prior)(x, 0.5 / factor**0.5))
    prior.mean = torch.nn.Parameter(prior.mean)
    twin = as_reference(prior)
    for model in (prior, prior, twin, twin):
        model(x, 0.5).mean().backward()
    torch.testing.assert_close(prior.mean.grad, twin.mean.grad)


def test_forward_derivatives_are_right_or_refused(prior, x):
    direction = torch.randn_like(x)
    _, tangent = torch.func.jvp(lambda image: prior(image, 0.2), (x,), (direction,))
    torch.testing.assert_close(tangent, prior(x + direction, 0.2) - prior(x, 0.2))
    prior.backend = "torch"
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda image: prior(image, 0.2), (x,), (direction,))


def test_a_call_under_inference_mode_does_not_spoil_later_gradients():
    with torch.inference_mode():
        prior = random_prior(1, 2).float()
        expected = prior(torch.ones(1, 1, 43, 47), 0.1)
        assert torch.equal(copy.deepcopy(prior)(torch.ones(1, 1, 43, 47), 0.1), expected)
    x = torch.ones(1, 1, 43, 47, requires_grad=True)
    out = prior(x, 0.1)
    out.sum().backward()
    assert torch.equal(out, expected) and x.grad.abs().sum() > 0


@pytest.mark.parametrize("trace", [make_fx, lambda f: lambda *args: torch.jit.trace(f, args)])
@pytest.mark.filterwarnings("ignore")
def test_a_traced_call_follows_its_inputs(prior, x, trace):
    traced = trace(lambda x, sigma: prior(x, sigma))(torch.zeros_like(x), torch.tensor(0.1))
    torch.testing.assert_close(traced(x, torch.tensor(0.3)), prior(x, 0.3))


def test_pickles(prior, x):
    assert torch.equal(prior(x, 0.1), pickle.loads(pickle.dumps(prior))(x, 0.1))


def test_negative_eigenvalues_count_as_zero():
    prior = PatchPCA(torch.zeros(2), torch.tensor([1, -0.01]), torch.eye(2), 1)
    torch.testing.assert_close(
        prior(torch.ones(1, 2, 1, 1), 0.1).flatten(), torch.tensor([1 / 1.01, 0])
    )


@pytest.mark.parametrize(
    ("image", "sigma", "message"),
    [
        (torch.zeros(1, 4, 8, 8), 0.1, "3 channels and x has 4"),
        (torch.zeros(3, 8, 8), 0.1, r"\(N, C, H, W\)"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), 0.1, "floating-point tensor, not torch.uint8"),
        (np.zeros((1, 3, 8, 8)), 0.1, "not ndarray"),
        (torch.zeros(1, 3, 8, 8, device="meta"), 0.1, "model is on cpu"),
        (torch.zeros(1, 3, 8, 8), -0.1, "zero or more"),
        (torch.zeros(1, 3, 8, 8), math.nan, "zero or more"),
        (torch.zeros(1, 3, 8, 8), None, "real number or tensor"),
        (torch.zeros(1, 3, 8, 8), torch.ones(3), "sigma must be a number"),
        (torch.zeros(1, 3, 8, 8), torch.ones(1, 3, 8, 8), "sigma must be a number"),
        (torch.zeros(1, 3, 2, 8), 0.1, "2×8 image is smaller than the 3×3 patch"),
    ],
)
def test_bad_calls(prior, image, sigma, message):
    prior.border = "valid"
    with pytest.raises((TypeError, ValueError), match=message):
        prior(image, sigma)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"patch_size": 32}, "from 1 to 31"),
        ({"patch_size": 3}, "multiple of 3²"),
        ({"stride": 3}, "stride must be"),
        ({"border": "same"}, "border must be"),
        ({"backend": "gpu"}, "backend must be"),
        ({"eigenvalues": torch.arange(4.0)}, "descending"),
        ({"mean": torch.full((4,), math.nan)}, "finite"),
        ({"value_range": (1, 0)}, "low < high"),
    ],
)
def test_bad_construction(changes, message):
    good = {
        "mean": torch.zeros(4),
        "eigenvalues": torch.ones(4),
        "eigenvectors": torch.eye(4),
        "patch_size": 2,
    }
    with pytest.raises(ValueError, match=message):
        PatchPCA(**good | changes)


@pytest.mark.parametrize("decades", [0, 3, 8, 30])
@pytest.mark.parametrize("zeros", [0, 20])
def test_a_few_directions_span_the_gains_of_every_sigma(decades, zeros):
    eigenvalues = 10 ** (2 - decades * torch.rand(300, dtype=torch.float64))
    eigenvalues[:zeros] = 0
    sigma = torch.logspace(-22, 12, 1000, dtype=torch.float64)[:, None]
    sigma[0], sigma[-1] = 0, math.inf
    gains, span = wiener_gain(eigenvalues, sigma), gain_span(eigenvalues)
    assert span.shape[1] < 12 + 6 * decades
    assert ((gains @ span @ span.T - gains).abs() <= 1e-8 * gains.amax(1, True)).all()


@pytest.mark.parametrize("sigma", [0, 1e-20, 1e-5, 0.125, 80, 1e30, 1e200, math.inf])
def test_a_number_and_a_batch_of_sigmas_give_the_same_filter(sigma):
    prior, x = PatchPCA.load("rgb", 7), torch.rand(2, 3, 9, 9)
    expected = prior(x, torch.tensor([sigma, sigma], dtype=torch.float64))
    for form in (sigma, -torch.tensor(sigma, dtype=torch.float64)):
        torch.testing.assert_close(prior(x, form), expected, rtol=0, atol=2e-7)


def test_float32_taps_are_the_rounded_float64_taps():
    prior, sigma = PatchPCA.load("rgb", 7), torch.logspace(-5, 3, 50)
    torch.testing.assert_close(
        prior.taps(sigma), prior.double().taps(sigma), rtol=2**-23, atol=1e-10, check_dtype=False
    )


@pytest.mark.parametrize(("channels", "patch_size"), [(1, 2), (2, 3), (3, 5)])
def test_the_valid_rim_follows_sigma_from_call_to_call(channels, patch_size):
    prior, x = random_prior(channels, patch_size), torch.rand(2, channels, 21, 30)
    prior.border = "valid"
    for sigma in (0.1, 0.1, 0.7, torch.tensor([0.7, 0.2])):
        torch.testing.assert_close(prior(x, sigma), as_reference(prior)(x, sigma))


def test_a_prior_too_large_for_a_whole_table_gives_the_same_filter(monkeypatch):
    small = random_prior(3, 4)
    monkeypatch.setattr(taps, "_TABLE_LIMIT", 0)
    large = PatchPCA(small.mean, small.eigenvalues, small.eigenvectors, 4)
    with torch.inference_mode():
        torch.testing.assert_close(large.taps(0.3), small.taps(0.3))
    x, sigma = torch.rand(2, 3, 9, 9), torch.tensor([0.05, 2], requires_grad=True)
    found, expected = (torch.autograd.grad(one(x, sigma).sum(), sigma) for one in (large, small))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(large(x, 0.2), small(x, 0.2))
    torch.testing.assert_close(large.project(x, 5), small.project(x, 5))
