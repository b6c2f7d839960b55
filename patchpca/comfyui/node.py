"""What all the nodes share: the way that they describe their inputs, progress and warnings."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, ClassVar, TypeVar

Item = TypeVar("Item")

# An input is its type, or a list of choices, and its options.
Input = tuple[str | list[str], dict[str, Any]]
Inputs = dict[str, dict[str, Any]]

NODE_ID = {"node_id": "UNIQUE_ID"}  # a hidden input, which `warn` needs to show its message
LARGEST_SEED = 2**64 - 1
_PROGRESS_STEPS = 200  # each one is a message to the browser


class Node:
    CATEGORY = "patchpca"
    FUNCTION = "run"
    TITLE: ClassVar[str]


def field(kind: str | list[str], tooltip: str, **options: Any) -> Input:
    return kind, {"tooltip": tooltip, **options}


def number(
    default: float, low: float, high: float, step: float, tooltip: str, **options: Any
) -> Input:
    """A widget for whole numbers if `default` is an int."""
    kind = "INT" if isinstance(default, int) else "FLOAT"
    return field(kind, tooltip, default=default, min=low, max=high, step=step, **options)


def warn(message: str, node_id: str | None = None) -> None:
    """Log a message, and show it on the node if its id is given."""
    logging.warning("patchpca: %s", message)
    if node_id is not None:
        from server import PromptServer

        with suppress(AttributeError):  # an older ComfyUI, or one that a script runs with no server
            PromptServer.instance.send_progress_text(message, node_id)


def progress(total: int) -> Callable[[], None]:
    """A function to call after each step. It moves the bar, and raises if the user cancelled."""
    from comfy import model_management, utils

    bar, steps, every = utils.ProgressBar(total), count(1), max(total // _PROGRESS_STEPS, 1)

    def advance() -> None:
        if (done := next(steps)) % every == 0 or done == total:
            bar.update_absolute(done)
        model_management.throw_exception_if_processing_interrupted()

    return advance


def tracked(items: Iterable[Item], total: int) -> Iterator[Item]:
    advance = progress(total)
    for item in items:
        yield item
        advance()
