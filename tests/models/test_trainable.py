"""`AdaptivePatchPCA.trainable`: where it starts, what it keeps, and that it learns."""

import copy
from pathlib import Path

import pytest
import skimage.data
import torch

from patchpca import AdaptivePatchPCA, PatchPCA, denoise
from patchpca.noise.bands import BANDS, NoiseShape
from patchpca.validation.models import separable_model


def shaken(model, size):
    trainable = model.trainable()
    for parameter in trainable.parameters():
        parameter.data.normal_(0, size)
    return trainable


@pytest.mark.parametrize("weights", ["shipped", "random"])
def test_it_starts_from_the_models_own_weights(weights):
    model = separable_model(3, 0, weights)
    fitted = model.trainable().fitted()
    assert type(fitted) is AdaptivePatchPCA and not list(fitted.parameters())
    torch.testing.assert_close(fitted.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("size", [0.01, 3])
def test_any_parameters_keep_the_constraints_and_the_ties(size):
    model = separable_model(3, 0, "random")
    fitted = shaken(model, size).fitted()
    for (_, before, *_), (_, after, *_) in zip(model.passes(), fitted.passes(), strict=True):
        assert after.pool.min() >= 0 and after.profile.min() > 0
        torch.testing.assert_close(after.pool.sum(0), before.pool.sum(0))
        for basis in after.analysis, after.synthesis:
            assert basis[2::2].sum(1).abs().max() < 1e-6
        assert len(after.groups().unique()) == len(before.groups().unique()) < len(after.pool)
    assert fitted(torch.rand(1, 3, 20, 20), 0.1).isfinite().all()


def test_every_call_and_file_shows_the_parameters_as_they_are_now(tmp_path):
    model, x = AdaptivePatchPCA.load("rgb"), torch.rand(2, 3, 24, 28)
    shape = NoiseShape(torch.rand(2, 3, BANDS), torch.rand(2, 3) + 0.5)
    trainable, before = model.trainable(), model(x, 0.1, noise_shape=shape)
    trainable(x, 0.1, noise_shape=shape).square().sum().backward()
    assert all(parameter.grad.any() for parameter in trainable.parameters())
    torch.optim.Adam(trainable.parameters(), 0.03).step()
    copy.deepcopy(trainable).save(tmp_path / "model")
    saved, restored = AdaptivePatchPCA.load(tmp_path / "model"), model.trainable()
    restored.load_state_dict(trainable.state_dict())
    expected = saved(x, 0.1, noise_shape=shape)
    assert (expected - before).std() > 1e-3
    assert torch.equal(model(x, 0.1, noise_shape=shape), before)
    with torch.no_grad():
        for one in trainable, restored:
            torch.testing.assert_close(one(x, 0.1, noise_shape=shape), expected)
            torch.testing.assert_close(denoise(x, 0.1, model=one), denoise(x, 0.1, model=saved))


def test_a_plain_optimiser_fits_it_to_noise_that_it_was_not_made_for():
    photo = torch.from_numpy(skimage.data.camera()) / 255
    crops = photo.unfold(0, 32, 64).unfold(1, 32, 64).reshape(2, -1, 1, 32, 32)
    noisy = crops + 0.1 * torch.randn(*crops.shape[:4], 1) + 0.03 * torch.randn(crops.shape)
    model = AdaptivePatchPCA.load("gray", "fast")
    trainable = model.trainable()
    optimizer = torch.optim.Adam(trainable.parameters(), 0.01)
    for _ in range(25):
        optimizer.zero_grad()
        (trainable(noisy[0], 0.1) - crops[0]).square().mean().backward()
        optimizer.step()
    before, after = ((m(noisy[1], 0.1) - crops[1]).std() for m in (model, trainable.fitted()))
    assert after < 0.75 * before


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_replace_no_file(tmp_path, value):
    path, trainable = tmp_path / "model", AdaptivePatchPCA.load("gray", "fast").trainable()
    prior = PatchPCA.load("gray", 3)
    path.write_text("the last good one")
    trainable.changes[1]["hidden"].data[0, 0, 0] = prior.mean[0] = value
    for model, name in (trainable, "hidden_1"), (trainable.fitted(), "hidden_1"), (prior, "mean"):
        with pytest.raises(ValueError, match=f"{name} is not finite"):
            model.save(path)
    assert path.read_text() == "the last good one"


def test_the_rule_of_format_1_is_refused():
    with pytest.raises(TypeError, match="format 1"):
        AdaptivePatchPCA.load(Path(__file__).parent / "formats/1-adaptive.safetensors").trainable()
