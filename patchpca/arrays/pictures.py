"""The method for pictures, each of which is denoised alone."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from patchpca.arrays.finishing import finish
from patchpca.arrays.floats import Conversion
from patchpca.arrays.method import Group, Method, Reach, picture_samples, reach_of
from patchpca.arrays.planes import Planes
from patchpca.arrays.settings import Settings
from patchpca.arrays.tile import Tile
from patchpca.models.base import AS_THEY_ARE
from patchpca.noise import multiplicative
from patchpca.support.precision import CPU

# Pixels in a tile, without its halo. Its work holds about four copies of it.
CPU_TILE = 2**21
GPU_TILE = 2**24
# Dask's chunks are merged to this side as far as a tile has room, since each one needs a halo.
CHUNK_SIDE = 1024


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
        model = settings.model or replace(settings, device=CPU).model_for(channels)
        return Reach(0, 1), reach_of(model)

    def largest_tile(self, shape: tuple[int, ...], settings: Settings) -> tuple[int, int]:
        most = CPU_TILE if settings.device == CPU else GPU_TILE
        # The tiles of a larger picture leave room for their halo.
        return (layers, most) if (layers := most // math.prod(shape[-2:])) else (1, most * 3 // 4)

    def denoise_tile(self, tile: Tile) -> None:
        tile.read_in()
        # Most tiles are ordinary, so a GPU starts at once, while its survey is on the way.
        result = _through_model(tile) if tile.floats.survey.is_under_way() else None
        greys = tile.grey_layers()
        kinds = list(zip(greys, [not noise.logarithm for noise in tile.noises], strict=True))
        if len(set(kinds)) > 1:
            for part in tile.split(np.dot(kinds, (1, 2))):
                self.fill(part)
            return
        if greys[0]:
            tile.read_in(as_grey=True)
        if tile.fill_untrusted() or greys[0] or result is None:
            result = _through_model(tile)
        finish(tile, result)


def _through_model(tile: Tile) -> Tensor:
    conversion, logarithms = tile.conversion, [noise.logarithm for noise in tile.noises]
    if not (all(logarithms) and tile.settings.retouches):
        return conversion.denoised(tile.floats)
    units, (knees, noises) = conversion.units, zip(*logarithms, strict=True)
    offset, scale = units.tensors(tile.x)
    values = tile.x * scale + offset if units.rescales else tile.x
    knee = values.new_tensor(knees).view(-1, 1, 1, 1)
    planes = Planes(multiplicative.logarithm(values, knee).float(), None, tile.original.sigma_map)
    inner = Conversion(planes, list(noises), tile.settings, AS_THEY_ARE, as_grey=conversion.as_grey)
    result = inner.denoised(inner(planes)).to(values)
    return units.to_model(multiplicative.from_logarithm(result, knee, values))
