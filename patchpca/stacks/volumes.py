"""Denoising across slices: passes of `shrink` on slabs, cut along z and along y in turn."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca import reference
from patchpca.arrays.finishing import finish
from patchpca.arrays.method import Group, Method, Reach, picture_samples
from patchpca.arrays.pictures import Pictures
from patchpca.arrays.planes import Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import Tile
from patchpca.models import conditioning
from patchpca.models.adaptive import AdaptivePatchPCA
from patchpca.models.cascade import Pass
from patchpca.models.slabs import CUTS, SLAB, VOLUME_MODEL, Round, halo_of, rounds_of
from patchpca.noise.bands import NoiseShape, colour_axes, column_shares, transposed
from patchpca.noise.description import PlaneNoise, mean_shape
from patchpca.ops import fused
from patchpca.ops.backends import Fusion, Levels
from patchpca.rules.separable import ADAPTIVE_PATCH, mirrored
from patchpca.stacks import change, samples
from patchpca.stacks.linked import LinkedLayers

# Numbers in a tile and its most slices, without the halo. Its work holds about six copies of it.
TILE, TILE_DEPTH = 2**23, 128


@dataclass(frozen=True)
class Volume(LinkedLayers):
    noises: tuple[PlaneNoise, ...] = ()  # of the run of slices that it denoises
    # Thick slices differ by far more than aligned frames do, and a scan's air has skewed noise.
    caution = change.Caution(5, 5, 0, math.inf)

    def samples(self, planes: Planes, estimates: bool) -> list[Planes]:
        return [samples.mosaics_of(planes), *(picture_samples(planes) if estimates else [])]

    def analyse(self, group: Group) -> np.ndarray:
        layers = super().analyse(group)
        if min(group.size) < SLAB:
            layers["related"] = False
        # A slice that is related to neither neighbour gets the estimate that a picture would.
        lone = np.flatnonzero(~layers["related"] & ~np.append(layers["related"][1:], False))
        if group.given is None and len(lone):
            parts = (one.at((lone + group.leaders).tolist()) for one in group.samples[1:])
            layers["noise"][lone] = group.picture_noises(*parts)
        return layers

    def runs(self, layers: np.ndarray) -> Iterator[tuple[slice, Method]]:
        layers = layers.ravel()
        follows = layers["like_noise"] & layers["related"]
        starts = np.flatnonzero(~follows | (layers["repeated"] > 0)).tolist()
        ends = pairwise([*starts, len(layers)])
        for is_thin, some in groupby(ends, lambda run: run[1] - run[0] < SLAB):
            runs = [slice(*run) for run in some]
            if is_thin:
                yield slice(runs[0].start, runs[-1].stop), Pictures()
            else:
                yield from ((run, Volume(tuple(layers["noise"][run]))) for run in runs)

    def reach(self, channels: int, settings: Settings) -> tuple[Reach, Reach]:
        deep, *sides = (halo_of(settings.quality, axis) for axis in range(3))
        # An outlier is told by its neighbours.
        return Reach(deep, SLAB), Reach(max(sides) + 1, SLAB)

    def largest_tile(self, shape: tuple[int, ...], settings: Settings) -> tuple[int, int]:
        return TILE_DEPTH, TILE // shape[-3] // min(shape[-4], TILE_DEPTH)

    def denoise_tile(self, tile: Tile) -> None:
        x, settings = tile.prepare(shares_units=True), tile.settings
        shape = mean_shape(self.noises, x.shape[1], max(settings.chroma, 1))
        inputs = x.to(settings.device), tile.variance().to(settings.device)
        result = denoise_volume(*inputs, shape, settings).to(x.device)
        del inputs
        finish(tile, result)


@cache
def _passes(device: torch.device) -> list[Pass]:
    return list(AdaptivePatchPCA.load(VOLUME_MODEL).to(device).passes())


@cache
def _band_shares(index: int, columns: int) -> Tensor:
    """(m, columns) for a pass. Noise may be correlated within a slice, and not between slices."""
    one = _passes(torch.device("cpu"))[index]
    if CUTS[index].axis == 0:
        return conditioning.shares_of(one, columns).repeat(SLAB, 1)
    down = F.pad(one.rule.mix[0], (0, ADAPTIVE_PATCH - SLAB))
    across = mirrored(one.rule.analysis)  # type: ignore[union-attr]
    shares = column_shares(torch.einsum("cy,jx->cjyx", down, across).flatten(0, 1), 1, columns)
    return shares.unflatten(0, (SLAB, 1, -1)).expand(-1, ADAPTIVE_PATCH, -1, -1).flatten(0, 2)


def _removed(
    noisy: Tensor, variance: Tensor, spectrum: Tensor | None, run: Round, backend: str
) -> Tensor:
    """The noise of one channel (D, H, W), whose `spectrum` is None if it is white."""
    if run.swaps:
        spectrum = None if spectrum is None else transposed(spectrum)
        swapped = noisy.mT.contiguous(), variance.mT.contiguous(), spectrum
        return _removed(*swapped, run._replace(swaps=False), backend).mT
    x, unit = noisy, noisy.new_ones((1, 1, 1))
    for index, (one, way) in enumerate(zip(_passes(x.device), run.cuts, strict=False)):
        if spectrum is not None:
            variances = _band_shares(index, len(spectrum)) @ spectrum
            one = conditioning.with_variances(one, variances[None].to(x))
        if one.feedback is not None:
            x.lerp_(noisy, one.feedback)
        layers, places = way.layers(x.shape[way.axis], x.device)
        slabs = variance.movedim(way.axis, 0).index_select(0, layers).unflatten(0, (-1, SLAB))
        sigma, (_, stride, offset) = slabs.mean(1, keepdim=True).sqrt_(), way.grid
        torch.index_select(x.movedim(way.axis, 0), 0, layers, out=slabs.flatten(0, 1))
        if backend == "reference":
            slabs = reference.denoise(slabs, sigma, one.rule, stride, "reflect", offset)
        else:
            fusion = Fusion(levels=Levels(sigma, 0))
            slabs = fused.shrink(slabs, unit, one.rule, offset, fusion, backend)
        x = slabs.flatten(0, 1).index_select(0, places).movedim(0, way.axis)
    return noisy - x


def denoise_volume(
    x: Tensor, variance: Tensor, shape: NoiseShape | None, settings: Settings
) -> Tensor:
    """(D, c, H, W), one colour axis at a time."""
    channels = x.shape[1]
    gains = x.new_ones(channels, device="cpu") if shape is None else shape.gains[0].float()
    result, rounds = x.clone(), rounds_of(settings.quality)
    for index, axis in enumerate(colour_axes(channels)):
        spectrum = None if shape is None else shape.to_remove()[0, index].float()
        if spectrum is not None and not spectrum.any():
            continue
        along = x[:, 0] if channels == 1 else torch.einsum("c,dchw->dhw", (axis / gains).to(x), x)
        back = (axis * gains / len(rounds)).to(x)[:, None, None]
        for run in rounds:
            removed = _removed(along, variance[:, 0], spectrum, run, settings.backend)
            result.addcmul_(removed[:, None], back, value=-1)
    return result
