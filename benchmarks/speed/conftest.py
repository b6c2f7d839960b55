"""The benchmark suite's options, and what its cases share."""

from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest
import torch

import patchpca
from benchmarks.speed.checkout import Checkout
from patchpca.bench import machine, tables
from patchpca.bench.images import Shape
from patchpca.bench.workloads import Grid
from patchpca.validation.report import environment

RESULTS = pytest.StashKey[tables.Results]()


def _shape(text: str) -> Shape:
    *count, width, height = map(int, text.split("x"))
    return (count[0] if count else 1), height, width


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("patchpca").addoption
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--brief", action="store_true", help="only the rows that the manual shows")
    add("--size", action="append", type=_shape, help="WxH or NxWxH, in place of the standard cases")
    add("--patch", action="append", type=int, help="a patch size up to 15, likewise")
    add("--backend", action="append", help="only these backends")
    add("--kernel", help="also time module:function(x, sigma, model)")
    add("--against", type=Path, help="also time the patchpca of this built checkout")
    add("--seconds", type=float, default=1.0, help="how long to time each entry")
    add("--save", type=Path, help="write the results here as JSON")


def _grid(config: pytest.Config) -> Grid:
    option, reasons = config.option, patchpca.available_backends()
    native = ["simd"] if option.device == "cpu" else ["cuda", "triton"]
    named = [] if option.brief else [*(name for name in native if not reasons[name]), "torch"]
    backends = option.backend or ["auto", *named]
    return Grid(option.device, backends, option.kernel, option.brief, option.size, option.patch)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    entries = _grid(metafunc.config).entries()
    cases = {case: list(group) for case, group in groupby(entries, lambda entry: entry.case)}
    metafunc.parametrize("entries", cases.values(), ids=cases)


@pytest.fixture(scope="session")
def results(pytestconfig: pytest.Config) -> tables.Results:
    device = pytestconfig.option.device
    peak = machine.peak_multiply_adds(device)
    pytestconfig.stash[RESULTS] = {
        "environment": environment(),
        "device": device,
        "peak": peak,
        "tensor_peak": peak if device == "cpu" else machine.peak_multiply_adds(device, True),
        "rows": [],
    }
    return pytestconfig.stash[RESULTS]


@pytest.fixture(scope="session")
def other(pytestconfig: pytest.Config) -> Iterator[Checkout | None]:
    option = pytestconfig.option
    if option.against is None:
        yield None
        return
    with closing(Checkout(option.against, _grid(pytestconfig), option.seconds)) as checkout:
        yield checkout


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if results := terminalreporter.config.stash.get(RESULTS, None):
        terminalreporter.write_line(f"\n{tables.hardware(results)}")
