"""From planes' pixels to their `PlaneNoise`s, with one wait for the device that they are on.

Blocks are (planes, N, C, BLOCK, BLOCK). Planes that need a second look get it as a smaller batch.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.noise import fullest, multiplicative, palette, position, steps, untrusted
from patchpca.noise.bands import RINGS
from patchpca.noise.blocks import Statistics
from patchpca.noise.description import Curve, Logarithm, PlaneNoise
from patchpca.noise.estimator import ENOUGH_BLOCKS, knots_of
from patchpca.noise.sampling import BLOCK, as_blocks, blocks_of, sample_lines
from patchpca.ops.steps import Shape
from patchpca.support.array_types import Array, moved_together
from patchpca.support.precision import CPU, LARGEST_VALUE, plain_torch
from patchpca.support.torch_private import under_torch_func

# How many sampled values are held at once. A GPU takes more, since each part costs it a wait.
_SAMPLES_ON_CPU, _SAMPLES_ON_GPU = 2**22, 2**25
# The log energy of chroma, relative to luma's, below which the channels differ by rounding alone.
_NO_CHROMA = -17
# Channels are mixed in float32, where one that is far from zero in its own σ would drown the rest.
_FINEST_NOISE = 2e-5
# Beside a pixel whose logarithm is this far above the detail's, no noise can be seen. It is a hole.
_WILDEST = 38
# Less noise than this share of the typical detail is none, so that drawings come back exactly.
_NEGLIGIBLE = 0.006
# An estimate that would remove under this share of σ² in every band is in doubt, and removes none.
_IN_DOUBT = 0.02
# Channels are divided by their gains, so one with no noise gets this share of the lowest other.
CLEAN_GAIN = 0.1
_SURELY_CLIPPED = 1.0  # log odds
# The statistics are logarithms in float32, which lose digits if the pixels' own is larger.
_PLAIN_LOGARITHM = 30
_FEW_BLOCKS = 24  # with fewer that are usable, a plane is searched for more
_NO_NOISE = PlaneNoise(0.0)


class _Layout(NamedTuple):
    """How the blocks lie in each plane."""

    spacing: float  # the pixels that each one stands for
    size: Shape | None = None  # which places them, so that the level may vary with position


class _Summary(NamedTuple):
    """What the host knows of each plane, along the first axis. None of it is a pixel."""

    pooled: np.ndarray
    levels: np.ndarray  # (C,), as in `Features`
    usable: np.ndarray  # how many blocks are
    brightness: np.ndarray  # (N,), as in `Features`
    farthest: np.ndarray  # (C,), the largest magnitude of a block's mean
    limits: np.ndarray  # (2,), the lowest and the highest value
    is_grey: np.ndarray  # although it has three channels
    may_be_drawn: np.ndarray  # with a palette
    is_hot: np.ndarray  # whether most blocks have hot pixels
    is_masked: np.ndarray  # whether many blocks of a grey plane may lie partly under a mask
    knees: np.ndarray  # of its `Logarithm`, or 0 if its noise does not multiply the signal
    level_maps: np.ndarray  # or None for even noise. `pooled` and `levels` have it divided out.


def estimate_planes(planes: Array, alpha: Array | None = None) -> np.ndarray:
    """A `PlaneNoise` for each of `planes` (..., c, H, W).

    `alpha` (..., 1, H, W) has the same leading axes, or all but the last of them.
    """
    if under_torch_func():
        raise ValueError(
            "noise cannot be estimated under a torch.func transform: "
            "call estimate_noise outside it, and pass the result as sigma"
        )
    return _in_parts(planes, planes.shape[-2:], alpha, blocks_of, planes)


def estimate_mosaics(
    mosaics: Array, size: Shape, alpha: Array | None = None, spare: Array | None = None
) -> np.ndarray:
    """The same for planes of this `size`, from the `mosaic_of` them and of their alpha.

    Without their `fullest_blocks` to `spare`, a small object can be missed.
    """
    return _in_parts(mosaics, size, alpha, as_blocks, spare)


def estimate(mosaic: Array, size: Shape, layers: int = 1) -> PlaneNoise:
    """From one mosaic, whose blocks may be spread over several `layers` of this `size`."""
    return _in_parts(mosaic, size, None, as_blocks, None, layers).item()


def _in_parts(
    planes: Array,
    size: Shape,
    alpha: Array | None,
    sample: Callable,
    spare: Array | None,
    layers: int = 1,
) -> np.ndarray:
    """Halves the batch until its samples fit the bound. `spare` is searched for small objects."""
    batch = tuple(planes.shape[:-3])
    if math.prod(size) < BLOCK**2 or 0 in batch:  # too few pixels to tell noise from detail
        return np.full(batch, _NO_NOISE)
    if alpha is not None and alpha.ndim < planes.ndim:
        alpha = alpha[..., None, :, :, :]
    on_gpu = isinstance(planes, Tensor) and not planes.is_cpu
    usual = tuple(map(len, sample_lines(*size)))
    sides = tuple(planes.shape[-2:]) if sample is as_blocks else usual
    samples = math.prod((*planes.shape[:-2], *sides))
    if math.prod(batch) > 1 and samples > (_SAMPLES_ON_GPU if on_gpu else _SAMPLES_ON_CPU):
        axis, half, halves = batch.index(max(batch)), max(batch) // 2, []
        for part in (slice(half), slice(half, None)):
            index = (*[slice(None)] * axis, part)
            own_alpha = alpha if alpha is None or alpha.shape[axis] == 1 else alpha[index]
            own_spare = None if spare is None else spare[index]
            halves.append(_in_parts(planes[index], size, own_alpha, sample, own_spare))
        return np.concatenate(halves, axis)
    blocks = sample(planes)
    with plain_torch(blocks.device):
        if alpha is not None:
            blocks.masked_fill_(sample(alpha) == 0, torch.nan)
        of_blocks = _of_any_range if blocks.dtype == torch.float64 else _of_blocks
        placed = tuple(size) if sides == usual and min(size) >= position.SHORTEST_SIDE else None
        usable = np.empty(math.prod(batch))
        each = blocks.view(-1, *blocks.shape[-4:])
        layout = _Layout(layers * math.prod(size) / each.shape[1], placed)
        noises = of_blocks(each, layout, usable=usable).reshape(batch)
    if spare is None or usable.min() >= _FEW_BLOCKS or not fullest.has_gaps(size):
        return noises
    for at in map(tuple, np.argwhere(usable.reshape(batch) < _FEW_BLOCKS).tolist()):
        if (fullest.fullness(blocks[at]) >= 0).sum() < _FEW_BLOCKS:  # or they only have holes
            hidden = None
            if alpha is not None and sample is blocks_of:
                hidden = alpha[tuple(np.mod(at, alpha.shape[:-3]).astype(int).tolist())]
            mosaic = fullest.fullest_blocks(spare[at], hidden)
            if not mosaic.isnan().all():
                noises[at] = estimate(mosaic, size)
    return noises


def _of_any_range(blocks: Tensor, layout: _Layout, usable: np.ndarray) -> np.ndarray:
    """float64 may have any range, and float32's markers of holes."""
    typical = blocks[..., 0, 0].flatten(1).abs().cpu().nanmedian(1)[0]
    if not (blocks.is_cpu and blocks.amin() >= -LARGEST_VALUE and blocks.amax() <= LARGEST_VALUE):
        largest = LARGEST_VALUE * typical.nan_to_num().clamp_min(1).to(blocks).view(-1, 1, 1, 1, 1)
        blocks.masked_fill_(blocks.abs() > largest, torch.nan)
    units = {}
    for plane, value in enumerate(typical.tolist()):
        if 0 < value < math.inf and abs(math.log(value)) >= _PLAIN_LOGARITHM:
            units[plane] = 2.0 ** (math.frexp(value)[1] - 1)  # a power of two rounds no pixel
            blocks[plane] /= units[plane]
    noises = _of_blocks(blocks, layout, usable=usable)
    for plane, unit in units.items():
        noise = noises[plane]
        curve = noise.curve and Curve(noise.curve.brightness * unit, noise.curve.variance)
        limits = noise.limits and (noise.limits[0] * unit, noise.limits[1] * unit)
        logarithm = noise.logarithm and noise.logarithm._replace(knee=noise.logarithm.knee * unit)
        noises[plane] = replace(
            noise, sigma=noise.sigma * unit, curve=curve, limits=limits, logarithm=logarithm
        )
    return noises


def _of_blocks(
    blocks: Tensor, layout: _Layout, repairs: int = 2, usable: np.ndarray | None = None
) -> np.ndarray:
    """Holes may hide hot pixels, so a plane can need a second of its `repairs`.

    `usable` is filled with the number of each plane's blocks that are.
    """
    planes, count, channels = blocks.shape[:3]
    if channels not in (1, 3):
        even = layout._replace(size=None)
        each = _of_blocks(blocks.transpose(1, 2).reshape(-1, count, 1, BLOCK, BLOCK), even)
        overall = _of_blocks(blocks.mean(2, keepdim=True), even, usable=usable)
        return np.array(list(map(_of_separate_channels, each.reshape(planes, -1), overall)))
    summary, noises = _summarised(blocks, layout.size), np.full(planes, _NO_NOISE)
    if usable is not None:
        usable[:] = summary.usable
    pending, ceilings = summary.usable > 0, summary.levels.max(1) / 2 + _WILDEST
    if (busy := summary.may_be_drawn).any():
        pending[busy] &= np.logical_not(palette.are_drawn(_chosen(blocks, busy)))
    is_wild = np.log(np.abs(summary.limits).max(1)) > ceilings
    doubtful = is_wild | summary.is_hot | summary.is_masked | (summary.usable < count / 2)
    if repairs and doubtful.any():
        repaired, ceilings = _chosen(blocks, doubtful), np.where(is_wild, ceilings, np.inf)
        kept = untrusted.repair(
            repaired, ceilings[doubtful], summary.is_hot[doubtful], summary.is_masked[doubtful]
        )
        doubtful[doubtful] = changed = (kept < 1) | is_wild[doubtful]
        if changed.any():  # filled pixels carry hardly any noise of their own
            found = _of_blocks(_chosen(repaired, changed), layout, repairs - 1)
            pairs = zip(found, kept[changed], strict=True)
            noises[doubtful] = [replace(it, sigma=it.sigma / math.sqrt(k)) for it, k in pairs]
            pending &= ~doubtful
    if (grey := pending & summary.is_grey).any():
        firsts = _chosen(blocks[:, :, :1], grey).contiguous()
        noises[grey] = list(map(_in_rgb, _of_blocks(firsts, layout)))
    if (rest := pending & ~grey).any():
        noises[rest] = _predicted(_Summary(*(part[rest] for part in summary)), layout.spacing)
    if (multiplied := rest & (summary.knees > 0)).any():
        own, knees = _chosen(blocks, multiplied), summary.knees[multiplied]
        noises[multiplied] = _with_logarithms(own, knees, noises[multiplied], layout.spacing)
    return noises


def _in_rgb(grey: PlaneNoise) -> PlaneNoise:
    if grey.spectrum is None:
        return grey
    logarithm = grey.logarithm and grey.logarithm._replace(noise=_in_rgb(grey.logarithm.noise))
    return replace(grey, spectrum=grey.spectrum * [[3], [0], [0]], logarithm=logarithm)


def _with_logarithms(
    blocks: Tensor, knees: np.ndarray, noises: np.ndarray, spacing: float
) -> list[PlaneNoise]:
    logarithms = multiplicative.logarithm(blocks, blocks.new_tensor(knees).view(-1, 1, 1, 1, 1))
    inner = _predicted(_summarised(logarithms.float()), spacing)
    return [
        replace(noise, limits=None, logarithm=Logarithm(knee, replace(own, limits=None)))
        if noise.sigma and own.sigma
        else noise
        for noise, knee, own in zip(noises, knees.tolist(), inner, strict=True)
    ]


def _chosen(blocks: Tensor, planes: np.ndarray) -> Tensor:
    return blocks.index_select(0, torch.from_numpy(np.flatnonzero(planes)).to(blocks.device))


def _of_separate_channels(each: np.ndarray, overall: PlaneNoise) -> PlaneNoise:
    """For a caller's model that is neither grey nor RGB. Its channels' noise is independent."""
    spectra = [one.spectrum for one in each if one.spectrum is not None]
    if not spectra:
        return _NO_NOISE
    sigmas = np.array([one.sigma for one in each])
    sigma = math.hypot(*sigmas) / math.sqrt(len(each))
    gains = np.where(sigmas > 0, sigmas, CLEAN_GAIN * sigmas[sigmas > 0].min()) / sigma
    return PlaneNoise(sigma, np.mean(spectra, 0).repeat(len(each), 0), gains, overall.curve)


def _summarised(blocks: Tensor, size: Shape | None = None) -> _Summary:
    planes, _, channels = blocks.shape[:3]
    found, (rows, means, levels) = steps.block_features(blocks.flatten(0, 1), planes)
    layers = steps.shipped_estimator(channels, blocks.device).of_blocks
    pooled = steps.network(rows, layers, means == means)
    energies = found.spectral[..., : len(RINGS)].amax(3)
    parts = [pooled, levels, torch.cat([energies, found.values, *untrusted.clues(found)], 2)]
    parts = moved_together([*parts, *found] if size else parts, CPU)
    # NumPy takes far less time than torch for each small step.
    columns = parts[2].numpy().transpose(2, 0, 1).astype(float, "C")
    axes, colours = columns[:channels], columns[channels : 2 * channels]
    brightness, (low, high, *clues) = colours.sum(0) / channels, columns[2 * channels :]
    limits = np.array([np.fmin.reduce(low, 1), np.fmax.reduce(high, 1)]).T
    usable, finest, flattest = (brightness == brightness).sum(1), clues[2], clues[-1]
    pooled, levels, maps = parts[0].numpy(), parts[1].numpy().astype(float), np.full(planes, None)
    if size:
        maps = position.level_maps(Statistics(*parts[3:]), size, pooled, levels)
    masked = untrusted.may_be_masked(brightness, low, high, clues[1])
    return _Summary(
        pooled,
        levels,
        usable,
        brightness,
        np.fmax.reduce(np.abs(colours), 2).T,
        limits,
        ~(axes[1:] - axes[0] >= _NO_CHROMA).any((0, 2)) & (channels > 1),
        palette.may_be_drawn(low, high, limits),
        untrusted.are_hot(brightness, low, high, clues).sum(1) > usable / 2,
        (masked.sum(1) > usable / 2) & (channels == 1),
        multiplicative.knees_of(brightness, finest, flattest, limits[:, 0]),
        maps,
    )


def _believed(
    rings: np.ndarray, sigmas: np.ndarray, summary: _Summary, spacing: float
) -> np.ndarray:
    """As much of grey planes' power in the `rings` as there is reason to remove.

    Grey noise that is not white has the spectrum of grass, or of a brain's folds. It gives itself
    away only by lying on a whole picture, and shrinks to its white part if few blocks show one.
    """
    contrast = np.nanvar(summary.brightness / sigmas[:, None], 1)
    seen = summary.usable * spacing / BLOCK**2 * contrast / (contrast + 1)
    white, belief = np.minimum(rings, rings[:, -1:]), np.minimum(seen / ENOUGH_BLOCKS, 1)
    return white * (rings / white) ** belief[:, None]


def _predicted(summary: _Summary, spacing: float) -> list[PlaneNoise]:
    levels, is_rgb = summary.levels, summary.levels.shape[1] > 1
    prediction = steps.prediction(summary.pooled, levels, summary.usable)
    log_variance, log_spectrum, log_gains, log_curve, clipped = prediction
    sigmas, spectra = np.exp(log_variance / 2), np.exp(log_spectrum - log_variance[:, None, None])
    if not is_rgb:
        rings = spectra[:, 0, : len(RINGS)]
        rings[:] = _believed(rings, sigmas, summary, spacing)
    spectra[spectra.max((1, 2)) < _IN_DOUBT] *= _IN_DOUBT**2
    finest = _FINEST_NOISE * summary.farthest / sigmas[:, None]
    gains = np.maximum(np.exp(log_gains), np.minimum(finest, 1))
    curves = list(map(Curve, knots_of(summary.brightness, summary.limits), np.exp(log_curve)))
    negligible = _NEGLIGIBLE * np.exp(levels.max(1) / 2)
    noises = []
    for i, (sigma, pair) in enumerate(zip(sigmas.tolist(), summary.limits.tolist(), strict=True)):
        limits = tuple(pair) if is_rgb and clipped[i] > _SURELY_CLIPPED else None
        own_gains, level_map = gains[i] if is_rgb else None, summary.level_maps[i]
        noise = PlaneNoise(sigma, spectra[i], own_gains, curves[i], limits, level_map)
        noises.append(_NO_NOISE if sigma < negligible[i] else noise)
    return noises
