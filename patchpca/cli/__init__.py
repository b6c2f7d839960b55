"""The `patchpca` command. Commands import torch and the image libraries only when they run."""

import atexit
import gc
import io
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from patchpca.cli import bench, demo, denoising, diffusion, fit, validate
from patchpca.cli.console import Traceback, complain, reason, say, show_trace

app = typer.Typer(
    help="Image denoising and diffusion layouts by PCA shrinkage of overlapping patches.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"patchpca {version('patchpca')}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
    traceback: Traceback = False,
) -> None:
    pass  # the options act through their callbacks


for command in (
    denoising.denoise,
    fit.fit,
    diffusion.preview,
    diffusion.align,
    diffusion.search,
    validate.validate,
    bench.bench,
    demo.demo,
):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit, with one line for an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of some name
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwinding removes unfinished outputs, which being killed would not.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    atexit.register(gc.freeze)  # or Python would take half a second over torch's objects at exit
    settings: dict[str, bool] = {}
    try:
        app(arguments, prog_name="patchpca", obj=settings)
    except Exception as error:
        if settings.get("traceback"):
            show_trace(traceback.format_exc())
        complain(f"error: {reason(error)}")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
