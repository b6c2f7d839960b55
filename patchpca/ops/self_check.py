"""Running a tiny case on a GPU backend, against plain torch, before "auto" relies on it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from patchpca.geometry import Crop, covering_axis
from patchpca.ops.backends import Failure, ShrinkCall, torch_eager
from patchpca.rules import Rule

_IMAGES, _HEIGHT, _WIDTH = 2, 9, 21
# Pixels run from 0 to 1. A rule's kernel may round to the 8 bits of bfloat16 on tensor cores.
_TOLERANCES = {"stencil": 1e-4, "shrink": 1e-2}

# A case gives the operands that follow `out`, with each tensor passed through `move`.
Move = Callable[[Tensor], Tensor]


def _image(channels: int, extents: list[int], move: Move) -> list[Tensor]:
    x = torch.rand(_IMAGES, channels, _HEIGHT, _WIDTH, generator=_seeded(0))
    rows, cols = (torch.arange(extent, dtype=torch.int32) for extent in extents)
    return [move(x), move(rows % _HEIGHT), move(cols % _WIDTH)]


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _stencil_case(move: Move, channels: int, side: int) -> list[Any]:
    taps = torch.randn(_IMAGES, channels, channels, side, side, generator=_seeded(1))
    bias = torch.rand(_IMAGES, channels, generator=_seeded(2))
    image = _image(channels, [_HEIGHT + side - 1, _WIDTH + side - 1], move)
    return [*image, move(taps / side / channels**0.5), move(bias)]


def _shrink_case(move: Move, channels: int, p: int, stride: int, kind: type[Rule]) -> list[Any]:
    down, across = (covering_axis(size, p, stride) for size in (_HEIGHT, _WIDTH))
    x, rows, cols = _image(channels, [down.extent(p, stride), across.extent(p, stride)], move)
    sigma = 0.1 + 0.3 * torch.rand(_IMAGES, down.patches, across.patches, generator=_seeded(1))
    rule = kind(*(move(part.contiguous()) for part in kind.random(channels, p, _seeded(2))))
    crop = Crop(down.lead, across.lead, _HEIGHT, _WIDTH)
    return [ShrinkCall(x, rows, cols, move(sigma), rule, stride, crop)]


def _run(
    backend: ModuleType, operator: str, sizes: tuple[Any, ...], device: Any, dtype: torch.dtype
) -> Tensor:
    def move(tensor: Tensor) -> Tensor:
        return tensor.float().to(device, dtype) if tensor.is_floating_point() else tensor.to(device)

    case: Callable[..., list[Any]] = _stencil_case if operator == "stencil" else _shrink_case
    with torch.device("cpu"):
        out = move(torch.full((_IMAGES, sizes[0], _HEIGHT, _WIDTH), torch.nan))
        operands = case(move, *sizes)
    getattr(backend, operator)(out, *operands)
    return out.cpu()


def failure(
    backend: ModuleType, device: torch.device, operator: str, sizes: tuple[Any, ...]
) -> Failure | None:
    """What goes wrong when `backend` runs the operator's case of these sizes, if anything."""
    expected = _run(torch_eager, operator, sizes, "cpu", torch.float64)
    # This one wait for the GPU is meant, even where the caller has forbidden them.
    if strict := device.type == "cuda" and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        found = _run(backend, operator, sizes, device, torch.float32)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # drivers and compilers raise many kinds
        return Failure(f"its {operator} does not run: {type(error).__name__}: {error}")
    finally:
        if strict:
            torch.cuda.set_sync_debug_mode(strict)
    difference = (found - expected).abs().max().item()
    if difference <= _TOLERANCES[operator]:
        return None
    return Failure(f"its {operator} gives a wrong answer, off by {difference:.2g} in a small test")
