"""Model files, and the shipped priors."""

import random
from pathlib import Path

import pytest
import skimage.data
import torch
from safetensors.torch import save_file

from patchpca import AdaptivePatchPCA, PatchPCA
from patchpca.models import storage

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def saved(tmp_path):
    options = {"stride": 2, "border": "circular", "value_range": (0, 255), "metadata": {"by": "é"}}
    prior = PatchPCA.fit(torch.rand(2, 9, 9, dtype=torch.float64), 3, **options)
    prior.save(tmp_path / "prior.safetensors")
    return prior, tmp_path / "prior.safetensors"


def test_a_prior_comes_back_whole(saved):
    prior, path = saved
    loaded = PatchPCA.load(path)
    torch.testing.assert_close(loaded.state_dict(), prior.state_dict(), rtol=0, atol=0)
    assert (repr(loaded), loaded.metadata) == (repr(prior), prior.metadata)


def test_an_adaptive_model_comes_back_whole(tmp_path):
    model, x = AdaptivePatchPCA.load("gray", "best"), torch.rand(1, 1, 20, 20)
    model.save(tmp_path / "model")
    assert torch.equal(AdaptivePatchPCA.load(tmp_path / "model")(x, 0.1), model(x, 0.1))


def test_a_format_1_file_opens():
    prior = PatchPCA.load(FORMATS / "1-prior.safetensors")
    assert (prior.patch_size, prior.stride, prior.border, prior.value_range) == (
        2,
        2,
        "circular",
        (0, 1),
    )
    assert prior.eigenvalues.tolist() == [4, 3, 2, 1] and prior.metadata == {"note": "format 1"}
    out = prior(torch.ones(1, 1, 2, 2), 1).flatten()
    torch.testing.assert_close(out, torch.tensor([4 / 5, 3 / 4, 2 / 3, 1 / 2]))


def test_damage_is_noticed(saved):
    _, path = saved
    data, draw = path.read_bytes(), random.Random(0)
    damaged = [data[:cut] for cut in (0, 5, 100, len(data) - 1)] + [
        data.replace(b"circular", b"reflect ")
    ]
    for at in draw.sample(range(len(data) - 2000, len(data)), 10):
        damaged.append(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            PatchPCA.load(path)


def test_other_files_are_named_for_what_they_are(saved, monkeypatch):
    prior, path = saved
    with pytest.raises(ValueError, match=r"for PatchPCA\.load"):
        AdaptivePatchPCA.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        prior.save(path)
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        PatchPCA.load(path)
    save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(ValueError, match="not a patchpca model"):
        PatchPCA.load(path)
    with pytest.raises(FileNotFoundError, match="'grey'"):
        PatchPCA.load("grey")


def test_a_smaller_prior_is_a_block_of_the_covariance():
    full, small = PatchPCA.load("gray"), PatchPCA.load("gray", 5)
    assert (full.patch_size, full.value_range) == (15, (-1, 1))
    block = full.covariance.view(15, 15, 15, 15)[5:10, 5:10, 5:10, 5:10].reshape(25, 25)
    torch.testing.assert_close(small.covariance, block, atol=1e-6, rtol=0)
    with pytest.raises(ValueError, match="from 1 to 15"):
        PatchPCA.load("gray", 16)


def test_the_shipped_prior_denoises_alike_in_any_range():
    clean = torch.from_numpy(skimage.data.astronaut()[:128, 150:278]).permute(2, 0, 1)[None].float()
    noisy = clean + 25 * torch.randn_like(clean)
    out = PatchPCA.load("rgb", 7, (0, 255))(noisy, 25)
    assert (out - clean).square().mean() < 25**2 / 4
    scaled = PatchPCA.load("rgb", 7)(noisy / 127.5 - 1, 25 / 127.5)
    torch.testing.assert_close(scaled, out / 127.5 - 1)
