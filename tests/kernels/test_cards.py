"""What the GPU backends say of cards that are too old, or on which no kernel loads."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import patchpca
from patchpca.ops.backends import cuda, gpu, triton_launch
from patchpca.rules import FixedRule

RULE = FixedRule(torch.zeros(4), torch.ones(4), torch.eye(4))
CACHED = (
    cuda.unavailable,
    cuda._missing_module,
    cuda._refuses_card,
    gpu.refuses_capability,
    triton_launch.unavailable,
)


def image_on(index):
    return SimpleNamespace(
        is_cuda=True, get_device=lambda: index, shape=(1, 1, 8, 8), dtype=torch.float32
    )


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have cards of the given capabilities, and returns the list of those probed."""

    def pretend(*capabilities, load_error=None, in_use=None):
        probed = []

        def probe(index):
            probed.append(index)
            return load_error

        for name, answer in {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "device_count": lambda: len(capabilities),
            "get_device_capability": capabilities.__getitem__,
            "memory_reserved": lambda index: int(index == in_use),
            "device": nullcontext,
        }.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(cuda, "module", lambda: SimpleNamespace(probe=probe))
        monkeypatch.setattr(triton_launch, "interpreted", lambda: False)
        monkeypatch.setattr(triton_launch, "find_spec", lambda name: True)
        return probed

    for function in CACHED:
        function.cache_clear()
    yield pretend
    for function in CACHED:
        function.cache_clear()


def test_sm_75_runs_only_the_cuda_stencil(machine):
    machine((7, 5))
    backends = patchpca.available_backends()
    assert backends["cuda"] is None and "8.0 or later, and this one has 7.5" in backends["triton"]
    assert cuda.refuses_stencil(image_on(0), 13) is None
    assert "tensor cores" in cuda.refuses_shrink(image_on(0), RULE)


def test_an_older_card_runs_nothing(machine):
    machine((7, 0))
    backends = patchpca.available_backends()
    assert "7.5 or later" in backends["cuda"] and "8.0 or later" in backends["triton"]


def test_a_kernel_that_does_not_load_is_reported(machine):
    machine((12, 0), load_error="no kernel image")
    assert "no kernel image" in cuda.unavailable()
    assert "no kernel image" in cuda.refuses_stencil(image_on(0), 13)
    assert "no kernel image" in cuda.refuses_shrink(image_on(0), RULE)


def test_each_card_answers_for_itself(machine):
    machine((6, 1), (9, 0))
    assert cuda.unavailable() is None
    assert "this one has 6.1" in cuda.refuses_stencil(image_on(0), 13)
    assert cuda.refuses_shrink(image_on(1), RULE) is None


def test_an_idle_card_is_left_alone(machine):
    probed = machine((9, 0), (9, 0), in_use=1)
    assert cuda.unavailable() is None and cuda.refuses_stencil(image_on(1), 13) is None
    assert probed == [1]
