"""`patchpca validate`: every kernel, or one of yours, against the float64 reference."""

import json
import math
import os
import pkgutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from patchpca.atomic import atomic_path

_COLUMNS = "{:<14} {:<11} {:<16} {:<8} {:>5} {:>8} {:>8}  {} {}"


def _save(path: Path, environment: dict[str, str], rows: list[dict[str, Any]]) -> None:
    # JSON has no NaN or infinity.
    rows = [row if math.isfinite(row["error"] or 0) else row | {"error": None} for row in rows]
    with atomic_path(path) as partial:
        partial.write_text(json.dumps({"environment": environment, "rows": rows}, indent=1) + "\n")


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
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Start no case after this long.")
    ] = None,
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
    from patchpca.validation import report

    for name in backend or ():
        checks.choice("--backend", name, dispatch.BACKENDS)
    for name in operator or ():
        checks.choice("--operator", name, report.ALL_OPERATORS)
    if kernel:
        device = device or ("cuda" if has_gpu else "cpu")
        checks.choice("--device", device, ("cpu", "cuda") if has_gpu else ("cpu",))
        sys.path.insert(0, str(Path.cwd()))
        try:
            function = pkgutil.resolve_name(kernel)
        except AttributeError as error:
            raise ValueError(f"--kernel {kernel}: {error}") from error
        subjects = [report.Subject(kernel, function, device, tensor_cores=device == "cuda")]
    else:
        subjects = [
            s for s in report.backend_subjects() if not backend or s.name.split()[0] in backend
        ]

    environment = report.environment()
    for name, value in environment.items():
        print(f"{name:<9} {value}")
    print(
        "\n"
        + _COLUMNS.format(
            "backend", "ran on", "operator", "dtype", "cases", "error", "bound", "", ""
        )
    )
    rows = []
    for row in report.rows(
        subjects, operator or report.ALL_OPERATORS, math.inf if seconds is None else seconds
    ):
        rows.append(row)
        figures = ("" if value is None else f"{value:.1e}" for value in (row.error, row.bound))
        labels = row.backend, row.ran_on, row.operator, row.dtype, row.cases
        print(_COLUMNS.format(*labels, *figures, row.status, row.detail).rstrip(), flush=True)
        if json_path:  # after every row, so that a run that is cut off keeps what it has
            _save(json_path, environment, [asdict(row) for row in rows])

    statuses = [row.status for row in rows]
    print("\n" + ", ".join(f"{statuses.count(s)} {s.lower()}" for s in ("pass", "FAIL", "not run")))
    if "FAIL" in statuses or "pass" not in statuses:
        raise typer.Exit(1)
