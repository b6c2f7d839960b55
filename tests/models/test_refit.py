"""`python -m patchpca.refit` fits every shipped file, and replaces none unless it is told to."""

import pytest
import skimage.data
import skimage.io
import torch
from safetensors.torch import load_file

from patchpca import PatchPCA, refit
from patchpca.models.storage import SHIPPED
from patchpca.training import scenes


def test_refit_leaves_the_shipped_and_existing_models_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    skimage.io.imsave(tmp_path / "photos/one.png", skimage.data.astronaut()[:64, :64])
    monkeypatch.setattr(
        refit.Refit, "write", lambda _, name, path: PatchPCA.load(name, 3).save(path)
    )
    monkeypatch.setattr("sys.argv", ["refit", "photos", "gray"])
    shipped = (SHIPPED / "gray.safetensors").read_bytes()
    refit.main()
    assert (SHIPPED / "gray.safetensors").read_bytes() == shipped
    assert PatchPCA.load("weights/gray.safetensors").patch_size == 3
    with pytest.raises(SystemExit):
        refit.main()
    assert "--overwrite" in capsys.readouterr().err


def test_refit_knows_every_shipped_file():
    assert set(refit.NAMES) == {path.stem for path in SHIPPED.glob("*.safetensors")}


@pytest.mark.parametrize("names", [["rgb-fast", "rgb-noise", "rgb-tone"], ["gray-balanced"]])
def test_a_short_refit_gives_files_like_the_shipped_ones(names, tmp_path, monkeypatch):
    monkeypatch.setattr(scenes, "_DRAWN_STOCK", 1)
    photo = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1) / 255
    fitting = refit.Refit([photo], names, "cpu", effort=0.0006)
    for name in names:
        fitting.write(name, tmp_path / name)
        found, shipped = load_file(tmp_path / name), load_file(SHIPPED / f"{name}.safetensors")
        assert {key: value.shape for key, value in found.items()} == {
            key: value.shape for key, value in shipped.items()
        }
        assert all(value.isfinite().all() for value in found.values())
