"""The principal components of a sample's bands, as far as they hold more than noise."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.noise.bands import NoiseShape, band_shares, white_spectrum
from patchpca.noise.description import CELL, mean_shape
from patchpca.noise.estimation import estimate_mosaics
from patchpca.stacks.cells import Sample
from patchpca.stacks.families import RUN, STANDARD_ERRORS, Families, halved

MANY_BANDS = 16  # of fewer, every component is kept
_CROWDED = 1.75  # sampled pixels that count as one, since the sums over squares weigh extra
# What is left out may vary this many times as much as noise does between squares of this side.
_SHADED, _COARSE = 1.5, 8
_SHARED = 0.75  # bands that vary less than this multiple of σ along some axis share their noise
# A component's noise is at most this multiple of what an eighth of the others reach. More than that
# is texture, which the bands have in common.
_NOISIEST = 2.5
_REPEATS = 0.05  # the RMS change between bands that repeat one picture, over its brightness
_IN_FLOAT32 = 30  # times σ: the widest spread under which its sums of products show the noise
_ENOUGH = 8192  # pixels to tell whether noise is shared
_EMPTY = 1e-3  # a component's noise, if it comes from rounding alone


class Components(NamedTuple):
    """Of the bands as (value − mean) / scale."""

    axes: Tensor  # (count, bands), orthonormal rows
    variances: Tensor  # (count,), along each; infinite for a band that is mixed with no other
    levels: Tensor  # (count,), which multiply each axis's noise: 1, unless the bands share noise
    means: Tensor  # (bands,)
    scales: Tensor  # (bands,), each one's σ
    sources: Tensor  # (bands,), the band whose noise each one has: its own, unless it is a copy
    shape: NoiseShape | None
    spectrum: np.ndarray  # the mean of those of the bands
    has_curves: bool  # whether the noise varies with brightness
    depth: int  # the image's slices
    mask_value: float | None = None  # that a pixel has in every band only if it is masked

    def faint_changes(self) -> Tensor:
        """Which components say how the bands differ, if these repeat one picture, as in fMRI."""
        picture = self.means / self.scales
        apart = (1 - (self.axes.double() @ picture / picture.norm()).square()).clamp_min(1e-9)
        changes = ((self.variances - 1).clamp_min(0) * apart).sum()
        return (apart > 0.5) & (changes < (_REPEATS * picture.norm()).square())


def chance_count(variances: Tensor, pixels: Tensor | float) -> tuple[Tensor, Tensor]:
    """How many of these ascending principal `variances` noise explains, and its variance.

    By the Marchenko–Pastur law, chance spreads them further the fewer `pixels` there are.
    """
    counts = torch.arange(1, variances.shape[-1] + 1)
    free = (pixels - counts.flip(0) + 1).clamp_min(1)  # the signal takes a pixel for each component
    means = variances.cumsum(-1) / counts
    fits = variances <= means * (1 + (counts / free).sqrt()) ** 2
    count = (fits * counts).amax(-1, keepdim=True).clamp_min(1)
    return count[..., 0], (means * pixels / free).gather(-1, count - 1)[..., 0]


def square_variance(spectrum: np.ndarray, side: int) -> float:
    """That of the sum of the noise over a square, as a multiple of what white noise gives."""
    return float(spectrum[0] @ _square_shares(side))


@cache
def _square_shares(side: int) -> np.ndarray:
    return band_shares(torch.ones(1, 1, 1), side)[0].numpy()


def components_of(sample: Sample, families: Families, noises: np.ndarray) -> Components:
    """`noises` is (bands, slices). Bands with nothing in common, or no noise, are not mixed."""
    sigmas = _sigmas(sample, noises)
    noisy, bands = (sigmas > 0) & sigmas.isfinite(), torch.arange(len(sigmas))
    scales = sigmas.where(noisy, sample.units)
    sources = families.sources.where(noisy & noisy[families.sources], bands)
    labels = families.labels.where(noisy, -1 - bands)
    each, white = noises[noisy.numpy(), 0], white_spectrum(1)
    spectra = [white if noise.spectrum is None else noise.spectrum for noise in each]
    spectrum = np.mean(spectra or [white], 0)
    is_estimated = all(one.spectrum is not None and one.autocovariance is None for one in each)

    means, parts = sample.offsets.clone(), []
    for label in labels[sources == bands].unique():
        (members,) = ((labels == label) & (sources == bands)).nonzero().T
        if len(members) == 1:
            own = torch.ones(1, 1).double(), torch.tensor([math.inf]).double(), torch.ones(1)
        else:
            family = sample.of_bands(members)
            factors = family.units / scales[members]
            pixels, centres = _centred(family.pixels, factors)
            means[members] += centres * family.units
            mosaics = family.blocks * factors.float().view(-1, 1, 1, 1) if is_estimated else None
            own = _principal(pixels, spectrum, mosaics)
        axes = torch.zeros(len(own[0]), len(bands)).double().index_copy_(1, members, own[0])
        parts.append((axes, *own[1:]))
    axes, variances, levels = map(torch.cat, zip(*parts, strict=True))
    traits = mean_shape(each, 1), spectrum, any(noise.curve for noise in each), noises.shape[1]
    found = Components(axes, variances, levels, means, scales, sources, *traits)
    found = _across_runs(found, sample) if len(bands) > RUN else found
    return found._replace(axes=found.axes.float(), variances=found.variances.float())


def _sigmas(sample: Sample, noises: np.ndarray) -> Tensor:
    """Each band's RMS over its slices and brightnesses."""
    sigmas = np.frompyfunc(lambda noise: noise.sigma, 1, 1)(noises).astype(float)
    sigmas = np.hypot.reduce(sigmas, 1) / math.sqrt(sigmas.shape[1])
    curves = [noise.curve for noise in noises[:, 0]]
    if any(curves):
        cells = (halved(halved(sample.blocks)) / CELL).flatten(1).nan_to_num(0)
        brightness = (cells * sample.units[:, None] + sample.offsets[:, None]).numpy()
        for band, curve in enumerate(curves):
            if curve is not None:
                sigmas[band] *= math.sqrt(np.interp(brightness[band], *curve.knots()).mean()) or 1
    return torch.from_numpy(sigmas)


def _centred(pixels: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Less their means, times `factors`, and with 0 in the holes; and those means."""
    centres = pixels.mean((1, 2, 3), keepdim=True)
    if centres.isnan().any():
        # A hole in one band would look like a peak, unless the whole pixel is left out.
        has_holes = pixels.sum(0).isnan()
        pixels = pixels.masked_fill(has_holes & (has_holes.float().mean() < 0.5), math.nan)
        centres = pixels.nanmean((1, 2, 3), keepdim=True).nan_to_num_(0)
    pixels = (pixels - centres).nan_to_num_(0)
    spreads = torch.linalg.vector_norm(pixels.flatten(1), dim=1) / math.sqrt(pixels[0].numel())
    pixels = pixels if (spreads * factors).max() < _IN_FLOAT32 else pixels.double()
    return pixels.mul_(factors.to(pixels).view(-1, 1, 1, 1)), centres.flatten()


def _covariance(pixels: Tensor) -> Tensor:
    return (pixels.flatten(1) @ pixels.flatten(1).T).double() / pixels[0].numel()


def _principal(
    pixels: Tensor, spectrum: np.ndarray, mosaics: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The axes, variances and levels of a family whose `pixels` are `_centred`.

    If its noise was estimated, `mosaics` are its blocks in the same units.
    """
    bands, count = len(pixels), int((pixels[0].flatten().diff() != 0).sum()) + 1  # with no mask
    fine, squares = _covariance(pixels), halved(pixels)
    # What neighbouring pixels have in common counts extra, since it holds less noise.
    values, axes = torch.linalg.eigh(fine + _covariance(squares))
    levels = torch.ones(bands)
    if mosaics is not None and _share_noise(pixels, axes[:, : bands // 8 + 1], count, spectrum):
        levels = _levels_of(torch.tensordot(axes.T.float(), mosaics, 1))
    else:
        # The fewer pixels a band has, the further the largest strays beyond the law's edge.
        empty = int(chance_count(values, count / (_CROWDED + bands / count))[0])
        bulk, axes = axes[:, :empty], axes[:, empty:]
        coarse = _covariance(halved(halved(squares)))
        shading, grain = ((bulk * (one @ bulk)).sum() for one in (coarse, fine))
        chance = 1 + STANDARD_ERRORS * _COARSE * math.sqrt(2 / count / empty)
        is_shaded = shading > _SHADED * chance * square_variance(spectrum, _COARSE) * grain
        if bands < MANY_BANDS or is_shaded:
            # Axes that only noise has shaped gather the noise that looks most like a picture. Of
            # all those that span the same space, these are the nearest to single bands.
            turn = torch.linalg.eigh((bulk.T * torch.arange(bands)) @ bulk)[1]
            axes = torch.cat([bulk @ turn, axes], 1)
    return axes.T, (axes * (fine @ axes)).sum(0), levels[: axes.shape[1]]


def _across_runs(found: Components, sample: Sample) -> Components:
    """Each run of bands has found much the same components. This gathers them in fewer."""
    joined = found.variances.isfinite() & (found.levels == 1)
    if not 1 < joined.sum() <= len(found.means) // 2:
        return found
    axes, factors = found.axes[joined], sample.units / found.scales
    runs = zip(axes.split(RUN, 1), sample.pixels.split(RUN), factors.split(RUN), strict=True)
    planes = [torch.tensordot(own, _centred(*run)[0].double(), 1) for own, *run in runs]
    variances, turn = torch.linalg.eigh(_covariance(torch.stack(planes).sum(0)))
    pairs = zip(found[:3], (turn.T @ axes, variances, found.levels[joined]), strict=True)
    axes, variances, levels = (torch.cat([old[~joined], new]) for old, new in pairs)
    return found._replace(axes=axes, variances=variances, levels=levels)


def _share_noise(pixels: Tensor, axes: Tensor, count: int, spectrum: np.ndarray) -> bool:
    """Whether the bands vary less along one of the `axes` than independent noise would."""
    if min(pixels.shape[2:]) < CELL:
        return False
    cells = pixels.unfold(2, CELL, CELL).unfold(3, CELL, CELL)
    cells = cells[:, :, :: cells[0].numel() // _ENOUGH + 1].reshape(len(pixels), -1, CELL**2)
    cells = (cells - cells.mean(2, keepdim=True)).double()
    within = square_variance(spectrum, 1) - square_variance(spectrum, CELL) / CELL**2
    # Masks, holes and the dark parts of sparse counts have less noise than σ says.
    noise = cells.square().mean(2).clamp_max(within).mean(1) @ axes.square()
    found = (axes.T @ cells.flatten(1)).square().mean(1)
    chance = max(1 - math.sqrt(2 * len(cells) / min(count, cells[0].numel())), 0)
    return bool((found < (_SHARED * chance) ** 2 * noise).any())


def _levels_of(mosaics: Tensor) -> Tensor:
    """The noise of components, estimated anew."""
    levels = torch.tensor([one.sigma for one in estimate_mosaics(mosaics, mosaics.shape[2:])])
    usual = levels.sort(descending=True)[0][len(levels) // 8 + 1].item()
    # If the others are empty, the bands are copies of one picture, whose own estimate stands.
    return levels.clamp_max(_NOISIEST * usual) if usual > _EMPTY else levels
