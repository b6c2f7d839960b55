"""Keeping the size of the image out of the compiled code."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def jit_for_any_size(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """Like `triton.jit`, but compiles once for all values of the arguments.

    Triton normally compiles again whenever a number turns to or from 1 or a multiple of 16, or a
    pointer's alignment changes. Here it may do so only for the pointers named in `aligned`. It
    always does so for the items of a tuple, which is why kernels take their sizes one by one.
    """

    def jit(function: Callable[..., None]) -> Any:
        varying = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.annotation is not tl.constexpr and name not in aligned
        ]
        return triton.jit(function, do_not_specialize=varying)

    return jit
