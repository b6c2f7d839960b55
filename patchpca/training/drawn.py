"""Generated pictures that are free of noise, and that an estimator could mistake for it.

Each function returns (3, side, side), from 0 to 1.
"""

import math
import string

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from patchpca.training.chance import Chance
from patchpca.training.filters import blurred, from_pillow, pink_field, resized, smooth_field


def _colour(chance: Chance) -> tuple[int, ...]:
    grey = chance.pick({0: 1, 255: 1, chance.below(256): 2})
    return (grey,) * 3 if chance.happens(0.5) else tuple(chance.below(256) for _ in range(3))


def _tints(chance: Chance, count: int) -> list[list[int]]:
    """Shades of one colour, since natural textures vary far more in light than in hue."""
    base = chance.uniform(0.15, 0.65) * np.exp(0.25 * chance.numpy.normal(size=3))
    light = chance.uniform(0.15, 0.7) * chance.numpy.normal(size=(count, 1))
    hue = chance.log_uniform(0.02, 0.25) * chance.numpy.normal(size=(count, 3))
    return (255 * base * np.exp(light + hue)).clip(0, 255).astype(int).tolist()


def _covering(chance: Chance, side: int, blades: bool) -> Tensor:
    """Shapes laid over each other on a finer canvas, which is then reduced."""
    canvas = side * 2
    smallest = chance.log_uniform(1.2, 5) if blades else chance.log_uniform(1.5, 7)
    count = min(int(canvas**2 / smallest**2 / (10 if blades else 5)), 25000)
    tints = _tints(chance, count)
    image = Image.new("RGB", (canvas, canvas), tuple(tints[0]))
    draw = ImageDraw.Draw(image)
    xs, ys, shares = chance.numpy.random((3, count))
    sizes = smallest * np.minimum(shares ** -chance.uniform(0.15, 0.5), 30)
    angles = chance.uniform(0, 3.2) + chance.uniform(0.1, 1.5) * chance.numpy.normal(size=count)
    length, width = chance.uniform(3, 10), max(round(smallest * 0.7), 1)
    shapes = np.stack([xs * canvas, ys * canvas, sizes, np.cos(angles), np.sin(angles)], 1)
    for (x, y, size, cos, sin), tint in zip(shapes.tolist(), tints, strict=True):
        if blades:
            draw.line((x, y, x + length * size * cos, y + length * size * sin), tuple(tint), width)
        else:
            draw.ellipse((x - size, y - size, x + size, y + size), tuple(tint))
    return from_pillow(image.resize((side, side), Image.Resampling.LANCZOS))


def pebbles(chance: Chance, side: int) -> Tensor:
    return _covering(chance, side, blades=False)


def grass(chance: Chance, side: int) -> Tensor:
    return _covering(chance, side, blades=True)


def rough_surface(chance: Chance, side: int) -> Tensor:
    """Sand, turf or plaster: shading whose contrast varies from place to place."""
    relief = pink_field(chance, side, chance.uniform(-0.2, 1.2), chance.log_uniform(1, 3))
    relief = blurred(relief, chance.uniform(0.2, 0.8))
    relief /= relief.std()
    relief *= (chance.uniform(0.05, 0.4) * pink_field(chance, side, chance.uniform(0.8, 1.6))).exp()
    base = chance.uniform(0.2, 0.6) * (0.3 * chance.randn(3, 1, 1)).exp()
    response = 1 + 0.15 * chance.randn(3, 1, 1)
    hue = 0.15 * chance.randn(3, 1, 1) * pink_field(chance, side, chance.uniform(0.5, 1.5))
    light = chance.log_uniform(0.08, 0.5) * (relief * response + hue)
    light += 0.1 * smooth_field(chance, side, 2)
    return (base * (light.exp() if chance.happens(0.6) else 1 + light)).clamp(0, 1)


def pattern(chance: Chance, side: int) -> Tensor:
    """(1, side, side) about zero: fringes, a weave, a screen or a lattice."""
    position, bend = torch.arange(float(side)), chance.pick({0: 1, chance.uniform(0, 8): 1})
    angle = chance.pick({0: 1, math.pi / 4: 0.4, chance.uniform(0, math.pi): 3})
    frequency = chance.pick({math.pi: 0.15, chance.uniform(0.3, 3): 1})
    waves = []
    for turn in chance.pick({(0,): 3, (0, math.pi / 2): 2, (0, 1.05, 2.09): 0.5}):
        along = position * math.cos(angle + turn) + position[:, None] * math.sin(angle + turn)
        along = along + bend * smooth_field(chance, side, 3)
        waves.append((frequency * along + chance.uniform(0, 0.5)).cos())
    total = torch.stack(waves).prod(0) if chance.happens(0.4) else torch.stack(waves).mean(0)
    return (total * 4).tanh() if chance.happens(0.3) else total


def text(chance: Chance, side: int) -> Tensor:
    size = round(chance.log_uniform(8, 40))
    paper = _colour(chance) if chance.happens(0.4) else (255 - chance.below(30),) * 3
    ink = tuple(chance.below(60) if sum(paper) > 380 else 255 - chance.below(60) for _ in range(3))
    image = Image.new("RGB", (side, side), paper)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size)
    draw.fontmode = "1" if chance.happens(0.2) else "L"
    letters = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 20)
    for top in range(0, side, round(size * chance.uniform(1, 1.8))):
        line = "".join(chance.numpy.choice(letters, 5 * side // size // 2))
        draw.text((-chance.below(size), top), line, ink, font)
    return from_pillow(image)


def drawing(chance: Chance, side: int) -> Tensor:
    """A chart, a map or a cartoon: flat colours and thin lines."""
    canvas = side * chance.pick({1: 1, 2: 1})
    palette = [_colour(chance) for _ in range(2 + chance.below(8))]
    image = Image.new("RGB", (canvas, canvas), palette[0])
    draw = ImageDraw.Draw(image)
    for _ in range(round(chance.log_uniform(8, 500))):
        x, y, reach = chance.below(canvas), chance.below(canvas), chance.log_uniform(3, canvas / 2)
        box = x, y, x + chance.uniform(0, reach), y + chance.uniform(0, reach)
        colour, outline = (palette[chance.below(len(palette))] for _ in range(2))
        if chance.happens(0.5):
            end = x + chance.uniform(-reach, reach), y + chance.uniform(-reach, reach)
            draw.line((x, y, *end), colour, 1 + chance.below(3))
        else:
            chance.pick({draw.ellipse: 1, draw.rectangle: 1})(box, colour, outline)
    return from_pillow(image.resize((side, side), Image.Resampling.BOX))


def pixel_art(chance: Chance, side: int) -> Tensor:
    """A few exact colours, as in icons, label maps, bar codes and dithered pictures."""
    count, zoom = 2 + chance.below(6), chance.pick({1: 3, 2: 1, 3: 1, 4: 1, 8: 1})
    field = pink_field(chance, side, chance.pick({0: 1, chance.uniform(0, 2): 2}))[0]
    labels = (torch.special.ndtr(field) * count).long().clamp_max(count - 1)
    picture = torch.tensor([_colour(chance) for _ in range(count)]).T[:, labels] / 255
    return resized(picture, side * zoom, side * zoom, "nearest")[:, :side, :side]


def _points(chance: Chance, side: int, density: float, deviation: float) -> Tensor:
    present = chance.rand(1, side, side) < density
    flux = present * (chance.rand(1, side, side) + 1e-3) ** -chance.uniform(0.3, 0.9)
    return blurred(flux, deviation) * math.tau * deviation**2


def stars(chance: Chance, side: int) -> Tensor:
    width = chance.uniform(0.5, 2.2)
    sky = chance.log_uniform(0.003, 0.2) * (0.2 * pink_field(chance, side, 2)).exp()
    for _ in range(2):
        tint = (0.2 * chance.randn(3, 1, 1)).exp() * chance.log_uniform(0.01, 0.2)
        sky = sky + tint * _points(chance, side, chance.log_uniform(2e-4, 0.02), width)
    return sky.clamp(0, 1)


def cells(chance: Chance, side: int) -> Tensor:
    """Fluorescence: bodies, filaments and spots on a dark ground, a stain to each channel."""
    stains = []
    for _ in range(3):
        shape = pink_field(chance, side, chance.uniform(2, 3)) + chance.uniform(-1, 1)
        inner = pink_field(chance, side, chance.uniform(1, 2.2), chance.log_uniform(1, 5))
        detail = chance.pick(
            {
                (0.5 * inner).exp(): 1,
                0.1 + 2 * (-((inner * chance.uniform(3, 10)) ** 2)).exp(): 1,
                0.2 + _points(chance, side, chance.log_uniform(0.002, 0.03), 1.2) / 2: 1,
            }
        )
        stain = blurred(
            (shape * chance.log_uniform(2, 20)).sigmoid() * detail, chance.uniform(0.6, 2.2)
        )
        stains.append(stain * chance.log_uniform(0.1, 0.6) + chance.log_uniform(0.002, 0.08))
    return torch.cat(stains).clamp(0, 1)
