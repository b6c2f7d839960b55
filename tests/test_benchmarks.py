"""The benchmarks run, their peers compute what they claim to, and the manual shows their data."""

import json
import os
import re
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
from benchmarks.speed.grid import Grid
from patchpca import cli
from patchpca.bench import images, machine, peers, tables, timing, workloads

ROOT = Path(__file__).parents[1]
SIMD = [] if patchpca.available_backends()["simd"] else ["simd"]
KERNELS = """
from patchpca import PatchPCA

def paper_only(x, sigma, model):
    if not isinstance(model, PatchPCA):
        raise NotImplementedError("the paper's denoiser only")
    return model(x, sigma)

def broken(x, sigma, model):
    return x / 0
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command briefly, and gives its exit status and its JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(cli.bench, "SECONDS_EACH", 0.001)
    monkeypatch.setattr(cli.bench, "DEFAULT_SIZE", {"cpu": "32x24"})
    monkeypatch.setattr(machine, "_best_rate", lambda work: 1e9 * work())
    (tmp_path / "timed_kernels.py").write_text(KERNELS)

    def run(*options):
        path = tmp_path / "rows.json"
        with pytest.raises(SystemExit) as stop:
            cli.main(["bench", "--device=cpu", f"--json={path}", *options])
        return stop.value.code, json.loads(path.read_text("utf-8")) if path.exists() else None

    return run


def test_the_command_times_each_backend_the_peers_and_a_kernel(bench, capsys):
    status, results = bench("--size=32x24", "--kernel=timed_kernels:paper_only")
    printed, rows = capsys.readouterr().out, {}
    assert status == 0
    for row in results["rows"]:
        rows.setdefault(row["case"].partition(",")[0], {})[row["name"]] = row
        assert row["name"] in printed
    assert results["environment"]["cpu"] in printed and "of bandwidth" in printed
    assert rows["steps"].keys() == {"noise estimate", "tone correction"}
    named = {f"balanced, {backend}" for backend in (*SIMD, "torch")}
    assert rows["denoise"].keys() >= {"best", "balanced, uint8 (H, W, 3)", "skimage TV", *named}
    noisy = images.psnr((1, 24, 32), images.noisy((1, 24, 32), "cpu"))
    assert all(row["psnr"] > noisy + 3 for row in rows["denoise"].values() if not row["peer"])
    for operator in ("stencil", "shrink"):
        assert rows[operator].keys() >= {*SIMD, "torch", "your kernel", "unfold/fold"}
        scores = [row["psnr"] for row in rows[operator].values()]
        assert max(scores) - min(scores) < 0.02
    (declined,) = results["not_timed"]
    assert declined["reason"] == "the paper's denoiser only" and declined["reason"] in printed
    assert "σ map" in manual.summary(results)


def test_a_kernel_whose_result_is_not_finite_fails_and_stops_nothing(bench, monkeypatch):
    monkeypatch.setattr(peers, "installed", dict)
    status, results = bench("--size=16", "--backend=torch", "--kernel=timed_kernels:broken")
    assert status == 1
    assert [one["name"] for one in results["not_timed"] if one["failed"]] == ["your kernel"] * 3
    assert results["rows"][-1]["case"].startswith("shrink")


def test_nothing_starts_after_the_time_limit(bench, monkeypatch, capsys):
    monkeypatch.setattr(cli.bench, "TIME_LIMIT", -1)
    _, results = bench()
    assert results["not_timed"] and not results["rows"]
    assert "out of time" in capsys.readouterr().out


@pytest.mark.parametrize(
    "option",
    [
        "--size=0x4",
        "--size=99999x99999",
        "--device=tpu",
        "--backend=cuda",
        "--kernel=timed_kernels",
        "--kernel=timed_kernels:absent",
        "--json=photo.png",
        "--json=absent/rows.json",
    ],
)
def test_a_bad_option_is_refused_before_anything_is_timed(bench, option, capsys):
    assert bench(option) == (1, None)
    printed = capsys.readouterr()
    assert not printed.out and "error:" in printed.err and "internal" not in printed.err


def test_the_profile_counts_each_kernel_for_one_call():
    """On the CPU, torch's operators stand for the kernels."""
    x = torch.rand(64, 64)
    found = timing.kernel_times(lambda: x.sin().cos().sin(), "cpu")
    assert {one["name"]: one["launches"] for one in found} == {"aten::sin": 2, "aten::cos": 1}
    assert found[0]["seconds"] >= found[1]["seconds"] > 0


def test_the_profile_of_a_case_leaves_out_peers_and_sums_the_kernels():
    x = torch.rand(64, 64)
    ours = workloads.Entry("waves", "ours", lambda: lambda: x.sin().cos().sin(), (1, 64, 64))
    rows = [
        {"case": "waves", "name": name, "peer": name == "theirs", "host_seconds": 0.002}
        for name in ("ours", "theirs")
    ]
    table = cli.bench._profile_case([ours], {"device": "cpu", "rows": rows}).splitlines()[3:]
    whole, *parts = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    total = tables.figure(sum(one["seconds"] for one in rows[0]["kernels"]) * 1e3)
    assert whole == ["ours", "2", total, "3"]
    assert {part[0] for part in parts} == {"aten::sin", "aten::cos"}


@pytest.mark.gpu
def test_a_card_reports_its_kernels(bench):
    status, results = bench("--device=cuda", "--size=256")
    assert status == 0
    assert all(row["kernels"] and row["host_seconds"] for row in results["rows"] if not row["peer"])


def test_the_peers_of_the_papers_denoiser_give_its_result():
    shape = (2, 20, 24)
    prior = patchpca.PatchPCA.load("rgb", 5, (0, 1))
    x, sigma_map = images.noisy(shape, "cpu"), images.sigma_map(shape, "cpu")
    taps, bias = prior.taps(0.1)
    filtered = (make(taps[0], bias[0], x)() for make in peers.FILTERS.values())
    for result in (peers.unfold_fold(prior)(x, 0.1), *filtered):
        torch.testing.assert_close(result, prior(x, 0.1))
    torch.testing.assert_close(peers.unfold_fold_map(prior)(x, sigma_map), prior(x, sigma_map))


def test_a_gpu_is_timed_on_the_cases_that_have_targets():
    entries = workloads.Workloads("cuda", ["auto", "cuda", "triton"]).overview((1, 2160, 3840))
    names = {
        case: {one.name for one in found} for case, found in workloads.by_case(entries).items()
    }
    assert names["denoise, 3840×2160"] >= {"balanced", "balanced, σ estimated", "FFDNet-shaped"}
    assert names["stencil, p=7, 3840×2160"] >= {"cuda", "triton", "conv2d", "torch.fft"}
    assert names["shrink, p=7, 3840×2160, σ map"] >= {"cuda", "triton", "unfold/fold"}


def test_the_harder_inputs_the_stacks_and_the_gradients_run():
    grid = Grid("cpu", ["auto"])
    harder = [*grid.batch((3, 16, 16)), *grid.harder_photos((1, 48, 48))]
    others = [*grid.stacks((6, 24, 24)), *grid.gradients((1, 16, 16))]
    others += [*grid.fit((1, 16, 16)), *grid.paper_on_each_width(3, (1, 16, 16))]
    rows = [timing.Contender(one, "cpu", 0).row() for one in (*harder, *others)]
    lines = manual.harder({"rows": rows}).splitlines()[2:]
    assert [line.split("|")[2].strip() for line in lines] == [entry.name for entry in harder]


@pytest.mark.skipif(not SIMD, reason="needs the SIMD module")
def test_a_comparison_runs_these_workloads_on_the_other_checkout(tmp_path):
    pytest.importorskip("pytest_benchmark")
    shutil.copytree(
        ROOT / "patchpca", tmp_path / "patchpca", ignore=shutil.ignore_patterns("bench")
    )
    with (tmp_path / "patchpca/__init__.py").open("a") as file:
        file.write("\ndef denoise(image, *_, **__):\n    return image\n")

    options = ["--device=cpu", "--size=32x32", "--seconds=0.01", f"--against={tmp_path}"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "benchmarks/speed", "--benchmark-quiet", *options],
        cwd=ROOT,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        capture_output=True,
        encoding="utf-8",
    )
    assert run.returncode == 0, run.stdout + run.stderr
    line = next(line for line in run.stdout.splitlines() if line.startswith("| balanced "))
    here, there = map(float, line.split("|")[-3:-1])
    assert here > there + 3  # in dB, since the other checkout leaves the noise in


def test_a_checkout_that_is_not_built_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not built"):
        Checkout(tmp_path)


def test_the_gpu_report_builds_first_and_ends_with_the_sanitizers(tmp_path):
    measure, test = (gpu_report.steps(half, tmp_path) for half in ("measure", "test"))
    assert measure[0] == test[0] == gpu_report.BUILD
    chosen = test[-1][test[-1].index("-k") + 1]
    sources = [Path(word).read_text("utf-8") for word in test[-1] if word.endswith(".py")]
    assert any(re.search(rf"def test_\w*{chosen}", source) for source in sources)


@pytest.mark.skipif(not shutil.which("timeout"), reason="needs coreutils")
def test_a_step_of_the_gpu_report_that_is_out_of_time_is_stopped_and_fails():
    assert gpu_report.passes(["-c", "pass"], time.monotonic() + 600)
    assert not gpu_report.passes(["-c", "raise SystemExit(3)"], time.monotonic() + 600)
    assert not gpu_report.passes(["-c", "import time; time.sleep(600)"], time.monotonic() + 0.3)
    assert not gpu_report.passes(["-c", "pass"], time.monotonic() - 1)


def test_the_manual_shows_the_saved_results():
    page = (publish.DOCS / "benchmarks.md").read_text("utf-8")
    assert publish.PLACE.search(page)
    assert page == publish.with_tables(page), "run `make docs`"
