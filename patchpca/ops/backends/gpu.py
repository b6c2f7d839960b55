"""What the two GPU backends share: their limits, and the choice of card."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from patchpca.ops.backends import native
from patchpca.rules import Rule

# Why a backend cannot run on the card with this index, or None.
CardRefusal = Callable[[int], str | None]


def unavailable(refuses_card: CardRefusal) -> str | None:
    """None if a backend runs on some card of this machine, else why it runs on none."""
    if not torch.cuda.is_available() or torch.version.hip:
        return "torch finds no NVIDIA GPU"
    # Asking a card may claim memory on it, so those that torch already uses go first.
    current = torch.cuda.current_device()
    cards = sorted(
        range(torch.cuda.device_count()),
        key=lambda index: (not torch.cuda.memory_reserved(index), index != current),
    )
    return refuses_card(cards[0]) if all(map(refuses_card, cards)) else None


@cache
def refuses_capability(index: int, least: tuple[int, int]) -> str | None:
    needs = "it needs an NVIDIA GPU of compute capability {}.{} or later".format(*least)
    if torch.version.hip:
        return needs
    found = torch.cuda.get_device_capability(index)
    return "{}, and this one has {}.{}".format(needs, *found) if found < least else None


def refuses_device(x: Tensor, refuses_card: CardRefusal) -> str | None:
    return refuses_card(x.get_device()) if x.is_cuda else f"it runs on a GPU and x is on {x.device}"


def capturing(x: Tensor) -> bool:
    """Whether work on `x` is being recorded in a CUDA graph."""
    with card_of(x):
        return x.is_cuda and torch.cuda.is_current_stream_capturing()


def card_of(x: Tensor) -> AbstractContextManager[Any]:
    """Makes x's card the current one, at no cost if it is already."""
    elsewhere = x.is_cuda and x.get_device() != torch.cuda.current_device()
    return torch.cuda.device(x.device) if elsewhere else nullcontext()


def refuses_stencil(x: Tensor, side: int) -> str | None:
    if side > 61 or x.shape[1] > 512:
        return "it takes at most 61×61 taps and 512 channels"
    return native.refuses_dtype(x)


def _refuses_fixed(channels: int, rule: Rule) -> str | None:
    fits = rule.patch_size(channels) <= 16 and max(rule.shapes(channels)[-1]) <= 512
    return None if fits else "it takes patches of at most 16×16 pixels and 512 numbers"


def _refuses_separable(channels: int, _: Rule) -> str | None:
    return None if channels <= 16 else "it takes the separable rule on at most 16 channels"


_REFUSALS = {"fixed": _refuses_fixed, "separable": _refuses_separable}


def refuses_shrink(x: Tensor, rule: Rule) -> str | None:
    return _REFUSALS[rule.name](x.shape[1], rule) or native.refuses_dtype(x)


def loses_to_fft(x: Tensor, side: int) -> bool:
    """The kernels cost channels × side² a number. An FFT costs more launches, and little else."""
    work = x.shape[1] * side**2
    return work > 2600 and x.numel() * work > 10**10
