from typing import NamedTuple

import pytest

from patchpca.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Call the command line in this process, from an empty folder."""
    pytest.importorskip("imagecodecs")
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture
def denoise(run):
    def call(source, target, *options):
        result = run("denoise", source, "-o", target, *options)
        assert (result.code, result.err) == (0, "")
        return result

    return call


@pytest.fixture
def refuse(run, tmp_path):
    """Expect one line of error, and no file made or changed."""

    def snapshot():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def call(source, target, *options):
        before = snapshot()
        result = run("denoise", source, "-o", target, *options)
        assert result.code == 1
        assert result.err.startswith("error: ") and result.err.count("\n") == 1
        assert snapshot() == before
        assert not list(tmp_path.rglob(".patchpca-*"))
        return result.err

    return call


@pytest.fixture
def no_denoising(monkeypatch):
    monkeypatch.setattr("patchpca.stacks.denoise_frames", lambda frames, **options: frames)
