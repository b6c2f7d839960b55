"""`patchpca bench`: the speed of the operators and of whole calls, beside the installed peers."""

import math
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchpca.cli import parsing
from patchpca.cli.console import say

if TYPE_CHECKING:
    from patchpca.bench.tables import Results
    from patchpca.bench.workloads import Entry

DEFAULT_SIZE = {"cpu": "512x512", "cuda": "1920x1080"}
LARGEST_PIXELS = 10**8
SECONDS_EACH = 0.3
# With the default size. It leaves time to finish the last call within a minute.
TIME_LIMIT = 40


def bench(
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="WxH", help="Time this size, with no time limit. May be repeated."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. A GPU if there is one.")] = None,
    backend: Annotated[
        list[str] | None, typer.Option(help="Only this backend. May be repeated.")
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="Also time NAME(x, sigma, model).")
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Also write the rows and the hardware here.")
    ] = None,
) -> None:
    """Time the kernels and whole calls on a photo, beside the installed peers."""
    deadline = math.inf if size else time.monotonic() + TIME_LIMIT
    for height, width in map(parsing.height_and_width, size or ()):
        if height * width > LARGEST_PIXELS:
            raise ValueError(f"--size can have at most {LARGEST_PIXELS // 10**6} megapixels")
    if json_path:
        parsing.check_output(json_path, (".json",), overwrite=True)
    import torch

    from patchpca.bench import machine, tables, workloads
    from patchpca.ops import checks
    from patchpca.validation.subjects import users_function

    devices = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    device = device or ("cpu" if "simd" in (backend or ()) else devices[-1])
    checks.choice("--device", device, devices)
    usable = workloads.usable_backends(device)
    for name in backend or ():
        checks.choice(f"--backend on {device}", name, usable)
    backends = list(dict.fromkeys(backend or usable))
    if kernel:
        sys.path.insert(0, str(Path.cwd()))
    chosen = workloads.Workloads(device, backends, users_function(kernel) if kernel else None)
    sizes = dict.fromkeys(map(parsing.height_and_width, size or [DEFAULT_SIZE[device]]))
    cases = workloads.by_case(entry for sides in sizes for entry in chosen.overview((1, *sides)))

    results = machine.measured(device)
    results.update(backends=backends, kernel=kernel, not_timed=[])

    def report(text: str) -> None:
        """Saves as it goes, so that a run that is cut off keeps what it has."""
        if json_path:
            tables.save(results, json_path)
        for line in text.splitlines():
            say(line)

    report(tables.hardware(results))
    waiting = sum(map(len, cases.values()))
    for entries in cases.values():
        # Each case gets its share of the time that is left, so a slow one cannot starve the rest.
        now = time.monotonic()
        report(_time_case(entries, results, now + (deadline - now) * len(entries) / waiting))
        waiting -= len(entries)
    for entries in cases.values() if device == "cuda" else ():
        report(_profile_case(entries, results))
    if any(entry["failed"] for entry in results["not_timed"]):
        raise typer.Exit(1)


def _time_case(entries: list["Entry"], results: "Results", deadline: float) -> str:
    from patchpca.bench import tables, timing
    from patchpca.ops.dispatch import BackendError

    contest = timing.Contest(entries, results["device"], SECONDS_EACH, deadline)
    for _ in range(timing.TURNS):
        contest.take_turns()
    rows = [contender.row() for contender in contest.contenders]
    results["rows"] += rows
    text = "\n" + (tables.listing(rows, results) if rows else entries[0].case)
    for entry, error in contest.absent:
        declined = isinstance(error, NotImplementedError | BackendError | TimeoutError)
        failed = not (declined or entry.peer)
        why = " ".join((str(error) if declined else repr(error)).split()) or "not implemented"
        results["not_timed"].append(
            {"case": entry.case, "name": entry.name, "reason": why, "failed": failed}
        )
        text += f"\n{'FAILED' if failed else 'Not timed'}: {entry.name} ({why})"
    return text


def _profile_case(entries: list["Entry"], results: "Results") -> str:
    from patchpca.bench import tables, timing

    ours = {entry.name: entry for entry in entries if not entry.peer}
    rows = [row for row in results["rows"] if row["case"] == entries[0].case and not row["peer"]]
    for row in rows:
        row["kernels"] = timing.kernel_times(ours[row["name"]].prepare(), results["device"])
    return "\n" + tables.kernels(rows) if rows else ""
