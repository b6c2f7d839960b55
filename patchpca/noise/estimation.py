"""From a plane's pixels to its `PlaneNoise`, with one wait for the device that they are on."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.array_types import Array
from patchpca.noise import steps
from patchpca.noise.bands import RINGS
from patchpca.noise.blocks import largest_value
from patchpca.noise.description import Curve, PlaneNoise
from patchpca.noise.estimator import knots_of, plane_inputs
from patchpca.noise.sampling import BLOCK, as_blocks, blocks_of
from patchpca.noise.steps import shipped_estimator
from patchpca.precision import LARGEST_VALUE, no_autocast
from patchpca.torch_private import under_torch_func

# The log energy of chroma, relative to luma's, below which the channels differ by rounding alone.
_NO_CHROMA = -17
# Channels are mixed in float32, where one that is far from zero in its own σ would drown the rest.
_FINEST_NOISE = 2e-5
# Beside a pixel whose logarithm is this far above the detail's, no noise can be seen. It is a hole.
_WILDEST = 38
# Less noise than this share of the typical detail is none, so that drawings come back exactly.
_NEGLIGIBLE = 0.006
# Channels are divided by their gains, so one with no noise gets this share of the lowest other.
_CLEAN_GAIN = 0.1
_SURELY_CLIPPED = 1.0  # log odds
# The statistics are logarithms in float32, which lose digits if the pixels' own is larger.
_PLAIN_LOGARITHM = 30


class _Summary(NamedTuple):
    """All that leaves the device. None of it is a pixel."""

    pooled: Tensor
    levels: Tensor
    values: np.ndarray  # (usable blocks, C + 2), as in `Statistics`
    is_grey: bool


@torch.no_grad()
def estimate_planes(planes: Array, alpha: Array | None = None) -> np.ndarray:
    """A `PlaneNoise` for each of `planes` (..., c, H, W), with `alpha` (..., 1, H, W) if any."""
    if under_torch_func():
        raise ValueError(
            "noise cannot be estimated under a torch.func transform: "
            "call estimate_noise outside it, and pass the result as sigma"
        )
    noises = np.empty(planes.shape[:-3], object)
    for index in np.ndindex(noises.shape):
        own_alpha = None if alpha is None else blocks_of(alpha[index[:-1]])
        noises[index] = _of_sample(blocks_of(planes[index]), planes.shape[-2:], own_alpha)
    return noises


@torch.no_grad()
def estimate(mosaic: Array, size: tuple[int, ...], alpha: Array | None = None) -> PlaneNoise:
    """The noise of a plane of this `size`, from the `mosaic_of` it and of its alpha."""
    return _of_sample(as_blocks(mosaic), size, None if alpha is None else as_blocks(alpha))


def _of_sample(blocks: Tensor, size: tuple[int, ...], alpha: Tensor | None) -> PlaneNoise:
    if math.prod(size) < BLOCK**2:  # too few pixels to tell noise from detail
        return PlaneNoise(0.0)
    with no_autocast(blocks):
        if alpha is not None:
            blocks.masked_fill_(alpha == 0, torch.nan)
        return _of_any_range(blocks) if blocks.dtype == torch.float64 else _of_blocks(blocks)


def _of_any_range(blocks: Tensor) -> PlaneNoise:
    """float64 may have any range, and float32's markers of holes."""
    typical = blocks[..., 0, 0].abs().nanmedian().item()
    largest = LARGEST_VALUE * max(1, typical)
    if not (blocks.is_cpu and -largest <= blocks.amin() and blocks.amax() <= largest):
        blocks.masked_fill_(blocks.abs() > largest, torch.nan)
    if not 0 < typical < math.inf or abs(math.log(typical)) < _PLAIN_LOGARITHM:
        return _of_blocks(blocks)
    unit = 2.0 ** (math.frexp(typical)[1] - 1)  # a power of two, so that no pixel is rounded
    noise = _of_blocks(blocks.div_(unit))
    return replace(
        noise,
        sigma=noise.sigma * unit,
        curve=noise.curve and Curve(noise.curve.brightness * unit, noise.curve.variance),
        limits=noise.limits and (noise.limits[0] * unit, noise.limits[1] * unit),
    )


def _of_blocks(blocks: Tensor) -> PlaneNoise:
    if blocks.shape[1] not in (1, 3):
        return _of_separate_channels(blocks)
    channels, summary, kept = blocks.shape[1], _summarised(blocks), 1.0
    if len(summary.values):
        reach, level = np.abs(summary.values).max(), summary.levels.max().item() / 2
        if math.log(reach) - level > _WILDEST:
            wild = (blocks.abs().log() - level > _WILDEST).any(1, keepdim=True)
            blocks = blocks.masked_fill(wild, torch.nan)
            summary = _summarised(blocks)
    if len(summary.values) < len(blocks) / 2:
        blocks, kept = _with_scattered_holes_filled(blocks)
        summary = _summarised(blocks) if kept < 1 else summary
    if not len(summary.values):
        return PlaneNoise(0.0)
    if summary.is_grey:
        grey = _of_blocks(blocks.mean(1, keepdim=True))
        if grey.spectrum is None:
            return grey
        return replace(grey, spectrum=np.pad(channels * grey.spectrum, ((0, channels - 1), (0, 0))))
    noise = _described(summary)
    if noise.sigma < _NEGLIGIBLE * math.exp(summary.levels.max().item() / 2):
        return PlaneNoise(0.0)
    # Filled pixels carry hardly any noise of their own.
    return replace(noise, sigma=noise.sigma / math.sqrt(kept))


def _of_separate_channels(blocks: Tensor) -> PlaneNoise:
    """For a caller's model that is neither grey nor RGB. Its channels' noise is independent."""
    each = [_of_blocks(channel.contiguous()) for channel in blocks.split(1, 1)]
    spectra = [one.spectrum for one in each if one.spectrum is not None]
    if not spectra:
        return PlaneNoise(0.0)
    sigmas = np.array([one.sigma for one in each])
    sigma = math.hypot(*sigmas) / math.sqrt(len(each))
    gains = np.where(sigmas > 0, sigmas, _CLEAN_GAIN * sigmas[sigmas > 0].min()) / sigma
    spectrum = np.mean(spectra, 0).repeat(len(each), 0)
    return PlaneNoise(sigma, spectrum, gains, _of_blocks(blocks.mean(1, keepdim=True)).curve)


def _summarised(blocks: Tensor) -> _Summary:
    channels = blocks.shape[1]
    found, (rows, brightness, levels) = steps.described(blocks)
    pooled = steps.pooled(rows, ~brightness.isnan(), shipped_estimator(channels, blocks.device))
    parts = [pooled, levels, found.values, found.spectral[..., : len(RINGS)].amax(2)]
    if not blocks.is_cpu:
        together = torch.cat([part.flatten().to(blocks.dtype) for part in parts]).cpu()
        pieces = together.split([part.numel() for part in parts])
        parts = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
    # NumPy takes far less time than torch for each small step.
    values, energies = parts[2].numpy(), parts[3].numpy()
    usable = ~np.isnan(values[:, 0])
    is_grey = channels > 1 and bool(
        (energies[:, 1:] - energies[:, :1] < _NO_CHROMA).all(where=usable[:, None])
    )
    return _Summary(parts[0].float(), parts[1].double(), values[usable].astype(float), is_grey)


def _described(summary: _Summary) -> PlaneNoise:
    pooled, levels, values, _ = summary
    channels = len(levels)
    estimator = shipped_estimator(channels, pooled.device)
    outputs = steps.plane_outputs(plane_inputs(pooled, pooled.new_tensor([len(values)])), estimator)
    log_variance, log_spectrum, log_gains, log_curve, clipped = (
        one.numpy()[0].astype(float) for one in estimator.read(outputs, levels[None])
    )
    sigma, columns = math.exp(log_variance / 2), np.ascontiguousarray(values.T)
    means, limits = columns[:channels], np.array([columns[-2].min(), columns[-1].max()])
    knots = knots_of(torch.from_numpy(means.mean(0)), *torch.from_numpy(limits))
    finest = _FINEST_NOISE * np.abs(means).max(1) / sigma
    return PlaneNoise(
        sigma,
        np.exp(log_spectrum - log_variance),
        np.maximum(np.exp(log_gains), np.minimum(finest, 1)) if channels > 1 else None,
        Curve(knots.numpy(), np.exp(log_curve)),
        tuple(limits.tolist()) if channels > 1 and clipped > _SURELY_CLIPPED else None,
    )


def _with_scattered_holes_filled(blocks: Tensor) -> tuple[Tensor, float]:
    """Holes get the mean of their neighbours, if any. Also the share of pixels that were known."""
    known = blocks.abs() < largest_value(blocks)
    if known.all():
        return blocks, 1.0
    total, count = (F.avg_pool2d(x, 3, 1, 1) for x in (blocks.where(known, 0), known.to(blocks)))
    filled = blocks.where(known, total / count)
    whole = filled.isfinite().flatten(1).all(1)
    return filled, known[whole].float().mean().nan_to_num(1).item()
