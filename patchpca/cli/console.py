"""Printing in which names and messages from files stay plain text."""

import unicodedata

import typer

# Control codes, undecodable bytes, line breaks and the marks that reverse the text after them.
_UNSAFE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_UNSAFE_DIRECTIONS = ("LRE", "RLE", "LRO", "RLO", "LRI", "RLI", "FSI")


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


def reason(error: BaseException | None) -> str:
    """What went wrong, without error numbers or line breaks."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: '{error.filename}'" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    return " ".join(line.strip() for line in str(error).splitlines()) or type(error).__name__
