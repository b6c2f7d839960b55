"""The noise of many bands, measured from what they do not have in common.

What the other bands cannot predict of one says how the noise differs between bands and places.
That may still hold signal, so the level comes from the Marchenko–Pastur law in each cell, where
the signal needs few components.

Runs of bands are read side by side, so most tensors here are (runs, cells or 1, bands or 1). They
are in the sample's units, and NaN for a cell that has too few pixels.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.bands import total_variance, white_spectrum
from patchpca.noise.description import Curve, LevelMap, PlaneNoise
from patchpca.noise.estimation import estimate_mosaics
from patchpca.noise.sampling import BLOCK, MOST_BLOCKS, as_blocks
from patchpca.stacks.cells import FEWEST_BANDS, Grid, Sample, hide_outliers
from patchpca.stacks.components import MANY_BANDS, chance_count
from patchpca.stacks.families import STANDARD_ERRORS, Families

_RUN, _PIXELS_A_BAND = 64, 3  # the bands that predict one another, and the pixels that this needs
_FEWEST_PIXELS = 32  # in a cell
# More than this multiple of the variance that a band shows as a picture is no noise. If far less is
# found, some bands were computed from the others.
_UNPREDICTED, _LEAST = 2.25, 1e-3
_DOUBT = 1.5  # by how much that variance may be off, as a share, if it is read from one block
_PATCHY = 1.5  # how much less evenly than the others' a band's remainder lies, if it is no noise
_ROOM = 0.3  # the least share of a cell's components that have to be noise
_WHITE = 0.1  # the most correlation between neighbours, in noise that counts as white
_PRICE = 4  # of a cell's own level, as twice a log likelihood


class _Cells(NamedTuple):
    means: Tensor
    grams: Tensor  # (runs, cells, bands, bands): sums of products
    counts: Tensor  # of the pixels


class _Lines(NamedTuple):
    """Variance against brightness, for each band. It stays level below the `foot`."""

    foot: Tensor
    lowest: Tensor
    slope: Tensor

    def at(self, brightness: Tensor) -> Tensor:
        return self.lowest + self.slope * (brightness - self.foot).clamp_min(0)


def picture_noises(sample: Sample, depth: int, size: tuple[int, ...]) -> np.ndarray:
    """Each band's own estimate."""
    hide_outliers(sample.blocks, torch.ones_like(sample.units))  # no noise is above the spread
    noises = estimate_mosaics(sample.blocks, (depth * size[0], size[1]))
    return np.array(
        [sample.in_own_units(band, replace(it, logarithm=None)) for band, it in enumerate(noises)]
    )


def measured_noises(
    sample: Sample, grid: Grid, families: Families, alone: np.ndarray
) -> np.ndarray:
    """A `PlaneNoise` for each band and slice. `alone` holds each band's own estimate as a picture.

    That stands where the bands are too few, share too little, or share their noise as well.
    """
    noises = alone[:, None].repeat(grid.extent[0], 1)
    varies = sample.pixels.flatten(1).nan_to_num(0).abs_().amax(1) > 0
    (bands,) = (varies & (families.sources == torch.arange(len(alone)))).nonzero().T
    length = min(_RUN, len(bands), sample.pixels[0].numel() // _PIXELS_A_BAND)
    if length < FEWEST_BANDS or not families.are_shared:
        return noises
    starts = torch.linspace(0, len(bands) - length, math.ceil(len(bands) / length)).long()
    runs = bands[starts[:, None] + torch.arange(length)]
    each, maps = _measured(sample, grid, runs, alone)
    for band, noise in zip(runs.flatten().tolist(), each, strict=False):
        noises[band] = noise = sample.in_own_units(band, noise)
        if maps:
            noises[band] = [
                replace(noise, sigma=noise.sigma * level, level_map=own) for level, own in maps
            ]
    for band, source in enumerate(families.sources.tolist()):
        if alone[band].sigma == alone[source].sigma:
            noises[band] = noises[source]
    return noises


def _measured(
    sample: Sample, grid: Grid, runs: Tensor, alone: np.ndarray
) -> tuple[list[PlaneNoise], list[tuple[float, LevelMap]]]:
    """For the bands of `runs`, and for each slice if the level varies. Empty for no answer."""
    each_run = (_moments(grid.cells(sample.pixels[run])) for run in runs)
    cells = _Cells(*map(torch.stack, zip(*each_run, strict=True)))
    if not cells.counts.isfinite().any(1).all():
        return [], []
    weights, units = _predictors(cells.grams.sum(1)), sample.units[runs][:, None]
    left = _unpredicted(cells, weights)
    levels = (left / left.nanmean(1, keepdim=True)).nanmean((0, 2), keepdim=True)
    # A few volumes leave too much of their signal to tell more of the noise than its level.
    is_volume, lines, spectrum = grid.extent[0] > 1, None, white_spectrum(1)
    if not is_volume or runs.shape[1] >= MANY_BANDS:
        lines = _likelier_lines(left, levels, cells, units)
        spectrum = _spectrum(sample, grid, runs[len(runs) // 2], weights[len(runs) // 2])
    variances = lines.at(cells.means) if lines else levels * _even_part(left / levels, units**2)

    is_picture = min(grid.extent[1:]) >= BLOCK // 2  # or else its blocks are mostly mirrored
    as_picture = units.new_tensor([one.sigma * is_picture or math.inf for one in alone])
    as_picture = as_picture[runs][:, None] / units
    excess = variances.nanmedian(1, keepdim=True)[0] / as_picture**2  # 0 without an estimate
    allowed = excess.median().clamp_min(1)
    whole = as_blocks(sample.blocks[0]).isfinite().flatten(1).all(1).sum()
    chance = 1 + _DOUBT / math.sqrt(max(int(whole), 1))
    trimmed = (chance * allowed / excess).where(excess > chance * allowed, 1)
    factors, has_room = _noise_factors(cells, variances * trimmed, spectrum)
    is_told = 2 * has_room.sum() > cells.counts.isfinite().sum()
    # Without room it is only a bound, and too little noise does less harm than too much.
    factors = factors.where(has_room, math.nan) if is_told else factors / 2
    if is_told and not is_volume and PlaneNoise(1, spectrum).traits():
        factors = factors.clamp_min(1)  # within a cell, stripes pass for signal
    factor = factors.nanmedian()
    ratio = factor * excess.median()
    # Bands may share their noise, which then seems to be signal. Volumes are measured one by one.
    if not (ratio < _UNPREDICTED and (is_volume or (is_told and not 0 < ratio < _LEAST))):
        return [], []
    if lines is None:
        sigmas = (variances * trimmed / levels).nanmean(1).sqrt().flatten().tolist()
        maps = _maps((levels * factors).nanmean(0).view(grid.counts), grid)
        return [PlaneNoise(sigma, spectrum) for sigma in sigmas], maps
    # The law takes the few bright pixels of a cell for signal, if they have most of its noise.
    scatter = cells.grams.diagonal(0, 2, 3) / cells.counts * (lines.slope / variances) ** 2
    uneven = (lines.slope > 0).double().mean() + scatter.nanmedian()
    trimmed *= (factor * (1 + uneven)).minimum(factor.clamp_min(1))
    typical = variances.nanmean(1, keepdim=True)
    parts = (typical * trimmed).sqrt(), lines.foot, lines.lowest / typical, lines.slope / typical
    return [
        PlaneNoise(sigma, spectrum, curve=Curve(np.r_[foot], np.r_[low], slope) if slope else None)
        for sigma, foot, low, slope in torch.stack(parts).flatten(1).T.tolist()
    ], []


def _moments(cells: Tensor) -> _Cells:
    """Of one run's (cells, bands, pixels)."""
    # A pixel that is like the next in every band belongs to a mask.
    moves = cells.diff().abs_().amax(1) != 0
    known = F.pad(moves, (1, 0), value=True) & F.pad(moves, (0, 1), value=True)
    weights = (known & cells.sum(1).isfinite()).double()[:, None]
    cells, counts = cells.nan_to_num(0).double(), weights.sum(2)
    means = cells @ weights.mT / counts.clamp_min(1)[..., None]
    cells.sub_(means).mul_(weights)
    usable = counts >= _FEWEST_PIXELS
    return _Cells(
        means[..., 0].where(usable, math.nan), cells @ cells.mT, counts.where(usable, math.nan)
    )


def _predictors(gram: Tensor) -> Tensor:
    """Each row takes from a band what the others predict of it, by least squares."""
    ridge = 1e-12 * gram.diagonal(0, 1, 2) + torch.finfo(torch.float32).tiny
    precision = torch.linalg.inv_ex(gram + ridge.diag_embed())[0]
    return precision / precision.diagonal(0, 1, 2)[..., None]


def _unpredicted(cells: _Cells, weights: Tensor) -> Tensor:
    """The variance that is left of each band in each cell."""
    left = ((weights[:, None] @ cells.grams) * weights[:, None]).sum(3) / (cells.counts - 1)
    left = left.where(left > 0, math.nan)
    own = usual = left.nanmean(1, keepdim=True)
    for _ in range(4):  # the prediction has brought in the other bands' noise
        own = own * usual / (own @ weights.square().mT)
    return left * own / usual


def _likelier_lines(left: Tensor, levels: Tensor, cells: _Cells, units: Tensor) -> _Lines | None:
    """None if, for most bands, the cells' own `levels` explain what is `left` better."""
    by_place = levels * (left / levels).nanmean(1, keepdim=True)
    lines = _fitted_lines(left, cells.means, by_place, units)
    by_brightness = lines.at(cells.means)
    advantage = left / by_brightness - left / by_place + (by_brightness / by_place).log()
    each = (advantage * cells.counts).nansum(1)
    return None if each.median() * each.numel() > _PRICE * levels.isfinite().sum() else lines


def _fitted_lines(left: Tensor, means: Tensor, expected: Tensor, units: Tensor) -> _Lines:
    """By weighted least squares. A band takes the others' slope unless its own surely differs."""
    freedom = left.isfinite().sum(1, keepdim=True) - 2
    darkest = means.nan_to_num(math.inf).amin(1, keepdim=True)
    usual = left.nanmean(1, keepdim=True)
    for _ in range(2):
        weights = expected.pow(-2).where(left.isfinite(), 0)
        weights /= weights.sum(1, keepdim=True)
        middle, level = ((weights * one).nansum(1, keepdim=True) for one in (means, left))
        apart, rise = means - middle, left - level
        spread, shared, scatter = (
            (weights * one).nansum(1, keepdim=True) for one in (apart**2, apart * rise, rise**2)
        )
        slopes = shared / spread
        margins = STANDARD_ERRORS * ((scatter / spread - slopes**2) / freedom).sqrt()
        common = (slopes * units).nanmedian() / units
        is_sure = common * math.sqrt(math.log(slopes.numel())) > margins
        slopes = slopes.where((slopes - common).abs() > margins, common)
        rises = ((slopes > margins) | (is_sure & (slopes > 0))) & (freedom > STANDARD_ERRORS)
        # Too little noise does more harm than too much, so the line ends soon after the cells do.
        lowest = (level + slopes * (darkest - middle)).maximum(level / 10) / 4
        foot = middle + (lowest - level) / slopes
        lines = _Lines(foot.where(rises, 0), lowest.where(rises, usual), slopes.where(rises, 0))
        expected = lines.at(means)
    return lines


def _even_part(left: Tensor, units: Tensor) -> Tensor:
    """Each band's variance, from its quieter cells.

    A band that no other is like, such as a lone b = 0 volume, leaves its picture in most cells.
    It then gets no more noise than the others have.
    """
    quiet = left.nanquantile(0.25, 1, keepdim=True)
    spread = left.nanmean(1, keepdim=True) / quiet
    others = (quiet * units).median(2, keepdim=True)[0] / units
    return quiet.minimum(others).where(spread > _PATCHY * spread.median(), quiet) * spread.median()


def _spectrum(sample: Sample, grid: Grid, run: Tensor, weights: Tensor) -> np.ndarray:
    """That of what the bands of a `run` leave of each other, with a total of 1."""
    blocks = as_blocks(sample.blocks[run]).flatten(2)
    blocks = blocks[:, (blocks.diff().abs().amax(0) > 0).all(1)]  # with no hole and no mask
    if min(grid.extent[1:]) < BLOCK or not blocks.numel():
        return white_spectrum(1)
    left = torch.tensordot(weights, blocks.double(), 1).flatten(0, 1)
    left = left[:: len(left) // MOST_BLOCKS | 1][:MOST_BLOCKS]
    left = ((left - left.mean(1, keepdim=True)) / left.std(1, keepdim=True)).view(-1, BLOCK, BLOCK)
    alike = ((one[:, 1:] * one[:, :-1]).mean((1, 2)).nanmedian() for one in (left, left.mT))
    if not any(correlation.abs() > _WHITE for correlation in alike):
        return white_spectrum(1)
    noise = estimate_mosaics(left.view(1, -1, BLOCK).float(), (len(left) * BLOCK, BLOCK)).item()
    if not noise.sigma:
        return white_spectrum(1)
    return noise.spectrum / total_variance(torch.from_numpy(noise.spectrum)).item()


def _noise_factors(cells: _Cells, variances: Tensor, spectrum: np.ndarray) -> tuple[Tensor, Tensor]:
    """The noise's variance in each cell over `variances`, and where signal leaves room for it."""
    known, bands = (variances * cells.counts).isfinite().all(2), variances.shape[2]
    sigmas, pixels = variances[known].sqrt(), cells.counts[known] - 1
    whitened = cells.grams[known].div_(sigmas[:, None]).div_(sigmas[..., None])
    # Correlated noise spreads the variances as fewer pixels would.
    repeats = total_variance(torch.from_numpy(spectrum).square()).item()
    count, level = chance_count(torch.linalg.eigvalsh(whitened) / pixels, pixels / repeats)
    factors = torch.full_like(cells.counts, math.nan)
    factors[known] = level.where(level > 0, math.nan)[:, None]
    has_room = factors.isfinite()
    has_room[known] &= count[:, None] >= max(_ROOM * bands, 3)
    return factors, has_room


def _maps(levels: Tensor, grid: Grid) -> list[tuple[float, LevelMap]]:
    """Each slice's σ and its map, from the variance in each cell, which may be NaN."""
    logs = levels.log()[None, None] / 2
    for _ in range(max(grid.counts)):  # a cell that says nothing gets its neighbours' mean
        if (missing := logs.isnan()).any():
            parts = F.pad(torch.cat([logs.nan_to_num(0), ~missing]), (1,) * 6)
            logs = torch.div(*F.avg_pool3d(parts, 3, 1)).where(missing, logs)
    logs = F.interpolate(logs, (grid.extent[0], *grid.counts[1:]), mode="trilinear")[0]
    nodes = [2 * count + 3 for count in grid.counts[1:]]  # at the cells' middles and borders
    logs = F.interpolate(F.pad(logs, (1,) * 4, "replicate"), nodes, None, "bilinear", True)
    sigmas = logs[0, :, 1:-1, 1:-1].exp().numpy()
    overall = np.sqrt(np.square(sigmas).mean((1, 2))).tolist()
    return [
        (level, LevelMap(own / level, grid.extent[1:]))
        for level, own in zip(overall, sigmas, strict=True)
    ]
