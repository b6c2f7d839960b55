"""Following a call to `denoise` as it goes, for a progress bar or to cancel it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

listener: ContextVar[Callable[[int], None]] = ContextVar("listener", default=lambda pixels: None)


@contextmanager
def reporting(callback: Callable[[int], None]) -> Iterator[None]:
    """Call `callback` with the pixels of each finished tile. An exception ends the call."""
    token = listener.set(callback)
    try:
        yield
    finally:
        listener.reset(token)
