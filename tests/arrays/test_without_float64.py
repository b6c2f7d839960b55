"""Apple's GPUs hold no float64 tensor. torch's meta device stands in for one."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from patchpca import PatchPCA, denoise, diffusion
from patchpca.support import precision


class RefusingFloat64(TorchDispatchMode):
    tensors_held = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == torch.device("cpu") and getattr(args[0], "is_meta", False):
            assert kwargs.get("dtype") != torch.float64, "converted on its way off the device"
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            if getattr(tensor, "is_meta", False):
                self.tensors_held += 1
                assert tensor.dtype != torch.float64, func
        return result


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(precision, "_WITHOUT_FLOAT64", ("meta",))
    with RefusingFloat64() as mode:
        yield "meta"
    assert mode.tensors_held


@pytest.mark.parametrize("with_prior", [False, True])
@pytest.mark.parametrize("sigma", [None, 10])
@pytest.mark.parametrize("dtype", ["u1", "i4", "f4", "f8"])
def test_denoise(device, dtype, sigma, with_prior):
    image = np.random.default_rng(0).normal(128, 10, (40, 40, 3)).astype(dtype)
    model = PatchPCA.load("rgb", 3).double() if with_prior else None
    assert denoise(image, sigma, model=model, device=device).dtype == dtype


def test_a_prior_as_a_unet(device):
    scheduler = pytest.importorskip("diffusers").DDIMScheduler()
    unet = diffusion.as_unet(PatchPCA.load("rgb", 3), scheduler).to(device)
    x, timestep = torch.empty(1, 3, 8, 8, device=device), torch.ones((), device=device)
    assert unet(x, timestep).sample.is_meta
