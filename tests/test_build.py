"""What setup.py makes of an nvcc that works, one that is too old, and an error in our source."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"
)

# Fails if its arguments or its sources contain REJECTED, and otherwise saves its arguments.
FAKE_NVCC = """#!/bin/sh
if [ "$1" = --list-gpu-code ]; then echo "$CARDS"; exit; fi
text="$*"
for argument; do
    case "$argument" in *.cu) text="$text $(cat "$argument")" ;; esac
done
case "$text" in *"$REJECTED"*) echo "nvcc fatal: $REJECTED" >&2; exit 1 ;; esac
echo "$*" > "$argument"
"""


@pytest.fixture
def build(tmp_path):
    """Builds our setup.py around two tiny sources, and gives the run and the modules made."""
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    for name, text in {
        "patchpca/__init__.py": "",
        "csrc/cpu/module.cpp": "int x;\n",
        "csrc/cuda/module.cu": "#include <tuple>\nint our_own_code;\n",
        "bin/nvcc": FAKE_NVCC,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/nvcc").chmod(0o755)

    def run(rejected, cards="sm_90 sm_120"):
        path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        settings = {"PATH": path, "REJECTED": rejected, "CARDS": cards}
        done = subprocess.run(
            [sys.executable, "setup.py", "build_ext", "--inplace"],
            cwd=tmp_path,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done, sorted(path.name.split(".")[0] for path in tmp_path.glob("patchpca/*.so"))

    return run


def test_a_working_nvcc_builds_both_modules(build, tmp_path):
    done, modules = build("nothing at all")
    assert (done.returncode, modules) == (0, ["_cpu", "_cuda"]), done.stdout
    assert "building without" not in done.stdout
    assert "sm_120" in next(tmp_path.glob("patchpca/_cuda*.so")).read_text()


def test_an_nvcc_without_sm_120_still_builds_both_modules(build):
    done, modules = build("sm_120", cards="sm_86 sm_90")
    assert (done.returncode, modules) == (0, ["_cpu", "_cuda"]), done.stdout


@pytest.mark.parametrize("rejected", ["compute_90", "<tuple>"], ids=["target", "host compiler"])
def test_an_nvcc_that_is_too_old_is_left_out_with_a_warning(build, rejected):
    done, modules = build(rejected)
    assert (done.returncode, modules) == (0, ["_cpu"]), done.stdout
    assert 'building without the "cuda" backend' in done.stdout
    assert f"nvcc fatal: {rejected}" in done.stdout


def test_an_error_in_our_own_source_fails_the_build(build):
    done, _ = build("our_own_code")
    assert done.returncode != 0 and "nvcc fatal: our_own_code" in done.stdout
