"""`patchpca validate`, and proof that its checks can fail."""

import ctypes
import json
import multiprocessing
import os
import re
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from patchpca import PatchPCA
from patchpca.cli import app
from patchpca.ops.backends import simd
from patchpca.ops.dispatch import STEPS
from patchpca.rules import SeparableRule
from patchpca.validation.cases import OPERATORS, cases
from patchpca.validation.measure import measure
from patchpca.validation.steps import STEP_ROWS, step_cases
from patchpca.validation.subjects import DTYPES, Subject
from patchpca.validation.worker import Worker


@pytest.fixture
def in_this_process(monkeypatch):
    """Another process would take seconds to import torch."""

    def call(self, function, *arguments, seconds=1):
        if seconds <= 0:
            raise TimeoutError
        return function(*arguments)

    monkeypatch.setattr(Worker, "call", call)


@pytest.fixture
def validate(tmp_path, monkeypatch):
    """Runs the command in a folder of its own, and gives its result and the saved rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*options, kernel=None):
        options += ("--kernel", f"{__name__}:{kernel}", "--device", "cpu") if kernel else ()
        result = CliRunner().invoke(app, ["validate", *options, "--json", "rows.json"])
        assert not multiprocessing.active_children()
        saved = json.loads(Path("rows.json").read_text(), parse_constant=pytest.fail)
        assert saved["environment"]["torch"] == torch.__version__
        return result, saved["rows"]

    return run


def right(x, sigma, model):
    if not isinstance(model, PatchPCA) or model.stride > 1 or x.numel() > 2000:
        raise NotImplementedError("small images at stride 1 only")
    return model(x, sigma)


def wrong_corner(x, sigma, model):
    out = right(x, sigma, model).clone()
    out[-1, -1, -1, -1] += 1e-4
    return out


def tf32_input(x, sigma, model):
    return right((x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32), sigma, model)


def not_a_number(x, sigma, model):
    return right(x, sigma, model) * torch.nan


def unrepeatable(x, sigma, model):
    return right(x, sigma, model) + 1e-7 * torch.randn_like(x)


def wrong_gradient(x, sigma, model):
    return right(x + 0.001 * (x - x.detach()), sigma, model)


def overwrites_input(x, sigma, model):
    out = right(x.clone(), sigma, model)
    x.data.add_(1)
    return out


def crashes(x, sigma, model):
    raise IndexError("off the end")


def refuses(x, sigma, model):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("kernel", "what"),
    [
        (wrong_corner, "values"),
        (tf32_input, "values"),
        (not_a_number, "values"),
        (unrepeatable, "repeatability"),
        (wrong_gradient, "gradient in x"),
        (overwrites_input, "input left alone"),
    ],
)
def test_each_check_can_fail(kernel, what):
    assert what in {
        result.what for result in measure(kernel, cases("stencil")[0]) if result.share > 1
    }


@pytest.mark.parametrize(
    ("name", "code", "status"),
    [
        ("right", 0, "pass"),
        ("wrong_corner", 1, "FAIL"),
        ("not_a_number", 1, "FAIL"),
        ("crashes", 1, "FAIL"),
        ("refuses", 1, "not run"),
    ],
)
def test_a_users_kernel(validate, in_this_process, name, code, status):
    result, rows = validate("--operator", "stencil", kernel=name)
    assert (result.exit_code, rows[0]["status"]) == (code, status)


def test_the_manuals_own_kernel_passes_in_every_dtype(validate):
    manual = (Path(__file__).parents[2] / "docs/validation.md").read_text("utf-8")
    Path("my_module.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    result, rows = validate(*re.search(r"patchpca validate (--kernel .*)", manual)[1].split())
    assert result.exit_code == 0, result.output
    passed = {row["dtype"] for row in rows if row["status"] == "pass"}
    assert passed == {"float32", "float64", "float16", "bfloat16"}


@pytest.mark.parametrize("name", ["no_such_module:kernel", "math:no_such_kernel", "math:pi", "?"])
def test_a_kernel_that_cannot_be_loaded_is_named(in_this_process, name):
    error = CliRunner().invoke(app, ["validate", "--kernel", name]).exception
    assert isinstance(error, ValueError) and f"--kernel {name}: " in str(error)


def has_noise_to_remove(case):
    # The adaptive rule passes patch means, and a single pixel is nothing else.
    lone_pixel = case.is_adaptive and case.shape[2:] == (1, 1)
    return case.sigma != 0 and not lone_pixel


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_unchanged_input_fails_every_case_with_noise_to_remove(operator, dtype):
    def share(case):
        results = measure(lambda x, *_: x.detach().clone(), case, dtype, tensor_cores=True)
        return next(result.share for result in results if result.what == "values")

    # Tensor cores have the widest bounds, so this holds for the other bounds too.
    chosen = Subject("any").cases(operator, dtype)
    shares = {str(c): share(c) for c in chosen if has_noise_to_remove(c)}
    assert shares and not {case: value for case, value in shares.items() if value < 2}


def reversed_weights(name):
    def kernel(x, sigma, model):
        for key, weights in model.named_buffers():
            if key.rpartition("_")[0] == name:
                weights.copy_(weights.flip(-1))
        return model(x, sigma)

    return kernel


@pytest.mark.parametrize("name", SeparableRule.fields())
def test_random_weights_show_a_wrong_index_into_any_of_them(name):
    case = next(case for case in cases("shrink separable") if case.shape == (2, 3, 13, 11))
    results = measure(reversed_weights(name), case, tensor_cores=True, repeat=False)
    assert "values" in {result.what for result in results if result.share > 1}


FIRST_STEP_CASES = [
    pytest.param(case, dtype, id=f"{case}, {dtype}")
    for row in STEP_ROWS
    for dtype in (torch.float32, torch.float64, torch.uint8)
    for case in step_cases(row, "simd", dtype)
    if case.example == case.step.check.examples[0]
]


@pytest.mark.parametrize(("case", "dtype"), FIRST_STEP_CASES)
def test_a_step_fails_if_its_kernel_writes_nothing(monkeypatch, case, dtype):
    monkeypatch.setattr(simd, "launch", lambda kernel, args: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    assert max(result.share for result in case.measure("simd", dtype, torch.device("cpu"))) > 100


def ruins_its_process(x, sigma, model):
    """It is right in float16, unless an earlier call has left the process unusable."""
    if x.dtype == torch.float32:
        ctypes.memset(8, 0, 1)
    if x.dtype == torch.float64:
        torch.Tensor.cpu = lambda tensor: crashes(x, sigma, model)
    if x.dtype == torch.bfloat16:  # the user sees that this hangs, and presses Ctrl-C
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)
    return right(x, sigma, model)


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_a_kernel_that_kills_or_poisons_its_process_fails_only_its_own_row(validate):
    result, (killed, poisoned, later) = validate(kernel="ruins_its_process")
    assert killed["status"] == "FAIL" and "died: Segmentation fault" in killed["detail"]
    assert poisoned["status"] == "FAIL" and "IndexError: off the end" in poisoned["detail"]
    assert str(cases("stencil")[0]) in killed["detail"]
    assert later["status"] == "pass" and result.exit_code != 0


def test_the_worker_passes_on_errors_and_outlasts_a_hang_and_an_exit():
    with closing(Worker()) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(ValueError, match="invalid literal"):
            worker.call(int, "one")
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(TimeoutError):
            worker.call(time.sleep, 600, seconds=0.1)
        with pytest.raises(ChildProcessError, match="exit status 3"):
            worker.call(sys.exit, 3)
        assert worker.call(os.getpid) != first


def test_the_table_has_a_row_for_each_dtype_of_what_was_asked_for(validate, in_this_process):
    result, _ = validate("--backend", "torch", "--operator", "stencil", "--operator", "tone")
    rows = [line for line in result.output.splitlines() if line.split()[:2] == ["torch", "CPU"]]
    assert result.exit_code == 0 and [row.split()[-1] for row in rows] == ["pass"] * len(DTYPES)


def test_a_row_that_ran_out_of_time_does_not_pass(validate, in_this_process):
    result, _ = validate("--backend", "torch", "--operator", "shrink", "--seconds", "0")
    assert result.exit_code == 1 and "stencil" not in result.output
    assert "not run out of time" in result.output and "0 pass" in result.output


def some_of_them(x, sigma, model):
    if x.dtype == torch.float64:
        raise NotImplementedError("no \x1b[2Jdoubles")
    return right(x, sigma, model)


def test_skipped_cases_are_counted_and_each_reason_is_said_once(validate, in_this_process):
    result, rows = validate(kernel="some_of_them")
    for row in rows:
        every = Subject("any").cases(row["operator"], getattr(torch, row["dtype"]))
        assert row["cases"] + sum(row["skipped"].values()) == len(every)
    lines = [line.strip() for line in result.output.splitlines()]
    (doubles,) = (line for line in lines if "doubles" in line or "float64" in line)
    assert doubles == f"{2 * len(OPERATORS)} skipped by {__name__}:some_of_them: no \\x1b[2Jdoubles"
    table = [line for line in lines if line.startswith(__name__)]
    assert len(table) == 4 and all(line.endswith("pass") for line in table)
    assert table[0].split()[4:6] == [str(rows[0]["cases"]), str(*rows[0]["skipped"].values())]
    assert lines[-1] == "4 pass, 0 fail, 0 not run"


def test_every_step_with_a_triton_kernel_has_cases_that_the_interpreter_runs():
    subject = Subject("triton", interpreted=True)
    chosen = [case for row in STEP_ROWS for case in subject.cases(row, torch.float32)]
    run = {case.step.name for case in chosen if not subject.is_too_slow(case, torch.float32)}
    steps = {name for name, step in STEPS.items() if "triton" in step.kernels}
    assert run == steps - {"stencil", "shrink"} and {"noise estimate", "tone correction"} <= run
