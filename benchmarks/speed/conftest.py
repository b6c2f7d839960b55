"""The options of `make bench`, and what its cases share."""

from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from benchmarks.speed.checkout import ROOT, Checkout
from benchmarks.speed.grid import cases
from patchpca.bench import machine, tables


def _shape(text: str) -> tuple[int, int, int]:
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
    add("--against", type=Path, help="compare with the patchpca of this built checkout")
    add("--seconds", type=float, default=1.0, help="how long to time each entry")
    add("--save", type=Path, help="write the results here as JSON")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    found = cases(metafunc.config.option)
    metafunc.parametrize("entries", found.values(), ids=found)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = [one for one in items if ("test_against" in one.name) == bool(config.option.against)]


@pytest.fixture(scope="session")
def results(pytestconfig: pytest.Config) -> tables.Results:
    return machine.measured(pytestconfig.option.device)


@pytest.fixture(scope="session")
def checkouts(pytestconfig: pytest.Config) -> Iterator[tuple[Checkout, Checkout]]:
    """Each has a new process, since what a process ran before changes its allocator's speed."""
    with Checkout(ROOT) as here, Checkout(pytestconfig.option.against) as there:
        yield here, there
