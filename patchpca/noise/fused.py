"""The steps of the estimate and of the tone correction that have kernels, for a GPU.

In plain torch they are about 200 small operators, and launching those would take longer than the
denoising does. The plain versions define the results, and serve wherever Triton cannot.
"""

from functools import cache

import torch
from torch import Tensor

from patchpca.noise import clipping, triton_launch
from patchpca.noise.blocks import Statistics, statistics
from patchpca.noise.estimator import Features, features
from patchpca.noise.sampling import BLOCK, MOST_BLOCKS
from patchpca.ops import self_check
from patchpca.ops.backends import Failure
from patchpca.ops.dispatch import triton_serves

_TOLERANCE = 1e-2  # of logarithms, and of pixels that run from 0 to 255
_LIMITS = 0.0, 255.0


def described(blocks: Tensor) -> tuple[Statistics, Features]:
    """The `statistics` of `blocks`, and their `features`."""
    has_kernel = len(blocks) <= MOST_BLOCKS and triton_serves(_estimate_failure, blocks)
    return triton_launch.described(blocks) if has_kernel else _described(blocks)


def _described(blocks: Tensor) -> tuple[Statistics, Features]:
    found = statistics(blocks)
    return found, features(found)


def with_tone_restored(noisy: Tensor, denoised: Tensor, limits: tuple[float, float]) -> Tensor:
    module = triton_launch if triton_serves(_tone_failure, noisy, denoised) else clipping
    return module.with_tone_restored(noisy, denoised, limits)


def _pixels(*shape: int) -> Tensor:
    """Clipped at both ends. Each image has a brightness of its own."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    brightness = noise.new_tensor(range(shape[0])).view(-1, 1, 1, 1)
    return (60 * (noise + brightness + 1)).clamp(*_LIMITS)


@cache
def _estimate_failure(device: torch.device, channels: int) -> Failure | None:
    def numbers(results: tuple[Statistics, Features]) -> Tensor:
        return torch.cat([part.flatten() for parts in results for part in parts]).cpu()

    blocks = _pixels(3, channels, BLOCK, BLOCK)
    return self_check.compared(
        "noise estimate",
        device,
        lambda: numbers(triton_launch.described(blocks.to(device))),
        numbers(_described(blocks)),
        _TOLERANCE,
    )


@cache
def _tone_failure(device: torch.device, channels: int) -> Failure | None:
    noisy = _pixels(3, channels, 9, 21)
    denoised = noisy.lerp(noisy.mean((2, 3), keepdim=True), 0.9)
    return self_check.compared(
        "tone correction",
        device,
        lambda: triton_launch.with_tone_restored(
            noisy.to(device), denoised.to(device), _LIMITS
        ).cpu(),
        clipping.with_tone_restored(noisy, denoised, _LIMITS),
        _TOLERANCE,
    )
