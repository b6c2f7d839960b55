"""`patchpca validate`, and proof that its checks can fail."""

import json

import pytest
import torch
from typer.testing import CliRunner

from patchpca import PatchPCA
from patchpca.cli import app
from patchpca.validation.cases import cases
from patchpca.validation.measure import measure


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


def test_the_table_has_a_row_per_operator_and_dtype():
    result = CliRunner().invoke(app, ["validate", "--backend", "torch"])
    assert result.exit_code == 0
    rows = [line for line in result.output.splitlines() if line.split()[:2] == ["torch", "CPU"]]
    assert len(rows) == 12 and all(row.endswith("pass") for row in rows)
