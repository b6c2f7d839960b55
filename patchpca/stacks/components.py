"""What a sample of a cube says about its bands: their noise and their principal components."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.arrays.planes import Planes
from patchpca.noise.bands import total_variance
from patchpca.noise.description import CELL
from patchpca.noise.sampling import BLOCK, MOST_BLOCKS
from patchpca.stacks import layer_noise, links, samples

# With this many bands, the others predict all of one but its noise, unless what they leave is
# more than this multiple of the σ that the band shows alone.
_MANY_BANDS, _UNPREDICTED = 12, 1.25
_RELATED = 0.4  # the least correlation of the detail in two bands that are mixed
_SHARED = 0.75  # if they leave less than this multiple, they have some of its noise too
_PIXELS_A_BAND = 8  # that such a prediction needs
# A component's noise is at most this multiple of what an eighth of the others reach. More than that
# is texture, which the bands have in common.
_NOISIEST = 2.5
_EMPTY = 1e-3  # a component's noise, if it comes from rounding alone
_CROWDED = 5  # sampled pixels that count as one, since they are smoothed and the blocks may overlap
_FEWEST_ALONG = 4  # blocks along a side, below which its last pixels are too many to leave out


class Components(NamedTuple):
    axes: Tensor  # (bands, bands), orthonormal rows, for bands that are divided by their `scales`
    scales: Tensor  # (bands,), each one's σ
    levels: Tensor  # (bands,), which multiply each axis's noise: 1, unless the bands share noise
    sources: Tensor  # (bands,), the band whose noise each one has: its own, unless it is a copy


def mosaics_of(cube: Planes) -> Planes:
    """The components improve with every pixel, so a small cube is its own sample."""
    down, across = (size // BLOCK for size in cube.extent[-2:])
    if min(down, across) < _FEWEST_ALONG or down * across > MOST_BLOCKS:
        return samples.mosaics_of(cube, MOST_BLOCKS)
    return Planes(*cube[:2]).at(np.s_[..., : down * BLOCK, : across * BLOCK])


def _details(blocks: Tensor) -> Tensor:
    """(bands, pixels): the blocks without their means, and 0 in the holes."""
    pixels = blocks.flatten(2).double()
    return (pixels - pixels.nanmean(2, keepdim=True)).nan_to_num_(0, 0, 0).flatten(1)


def _scales(noises: np.ndarray) -> Tensor:
    return torch.tensor(
        [one.sigma if 0 < one.sigma < math.inf else 1 for one in noises], dtype=torch.float64
    )


def noises_of(blocks: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """Each band's own estimate, corrected by how well the other bands predict it."""
    noises = np.array([layer_noise.estimate_from(band[None], size) for band in blocks])
    samples.fill_outliers(blocks, noises)
    noisy = np.flatnonzero([noise.sigma > 0 for noise in noises])
    pixels = blocks[noisy].flatten(2)
    whole = (pixels.amax(2) > pixels.amin(2)).all(0)  # blocks with no hole and no constant band
    details = _details(pixels[:, whole]) / _scales(noises[noisy])[:, None]
    count = min(details.shape[1], math.prod(size))
    if len(noisy) < 2 or count < _PIXELS_A_BAND * len(noisy):
        return noises
    covariance = details @ details.T / details.shape[1] + 1e-6 * torch.eye(len(noisy))
    left = (count / (count - len(noisy)) / torch.linalg.inv(covariance).diagonal()).sqrt()
    for band, ratio in zip(noisy, left.tolist(), strict=True):
        if _SHARED < ratio < (_UNPREDICTED if len(noisy) >= _MANY_BANDS else 1):
            noise = noises[band]
            # What is left may be the band's own picture. Its finest detail bounds the noise.
            finest = (
                samples.finest(blocks[band, None, whole].double() / noise.sigma).square().mean()
            )
            ratio = min(ratio, max(math.sqrt(finest / layer_noise.finest_share(noise, 1)), 1))
            spectrum = noise.spectrum / total_variance(torch.from_numpy(noise.spectrum)).item()
            noises[band] = replace(noise, sigma=noise.sigma * ratio, spectrum=spectrum)
    return noises


def _have_in_common(first: Tensor, second: Tensor) -> Tensor:
    """(bands, bands), from their `edge_pairs`, or from their finest detail twice."""
    shared, energy = first @ second.T / first.shape[1], first.square().mean(1)
    own = shared.diagonal().clamp_min(0)
    error = (energy.outer(energy) / first.shape[1]).sqrt()
    least = (_RELATED * own.outer(own).sqrt()).maximum(links.STANDARD_ERRORS * error)
    return (shared + shared.T).abs() / 2 > least


def components_of(blocks: Tensor, noises: np.ndarray, size: tuple[int, ...]) -> Components:
    """Bands that have nothing in common, or no noise, are not mixed."""
    scales = _scales(noises)
    blocks = blocks / scales[:, None, None, None, None]
    blocks -= blocks[..., 0, 0].flatten(1).nanmedian(1)[0].nan_to_num()[:, None, None, None, None]
    noisy = torch.tensor([0 < noise.sigma < math.inf for noise in noises])
    fine, coarse = (_have_in_common(*pair) for pair in links.edge_pairs(blocks))
    grain = samples.finest(blocks).flatten(1).nan_to_num_(0, 0, 0)
    sources = _sources(grain, noisy)
    mixed = noisy & (sources == torch.arange(len(noises)))
    related = (fine | coarse | _have_in_common(grain, grain)) & mixed & mixed[:, None]
    related.fill_diagonal_(True)
    for _ in range(len(noises).bit_length()):  # through one another, too
        related = related.float() @ related.float() > 0

    pixels = blocks - blocks.flatten(1).nanmean(1)[:, None, None, None, None]
    pixels.nan_to_num_(0, 0, 0)
    # What neighbouring pixels have in common counts extra, since it holds no noise.
    smooth = F.avg_pool2d(pixels.flatten(0, 1), 3, 1, 1).view(pixels.shape).lerp_(pixels, 0.25)
    covariance = pixels.flatten(1) @ smooth.flatten(1).T
    axes, levels = torch.zeros_like(covariance), torch.ones(len(noises), dtype=torch.float64)
    for family in related.unique(dim=0):
        if len(bands := family.nonzero()) == 1:
            axes[bands, bands] = 1
            continue
        crowding = len(bands) / min(pixels[0].numel(), math.prod(size))  # bands for each pixel
        variances, own = torch.linalg.eigh(covariance[bands, bands.T])
        is_estimated = all(noise.spectrum is not None for noise in noises[family.numpy()])
        if is_estimated and _share_noise(pixels[family], own, crowding):
            levels[family] = _levels_of(torch.tensordot(own.T, pixels[family], 1))
        else:
            own = _without_chance(variances, own, crowding)
        axes[bands, bands.T] = own.T
    return Components(axes.float(), scales, levels, sources)


def _sources(grain: Tensor, noisy: Tensor) -> Tensor:
    """For each band, the first that has the same `grain`, which is mostly the band itself."""
    same = torch.cdist(grain, grain) < _EMPTY * grain.norm(dim=1)
    return (same & noisy & noisy[:, None]).fill_diagonal_(True).byte().argmax(1)


def _without_chance(variances: Tensor, axes: Tensor, crowding: float) -> Tensor:
    """Principal `axes` (columns), with neutral ones in place of those that only noise has shaped.

    With few pixels for each band, such axes gather the noise that looks most like a picture.
    """
    means = variances.cumsum(0) / torch.arange(1, len(variances) + 1)
    edges = means * (1 + math.sqrt(_CROWDED * crowding)) ** 2  # by the Marchenko–Pastur law
    count = int(((variances <= edges) * torch.arange(1, len(axes) + 1)).max())
    bulk = axes[:, :count]
    # Of all the axes that span the same space, these are the nearest to single bands.
    turn = torch.linalg.eigh((bulk.T * torch.arange(len(axes))) @ bulk)[1]
    return torch.cat([bulk @ turn, axes[:, count:]], 1)


def _share_noise(pixels: Tensor, axes: Tensor, crowding: float) -> bool:
    """Whether the bands vary less along one of the `axes` than independent noise would."""
    cells = pixels.unflatten(4, (-1, CELL)).unflatten(3, (-1, CELL)).transpose(4, 5)
    cells = cells.reshape(len(pixels), -1, CELL**2)
    cells = cells - cells.mean(2, keepdim=True)
    # Masks, holes and the dark parts of sparse counts have less noise than σ says.
    noise = cells.square().mean(2).clamp_max(1).mean(1) @ axes.square()
    found = (axes.T @ cells.flatten(1)).square().mean(1)
    chance = max(1 - math.sqrt(2 * crowding), 0)
    return bool((found < (_SHARED * chance) ** 2 * noise).any())


def _levels_of(components: Tensor) -> Tensor:
    """Their noise, estimated anew."""
    count, pixels = len(components), components[0].numel()
    levels = torch.tensor(
        [layer_noise.estimate_from(one[None], (pixels,)).sigma for one in components]
    )
    usual = levels.sort(descending=True)[0][count // 8 + 1].item()
    # If the others are empty, the bands are copies of one picture, whose own estimate stands.
    return (levels.clamp_max(_NOISIEST * usual) if usual > _EMPTY else levels).double()
