"""The benchmarks run, their peers compute what they claim to, and the manual shows their data."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import patchpca
from benchmarks import gpu_report
from benchmarks.publishing import manual, publish
from benchmarks.speed.checkout import Checkout
from patchpca.bench import images, peers
from patchpca.bench.workloads import Grid

ROOT = Path(__file__).parents[1]


def test_the_peers_of_the_papers_denoiser_give_its_result():
    shape = (2, 20, 24)
    prior = patchpca.PatchPCA.load("rgb", 5, (0, 1))
    x, sigma_map = images.noisy(shape, "cpu"), images.sigma_map(shape, "cpu")
    taps, bias = prior.taps(0.1)
    filters = (peers.conv2d, peers.strided_conv2d, peers.fft)
    for result in (peers.unfold_fold(prior)(x, 0.1), *(f(taps[0], bias[0], x)() for f in filters)):
        torch.testing.assert_close(result, prior(x, 0.1))
    torch.testing.assert_close(peers.unfold_fold_map(prior)(x, sigma_map), prior(x, sigma_map))


def test_the_gpu_grid_starts_with_the_cases_that_have_targets():
    cases = {}
    for entry in Grid("cuda", ["cuda", "triton"]).entries():
        cases.setdefault(entry.case, set()).add(entry.name)
    first = dict(list(cases.items())[:5])
    assert first["denoise, 3840×2160"] >= {"balanced", "balanced, σ estimated", "FFDNet-shaped"}
    assert first["stencil, p=7, 3840×2160"] >= {"cuda", "triton", "conv2d", "torch.fft"}
    assert first["stencil, p=7, 64×64"] >= {"cuda", "triton"}
    assert first["shrink, p=7, 3840×2160, σ map"] >= {"cuda", "triton", "unfold/fold"}


@pytest.mark.skipif(bool(patchpca.available_backends()["simd"]), reason="needs the SIMD module")
def test_a_rehearsal_times_another_checkout_and_saves_only_this_one(tmp_path):
    pytest.importorskip("pytest_benchmark")
    other = tmp_path / "other"
    shutil.copytree(ROOT / "patchpca", other / "patchpca")
    with (other / "patchpca/__init__.py").open("a") as file:
        file.write("\ndef denoise(image, *_, **__):\n    return image\n")

    command = [*gpu_report.command("time", tmp_path, rehearse=True), f"--against={other}"]
    run = subprocess.run(
        [sys.executable, *command],
        cwd=ROOT,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        capture_output=True,
        encoding="utf-8",
    )
    assert run.returncode == 0, run.stdout + run.stderr

    comparison = run.stdout.partition(f"Against {other}")[2].splitlines()
    line = next(line for line in comparison if line.startswith("| balanced "))
    here, there = map(float, line.split("|")[-3:-1])
    assert here > there + 3  # in dB, since the other checkout leaves the noise in
    results = json.loads((tmp_path / "gpu.json").read_text("utf-8"))
    assert [row["psnr"] for row in results["rows"] if row["name"] == "balanced"] == [here]
    assert "σ map" in manual.summary(results)


def test_a_checkout_that_is_not_built_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not built"):
        Checkout(tmp_path, Grid("cpu", ["auto"]), 1)


def test_a_step_that_is_out_of_time_is_stopped_and_fails():
    assert gpu_report.run_python(["-c", "raise SystemExit(3)"], time.monotonic() + 600) == 3
    sleep = ["-c", "import time; time.sleep(600)"]
    assert gpu_report.run_python(sleep, time.monotonic() + 0.2) == gpu_report.OUT_OF_TIME


def test_the_manual_shows_the_saved_results():
    page = (publish.DOCS / "benchmarks.md").read_text("utf-8")
    assert publish.PLACE.search(page)
    assert page == publish.with_tables(page), "run `make docs`"
