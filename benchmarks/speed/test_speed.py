"""Times each case of the grid, then prints and saves it at once."""

import json
import math
from typing import Any

import pytest
import torch

from benchmarks.speed.checkout import Checkout
from patchpca.atomic import atomic_path
from patchpca.bench import tables
from patchpca.bench.timing import TURNS, Contender
from patchpca.bench.workloads import Entry


def _row(contender: Contender) -> tables.Row:
    entry = contender.entry
    return {
        "case": entry.case,
        "name": entry.name,
        "peer": entry.peer,
        "pixels": math.prod(entry.shape),
        "multiply_adds": entry.count_work() if entry.count_work else None,
        "tensor_cores": entry.tensor_cores,
    } | contender.measured()


def test_speed(
    entries: list[Entry],
    benchmark: Any,
    results: tables.Results,
    other: Checkout | None,
    pytestconfig: pytest.Config,
    capsys: pytest.CaptureFixture[str],
) -> None:
    option = pytestconfig.option
    torch.backends.cudnn.benchmark = True  # with its default tf32, which is faster and less exact
    contenders, failures = [], []
    for entry in entries:
        try:
            contenders.append(Contender(entry, option.device, option.seconds))
        except Exception as error:  # the others are still timed, and the test fails at its end
            error.add_note(f"while preparing {entry.name}")
            failures.append(error)
    compared = [one.entry.name for one in contenders if other and not one.entry.peer]
    for name in compared:
        other.prepare(entries[0].case, name)

    def everyone() -> None:
        for contender in contenders:
            contender.take_turn()
            if contender.entry.name in compared:
                other.take_turn(contender.entry.name)

    benchmark.pedantic(everyone, rounds=TURNS)
    rows = benchmark.extra_info["contenders"] = [_row(contender) for contender in contenders]
    results["rows"] += rows
    with capsys.disabled():
        print(f"\n\n{entries[0].case}\n{tables.listing(rows, results)}", flush=True)
        if compared:
            others = {name: other.finish(name) for name in compared}
            print(f"\nAgainst {option.against}\n{tables.comparison(rows, others)}", flush=True)
    if option.save:
        option.save.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(option.save) as partial:
            partial.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    if failures:
        raise ExceptionGroup("some contenders could not run", failures)
