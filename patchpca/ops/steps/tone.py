"""The kernels of the tone correction, which `retouch/tone.py` defines."""

from typing import Any

import torch
from torch import Tensor, nn

from patchpca.ops.backends import simd
from patchpca.ops.backends.triton_pixels import strip_programs
from patchpca.ops.backends.triton_runner import Launch, start_on
from patchpca.ops.steps import EPS, Check, Kernel, Move, Shape, random
from patchpca.ops.steps.estimate import layer_fields


def _simd(denoised: Tensor, noisy: Tensor, limits: Tensor, network: nn.Sequential) -> Tensor:
    """It overwrites `denoised`: new memory would cost half as much as the whole correction."""
    denoised, sizes = denoised.contiguous(), (len(noisy), *noisy.shape[2:])
    ends, layers = limits.contiguous(), layer_fields(network)
    simd.run("restore_tone", denoised, noisy.contiguous(), *sizes, ends, *layers)
    return denoised


def _triton(denoised: Tensor, noisy: Tensor, limits: Tensor, network: nn.Sequential) -> Tensor:
    from patchpca.kernels import tone

    noisy, denoised = noisy.contiguous(), denoised.contiguous()
    (n, _, height, width), cell = noisy.shape, tone.CELL.value
    down, across = -(-height // cell), -(-width // cell)
    cells, shift = (noisy.new_empty(n, c, down, across) for c in (tone.STATISTICS.value, 3))
    image = limits.contiguous(), height, width
    summing, adding = strip_programs(noisy, cell, cell), strip_programs(noisy, cell)
    shifting, weights = -(-down * across // tone.CELLS.value), network.parameters()
    launches = (
        (tone.cell_statistics_kernel, 3 * summing, (cells, noisy, denoised, *image, summing)),
        (tone.tone_shift_kernel, shifting, (shift, cells, down, across, shifting, *weights)),
        (tone.shifted_kernel, 3 * adding, (denoised, shift, *image, adding)),
    )
    start_on(noisy, [Launch(kernel, n * each, given, {}) for kernel, each, given in launches])
    return denoised


KERNELS = {"simd": Kernel(_simd), "triton": Kernel(_triton)}


def _photo(move: Move, shape: Shape, dtype: torch.dtype) -> list[Any]:
    """Clean, and with noise that is clipped on the left and right. The second has no limits."""
    clean = torch.linspace(0, 255, shape[3], dtype=dtype) + 10 * random((*shape[:3], 1), 0)
    limits = torch.tensor([[5, 250], [torch.nan] * 2, [12, 240]], dtype=dtype)[: shape[0]]
    low, high = limits.T[..., None, None, None]
    noisy = (clean + 60 * (random(shape, 1) - 0.5)).fmax(low).fmin(high)
    return [move(clean), move(noisy), move(limits)]


_EXAMPLES = (3, 3, 9, 21), (3, 3, 21, 75), (1, 3, 3, 2), (1, 3, 133, 1030)
CHECK = Check("tone", _photo, _EXAMPLES, rounding=8 * EPS, on_gpu=1e-2)
