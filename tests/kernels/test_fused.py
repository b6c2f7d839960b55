"""The fused pass against the separate steps, and what the separable rule promises."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from patchpca import AdaptivePatchPCA, available_backends, ops
from patchpca.noise.bands import BANDS, NoiseShape
from patchpca.ops import fused
from patchpca.ops.backends import UNFUSED, Coarse, Fusion
from patchpca.rules import SeparableRule
from patchpca.validation.models import separable_model

BACKENDS = ["torch", *["simd"] * (available_backends()["simd"] is None)]
SIGMA = torch.full((1, 1, 1, 1), 0.2)


def random_rule(channels):
    return SeparableRule.random(channels, 8, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [(1, 1), (1, 270), (270, 1), (2, 50), (37, 3), (22, 401)], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_curve_and_a_shape_for_each_image_act_as_in_the_reference(backend, size):
    model = separable_model(3, 0, "random")
    pixels = torch.randint(0, 256, (2, *size, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    shape = NoiseShape(0.5 + torch.rand(2, 3, BANDS), 0.5 + torch.rand(2, 3))
    curve = torch.tensor([[100.0, 120, 150], [0.2, 1, 4]])
    model.backend = backend
    read = fused.read_in(pixels, curve=curve, backend=backend)
    found = model.on_read(read, 30.0, shape)
    model.backend = "reference"
    plain = fused.read_in(pixels, curve=curve, backend="torch")._replace(planar=pixels.double())
    expected = model.on_read(plain, 30.0, shape)
    assert torch.equal(read.planar, pixels.float())
    torch.testing.assert_close(found, expected.float(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("size", [(150, 401), (9001, 1), (900, 5)], ids=str)
def test_the_thread_count_changes_no_bit(size):
    model, x = separable_model(3, 0, "random"), torch.rand(1, 3, *size)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(model(x, 0.2))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("backend", BACKENDS)
def test_flat_areas_stay_exactly_flat(backend):
    model, x = separable_model(3, 0, "random"), torch.rand(1, 3, 20, 200)
    model.backend = backend
    x[..., 40:] = torch.tensor([1234.567, -0.1, 3e-5])[:, None, None]
    flat = (..., slice(40 + model.halo, None))
    assert torch.equal(model(x, 0.2)[flat], x[flat])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_spoils_only_the_patches_that_hold_it(backend):
    x = torch.rand(2, 1, 40, 90)
    x[0, 0, 21, 10] = torch.nan
    spoilt = ops.shrink(x, SIGMA, random_rule(1), 4, backend=backend).isnan()
    assert spoilt[0, 0, 16:28, 4:16].all() and spoilt.sum() == 12 * 12


def test_a_traced_graph_holds_the_whole_model():
    model, (x, other) = AdaptivePatchPCA.load("gray", "fast"), torch.rand(2, 1, 1, 12, 12)
    graph = make_fx(lambda image: model(image, 0.2))(x)
    torch.testing.assert_close(graph(other), model(other, 0.2))


@pytest.mark.parametrize("chroma", [1, 2])
def test_passes_that_are_adapted_together_on_the_host_are_the_same(chroma):
    first, *others = AdaptivePatchPCA.load("rgb").passes()
    model = AdaptivePatchPCA([first._replace(context=None), *others])
    shape = NoiseShape(0.5 + torch.rand(2, 3, BANDS), 0.5 + torch.rand(2, 3), chroma)
    adapted = model.passes_for(shape, torch.float32)
    for found, expected in zip(adapted, model.passes_for(shape, torch.float64), strict=True):
        for one, other in zip(found.rule, expected.rule, strict=True):
            torch.testing.assert_close(one, other.float().expand_as(one))
        assert found.feedback == expected.feedback


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.rand(1, 1, 9, 8).mT}, "x must be contiguous"),
        ({"rule": replace(random_rule(1), pool=torch.rand(3, 3))}, "pool must be"),
        ({"offset": (4, 0)}, "offset must be"),
        ({"fusion": Fusion(Coarse(torch.rand(1, 1, 1, 2), 4))}, "coarse change must be"),
        ({"fusion": Fusion(feedback=(torch.rand(1, 1, 8, 8), torch.ones(())))}, "noisy image"),
    ],
)
def test_operands_that_a_kernel_would_overrun_are_refused(changes, message):
    operands = {"x": torch.rand(1, 1, 8, 9), "rule": random_rule(1), "offset": (0, 0)}
    with pytest.raises(ValueError, match=message):
        fused.shrink(sigma=SIGMA[0], **operands | {"fusion": UNFUSED} | changes)
