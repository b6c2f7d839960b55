"""Running a tiny case on a GPU backend, against plain torch, before "auto" relies on it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from patchpca.geometry import Crop, covering_axis
from patchpca.ops.backends import Coarse, Dither, Failure, Fusion, Levels, ShrinkCall, torch_eager
from patchpca.rules import Rule, SeparableRule

_IMAGES, _HEIGHT, _WIDTH = 2, 9, 21
# Pixels run from 0 to 1, or to 100 in their own type.
# A rule's kernel may round to the 8 bits of bfloat16 on tensor cores.
_TOLERANCES = {"stencil": 1e-4, "shrink": 1e-2, "survey": 0, "read_in": 1e-3, "write_out": 0}

# A case gives an operator's operands, with each tensor passed through `move`.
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
    return [move(_unset(channels)), *image, move(taps / side / channels**0.5), move(bias)]


def _shrink_case(move: Move, channels: int, p: int, stride: int, kind: type[Rule]) -> list[Any]:
    down, across = (covering_axis(size, p, stride) for size in (_HEIGHT, _WIDTH))
    x, rows, cols = _image(channels, [down.extent(p, stride), across.extent(p, stride)], move)
    sigma = 0.1 + 0.3 * torch.rand(_IMAGES, down.patches, across.patches, generator=_seeded(1))
    rule = kind(*(move(part.contiguous()) for part in kind.random(channels, p, _seeded(2))))
    crop = Crop(down.lead, across.lead, _HEIGHT, _WIDTH)
    case = [move(_unset(channels)), ShrinkCall(x, rows, cols, move(sigma), rule, stride, crop)]
    return [*case, _fusion(move, channels)] if kind is SeparableRule else case


def _fusion(move: Move, channels: int) -> Fusion:
    blocks = torch.rand(_IMAGES, channels, _HEIGHT // 4, _WIDTH // 4, generator=_seeded(3))
    noisy = torch.rand(_IMAGES, channels, _HEIGHT, _WIDTH, generator=_seeded(4))
    levels = Levels(move(1 - blocks[:, :1] / 2), 2)
    return Fusion(Coarse(move(blocks / 4), 4), levels, (move(noisy), move(torch.tensor(0.3))))


def _pixels(channels: int, dtype: torch.dtype, move: Move) -> Tensor:
    """Interleaved, with an even patch in the first image and no colour in the second."""
    x = 100 * torch.rand(_IMAGES, _HEIGHT, _WIDTH, channels, generator=_seeded(0))
    x[0, :, :8], x[1] = 7, x[1, :, :, :1].clone()
    return move(x.to(dtype)).permute(0, 3, 1, 2)


def _survey_case(move: Move, channels: int, dtype: torch.dtype) -> list[Any]:
    return [
        move(torch.full((_IMAGES, 1, 1), 99, dtype=torch.uint8)),
        _pixels(channels, dtype, move),
    ]


def _read_in_case(move: Move, channels: int, dtype: torch.dtype) -> list[Any]:
    blocks = _HEIGHT // 4, _WIDTH // 4
    change = torch.rand(_IMAGES, channels, *blocks, generator=_seeded(1))
    outputs = _unset(channels, blocks), _unset(channels), _unset(1, blocks)
    curve = move(torch.tensor([[10.0, 45, 60], [0.5, 1, 3]]))
    return [*map(move, outputs), _pixels(channels, dtype, move), 4, Coarse(move(change), 4), curve]


def _write_out_case(move: Move, channels: int, dtype: torch.dtype) -> list[Any]:
    original = _pixels(channels, dtype, move)
    result = 100 * torch.rand(original.shape, generator=_seeded(1))
    return [original.clone(), original, move(result), Dither(5, 3 << 29, 123456789)]


def _unset(channels: int, size: tuple[int, int] = (_HEIGHT, _WIDTH)) -> Tensor:
    return torch.full((_IMAGES, channels, *size), torch.nan)


# Each operator's case, and how many of its first operands are results.
_CASES: dict[str, tuple[Callable[..., list[Any]], int]] = {
    "stencil": (_stencil_case, 1),
    "shrink": (_shrink_case, 1),
    "survey": (_survey_case, 1),
    "read_in": (_read_in_case, 3),
    "write_out": (_write_out_case, 1),
}


def _run(
    backend: ModuleType, operator: str, sizes: tuple[Any, ...], device: Any, dtype: torch.dtype
) -> Tensor:
    """All of the operator's results, as one row of float64."""
    on_pixels = isinstance(sizes[-1], torch.dtype)  # these cases set their own types

    def move(tensor: Tensor) -> Tensor:
        if on_pixels or not tensor.is_floating_point():
            return (tensor.float() if tensor.dtype == torch.float64 else tensor).to(device)
        return tensor.float().to(device, dtype)

    case, results = _CASES[operator]
    with torch.device("cpu"):
        operands = case(move, *sizes)
    getattr(backend, operator)(*operands)
    return torch.cat([result.cpu().double().flatten() for result in operands[:results]])


def failure(
    backend: ModuleType, device: torch.device, operator: str, sizes: tuple[Any, ...]
) -> Failure | None:
    """What goes wrong when `backend` runs the operator's case of these sizes, if anything."""
    expected = _run(torch_eager, operator, sizes, "cpu", torch.float64)

    def run() -> Tensor:
        return _run(backend, operator, sizes, device, torch.float32)

    return compared(operator, device, run, expected, _TOLERANCES[operator])


def compared(
    name: str, device: torch.device, run: Callable[[], Tensor], expected: Tensor, tolerance: float
) -> Failure | None:
    """What goes wrong when `run` computes on `device` what should be `expected`, if anything."""
    # This one wait for the GPU is meant, even where the caller has forbidden them.
    if strict := device.type == "cuda" and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        found = run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # drivers and compilers raise many kinds
        return Failure(f"its {name} does not run: {type(error).__name__}: {error}")
    finally:
        if strict:
            torch.cuda.set_sync_debug_mode(strict)
    difference = (found - expected).abs().max().item()
    if difference <= tolerance:
        return None
    return Failure(f"its {name} gives a wrong answer, off by {difference:.2g} in a small test")
