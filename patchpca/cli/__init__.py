"""The `patchpca` command. Commands import torch and the image libraries only when they run."""

import signal
import sys
from collections.abc import Sequence

import typer

from patchpca.cli import demo, denoising, diffusion, fit, validate
from patchpca.cli.console import complain, reason

app = typer.Typer(
    help="Image denoising and diffusion layouts by PCA shrinkage of overlapping patches.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


for command in (
    denoising.denoise,
    fit.fit,
    diffusion.preview,
    diffusion.align,
    diffusion.search,
    validate.validate,
    demo.demo,
):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit, with one line for an error."""
    # Unwinding removes unfinished outputs, which being killed would not.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(arguments, prog_name="patchpca")
    except (ValueError, TypeError, OSError, ImportError, RuntimeError, MemoryError) as error:
        complain(f"error: {reason(error)}")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
