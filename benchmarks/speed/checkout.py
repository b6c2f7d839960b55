"""Times entries with the patchpca of some checkout, in a process of its own.

That process imports this module before it knows the checkout, so nothing here may import patchpca
at the top.
"""

import sys
from collections.abc import Callable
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


def prepare(name: str, case: str, option: Any) -> None:
    from benchmarks.speed.grid import cases
    from patchpca.bench.timing import Contender

    entry = next(entry for entry in cases(option)[case] if entry.name == name)
    entry.count_work = None  # it asks private names, which the other checkout may lack
    _contenders[name] = Contender(entry, option.device, option.seconds)


def take_turn(name: str) -> None:
    _contenders[name].take_turn()


def finish(name: str) -> dict[str, Any]:
    from benchmarks.speed.memory import measured_row

    return measured_row(_contenders.pop(name))


class Checkout(ProcessPoolExecutor):
    def __init__(self, root: Path) -> None:
        # Without its own native module, it would run in plain torch and flatter the other side.
        if not any(root.glob("patchpca/_cpu.*")):
            raise ValueError(f"{root} is not built: run `python setup.py build_ext -i` there")
        super().__init__(1, get_context("spawn"), _import_from, (root.resolve(),))

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Waits for the step, so that two checkouts never run at once."""
        return self.submit(step, *arguments).result()
