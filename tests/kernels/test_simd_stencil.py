"""The SIMD stencil on shapes that reach each of its tile sizes and radices."""

import random

import pytest
import torch

from patchpca import ops
from patchpca.ops.backends import simd

if simd.unavailable():
    pytest.skip(simd.unavailable(), allow_module_level=True)


@pytest.fixture(autouse=True, params=simd.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(simd, "instruction_set", request.param)


def operands(n, channels, height, width, side):
    taps = torch.randn(n, channels, channels, side, side) / (side * channels**0.5)
    return torch.randn(n, channels, height, width), taps, torch.randn(n, channels)


@pytest.mark.parametrize("side", [1, 3, 5, 9, 13, 29, 61, 141])
def test_it_agrees_with_plain_torch_in_float64(side):
    draw = random.Random(side)
    for _ in range(8):
        height, width = (round(330 ** draw.random() ** 0.5) for _ in "yx")
        inputs = operands(draw.randint(1, 2), draw.choice([1, 2, 3, 5]), height, width, side)
        border = draw.choice(["reflect", "circular", "zero"])
        expected = ops.stencil(*(part.double() for part in inputs), border, "torch")
        found = ops.stencil(*inputs, border, "simd")
        torch.testing.assert_close(found, expected.float(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("side", [3, 13])
def test_an_image_does_not_depend_on_the_rest_of_its_batch(side):
    x, taps, bias = operands(3, 3, 70, 300, side)
    x[0], taps[0] = torch.nan, torch.nan
    alone = ops.stencil(x[1:2], taps[1:2], bias[1:2], backend="simd")
    assert torch.equal(ops.stencil(x, taps, bias, backend="simd")[1:2], alone)
