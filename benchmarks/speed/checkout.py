"""Times entries with the patchpca of another checkout, in a process of its own.

That process imports this module before it knows the checkout, so nothing here may import patchpca
at the top.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).parents[2]
_contenders: dict[str, Any] = {}  # those of the current case, in the other process


def _import_from(root: Path) -> None:
    sys.path.insert(0, str(root))
    import patchpca

    sys.path.pop(0)
    if Path(patchpca.__file__).parents[1] != root:
        raise ImportError(f"patchpca was imported from {patchpca.__file__}, not from {root}")
    # Both sides must time the same calls, so the workloads are always this checkout's.
    sys.modules["patchpca.bench"] = bench = ModuleType("patchpca.bench")
    bench.__path__ = [str(ROOT / "patchpca" / "bench")]


def _prepare(grid: Any, case: str, name: str, seconds: float) -> None:
    from patchpca.bench.timing import Contender

    entry = next(one for one in grid.entries() if (one.case, one.name) == (case, name))
    _contenders[name] = Contender(entry, grid.device, seconds)


def _take_turn(name: str) -> None:
    _contenders[name].take_turn()


def _finish(name: str) -> dict[str, Any]:
    return _contenders.pop(name).measured()


class Checkout:
    """Every method waits for the other process, so the two never run at once."""

    def __init__(self, root: Path, grid: Any, seconds: float) -> None:
        # Without its own native module, it would run in plain torch and flatter this checkout.
        if not any(root.glob("patchpca/_cpu.*")):
            raise ValueError(
                f"{root} is not built: run `python setup.py build_ext --inplace` there"
            )
        self.grid, self.seconds = grid, seconds
        self.process = ProcessPoolExecutor(1, get_context("spawn"), _import_from, (root.resolve(),))

    def prepare(self, case: str, name: str) -> None:
        self.process.submit(_prepare, self.grid, case, name, self.seconds).result()

    def take_turn(self, name: str) -> None:
        self.process.submit(_take_turn, name).result()

    def finish(self, name: str) -> dict[str, Any]:
        return self.process.submit(_finish, name).result()

    def close(self) -> None:
        self.process.shutdown()
