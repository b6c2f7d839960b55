"""Clean pictures to fit on: parts of photos at many scales, and generated ones."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.geometry import source_indices
from patchpca.training import drawn
from patchpca.training.filters import (
    blurred,
    luma,
    resized,
    sharpened,
    smooth_field,
    smoothed_where_flat,
    with_soft_colour,
)
from patchpca.training.random_source import RandomSource

Drawer = Callable[[RandomSource, int], Tensor]

TEXTURES: dict[Drawer, float] = {drawn.pebbles: 1, drawn.grass: 1.5}
GRAPHICS: dict[Drawer, float] = {drawn.text: 1.5, drawn.drawing: 1, drawn.pixel_art: 1}
SCIENCE: dict[Drawer, float] = {drawn.stars: 1, drawn.cells: 2.5}
_UNNATURAL = {"pattern": 2, "texture": 3, "graphics": 3, "science": 2.5, "bands": 1, "field": 1.2}
_PLACE = 16  # pixels between the places that a part of a photo may be centred on
DRAWN_SIDE, _DRAWN_STOCK = 288, 80  # drawing is slow, so each kind's pictures are used again


class Scenes:
    """Draws (3, side, side) pictures from 0 to 1, with a side of up to 288."""

    def __init__(self, photos: Sequence[Tensor], seed: int = 0) -> None:
        self.photos, self.seed = photos, seed
        self.stock: dict[tuple[Drawer, int], Tensor] = {}
        # Most of a photo is smooth, and most of the error is made where it is not.
        steps = [luma(photo).diff(dim=1).diff(dim=2).abs() for photo in photos]
        self.details = [F.avg_pool2d(step, 3 * _PLACE, _PLACE, _PLACE)[0] + 0.002 for step in steps]
        self.weights = {index: float(one.mean()) ** 0.5 for index, one in enumerate(self.details)}

    def photo(self, rng: RandomSource, side: int, zoom: float = 1, detail: float = 0.7) -> Tensor:
        """A part of a photo, enlarged by `zoom`. A higher `detail` favours the busy parts."""
        index = rng.pick(self.weights)
        photo, details = self.photos[index], self.details[index]
        size = min(round(side / zoom), *photo.shape[1:])
        place = int(torch.multinomial(details.flatten() ** detail, 1, generator=rng.torch))
        top, left = (
            min(max(at * _PLACE + rng.below(_PLACE) - size // 2, 0), length - size)
            for at, length in zip(divmod(place, details.shape[1]), photo.shape[1:], strict=True)
        )
        part = photo[:, top : top + size, left : left + size]
        if zoom > 1 and rng.happens(0.8):  # the photo's own grain, enlarged, is just like noise
            part = smoothed_where_flat(part, 1.3, rng.uniform(2, 6) / 255)
        return _posed(rng, part if size == side else resized(part, side, side)).clamp(0, 1)

    def generated(self, rng: RandomSource, side: int, kinds: dict[Drawer, float]) -> Tensor:
        key = drawer, number = rng.pick(kinds), rng.below(_DRAWN_STOCK)
        if key not in self.stock:
            self.stock[key] = drawer(
                RandomSource(self.seed, number, *drawer.__name__.encode()), DRAWN_SIDE
            )
        top, left = (rng.below(DRAWN_SIDE - side + 1) for _ in range(2))
        picture = self.stock[key][:, top : top + side, left : left + side]
        return _posed(rng, picture.roll(rng.below(3), 0))

    def texture(self, rng: RandomSource, side: int) -> Tensor:
        """A picture that is all texture, with no flat part to tell it from noise."""
        kind = rng.pick({"drawn": 3, "rough": 4, "busy": 1.5, "tiled": 1.5})
        if kind == "busy" and rng.happens(0.35):  # aliased, which looks like white noise
            return self.photo(rng, 2 * side, detail=4)[:, ::2, ::2]
        if kind == "busy":
            return self.photo(rng, side, rng.log_uniform(0.35, 1), detail=4)
        if kind == "tiled":
            tile = self.photo(rng, 24 + rng.below(40), rng.log_uniform(0.35, 1), detail=3)
            lines = source_indices(tile, 1, 0, side, "reflect")
            return tile[:, lines[:, None], lines]
        if kind == "rough":
            picture = drawn.rough_surface(rng, side + side % 2)[:, :side, :side]
        else:
            size = min(round(side / rng.log_uniform(0.5, 1.3)), DRAWN_SIDE)
            mode = "nearest" if size > side and rng.happens(0.4) else "bicubic"
            picture = resized(self.generated(rng, size, TEXTURES), side, side, mode).clamp_min(0.01)
            relief = (picture / picture.mean()) ** rng.uniform(0.5, 1.8)
            picture = relief / relief.mean() * rng.uniform(0.2, 0.6)
        if rng.happens(0.3):  # dark gaps between light blades, and not glints
            picture = 1 - picture.clamp(0, 1)
        if rng.happens(0.45):  # grit that is finer than a pixel
            contrast = blurred(luma(picture - blurred(picture, 1.5)).abs(), rng.log_uniform(1, 6))
            picture = picture + rng.log_uniform(0.15, 0.8) * contrast * rng.randn(1, side, side)
        if rng.happens(0.35):  # painted lines, or shadows
            marks = smooth_field(rng, side, 2).abs() < rng.log_uniform(0.05, 0.6)
            picture = torch.lerp(picture, rng.rand(1).round(), marks * rng.uniform(0.2, 0.6))
        if rng.happens(0.5):
            picture = sharpened(picture, rng.uniform(0.6, 1.5), rng.uniform(0, 1.5))
        if rng.happens(0.5):
            picture = with_soft_colour(picture, rng.uniform(0.6, 1.5))
        return picture.clamp(0, 1)

    def natural(self, rng: RandomSource, side: int) -> Tensor:
        """A sharp picture such as a camera might have taken."""
        zoom = rng.pick({1: 4, rng.log_uniform(0.35, 1): 4, rng.uniform(1, 1.7): 1.5})
        picture = self.photo(rng, side, zoom)
        if rng.happens(0.14):
            texture = self.texture(rng, side)
            if rng.happens(0.5):  # lit like the photo
                texture = (texture / texture.mean()) ** rng.uniform(0.4, 1) * picture
            region = (smooth_field(rng, side, 2) * 30 + rng.uniform(0, 90)).sigmoid()
            picture = torch.lerp(picture, texture, region)
        if rng.happens(0.3):  # other colours than those of the few photos
            grey = luma(picture)
            picture = grey + (picture - grey).roll(rng.below(3), 0) * rng.uniform(0.4, 1.3)
        if rng.happens(0.6):
            picture = with_soft_colour(picture, rng.uniform(0.6, 1.3))
        return picture.clamp(0, 1)

    def landscape(self, rng: RandomSource, photo: Tensor) -> Tensor:
        """`photo` between a clear sky and a lawn. Only the sky tells the lawn from noise."""
        side = photo.shape[1]
        height = torch.linspace(0, 1, side)[:, None] + 0.04 * smooth_field(rng, side, 3)
        sky, ground = (rng.uniform(0.15, 0.7) * (0.3 * rng.randn(3, 1, 1)).exp() for _ in range(2))
        texture = self.texture(rng, side) + 0.01
        texture = (texture / texture.mean((1, 2), keepdim=True)) ** rng.log_uniform(0.12, 0.8)
        photo = photo.where(
            height > rng.uniform(0.1, 0.4), sky * (1 + rng.uniform(0, 0.8) * height)
        )
        return _posed(rng, photo.where(height < rng.uniform(0.5, 0.8), ground * texture)).clamp(
            0, 1
        )

    def patterned(self, rng: RandomSource, side: int) -> Tensor:
        picture = self.natural(rng, side) * rng.uniform(0.1, 1)
        pattern = rng.log_uniform(0.02, 0.35) * drawn.pattern(rng, side)
        tint = 1 + rng.uniform(0, 0.4) * rng.randn(3, 1, 1)
        return picture + pattern * tint * (picture * 2 if rng.happens(0.4) else 1) + 0.1

    def any(self, rng: RandomSource, side: int, natural: float = 0.7) -> Tensor:
        """A natural picture with this probability, and else one of any other kind."""
        if rng.happens(natural):
            return self.natural(rng, side)
        kind = rng.pick(_UNNATURAL)
        if kind == "field":
            return drawn.random_field(rng, side)
        if kind == "pattern":
            return self.patterned(rng, side)
        if kind == "bands":  # three channels that have nothing in common
            return torch.cat([luma(self.natural(rng, side)) for _ in range(3)])
        if kind == "texture":
            return self.texture(rng, side)
        return self.generated(rng, side, GRAPHICS if kind == "graphics" else SCIENCE)


def _posed(rng: RandomSource, picture: Tensor) -> Tensor:
    picture = picture.rot90(rng.below(4), (1, 2))
    return (picture.mT if rng.happens(0.5) else picture).contiguous()
