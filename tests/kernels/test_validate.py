"""`patchpca validate`, and proof that its checks can fail."""

import json

import pytest
import torch
from typer.testing import CliRunner

from patchpca import PatchPCA
from patchpca.cli import app
from patchpca.ops.backends import simd
from patchpca.rules import SeparableRule
from patchpca.validation.cases import OPERATORS, cases
from patchpca.validation.measure import measure
from patchpca.validation.report import DTYPES, Subject
from patchpca.validation.steps import STEP_ROWS, step_cases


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
def test_a_users_kernel(tmp_path, name, code, status):
    arguments = [
        "validate",
        "--kernel",
        f"{__name__}:{name}",
        "--device",
        "cpu",
        "--json",
        str(tmp_path / "v.json"),
    ]
    assert CliRunner().invoke(app, arguments).exit_code == code
    report = json.loads((tmp_path / "v.json").read_text(), parse_constant=pytest.fail)
    assert report["environment"]["torch"] == torch.__version__
    assert report["rows"][0]["status"] == status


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
    chosen = Subject("any", right).cases(operator, dtype)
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


def interrupts(x, sigma, model):
    if x.dtype != torch.float32:
        raise KeyboardInterrupt
    return right(x, sigma, model)


def test_a_run_that_is_cut_off_keeps_its_finished_rows(tmp_path):
    options = ["--kernel", f"{__name__}:interrupts", "--device", "cpu"]
    result = CliRunner().invoke(app, ["validate", *options, "--json", str(tmp_path / "v.json")])
    assert result.exit_code != 0
    rows = json.loads((tmp_path / "v.json").read_text())["rows"]
    assert [(row["dtype"], row["status"]) for row in rows] == [("float32", "pass")]


def test_a_row_that_ran_out_of_time_does_not_pass():
    options = ["--backend", "torch", "--operator", "shrink", "--seconds", "0"]
    result = CliRunner().invoke(app, ["validate", *options])
    assert result.exit_code == 1 and "stencil" not in result.output
    assert "not run out of time" in result.output and "0 pass" in result.output


def test_the_table_has_a_row_per_operator_and_dtype():
    result = CliRunner().invoke(app, ["validate", "--backend", "torch"])
    assert result.exit_code == 0
    rows = [line for line in result.output.splitlines() if line.split()[:2] == ["torch", "CPU"]]
    assert len(rows) == len(OPERATORS) * len(DTYPES) and all(row.endswith("pass") for row in rows)
