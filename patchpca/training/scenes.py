"""Clean pictures to fit on: parts of photos at many scales, and generated ones."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.geometry import source_indices
from patchpca.training import drawn
from patchpca.training.chance import Chance
from patchpca.training.filters import (
    luma,
    resized,
    sharpened,
    smooth_field,
    smoothed_where_flat,
    with_soft_colour,
)

Drawer = Callable[[Chance, int], Tensor]

TEXTURES: dict[Drawer, float] = {drawn.pebbles: 1, drawn.grass: 1.5}
GRAPHICS: dict[Drawer, float] = {drawn.text: 1.5, drawn.drawing: 1, drawn.pixel_art: 1}
SCIENCE: dict[Drawer, float] = {drawn.stars: 1, drawn.cells: 2.5}
_PLACE = 16  # pixels between the places that a part of a photo may be centred on
_DRAWN_SIDE, _DRAWN_STOCK = 288, 80  # drawing is slow, so each kind's pictures are used again


class Scenes:
    """Draws (3, side, side) pictures from 0 to 1, with a side of up to 288."""

    def __init__(self, photos: Sequence[Tensor], seed: int = 0) -> None:
        self.photos, self.seed = photos, seed
        self.stock: dict[tuple[Drawer, int], Tensor] = {}
        # Most of a photo is smooth, and most of the error is made where it is not.
        steps = [luma(photo).diff(dim=1).diff(dim=2).abs() for photo in photos]
        self.details = [F.avg_pool2d(step, 3 * _PLACE, _PLACE, _PLACE)[0] + 0.002 for step in steps]
        self.weights = {index: float(one.mean()) ** 0.5 for index, one in enumerate(self.details)}

    def photo(self, chance: Chance, side: int, zoom: float = 1, detail: float = 0.7) -> Tensor:
        """A part of a photo, enlarged by `zoom`. A higher `detail` favours the busy parts."""
        index = chance.pick(self.weights)
        photo, details = self.photos[index], self.details[index]
        size = min(round(side / zoom), *photo.shape[1:])
        place = int(torch.multinomial(details.flatten() ** detail, 1, generator=chance.torch))
        top, left = (
            min(max(at * _PLACE + chance.below(_PLACE) - size // 2, 0), length - size)
            for at, length in zip(divmod(place, details.shape[1]), photo.shape[1:], strict=True)
        )
        part = photo[:, top : top + size, left : left + size]
        if zoom > 1 and chance.happens(0.8):  # the photo's own grain, enlarged, is just like noise
            part = smoothed_where_flat(part, 1.3, chance.uniform(2, 6) / 255)
        return _posed(chance, part if size == side else resized(part, side, side)).clamp(0, 1)

    def generated(self, chance: Chance, side: int, kinds: dict[Drawer, float]) -> Tensor:
        key = drawer, number = chance.pick(kinds), chance.below(_DRAWN_STOCK)
        if key not in self.stock:
            self.stock[key] = drawer(
                Chance(self.seed, number, *drawer.__name__.encode()), _DRAWN_SIDE
            )
        top, left = (chance.below(_DRAWN_SIDE - side + 1) for _ in range(2))
        picture = self.stock[key][:, top : top + side, left : left + side]
        return _posed(chance, picture.roll(chance.below(3), 0))

    def texture(self, chance: Chance, side: int) -> Tensor:
        """A picture that is all texture, with no flat part to tell it from noise."""
        kind = chance.pick({"drawn": 3, "rough": 4, "busy": 1.5, "tiled": 1.5})
        if kind == "busy":
            return self.photo(chance, side, chance.log_uniform(0.35, 1), detail=4)
        if kind == "tiled":
            tile = self.photo(chance, 24 + chance.below(40), chance.log_uniform(0.35, 1), detail=3)
            lines = source_indices(tile, 1, 0, side, "reflect")
            return tile[:, lines[:, None], lines]
        if kind == "rough":
            picture = drawn.rough_surface(chance, side + side % 2)[:, :side, :side]
        else:
            size = min(round(side / chance.log_uniform(0.5, 1.3)), _DRAWN_SIDE)
            picture = resized(self.generated(chance, size, TEXTURES), side, side).clamp_min(0.01)
            relief = (picture / picture.mean()) ** chance.uniform(0.5, 1.8)
            picture = relief / relief.mean() * chance.uniform(0.2, 0.6)
        if chance.happens(0.5):
            picture = sharpened(picture, chance.uniform(0.6, 1.5), chance.uniform(0, 1.5))
        if chance.happens(0.5):
            picture = with_soft_colour(picture, chance.uniform(0.6, 1.5))
        return picture.clamp(0, 1)

    def natural(self, chance: Chance, side: int) -> Tensor:
        """A sharp picture such as a camera might have taken."""
        zoom = chance.pick({1: 4, chance.log_uniform(0.35, 1): 4, chance.uniform(1, 1.7): 1.5})
        picture = self.photo(chance, side, zoom)
        if chance.happens(0.14):
            texture = self.texture(chance, side)
            if chance.happens(0.5):  # lit like the photo
                texture = (texture / texture.mean()) ** chance.uniform(0.4, 1) * picture
            region = (smooth_field(chance, side, 2) * 30 + chance.uniform(0, 90)).sigmoid()
            picture = torch.lerp(picture, texture, region)
        if chance.happens(0.3):  # other colours than those of the few photos
            grey = luma(picture)
            picture = grey + (picture - grey).roll(chance.below(3), 0) * chance.uniform(0.4, 1.3)
        if chance.happens(0.6):
            picture = with_soft_colour(picture, chance.uniform(0.6, 1.3))
        return picture.clamp(0, 1)

    def patterned(self, chance: Chance, side: int) -> Tensor:
        picture = self.natural(chance, side) * chance.uniform(0.1, 1)
        pattern = chance.log_uniform(0.02, 0.35) * drawn.pattern(chance, side)
        tint = 1 + chance.uniform(0, 0.4) * chance.randn(3, 1, 1)
        return picture + pattern * tint * (picture * 2 if chance.happens(0.4) else 1) + 0.1

    def any(self, chance: Chance, side: int, natural: float = 0.7) -> Tensor:
        """A natural picture with this probability, and else one of any other kind."""
        if chance.happens(natural):
            return self.natural(chance, side)
        kind = chance.pick({"pattern": 2, "texture": 3, "graphics": 3, "science": 2.5, "bands": 1})
        if kind == "pattern":
            return self.patterned(chance, side)
        if kind == "bands":  # three channels that have nothing in common
            return torch.cat([luma(self.natural(chance, side)) for _ in range(3)])
        if kind == "texture":
            return self.texture(chance, side)
        return self.generated(chance, side, GRAPHICS if kind == "graphics" else SCIENCE)


def _posed(chance: Chance, picture: Tensor) -> Tensor:
    picture = picture.rot90(chance.below(4), (1, 2))
    return (picture.mT if chance.happens(0.5) else picture).contiguous()
