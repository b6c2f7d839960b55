"""A Triton launch as data, so that tests can compile and count it without a card."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from patchpca.ops.backends import gpu


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, int]
    warps: int = 4

    @property
    def keywords(self) -> dict[str, int]:
        return {**self.constants, "num_warps": self.warps, "num_stages": 1}


def start(launch: Launch) -> None:
    launch.kernel[(launch.programs,)](*launch.arguments, **launch.keywords)


def start_on(x: Tensor, launches: Iterable[Launch]) -> None:
    with gpu.card_of(x):
        for launch in launches:
            start(launch)


def runner(plan: Callable[..., list[Launch]]) -> Callable[..., None]:
    """A function that starts the launches of `plan` on the card of its first argument."""
    return lambda out, *operands: start_on(out, plan(out, *operands))
