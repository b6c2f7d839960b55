"""The benchmark suite's options, and the table that it ends with."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest
import torch

import patchpca
from benchmarks import machine, tables
from benchmarks.workloads import Grid, Shape
from patchpca.validation.report import environment

ROWS = pytest.StashKey[list[dict[str, Any]]]()


def _shape(text: str) -> Shape:
    *count, width, height = map(int, text.split("x"))
    return (count[0] if count else 1), height, width


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("patchpca").addoption
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--size", action="append", type=_shape, help="WxH or NxWxH, in place of the standard cases")
    add("--patch", action="append", type=int, help="a patch size up to 15, likewise")
    add("--backend", action="append", help="only these backends")
    add("--kernel", help="also time module:function(x, sigma, model)")
    add("--seconds", type=float, default=1.0, help="how long to time each entry")
    add("--save", type=Path, help="write the results here as JSON")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    reasons = patchpca.available_backends()
    usable = ["simd"] if option.device == "cpu" else ["cuda", "triton"]
    backends = option.backend or ["auto", *(name for name in usable if not reasons[name]), "torch"]
    grid = Grid(option.device, backends, option.kernel)
    if option.size or option.patch:
        entries = list(grid.custom(option.size or [(1, 1024, 1024)], option.patch or [7]))
    else:
        entries = list(grid.standard())
    cases = {case: list(group) for case, group in groupby(entries, lambda entry: entry.case)}
    metafunc.parametrize("entries", cases.values(), ids=cases)


@pytest.fixture
def rows(request: pytest.FixtureRequest) -> list[dict[str, Any]]:
    return request.config.stash.setdefault(ROWS, [])


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not config.stash.get(ROWS, None):
        return
    device = config.option.device
    peak = machine.peak_multiply_adds(device)
    results = {
        "environment": environment(),
        "device": device,
        "peak": peak,
        "tensor_peak": peak if device == "cpu" else machine.peak_multiply_adds(device, True),
        "rows": config.stash[ROWS],
    }
    terminalreporter.write_line("\n" + tables.render(results))
    if config.option.save:
        config.option.save.parent.mkdir(parents=True, exist_ok=True)
        config.option.save.write_text(
            json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8"
        )
