"""`patchpca validate`: every kernel, or one of yours, against the float64 reference."""

import json
import math
import os
import sys
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchpca.cli.console import say
from patchpca.support.atomic import atomic_path

if TYPE_CHECKING:
    from patchpca.validation.report import Row

_COLUMNS = "{:<14} {:<11} {:<16} {:<8} {:>5} {:>7} {:>8} {:>8}  {} {}"
_HEADINGS = "backend", "ran on", "operator", "dtype", "cases", "skipped", "error", "bound", "", ""


def _save(path: Path, environment: dict[str, str], rows: list["Row"]) -> None:
    # JSON has no NaN or infinity.
    saved = [
        asdict(row) | ({} if math.isfinite(row.error or 0) else {"error": None}) for row in rows
    ]
    with atomic_path(path) as partial:
        partial.write_text(json.dumps({"environment": environment, "rows": saved}, indent=1) + "\n")


def _print(row: "Row") -> None:
    labels = row.backend, row.ran_on, row.operator, row.dtype, row.cases, sum(row.skipped.values())
    figures = ("" if value is None else f"{value:.1e}" for value in (row.error, row.bound))
    say(_COLUMNS.format(*labels, *figures, row.status, " ".join(row.detail.split())).rstrip())


def _print_skipped(rows: list["Row"]) -> None:
    """Each reason once, with how many cases it stopped and on which backends."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for reason, count in row.skipped.items():
            counts[reason][row.backend] += count
    for reason, each in counts.items():
        say(f"{each.total():>4} skipped by {', '.join(each)}: {reason}")


def validate(
    backend: Annotated[
        list[str] | None, typer.Option(help="Only this backend. May be repeated.")
    ] = None,
    operator: Annotated[
        list[str] | None,
        typer.Option(help="Only this operator, as the table names it. May be repeated."),
    ] = None,
    kernel: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Check function(x, sigma, model) instead."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda: where --kernel runs. A GPU if there is one.")
    ] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long.")] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Also write the rows here.")
    ] = None,
) -> None:
    """Check the kernels against the float64 reference, and exit with 1 if one fails."""
    import torch

    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    from patchpca.ops import checks, dispatch
    from patchpca.validation import report, subjects
    from patchpca.validation.worker import Worker

    for name in backend or ():
        checks.choice("--backend", name, dispatch.BACKENDS)
    for name in operator or ():
        checks.choice("--operator", name, report.ALL_OPERATORS)
    if kernel:
        device = device or ("cuda" if has_gpu else "cpu")
        checks.choice("--device", device, ("cpu", "cuda") if has_gpu else ("cpu",))
        sys.path.insert(0, str(Path.cwd()))

    rows, statuses = [], Counter[str]()
    # This process claims nothing on the GPU, which may allow only one process to do so.
    with closing(Worker()) as worker:
        if kernel:
            chosen = [worker.call(subjects.users_subject, kernel, device)]
        else:
            chosen = worker.call(subjects.backend_subjects)
            chosen = [subject for subject in chosen if not backend or subject.backend in backend]
        environment = worker.call(report.environment)
        for name, value in environment.items():
            say(f"{name:<9} {value}")
        say("")
        say(_COLUMNS.format(*_HEADINGS).rstrip())
        limit = math.inf if seconds is None else seconds
        for row in report.rows(worker, chosen, operator or report.ALL_OPERATORS, limit):
            rows.append(row)
            if row.cases or row.detail:  # the others had every case skipped
                _print(row)
                statuses[row.status] += 1
            if json_path:  # after every row, so that a run that is cut off keeps what it has
                _save(json_path, environment, rows)

    say("")
    _print_skipped(rows)
    say(", ".join(f"{statuses[one]} {one.lower()}" for one in ("pass", "FAIL", "not run")))
    if statuses["FAIL"] or not statuses["pass"]:
        raise typer.Exit(1)
