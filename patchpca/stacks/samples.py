"""The blocks of each layer from which a stack's noise and its links are read."""

import math

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays import outliers, untrusted
from patchpca.arrays.planes import Planes
from patchpca.noise.bands import BANDS, RINGS, total_variance
from patchpca.noise.blocks import largest_value, matrices_for
from patchpca.noise.description import CELL
from patchpca.noise.filling import fill_rim
from patchpca.noise.sampling import BLOCK, as_blocks, mosaic_of
from patchpca.ops import fused
from patchpca.support.array_types import as_tensor
from patchpca.support.precision import CPU, LARGEST_VALUE

_FEWEST_BLOCKS, _ENOUGH_BLOCKS, _LAYER_BLOCKS = 16, 42, 128
_RAGGED = 0.3  # the outline of a mask, over its area or that of the rest
_STRUCK = 3  # a block's range, over that of the same block in a layer beside it
_DOUBTFUL = 3  # times σ, so that only outliers which could sway a whole layer are found
_FEWEST_KNOWN = 0.25  # the share of a block's pixels
_WILDEST = 1e15  # whose square leaves room for sums in float32

# Weights that turn a spectrum into its variance, and into its mean power in the broadest rings.
ALL = total_variance(torch.eye(BANDS, device="cpu")[:, None]).numpy()
ALL[len(RINGS) :] = 0  # a block's rings hold its stripes
BROAD = np.pad(ALL[:3] / ALL[:3].sum(), (0, BANDS - 3))


def block_count(shape: tuple[int, ...], most: int = _LAYER_BLOCKS) -> int:
    """For layers (c, H, W). Small colour ones give a share of their blocks, to save time."""
    whole = math.prod(shape[1:]) // BLOCK**2
    count = max(whole // shape[0], min(whole, _ENOUGH_BLOCKS), _FEWEST_BLOCKS)
    return min(count, most)


def mosaics_of(planes: Planes, most: int = _LAYER_BLOCKS) -> Planes:
    """The sampled blocks of each layer, in the same kind of array."""
    count = block_count(planes.pixels.shape[-3:], most)
    return Planes(*planes[:2]).map(lambda one: mosaic_of(one, count))


def blocks_of(mosaics: Planes, side: int = BLOCK) -> Tensor:
    """(layers, count, c, side, side) on the CPU, with NaN in the holes."""
    pixels, visible, _ = mosaics.map(lambda one: as_blocks(as_tensor(one).cpu(), side))
    largest = largest_value(pixels)
    if not (-largest < pixels.amin() and pixels.amax() < largest):
        pixels.masked_fill_(pixels.abs() >= largest, math.nan)
    return pixels if visible is None else pixels.masked_fill_(visible == 0, math.nan)


def fill_outliers(blocks: Tensor, noises: np.ndarray) -> bool:
    """Put guesses in their place, as the pipeline does for a method. True if there may be any."""
    sigmas = blocks.new_tensor(
        [one.sigma * max(one.largest_level, 1) or math.inf for one in noises]
    )
    scaled = (
        (blocks / sigmas.view(-1, 1, 1, 1, 1)).clamp_(-LARGEST_VALUE / 2, LARGEST_VALUE / 2).float()
    )
    if (found := find_outliers(scaled)) is not None:
        some = blocks[found[0]]
        blocks[found[0]] = some.masked_fill_(fill_rim(some, found[1]), math.nan)
    return found is not None


def find_outliers(scaled: Tensor) -> tuple[Tensor, Tensor] | None:
    """Which blocks (layers, count, c, h, w) in units of σ may hold any, and where in those."""
    findings = np.asarray(fused.read_in(scaled.flatten(0, 1), survey=True).findings)
    peaks = torch.from_numpy(fused.top_prominence(findings).max((1, 2)) > untrusted.OUTLIER)
    # A track or a blot has no lone peak, but gives its block a range that the next layers lack.
    ranges = scaled.flatten(2).amax(2) - scaled.flatten(2).amin(2)
    struck = ranges > _STRUCK * ranges.roll(1, 0).fmin(ranges.roll(-1, 0)) + untrusted.OUTLIER
    if not (suspects := peaks.view(struck.shape) | struck).any():
        return None
    own = scaled[suspects]
    return suspects, untrusted.are_outliers(own, 1) | outliers.find(own, own.new_tensor(_DOUBTFUL))


def without_mask(blocks: Tensor) -> Tensor:
    """With NaN wherever one value fills whole areas, as around a skull-stripped brain.

    Blocks that reach into such an area would seem to have less noise, and to repeat it.
    """
    first = blocks[:, :, 0]
    cells = first.unflatten(3, (-1, CELL)).unflatten(2, (-1, CELL))
    corners = cells[..., 0, :, 0]
    constant = (cells.diagonal(0, 3, 5) == corners[..., None]).all(4)
    if constant.any():  # the diagonals alone mostly settle it, in a quarter of the time
        constant = (cells == corners[..., None, :, None]).all(5).all(3)
    if not constant.any():
        return blocks
    masked = first == corners[constant].mode()[0]
    # Zero counts and clipped noise are scattered among the other pixels instead.
    outline, area = masked.diff().sum(), masked.sum()
    if outline > _RAGGED * area.minimum(masked.numel() - area):
        return blocks
    return blocks.masked_fill(masked[:, :, None], math.nan)


def standardised(blocks: Tensor) -> tuple[Tensor, float]:
    """In float32, about a typical value and in units of a typical step, and that unit."""
    pixels = blocks[..., BLOCK // 2, BLOCK // 2 : BLOCK // 2 + 2]
    steps = pixels.diff().abs()
    unit = steps[steps > 0].median().nan_to_num(1).item()
    scaled = (blocks - pixels.nanmedian().nan_to_num()).div_(unit)
    return scaled.clamp_(-_WILDEST, _WILDEST).float(), unit


def known_mean(values: np.ndarray) -> np.ndarray:
    """Along the second axis. NumPy's `nanmean` would warn where none is known."""
    return np.nansum(values, 1) / (values == values).sum(1)


def quantile(values: np.ndarray, share: float = 0.5) -> float:
    """Many times quicker than NumPy's, on so few values."""
    return np.sort(values)[int(share * len(values))]


def band_energies(blocks: Tensor) -> np.ndarray:
    """(..., BANDS), which white noise gives its variance. NaN if too little of a block is known."""
    matrices, means, known = matrices_for(1, CPU), blocks.mean((-2, -1), True), None
    if means.isnan().any():
        means, known = blocks.nanmean((-2, -1), True), blocks.isfinite().float().mean((-2, -1))
    # With the blocks' rows outermost, each axis is transformed by one large product.
    rows = blocks.new_empty(BLOCK, *blocks.shape[:-2], BLOCK)
    torch.sub(blocks, means, out=rows.movedim(0, -2))
    rows = matrices.whole @ (rows if known is None else rows.nan_to_num_()).view(BLOCK, -1)
    squares = (rows.view(-1, BLOCK) @ matrices.whole.T).square_().view(BLOCK, -1, BLOCK)
    energies = (squares @ matrices.bands.view(BLOCK, BLOCK, -1)[..., :BLOCK]).sum(0)
    energies = energies[:, :BANDS].unflatten(0, blocks.shape[:-2])
    if known is not None:
        energies /= known.where(known >= _FEWEST_KNOWN, math.nan)[..., None]
    return energies.numpy()
