"""Files from every release open, and give the pictures that they gave then."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save

from patchpca import AdaptivePatchPCA, PatchPCA, ops
from patchpca.ops import dispatch
from patchpca.rules import DenseRule

FORMATS = Path(__file__).with_name("formats")
SAMPLES = {
    "1-prior": PatchPCA,
    "1-prior-rgb": PatchPCA,
    "1-adaptive": AdaptivePatchPCA,
}


@pytest.mark.parametrize("resaved", [False, True])
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        ("reference", torch.float64, 1e-6),
        ("torch", torch.float64, 1e-12),
        ("auto", torch.float32, 5e-6),
    ],
)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_released_file_gives_the_same_pictures(
    tmp_path, name, backend, dtype, tolerance, resaved
):
    model = SAMPLES[name].load(FORMATS / f"{name}.safetensors", backend=backend)
    if resaved:
        model.save(tmp_path / name)
        model = SAMPLES[name].load(tmp_path / name, backend=backend)
    then = load_file(FORMATS / f"{name}.outputs.safetensors")
    x, sigma_map = then.pop("x").to(dtype), then.pop("sigma_map")
    now = {"white": model(x, 0.1), "mapped": model(x, sigma_map)}
    if "autocovariance" in then:
        now["correlated"] = model(x, 0.1, autocovariance=then.pop("autocovariance"))
    torch.testing.assert_close(now, then, rtol=0, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("backend", ["simd", "cuda", "triton"])
def test_the_dense_rule_is_refused_by_name_and_passed_on_to_torch_by_auto(monkeypatch, backend):
    monkeypatch.setattr(dispatch.BACKENDS[backend], "unavailable", lambda: None)
    model = AdaptivePatchPCA.load(FORMATS / "1-adaptive.safetensors", backend=backend)
    then = load_file(FORMATS / "1-adaptive.outputs.safetensors")
    x = then["x"].float()
    with pytest.raises(RuntimeError, match="no kernel for a DenseRule, which 'torch' runs"):
        model(x, 0.1)

    monkeypatch.setattr(dispatch, "_fastest", dispatch._on_gpu)
    monkeypatch.setitem(dispatch._GPU_BACKENDS, "cpu", (backend,))
    monkeypatch.setattr(dispatch, "_warned", set())
    model.backend = "auto"
    with pytest.warns(UserWarning, match="uses its 'torch' backend"):
        torch.testing.assert_close(model(x, 0.1), then["white"].float(), rtol=0, atol=5e-6)


def test_the_dense_rule_keeps_its_released_name():
    assert ops.AdaptiveRule is DenseRule


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("name", "other"), ("constants", DenseRule.constants | {"own_share": 1 / 32})],
)
def test_a_file_is_refused_if_its_rule_has_changed(tmp_path, monkeypatch, attribute, value):
    released = FORMATS / "1-adaptive.safetensors"
    AdaptivePatchPCA.load(released).save(tmp_path / "new")
    monkeypatch.setattr(DenseRule, attribute, value)
    for path in (released, tmp_path / "new"):
        with pytest.raises(ValueError, match="made for a rule that this version"):
            AdaptivePatchPCA.load(path)


@pytest.mark.parametrize(
    "make",
    [
        lambda other: AdaptivePatchPCA.load("rgb", "fast" if other else "balanced"),
        lambda other: PatchPCA.load("rgb", 3, stride=1 + other),
        lambda other: PatchPCA.load("rgb", 3, (-other, 1)),
    ],
)
def test_a_state_dict_reproduces_the_model_or_is_refused(make):
    source, target, x = make(True), make(False), torch.rand(1, 3, 20, 20)
    state, before = load(save(torch.nn.Sequential(source).state_dict())), target(x, 0.1)
    with pytest.raises(RuntimeError, match="the state is that of a model with"):
        torch.nn.Sequential(target).load_state_dict(state)
    assert torch.equal(target(x, 0.1), before)

    twin = make(True)
    for tensor in twin.buffers():
        tensor.mul_(0.5)
    torch.nn.Sequential(twin).load_state_dict(state)
    assert torch.equal(twin(x, 0.1), source(x, 0.1))


@pytest.mark.parametrize("strict", [True, False])
def test_the_state_of_a_released_model_is_refused_and_changes_nothing(strict):
    old = AdaptivePatchPCA.load(Path(__file__).parent / "formats/1-adaptive.safetensors")
    model, x = AdaptivePatchPCA.load("rgb"), torch.rand(1, 3, 20, 20)
    before = model(x, 0.1)
    with pytest.raises(RuntimeError, match="open the file with load"):
        model.load_state_dict(dict(old.named_buffers()), strict=strict)
    assert torch.equal(model(x, 0.1), before)


def test_tensors_alone_define_a_prior_but_not_an_adaptive_model():
    source, prior, x = (
        PatchPCA.load("gray", 3, (0, 1)),
        PatchPCA.load("gray", 3),
        torch.rand(1, 1, 9, 9),
    )
    prior.load_state_dict(dict(source.named_buffers()))
    assert torch.equal(prior(x, 0.1), source(x, 0.1))
    fast = dict(AdaptivePatchPCA.load("rgb", "fast").named_buffers())
    with pytest.raises(RuntimeError, match="Missing key"):
        AdaptivePatchPCA.load("rgb").load_state_dict(fast)
