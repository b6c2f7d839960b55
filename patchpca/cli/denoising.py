"""`patchpca denoise`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from patchpca.cli.console import complain, plain, reason, say
from patchpca.files.document import MAX_MEGAPIXELS

if TYPE_CHECKING:
    from patchpca.files.batch import Outcome
    from patchpca.files.planning import Plan


class Quality(StrEnum):
    fast = "fast"
    balanced = "balanced"
    best = "best"


class Backend(StrEnum):
    auto = "auto"
    simd = "simd"
    cuda = "cuda"
    triton = "triton"
    torch = "torch"
    reference = "reference"


def denoise(
    inputs: Annotated[
        list[Path],
        Argument(
            help="PNG, JPEG, WebP, TIFF, .npy or Zarr images, or folders of them.", readable=False
        ),
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            help="A file, whose extension sets the format, or a folder.",
            readable=False,
        ),
    ],
    sigma: Annotated[
        float | None,
        Option(
            help="The noise's standard deviation in the file's own values. [default: estimated]"
        ),
    ] = None,
    strength: Annotated[
        float, Option(help="Below 1 keeps more grain; above 1 smooths more.")
    ] = 1.0,
    quality: Annotated[Quality, Option(help="Trades time for quality.")] = Quality.balanced,
    model: Annotated[
        str | None, Option(help="A saved model, or the paper's fixed prior 'rgb' or 'gray'.")
    ] = None,
    axes: Annotated[
        str | None,
        Option(
            help="For .npy and Zarr, a letter for each axis: Y, X, S for colour and alpha, and any "
            "other for separate planes, as in ZYX, CYX or TYXS."
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace outputs that exist.")] = False,
    device: Annotated[
        str | None, Option(help="Such as cpu or cuda:1. [default: a GPU if there is one]")
    ] = None,
    backend: Annotated[Backend, Option(help="The kernels to use.")] = Backend.auto,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="A running Dask scheduler, for Zarr inputs.")
    ] = None,
    max_megapixels: Annotated[
        float, Option(help="Refuse a larger image, which would be held in memory.")
    ] = MAX_MEGAPIXELS,
) -> None:
    """Denoise images, keeping their depth, alpha, pages and metadata."""
    from patchpca.files import axis_letters
    from patchpca.files.batch import Batch
    from patchpca.files.cluster import connected
    from patchpca.files.denoised import DenoiseOptions
    from patchpca.files.document import ReadOptions
    from patchpca.files.formats import format_of
    from patchpca.files.planning import plan

    for name, value in (("--sigma", sigma or 0), ("--strength", strength)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number, zero or more, not {value}")
    if not max_megapixels > 0:
        raise ValueError(f"--max-megapixels must be above zero, not {max_megapixels}")
    read_options = ReadOptions(None if axes is None else axis_letters.checked(axes), max_megapixels)
    work = plan(inputs, output)
    formats = {format_of(job.source) for job in work.jobs}
    if axes and not formats & {"NumPy", "Zarr"}:
        raise ValueError("--axes is for .npy and Zarr inputs; other files name their own axes")
    if cluster and formats != {"Zarr"}:
        raise ValueError("--cluster takes only Zarr inputs, whose chunks its workers can share")

    # This machine's GPU says nothing about a cluster's.
    device = device or ("cpu" if cluster else None)
    options = DenoiseOptions(sigma, strength, quality.value, _load(model), device, backend.value)
    if not cluster and (device or backend != Backend.auto):
        options.check()
    with ExitStack() as stack:
        sources = [job.source for job in work.jobs]
        check_shared = stack.enter_context(connected(cluster, sources)) if cluster else None
        batch = Batch(read_options, options, overwrite, check_shared)
        outcomes = stack.enter_context(closing(batch.run(work.jobs)))
        failures = _follow(outcomes, len(work.jobs), "estimated" if sigma is None else "given")
    _conclude(work, failures)


def _load(model: str | None) -> Any:
    if model is None:
        return None
    from patchpca import AdaptivePatchPCA, PatchPCA
    from patchpca.models import storage

    if model in ("rgb", "gray"):
        return PatchPCA.load(model, value_range=(0, 1))  # the usual range of a float file
    adaptive = storage.kind_of(model) == "AdaptivePatchPCA"
    return AdaptivePatchPCA.load(model) if adaptive else PatchPCA.load(model)


def _follow(outcomes: Iterator["Outcome"], total: int, origin: str) -> list["Outcome"]:
    """Print a line for each file as it ends, above a bar in a terminal. Returns the failures."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn

    console = Console()
    columns = (SpinnerColumn(), *Progress.get_default_columns(), MofNCompleteColumn())
    failures = []
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("denoising", total=total if total > 1 else None)
        for done, outcome in enumerate(outcomes, 1):
            source, target, _ = outcome.job
            line = f"[{done}/{total}] {source}" if total > 1 else str(source)
            if outcome.error is None:
                line += f" -> {target} (noise {outcome.sigma:.4g}, {origin})"
            else:
                failures.append(outcome)
                line += " failed"
            if outcome.error is None or total > 1:
                console.out(plain(line), highlight=False)
            bar.advance(task)
    return failures


def _conclude(work: "Plan", failures: list["Outcome"]) -> None:
    if len(work.jobs) > 1:
        say(f"Denoised {len(work.jobs) - len(failures)} of {len(work.jobs)} images.")
    if work.passed_over:
        kinds = sorted({path.suffix.lower() or "no extension" for path in work.passed_over})
        say(f"Files of other kinds, passed over: {len(work.passed_over)} ({', '.join(kinds[:10])})")
    for job, _, error in sorted(failures, key=lambda outcome: outcome.job):
        complain(f"error: cannot denoise '{job.source}': {reason(error)}")
    if failures:
        raise typer.Exit(1)
