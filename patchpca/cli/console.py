"""Printing in which names and messages from files stay plain text."""

import errno
import re
import unicodedata
from typing import Annotated

import typer

# Control codes, undecodable bytes, line breaks and the marks that reverse the text after them.
_UNSAFE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_UNSAFE_DIRECTIONS = ("LRE", "RLE", "LRO", "RLO", "LRI", "RLI", "FSI")
_EXPECTED = (ValueError, TypeError, OSError, ImportError, RuntimeError)
# On the CPU, torch has no class of error for this.
_TORCH_LACKS_MEMORY = re.compile("DefaultCPUAllocator|std::bad_alloc")


def _note_traceback(context: typer.Context, asked: bool) -> bool:
    """The option can stand before or after a command's name, and `main` has to see it too."""
    settings = context.ensure_object(dict)
    settings["traceback"] = asked or settings.get("traceback", False)
    return settings["traceback"]


Traceback = Annotated[
    bool,
    typer.Option("--traceback", callback=_note_traceback, help="Show where each error arose."),
]


def plain(text: object) -> str:
    """`text` on one line, with whatever a terminal would act on spelled out as an escape."""
    return "".join(
        ascii(letter)[1:-1]
        if unicodedata.category(letter) in _UNSAFE_CATEGORIES
        or unicodedata.bidirectional(letter) in _UNSAFE_DIRECTIONS
        else letter
        for letter in str(text)
    )


def say(text: object) -> None:
    typer.echo(plain(text))


def complain(text: object) -> None:
    typer.echo(plain(text), err=True)


def show_trace(trace: str) -> None:
    for line in trace.splitlines():
        complain(line)


def reason(error: BaseException | None) -> str:
    """What went wrong, without error numbers or line breaks."""
    text = " ".join(line.strip() for line in str(error).splitlines())
    lacks_memory = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    if lacks_memory or (isinstance(error, RuntimeError) and _TORCH_LACKS_MEMORY.search(text)):
        return "there is not enough memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: '{error.filename}'" if error.filename else error.strerror
    if not isinstance(error, _EXPECTED):
        return f"internal error ({type(error).__name__}: {text}); --traceback shows where"
    return text or type(error).__name__
