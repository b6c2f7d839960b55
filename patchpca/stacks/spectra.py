"""Denoising across bands: each principal component is denoised as a picture, or as a volume."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays import pictures
from patchpca.arrays.finishing import finish
from patchpca.arrays.method import LAYER_FIELDS, Group, Method, Reach
from patchpca.arrays.planes import Box, Planes, cut, extent_of, widened, within
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import Tile
from patchpca.models.slabs import SLAB
from patchpca.stacks import cells, remainder, volumes
from patchpca.stacks.band_noise import measured_noises, picture_noises
from patchpca.stacks.components import MANY_BANDS, Components, components_of
from patchpca.stacks.families import families_of

MOST_BANDS = 8192
TILE, SHORTEST_SIDE = 2**24, 128  # numbers in a tile, and pixels along it, without the halo
# A series holds this many numbers of its components at once. It reads its bands twice, in parts
# that have `TILE` numbers or at least this many slices.
SERIES_TILE, PART_DEPTH = 2**27, 8


@dataclass(frozen=True)
class Spectra(Method):
    """Its layers are the bands, and it has one slice."""

    fields = [*LAYER_FIELDS, ("components", object)]  # noqa: RUF012

    found: Components | None = None  # once the bands have been analysed

    def _bands_and_depth(self, leading: tuple[int, ...]) -> tuple[int, ...]:
        return leading[-2:] if self.joins_bands else (leading[-1], 1)

    def samples(self, planes: Planes, estimates: bool) -> list[Planes]:
        bands, depth = self._bands_and_depth(planes.extent[:-2])
        return cells.samples_of(planes, cells.Grid.over(bands, depth, *planes.extent[-2:]), bands)

    def analyse(self, group: Group) -> np.ndarray:
        bands, depth = self._bands_and_depth(group.shape)
        pixels, blocks = (cells.floats_of(one, bands) for one in group.samples)
        if (mask_value := cells.mask_value(pixels)) is not None:  # or its blocks pass for clean
            blocks.masked_fill_((blocks == mask_value).all(0), math.nan)
        sample = cells.Sample.of(pixels, blocks)
        if group.given is None:
            noises = picture_noises(sample, depth, group.size)[:, None]
        else:
            noises = group.given.reshape(bands, depth)
        if not group.has_map:
            sigmas = [max(it.sigma for it in own) * max(own[0].largest_level, 1) for own in noises]
            cells.hide_outliers(sample.pixels, sample.units.new_tensor(sigmas) / sample.units)
        families = families_of(sample.pixels)
        if group.given is None:
            grid = cells.Grid.over(bands, depth, *group.size)
            noises = measured_noises(sample, grid, families, noises[:, 0])
        layers = np.zeros(group.shape, self.fields)
        layers["noise"] = noises.reshape(group.shape)
        found = components_of(sample, families, noises)._replace(mask_value=mask_value)
        layers["components"][(0,) * layers.ndim] = found
        return layers

    def runs(self, layers: np.ndarray) -> Iterator[tuple[slice, Method]]:
        yield slice(0, layers.shape[-1]), replace(self, found=layers["components"].flat[0])

    def reach(self, channels: int, settings: Settings) -> tuple[Reach | None, Reach | None]:
        sides = pictures.Pictures().reach(1, settings)[1]
        return None, sides and sides._replace(halo=sides.halo + remainder.REACH)

    def largest_tile(self, shape: tuple[int, ...], settings: Settings) -> tuple[int, int]:
        return shape[-4], max(TILE // shape[-4], SHORTEST_SIDE**2)

    def denoise_tile(self, tile: Tile) -> None:
        assert self.found is not None
        found, axes = self.found, self.found.axes.to(tile.settings.device)
        bands, depth = self._bands_and_depth(extent_of(tile.box[:-2]))
        noisy = axes.new_empty(len(axes), depth, *extent_of(tile.box[-2:]))
        clean = torch.empty_like(noisy)  # which holds the noise's variance at first
        for slices, part in self._parts(tile, tile.box, 0):
            whitened, variance, scales = _whitened(part, found)
            noisy[:, slices] = torch.tensordot(axes, whitened, 1)
            clean[:, slices] = part.enlarged(torch.tensordot(axes.square(), variance, 1))
        clean *= found.levels.to(clean).square().view(-1, 1, 1, 1)
        self._denoise_components(noisy, clean, found, tile.settings)
        del noisy

        (copies,) = (found.sources != torch.arange(bands)).nonzero().T
        for slices, part in self._parts(tile, tile.keep, remainder.BANDS_REACH):
            if part is not tile:
                whitened, variance, scales = _whitened(part, found)
            removed = whitened
            removed.flatten(1).addmm_(axes.T, clean[:, slices].flatten(1), alpha=-1)
            removed[copies] = 0
            if bands >= MANY_BANDS:
                remainder.keep_small_things(removed, part.enlarged(variance.sum(0, True))[0], found)
            removed[copies] = removed[found.sources[copies]]
            removed = removed.to(part.x.device).mul_(scales)
            if found.mask_value is not None:  # which finds slivers that no single band shows
                removed *= (part.original.pixels != found.mask_value).view(removed.shape).any(0)
            removed = removed.view(part.x.shape)
            finish(part, torch.sub(part.x, removed, out=removed), bands)

    def _parts(self, tile: Tile, box: Box, margin: int) -> Iterator[tuple[slice, Tile]]:
        """Tiles that cover `box` with a `margin` of slices, and the slices of `tile` they hold."""
        yield slice(None), tile

    def _denoise_components(
        self, noisy: Tensor, out: Tensor, found: Components, settings: Settings
    ) -> None:
        """Both are (count, slices, rows, columns). `out` holds the noise's variance at first."""
        planes, variances = (one.flatten(0, 1)[:, None] for one in (noisy, out))
        model, step = settings.model_for(1), pictures.CPU_TILE // math.prod(out.shape[2:]) + 1
        for start in range(0, len(planes), step):
            own = variances[start : start + step]
            own.copy_(model(planes[start : start + step], own.sqrt(), noise_shape=found.shape))


@dataclass(frozen=True)
class Series(Spectra):
    """Bands of a volume. Its layers are the slices."""

    joins_bands = True

    def reach(self, channels: int, settings: Settings) -> tuple[Reach, Reach | None]:
        along, sides = (
            one._replace(halo=one.halo + remainder.REACH)
            for one in volumes.Volume().reach(1, settings)
        )
        is_thin = self.found is not None and self.found.depth < SLAB
        return along, super().reach(1, settings)[1] if is_thin else sides

    def largest_tile(self, shape: tuple[int, ...], settings: Settings) -> tuple[int, int]:
        assert self.found is not None
        count, bands = self.found.axes.shape
        voxels = SERIES_TILE // max(count, 1)
        widest = SERIES_TILE // bands // min(shape[-4], 2 * PART_DEPTH)
        pixels = min(widest, voxels // min(shape[-4], volumes.TILE_DEPTH // 2))
        return voxels // min(pixels, math.prod(shape[-2:])), pixels

    def _parts(self, tile: Tile, box: Box, margin: int) -> Iterator[tuple[slice, Tile]]:
        (*batch, held), extent = tile.box[:-2], extent_of(tile.box)
        step = max(TILE * extent[-3] // math.prod(extent), PART_DEPTH)
        if step >= extent[-3]:
            yield slice(None), tile
            return
        for own in cut(box[-3], step):
            near = widened(own, margin, 1, held)
            (slices,) = within((near,), (held,))
            boxes = (*batch, own, *box[-2:]), (*batch, near, *tile.box[-2:])
            yield slices, Tile(tile.job, *boxes, tile.layers.reshape(extent[:-2])[..., slices])

    def _denoise_components(
        self, noisy: Tensor, out: Tensor, found: Components, settings: Settings
    ) -> None:
        changes = found.faint_changes()
        for one, own, is_change in zip(noisy, out, changes.tolist(), strict=True):
            if min(found.depth, *one.shape[1:]) < SLAB:
                clean = own.clone()
                super()._denoise_components(one[None], clean[None], found, settings)
            else:
                noisy_and_variance = one[:, None], own[:, None]
                clean = volumes.denoise_volume(*noisy_and_variance, found.shape, settings)[:, 0]
            step = remainder.unsmoothed if is_change else remainder.sparing_texture
            own.copy_(step(one, clean, own))
        if len(found.means) >= MANY_BANDS and not changes.any():
            remainder.restore_contrast(noisy, out, found)


def _whitened(tile: Tile, found: Components) -> tuple[Tensor, Tensor, Tensor]:
    """Its bands as `found` describes them, their `coarse_variance`, and the scale of each layer."""
    x, bands, device = tile.prepare(), len(found.means), tile.settings.device
    offsets, units = (
        torch.as_tensor(one, dtype=torch.float64).expand(len(x)).reshape(bands, -1)
        for one in tile.conversion.units[:2]
    )
    means, scales = (
        one.to(x)[..., None, None]
        for one in ((found.means[:, None] - offsets) / units, found.scales[:, None] / units)
    )
    variance = tile.coarse_variance()
    variance = variance.view(bands, -1, *variance.shape[2:]) / scales / scales
    variance.clamp_max_(torch.finfo(x.dtype).max / bands)  # so that an axis can take none of it
    whitened = (x.view(bands, -1, *x.shape[2:]) - means).div_(scales)
    return whitened.to(device), variance.to(device), scales
