import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).with_name("stand_ins")))


@pytest.fixture(autouse=True)
def comfyui(tmp_path, monkeypatch):
    """The folder of a ComfyUI that has just been installed."""
    monkeypatch.setattr("folder_paths.models_dir", str(tmp_path / "models"))
    monkeypatch.setattr("folder_paths.output_directory", str(tmp_path / "output"))
    monkeypatch.setattr("folder_paths.folders", {})
    return tmp_path


@pytest.fixture
def cancel_when(monkeypatch):
    """Press Cancel once the bar meets a condition. It gives the list of the bar's positions."""

    def watch(condition):
        shown = []

        def on_progress(done, total):
            shown.append((done, total))
            if condition(done, total):
                monkeypatch.setattr("comfy.model_management.cancelled", True)

        monkeypatch.setattr("comfy.utils.on_progress", on_progress)
        return shown

    return watch
