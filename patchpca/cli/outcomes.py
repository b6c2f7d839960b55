"""What `patchpca denoise` prints: a line for each file, and a conclusion."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn

from patchpca.cli.console import complain, plain, reason, say, show_trace
from patchpca.files.batch import Outcome
from patchpca.files.planning import Plan
from patchpca.files.video import container_for

ESTIMATED = "estimated"
_LEFT_ALONE = ". Little was removed: if it is still noisy, give a blank part as --noise-from"


@contextmanager
def printing(
    outcomes: list[Outcome], total: int, origin: str, to_stderr: bool
) -> Iterator[tuple[Callable[[Outcome], None], Callable[[float | None], None]]]:
    """Yield a function that adds to `outcomes` and prints a line, above a bar in a terminal.

    With it comes one that moves the bar on by a frame, given the share of the video that is done.
    """
    console = Console(stderr=True)
    # Only the bar's own console can print above it.
    lines = console if to_stderr or (console.is_terminal and sys.stdout.isatty()) else Console()
    columns = (SpinnerColumn(), *Progress.get_default_columns(), TextColumn("{task.fields[count]}"))
    hidden = not console.is_terminal
    with Progress(
        *columns, console=console, transient=True, disable=hidden, redirect_stdout=False
    ) as bar:
        task = bar.add_task("denoising", total=total if total > 1 else None, count="")
        frames = 0

        def advance(share: float | None) -> None:
            nonlocal frames
            frames += 1
            bar.update(task, count=f"frame {frames}")
            if share is not None:
                bar.update(task, total=total, completed=len(outcomes) + min(share, 1))

        def report(outcome: Outcome) -> None:
            nonlocal frames
            frames = 0
            outcomes.append(outcome)
            source, target, _ = outcome.job
            line = f"[{len(outcomes)}/{total}] {source}" if total > 1 else str(source)
            if outcome.error is None:
                line += f" -> {target} (noise {outcome.sigma:.4g}, {origin}): {outcome.summary}"
                line += _LEFT_ALONE * (outcome.removed_little and origin == ESTIMATED)
            else:
                line += " failed"
            if outcome.error is None or total > 1:
                lines.out(plain(line), highlight=False)
            bar.update(task, completed=len(outcomes), count=f"{len(outcomes)}/{total}")

        yield report, advance


def conclude(work: Plan, outcomes: list[Outcome], traceback: bool) -> None:
    failures = sorted((one for one in outcomes if one.error), key=lambda one: one.job.source)
    if len(work.jobs) > 1:
        say(f"Denoised {len(outcomes) - len(failures)} of {len(work.jobs)} images.")
    if work.skipped:
        say(f"Skipped {len(work.skipped)} whose output exists.")
    if work.passed_over:
        kinds = sorted({path.suffix.lower() or "no extension" for path in work.passed_over})
        say(f"Files of other kinds, passed over: {len(work.passed_over)} ({', '.join(kinds[:10])})")
        if any(map(container_for, work.passed_over)):
            say("A video is denoised only if you name it.")
    for failure in failures:
        if traceback:
            show_trace(failure.trace)
        complain(f"error: cannot denoise '{failure.job.source}': {reason(failure.error)}")
