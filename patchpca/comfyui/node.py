"""What all the nodes share: the way that they describe their inputs, progress and messages."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypeVar

Item = TypeVar("Item")

# An input is its type, or a list of choices, and its options.
Input = tuple[str | list[str], dict[str, Any]]
Inputs = dict[str, dict[str, Any]]

LARGEST_SEED = 2**64 - 1
_PROGRESS_STEPS = 200  # each one is a message to the browser


class Node:
    """A subclass has a `run` that returns its outputs, and may `say` or `warn` on the way."""

    CATEGORY = "patchpca"
    FUNCTION = "execute"
    TITLE: ClassVar[str]
    run: Callable[..., tuple[Any, ...]]

    def __init__(self) -> None:
        self.messages: list[str] = []

    def execute(self, **inputs: Any) -> dict[str, Any]:
        """web/messages.js shows the text. An empty one is sent too, to replace the last run's."""
        self.messages = []
        return {"result": self.run(**inputs), "ui": {"text": self.messages}}

    def say(self, message: str) -> None:
        logging.info("patchpca: %s", message)
        self.messages.append(message)

    def warn(self, message: str) -> None:
        logging.warning("patchpca: %s", message)
        self.messages.append(f"Warning: {message}")


def field(kind: str | list[str], tooltip: str, **options: Any) -> Input:
    return kind, {"tooltip": tooltip, **options}


def number(
    default: float, low: float, high: float, step: float, tooltip: str, **options: Any
) -> Input:
    """A widget for whole numbers if `default` is an int."""
    kind = "INT" if isinstance(default, int) else "FLOAT"
    return field(kind, tooltip, default=default, min=low, max=high, step=step, **options)


def progress(total: int) -> Callable[[int], None]:
    """A function to call with the work just done. It moves the bar, and raises after a cancel."""
    from comfy import model_management, utils

    bar, done = utils.ProgressBar(total), 0

    def advance(amount: int) -> None:
        nonlocal done
        before, done = done, done + amount
        if done * _PROGRESS_STEPS // total > before * _PROGRESS_STEPS // total:
            bar.update_absolute(done)
        model_management.throw_exception_if_processing_interrupted()

    return advance


def tracked(items: Iterable[Item], total: int) -> Iterator[Item]:
    advance = progress(total)
    for item in items:
        yield item
        advance(1)
