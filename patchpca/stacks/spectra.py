"""Denoising across bands: each principal component of the spectra is denoised as a picture.

No component is dropped, so a small object with a spectrum of its own survives.
"""

import numpy as np
import torch

from patchpca.arrays import pictures
from patchpca.arrays.cutting import cut
from patchpca.arrays.finishing import finish
from patchpca.arrays.method import LAYER_FIELDS, Group, Method, Reach
from patchpca.arrays.planes import Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import Tile
from patchpca.noise.description import mean_shape
from patchpca.stacks import components, samples

TILE, SHORTEST_SIDE = 2**24, 256  # numbers in a tile, and pixels along it, without the halo


class Spectra(Method):
    fields = [*LAYER_FIELDS, ("components", object)]  # noqa: RUF012

    def samples(self, planes: Planes, estimates: bool) -> list[Planes]:
        return [components.mosaics_of(planes)]

    def analyse(self, group: Group) -> np.ndarray:
        blocks = samples.blocks_of(*group.samples)
        noises = components.noises_of(blocks, group.size) if group.given is None else group.given
        if group.given is not None and not group.has_map:
            samples.fill_outliers(blocks, noises)
        layers = np.zeros(len(noises), self.fields)
        layers["noise"], layers["components"][0] = (
            noises,
            components.components_of(blocks, noises, group.size),
        )
        return layers

    def reach(self, channels: int, settings: Settings) -> tuple[None, Reach | None]:
        return None, pictures.Pictures().reach(1, settings)[1]

    def largest_tile(self, shape: tuple[int, ...], settings: Settings) -> tuple[int, int]:
        return shape[-4], max(TILE // shape[-4], SHORTEST_SIDE**2)

    def denoise_tile(self, tile: Tile) -> None:
        if tile.changes_nothing:
            finish(tile, None)
            return
        x, device, found = tile.prepare(), tile.settings.device, tile.layers["components"][0]
        scales = (
            (found.scales / torch.as_tensor(tile.conversion.units.scale)).to(x).view(-1, 1, 1, 1)
        )
        whitened, variance = (x / scales).to(device), (tile.variance() / scales**2).to(device)
        # One band may be far brighter than the noise of another, with which it is mixed.
        whitened -= whitened.mean((2, 3), keepdim=True)
        axes, shape = found.axes.to(device), mean_shape(tile.layers["noise"], 1)
        variance.clamp_max_(torch.finfo(variance.dtype).max)  # so that an axis can take none of it
        removed, model = torch.zeros_like(whitened), tile.settings.model_for(1)
        for some in cut(slice(0, len(axes)), pictures.CPU_TILE // whitened[0].numel() + 1):
            planes = torch.tensordot(axes[some], whitened, 1)
            sigma = torch.tensordot(axes[some].square(), variance, 1).sqrt_()
            sigma *= found.levels[some, None, None, None].to(sigma)
            noise = planes - model(planes, sigma, noise_shape=shape)
            removed.flatten(1).addmm_(axes[some].T, noise.flatten(1))
        del whitened, variance
        finish(tile, removed[found.sources].to(x.device).mul_(-scales).add_(x))
