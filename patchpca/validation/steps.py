"""The SIMD kernels of the noise estimate and of retouching, against their plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from patchpca.arrays import simd_regions
from patchpca.noise import simd_steps
from patchpca.noise.blocks import statistics
from patchpca.noise.estimation import shipped_estimator
from patchpca.noise.estimator import features, plane_inputs
from patchpca.retouch import tone
from patchpca.retouch.regions import constant_regions
from patchpca.retouch.undershoots import offset_undershoots
from patchpca.validation.measure import Result, distance

STEPS = "noise and tone"
_EPS = torch.finfo(torch.float32).eps


def _random(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def _photo(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Noisy and clean. The noise is clipped at 5 on the left and at 250 on the right."""
    clean = torch.linspace(0, 255, shape[3]) + 10 * _random((*shape[:3], 1), 0)
    return (clean + 60 * (_random(shape, 1) - 0.5)).clamp(5, 250), clean


def _estimate(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[Result]:
    each = (shape[0], 1, 1, 1)
    blocks = (_random(shape, 0) * 10 ** (3 * _random(each, 1)) + 300 * _random(each, 2)).to(dtype)
    if len(blocks) > 6:
        blocks[0], blocks[1, 0, 3, 4], blocks[2, -1, 15, 15] = 7, torch.nan, -torch.inf
        blocks[3, -1], blocks[4, :, :12], blocks[5] = 9, 0, blocks[5].round().clamp_max(200)
        blocks[6, :, 0, 0] = -9999
    found, found_features = simd_steps.described(blocks)
    expected = statistics(blocks)
    rows, brightness, levels = features(expected)
    usable, estimator = ~brightness.isnan(), shipped_estimator(shape[1], blocks.device)
    pooled = estimator.pooled(rows[None], usable[None])
    inputs = plane_inputs(pooled, usable.sum()[None])
    pairs = {
        **{
            name: (a[usable], b[usable])
            for name, a, b in zip(found._fields, found, expected, strict=True)
        },
        "features": (found_features.blocks, rows),
        "brightness": (found_features.brightness, brightness),
        "levels": (found_features.levels, levels),
        "pooled blocks": (simd_steps.pooled(estimator, rows, usable), pooled),
        "reading": (simd_steps.plane_outputs(estimator, inputs), estimator.plane_outputs(inputs)),
    }
    # Most are logarithms of energies, and a faint one has lost digits beside a strong one.
    return [_within(1024 * _EPS, name, *pair) for name, pair in pairs.items()]


def _estimate_in_float64(shape: tuple[int, ...]) -> list[Result]:
    return _estimate(shape, torch.float64)


def _tone(shape: tuple[int, ...]) -> list[Result]:
    noisy, clean = _photo(shape)
    found = simd_steps.with_tone_restored(noisy, clean.clone(), (5, 250))
    return [_within(8 * _EPS, "tone", found, tone.with_tone_restored(noisy, clean, (5, 250)))]


def _regions(shape: tuple[int, ...]) -> list[Result]:
    """Constant rectangles of all sizes, some of them with specks and holes."""
    x, area = 2 + _random(shape, 0), shape[2] * shape[3]
    places = _random((area // 900 + 1, 5), 1) * torch.tensor([*shape[2:], 80, 80, 2])
    for top, left, tall, wide, value in places.int().tolist():
        x[..., max(top - tall, 0) : top + 9, max(left - wide, 0) : left + 9] = value
    chance = _random(shape, 2)
    x[chance < 1e-4], x[chance > 1 - 1e-4] = 5, torch.nan
    found = torch.full_like(x, -1)
    simd_regions.copy_regions(found, x)
    inside = constant_regions(x)
    expected = torch.full_like(x, -1) if inside is None else x.where(inside, -1)
    return [Result("constant regions", distance(found, expected), 0)]


def _undershoots(shape: tuple[int, ...]) -> list[Result]:
    x = 3 + 2.0 * (_random(shape, 0) < torch.linspace(0, 0.2, shape[3]))
    found, expected = (2.8 + _random(shape, 1) for _ in range(2))
    simd_regions.offset_undershoots(x, found, 3, 2)
    offset_undershoots(x, expected, 3, 2)
    return [_within(8 * _EPS, "undershoots", found, expected)]


def _within(share: float, what: str, found: Tensor, expected: Tensor) -> Result:
    """NaN and infinity must match. The bound is `share` of the largest other value."""
    size = expected.nan_to_num(0, 0, 0).abs().max().item()
    error = distance(*(one.nan_to_num(1e30, 2e30, -2e30) for one in (found, expected)))
    return Result(what, error, share * max(size, 1))


class StepCase(NamedTuple):
    measure: Callable[[tuple[int, ...]], list[Result]]
    shape: tuple[int, int, int, int]

    def __str__(self) -> str:
        return f"{self.measure.__name__[1:]}, {'x'.join(map(str, self.shape))}"


STEP_CASES = (
    StepCase(_estimate, (75, 3, 16, 16)),
    StepCase(_estimate, (1, 1, 16, 16)),
    StepCase(_estimate_in_float64, (21, 1, 16, 16)),
    StepCase(_tone, (2, 3, 21, 75)),
    StepCase(_tone, (1, 3, 3, 2)),
    StepCase(_tone, (1, 3, 133, 1030)),
    StepCase(_regions, (2, 3, 150, 333)),
    StepCase(_regions, (1, 2, 300, 256)),
    StepCase(_regions, (1, 1, 9, 63)),
    StepCase(_undershoots, (2, 3, 23, 130)),
    StepCase(_undershoots, (1, 1, 40, 7)),
)
