"""What `patchpca denoise` prints: a line for each file, and a conclusion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn

from patchpca.cli.console import complain, plain, reason, say, show_trace
from patchpca.files.batch import Outcome
from patchpca.files.planning import Plan


@contextmanager
def printing(
    outcomes: list[Outcome], total: int, origin: str
) -> Iterator[Callable[[Outcome], None]]:
    """Yield a function that adds to `outcomes` and prints a line, above a bar in a terminal."""
    console = Console()
    columns = (SpinnerColumn(), *Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("denoising", total=total if total > 1 else None)

        def report(outcome: Outcome) -> None:
            outcomes.append(outcome)
            source, target, _ = outcome.job
            line = f"[{len(outcomes)}/{total}] {source}" if total > 1 else str(source)
            if outcome.error is None:
                line += f" -> {target} (noise {outcome.sigma:.4g}, {origin}): {outcome.summary}"
            else:
                line += " failed"
            if outcome.error is None or total > 1:
                console.out(plain(line), highlight=False)
            bar.advance(task)

        yield report


def conclude(work: Plan, outcomes: list[Outcome], traceback: bool) -> None:
    failures = sorted((one for one in outcomes if one.error), key=lambda one: one.job.source)
    if len(work.jobs) > 1:
        say(f"Denoised {len(outcomes) - len(failures)} of {len(work.jobs)} images.")
    if work.passed_over:
        kinds = sorted({path.suffix.lower() or "no extension" for path in work.passed_over})
        say(f"Files of other kinds, passed over: {len(work.passed_over)} ({', '.join(kinds[:10])})")
    for failure in failures:
        if traceback:
            show_trace(failure.trace)
        complain(f"error: cannot denoise '{failure.job.source}': {reason(failure.error)}")
