"""Doing once what depends only on a call's shapes and options, which a small call would notice."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def remembered(function: _Function) -> _Function:
    """Like `lru_cache`, but an argument that has no hash reaches the function's own checks."""
    cached = lru_cache(maxsize=256, typed=True)(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            return cached(*arguments)
        except TypeError:
            pass
        return function(*arguments)

    return cast(_Function, call)
