"""What holds for every rule, and what a new one gets without any kernel."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from patchpca import ops, reference
from patchpca.ops.backends.torch_eager import fused
from patchpca.rules import RULES, Rule, SeparableRule

FUSED = {name.lower(): value for name, value in vars(fused).items() if name.isupper()}
FUSED = {name: value for name, value in FUSED.items() if isinstance(value, int | float)}


@pytest.mark.parametrize("constants", [FUSED, SeparableRule.constants])
def test_the_native_kernels_have_the_same_constants(constants):
    header = (Path(__file__).parents[2] / "csrc/args.h").read_text("utf-8")
    for name, value in constants.items():
        camel = name.title().replace("_", "")
        (stated,) = re.findall(rf"\bk{camel} = ([-+.\de]+)f?(?: / (\d+))? ?[,;}}]", header)
        assert float(stated[0]) / int(stated[1] or 1) == pytest.approx(value, rel=1e-9, abs=0)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("kind", RULES.values())
def test_random_weights_match_the_reference(kind, backend):
    rule = kind.random(3, 8, torch.Generator().manual_seed(0))
    x, sigma = torch.rand(2, 3, 13, 17), torch.rand(2, 1, 13, 17)
    stride, exact = kind.only_stride or 3, kind(*(tensor.double() for tensor in rule))
    expected = reference.denoise(x.double(), sigma.double(), exact, stride)
    assert (expected - x).std() > 0.05
    found = ops.shrink(x, sigma, rule, stride, backend=backend)
    torch.testing.assert_close(found, expected.float())


@dataclass(frozen=True, eq=False)
class Dimming(Rule):
    gain: torch.Tensor
    name = "dimming"

    def patch_size(self, channels):
        return 3

    def shapes(self, channels):
        return [()]

    def denoise(self, extended, sigma, grid):
        patches = grid.unfold(extended).flatten(2)
        return grid.average(patches * self.gain, torch.ones_like(patches[..., :1]))

    @classmethod
    def random(cls, channels, patch_size, generator):
        return cls(torch.rand((), generator=generator))


def test_a_rule_with_no_kernel_runs_in_torch_with_gradients(monkeypatch):
    monkeypatch.setitem(RULES, Dimming.name, Dimming)
    x, sigma = torch.rand(1, 2, 7, 9), torch.ones(1, 1, 1, 1)
    rule = Dimming(torch.tensor(0.5, requires_grad=True))
    out = ops.shrink(x, sigma, rule, 2)
    torch.testing.assert_close(out, x / 2)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), rule.gain)[0], x.sum())
    with pytest.raises(RuntimeError, match=r"no kernel for a Dimming|without a C\+\+"):
        ops.shrink(x, sigma, rule, 2, backend="simd")
