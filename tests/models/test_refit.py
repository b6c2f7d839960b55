"""`python -m patchpca.refit` replaces no model unless it is told to."""

import pytest
import skimage.data
import skimage.io

from patchpca import PatchPCA, refit
from patchpca.models.storage import SHIPPED


def test_refit_leaves_the_shipped_and_existing_models_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    skimage.io.imsave(tmp_path / "photos/one.png", skimage.data.astronaut()[:64, :64])
    monkeypatch.setattr(refit, "fit_shipped", lambda *_: PatchPCA.load("gray", 3))
    monkeypatch.setattr("sys.argv", ["refit", "photos", "gray"])
    shipped = (SHIPPED / "gray.safetensors").read_bytes()
    refit.main()
    assert (SHIPPED / "gray.safetensors").read_bytes() == shipped
    assert PatchPCA.load("weights/gray.safetensors").patch_size == 3
    with pytest.raises(SystemExit):
        refit.main()
    assert "--overwrite" in capsys.readouterr().err
