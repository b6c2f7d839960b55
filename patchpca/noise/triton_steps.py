"""The launches of the Triton kernels that stand in for this package's plain torch."""

import torch
from torch import Tensor

from patchpca.noise import blocks as plain
from patchpca.noise.description import CELL
from patchpca.noise.estimator import Features, feature_count
from patchpca.ops.backends.triton_pixels import strip_programs
from patchpca.ops.backends.triton_runner import Launch, start_on
from patchpca.retouch.tone import shipped_network


def described(blocks: Tensor) -> tuple[plain.Statistics, Features]:
    from patchpca.kernels.block_features import ROWS, block_features_kernel
    from patchpca.kernels.block_statistics import block_statistics_kernel

    def room(*shape: int) -> Tensor:
        return blocks.new_empty(count, *shape)

    count, channels = blocks.shape[:2]
    found = plain.Statistics(
        room(channels, plain.SPECTRAL),
        room(channels, plain.LOCAL),
        room(channels),
        room(plain.SHAPES),
        room(channels + 2),
    )
    width, constants = feature_count(channels), {"CHANNELS": channels}
    features = Features(room(width), room(), blocks.new_empty(channels))
    *matrices, _ = plain.matrices_for(channels, blocks.device)
    launches = (
        Launch(block_statistics_kernel, count, (*found, blocks.contiguous(), *matrices), constants),
        Launch(
            block_features_kernel,
            -(-count // ROWS.value),
            (*features, *found, count),
            constants | {"WIDTH": width},
        ),
    )
    start_on(blocks, launches)
    return found, features


def with_tone_restored(noisy: Tensor, denoised: Tensor, limits: tuple[float, float]) -> Tensor:
    from patchpca.kernels import tone

    noisy, denoised = noisy.contiguous(), denoised.contiguous()
    n, channels, height, width = noisy.shape
    down, across = -(-height // CELL), -(-width // CELL)
    cells, shift = (
        noisy.new_empty(n, planes, down, across) for planes in (tone.STATISTICS.value, 3)
    )
    out, image = torch.empty_like(denoised), (*map(float, limits), height, width)
    summing, adding = strip_programs(noisy, CELL, CELL), strip_programs(noisy, CELL)
    shifting = -(-down * across // tone.CELLS.value)
    network = shipped_network(noisy.device).parameters()
    launches = (
        (
            tone.cell_statistics_kernel,
            channels * summing,
            (cells, noisy, denoised, *image, summing),
        ),
        (tone.tone_shift_kernel, shifting, (shift, cells, down, across, shifting, *network)),
        (tone.shifted_kernel, channels * adding, (out, denoised, shift, *image, adding)),
    )
    start_on(out, [Launch(kernel, n * each, given, {}) for kernel, each, given in launches])
    return out
