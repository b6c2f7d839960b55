"""The steps of the estimate and of the tone correction that have kernels.

In plain torch they are about 200 small operators, which would take longer than the denoising does.
The plain versions define the results, and serve wherever the SIMD and Triton kernels cannot.
"""

from functools import cache

import torch
from torch import Tensor

from patchpca.noise import simd_steps, triton_steps
from patchpca.noise.blocks import Statistics, statistics
from patchpca.noise.estimator import Estimator, Features, features
from patchpca.noise.sampling import BLOCK, MOST_BLOCKS
from patchpca.ops import self_check
from patchpca.ops.backends import Failure
from patchpca.ops.dispatch import simd_serves, triton_serves
from patchpca.retouch import tone

_TOLERANCE = 1e-2  # of logarithms, and of pixels that run from 0 to 255
_LIMITS = 0.0, 255.0


def described(blocks: Tensor) -> tuple[Statistics, Features]:
    """The `statistics` of `blocks`, and their `features`."""
    if simd_serves(blocks, dtypes=(torch.float32, torch.float64)):
        return simd_steps.described(blocks)
    has_kernel = len(blocks) <= MOST_BLOCKS and triton_serves(_estimate_failure, blocks)
    return triton_steps.described(blocks) if has_kernel else _described(blocks)


def _described(blocks: Tensor) -> tuple[Statistics, Features]:
    found = statistics(blocks)
    return found, features(found)


def pooled(estimator: Estimator, rows: Tensor, usable: Tensor) -> Tensor:
    """`Estimator.pooled` for one plane. The kernel's sums are the same on any thread count."""
    if simd_serves(rows):
        return simd_steps.pooled(estimator, rows, usable)
    return estimator.pooled(rows[None], usable[None])


def plane_outputs(estimator: Estimator, inputs: Tensor) -> Tensor:
    if simd_serves(inputs):
        return simd_steps.plane_outputs(estimator, inputs)
    return estimator.plane_outputs(inputs)


def with_tone_restored(noisy: Tensor, denoised: Tensor, limits: tuple[float, float]) -> Tensor:
    """As in `tone`, but it may overwrite `denoised`."""
    if simd_serves(noisy, denoised):
        return simd_steps.with_tone_restored(noisy, denoised, limits)
    module = triton_steps if triton_serves(_tone_failure, noisy, denoised) else tone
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
        lambda: numbers(triton_steps.described(blocks.to(device))),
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
        lambda: triton_steps.with_tone_restored(
            noisy.to(device), denoised.to(device), _LIMITS
        ).cpu(),
        tone.with_tone_restored(noisy, denoised, _LIMITS),
        _TOLERANCE,
    )
