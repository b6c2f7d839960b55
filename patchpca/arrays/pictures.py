"""The method for pictures, each of which is denoised alone."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.finishing import finish
from patchpca.arrays.floats import Conversion
from patchpca.arrays.method import Group, Method, Reach, picture_samples, reach_of
from patchpca.arrays.planes import Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import Tile
from patchpca.models.base import Units
from patchpca.noise import multiplicative
from patchpca.noise.description import shape_of

# Pixels in a tile, without its halo. Its work holds about four copies of it.
CPU_TILE = 2**21
GPU_TILE = 2**24


class Pictures(Method):
    joins_layers = False

    def samples(self, planes: Planes, estimates: bool) -> list[Planes]:
        return picture_samples(planes) if estimates else []

    def analyse(self, group: Group) -> np.ndarray:
        noises = group.picture_noises(*group.samples) if group.given is None else group.given
        layers = np.zeros(noises.shape, self.fields)
        layers["noise"], layers["grey"] = noises, True
        return layers

    def reach(self, channels: int, settings: Settings) -> tuple[Reach, Reach | None]:
        model = settings.model or replace(settings, device=torch.device("cpu")).model_for(channels)
        return Reach(0, 1), reach_of(model)

    def largest_tile(self, shape: tuple[int, ...], settings: Settings) -> tuple[int, int]:
        most = CPU_TILE if settings.device.type == "cpu" else GPU_TILE
        # The tiles of a larger picture leave room for their halo.
        return (layers, most) if (layers := most // math.prod(shape[-2:])) else (1, most * 3 // 4)

    def denoise_tile(self, tile: Tile) -> None:
        if tile.changes_nothing:
            finish(tile, None)
            return
        has_logarithm = np.array([bool(noise.logarithm) for noise in tile.layers["noise"]])
        if has_logarithm.any() and not has_logarithm.all():
            for part in tile.split(has_logarithm):
                self.denoise_tile(part)
            return
        tile.read_in()
        # Most tiles are ordinary, so a GPU starts at once, while its survey is on the way.
        result = _through_model(tile) if tile.floats.survey.is_under_way() else None
        if (count := np.count_nonzero(grey := tile.grey_layers())) == len(grey):
            tile.read_in(as_grey=True)
        elif count:
            for part in tile.split(grey):
                self.denoise_tile(part)
            return
        if tile.fill_untrusted() or count or result is None:
            result = _through_model(tile)
        finish(tile, result)


def _through_model(tile: Tile) -> Tensor:
    model = tile.settings.model_for(tile.x.shape[1])
    if tile.settings.retouches and tile.layers["noise"][0].logarithm:
        return _through_logarithm(tile)
    return model.on_read(tile.floats.read, tile.sigma(), tile.noise_shape)


def _through_logarithm(tile: Tile) -> Tensor:
    units, settings = tile.conversion.units, tile.settings
    values = units.from_model(tile.x) if units.rescales else tile.x
    knees, noises = zip(*(noise.logarithm for noise in tile.layers["noise"]), strict=True)
    knee = values.new_tensor(knees).view(-1, 1, 1, 1)
    planes = Planes(multiplicative.logarithm(values, knee).float(), None, tile.original.sigma_map)
    plain = Units(0, 1, torch.float32)
    conversion = Conversion(planes, list(noises), settings, plain, as_grey=tile.conversion.as_grey)
    read, _, sigma = conversion(planes)
    shape = shape_of(conversion.noises, values.shape[1], max(settings.chroma, 1))
    result = settings.model_for(values.shape[1]).on_read(read, settings.strength * sigma, shape)
    return units.to_model(multiplicative.from_logarithm(result.to(values), knee, values))
