"""Generated pictures that are free of noise, and that an estimator could mistake for it.

Each function returns (3, side, side), from 0 to 1.
"""

import math
import string

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from patchpca.training.filters import (
    band_limited,
    blurred,
    from_pillow,
    pink_field,
    resized,
    smooth_field,
)
from patchpca.training.random_source import RandomSource


def _colour(rng: RandomSource) -> tuple[int, ...]:
    grey = rng.pick({0: 1, 255: 1, rng.below(256): 2})
    return (grey,) * 3 if rng.happens(0.5) else tuple(rng.below(256) for _ in range(3))


def _tints(rng: RandomSource, count: int) -> list[list[int]]:
    """Shades of one colour, since natural textures vary far more in light than in hue."""
    base = rng.uniform(0.15, 0.65) * np.exp(0.25 * rng.numpy.normal(size=3))
    light = rng.uniform(0.15, 0.7) * rng.numpy.normal(size=(count, 1))
    hue = rng.log_uniform(0.02, 0.25) * rng.numpy.normal(size=(count, 3))
    return (255 * base * np.exp(light + hue)).clip(0, 255).astype(int).tolist()


def _covering(rng: RandomSource, side: int, blades: bool) -> Tensor:
    """Shapes laid over each other on a finer canvas, which is then reduced."""
    canvas = side * 2
    smallest = rng.log_uniform(1.2, 5) if blades else rng.log_uniform(1.5, 7)
    count = min(int(canvas**2 / smallest**2 / (10 if blades else 5)), 25000)
    tints = _tints(rng, count)
    image = Image.new("RGB", (canvas, canvas), tuple(tints[0]))
    draw = ImageDraw.Draw(image)
    xs, ys, shares = rng.numpy.random((3, count))
    sizes = smallest * np.minimum(shares ** -rng.uniform(0.15, 0.5), 30)
    angles = rng.uniform(0, 3.2) + rng.uniform(0.1, 1.5) * rng.numpy.normal(size=count)
    length, width = rng.uniform(3, 10), max(round(smallest * 0.7), 1)
    shapes = np.stack([xs * canvas, ys * canvas, sizes, np.cos(angles), np.sin(angles)], 1)
    for (x, y, size, cos, sin), tint in zip(shapes.tolist(), tints, strict=True):
        if blades:
            draw.line((x, y, x + length * size * cos, y + length * size * sin), tuple(tint), width)
        else:
            draw.ellipse((x - size, y - size, x + size, y + size), tuple(tint))
    return from_pillow(image.resize((side, side), Image.Resampling.LANCZOS))


def pebbles(rng: RandomSource, side: int) -> Tensor:
    return _covering(rng, side, blades=False)


def grass(rng: RandomSource, side: int) -> Tensor:
    return _covering(rng, side, blades=True)


def rough_surface(rng: RandomSource, side: int) -> Tensor:
    """Sand, turf or plaster: shading whose contrast varies from place to place."""
    relief = pink_field(rng, side, 1.4 * rng.uniform(0, 1) ** 1.5 - 0.2, rng.log_uniform(1, 3))
    relief = blurred(relief, rng.uniform(0.2, 0.8))
    relief /= relief.std()
    relief *= (rng.uniform(0.12, 0.45) * pink_field(rng, side, rng.uniform(0.8, 1.6))).exp()
    base = rng.uniform(0.2, 0.6) * (0.3 * rng.randn(3, 1, 1)).exp()
    response = 1 + 0.15 * rng.randn(3, 1, 1)
    hue = 0.15 * rng.randn(3, 1, 1) * pink_field(rng, side, rng.uniform(0.5, 1.5))
    light = rng.log_uniform(0.08, 0.5) * (relief * response + hue)
    light += 0.1 * smooth_field(rng, side, 2)
    return (base * (light.exp() if rng.happens(0.6) else 1 + light)).clamp(0, 1)


def pattern(rng: RandomSource, side: int) -> Tensor:
    """(1, side, side) about zero: fringes, a weave, a screen or a lattice."""
    position, bend = torch.arange(float(side)), rng.pick({0: 1, rng.uniform(0, 8): 1})
    angle = rng.pick({0: 1, math.pi / 4: 0.4, rng.uniform(0, math.pi): 3})
    frequency = rng.pick({math.pi: 0.15, rng.uniform(0.3, 3): 1})
    waves = []
    for turn in rng.pick({(0,): 3, (0, math.pi / 2): 2, (0, 1.05, 2.09): 0.5}):
        along = position * math.cos(angle + turn) + position[:, None] * math.sin(angle + turn)
        along = along + bend * smooth_field(rng, side, 3)
        waves.append((frequency * along + rng.uniform(0, 0.5)).cos())
    total = torch.stack(waves).prod(0) if rng.happens(0.4) else torch.stack(waves).mean(0)
    return (total * 4).tanh() if rng.happens(0.3) else total


def text(rng: RandomSource, side: int) -> Tensor:
    size = round(rng.log_uniform(8, 40))
    paper = _colour(rng) if rng.happens(0.4) else (255 - rng.below(30),) * 3
    ink = tuple(rng.below(60) if sum(paper) > 380 else 255 - rng.below(60) for _ in range(3))
    image = Image.new("RGB", (side, side), paper)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size)
    draw.fontmode = "1" if rng.happens(0.2) else "L"
    letters = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 20)
    for top in range(0, side, round(size * rng.uniform(1, 1.8))):
        line = "".join(rng.numpy.choice(letters, 5 * side // size // 2))
        draw.text((-rng.below(size), top), line, ink, font)
    return from_pillow(image)


def drawing(rng: RandomSource, side: int) -> Tensor:
    """A chart, a map or a cartoon: flat colours and thin lines."""
    canvas = side * rng.pick({1: 1, 2: 1})
    palette = [_colour(rng) for _ in range(2 + rng.below(8))]
    image = Image.new("RGB", (canvas, canvas), palette[0])
    draw = ImageDraw.Draw(image)
    for _ in range(round(rng.log_uniform(8, 500))):
        x, y, reach = rng.below(canvas), rng.below(canvas), rng.log_uniform(3, canvas / 2)
        box = x, y, x + rng.uniform(0, reach), y + rng.uniform(0, reach)
        colour, outline = (palette[rng.below(len(palette))] for _ in range(2))
        if rng.happens(0.5):
            end = x + rng.uniform(-reach, reach), y + rng.uniform(-reach, reach)
            draw.line((x, y, *end), colour, 1 + rng.below(3))
        else:
            rng.pick({draw.ellipse: 1, draw.rectangle: 1})(box, colour, outline)
    return from_pillow(image.resize((side, side), Image.Resampling.BOX))


def pixel_art(rng: RandomSource, side: int) -> Tensor:
    """A few exact colours, as in icons, label maps, bar codes and dithered pictures."""
    count, zoom = 2 + rng.below(8), rng.pick({1: 10, 2: 1, 3: 1, 4: 1, 8: 1})
    field = pink_field(rng, side, rng.pick({0: 1, rng.uniform(0, 2): 1}))[0]
    labels = (torch.special.ndtr(field) * count).long().clamp_max(count - 1)
    colours = torch.tensor([_colour(rng) for _ in range(count)]).T / 255
    picture = (colours if rng.happens(0.5) else rng.rand(3, count))[:, labels]
    return resized(picture, side * zoom, side * zoom, "nearest")[:, :side, :side]


def _points(rng: RandomSource, side: int, density: float, deviation: float) -> Tensor:
    present = rng.rand(1, side, side) < density
    flux = present * (rng.rand(1, side, side) + 1e-3) ** -rng.uniform(0.3, 0.9)
    return blurred(flux, deviation) * math.tau * deviation**2


def stars(rng: RandomSource, side: int) -> Tensor:
    width = rng.uniform(0.5, 2.2)
    sky = rng.log_uniform(0.003, 0.2) * (0.2 * pink_field(rng, side, 2)).exp()
    for _ in range(2):
        tint = (0.2 * rng.randn(3, 1, 1)).exp() * rng.log_uniform(0.01, 0.2)
        sky = sky + tint * _points(rng, side, rng.log_uniform(2e-4, 0.02), width)
    return sky.clamp(0, 1)


def random_field(rng: RandomSource, side: int) -> Tensor:
    """Crowded spots, a map of atoms, folds or a relief: signals that are as random as noise."""
    count, width = rng.pick({1: 4, 3: 1}), rng.log_uniform(0.8, 3.5)
    kind = rng.pick({"spots": 3, "atoms": 2, "relief": 2 * (count == 1), "folds": 1})
    if kind in ("spots", "atoms"):
        present = rng.rand(count, side, side) < rng.log_uniform(0.005, 0.3) / width**2
        field = (
            present * (rng.pick({0: 1, rng.uniform(0, 0.8): 2}) * rng.randn(*present.shape)).exp()
        )
    else:
        field = rng.randn(count, side, side)
    if kind == "atoms" or (kind != "spots" and rng.happens(0.4)):
        field = band_limited(field, 0.36 / width, rng.pick({2: 4, math.inf: 1}), rng.uniform(0, 1))
    else:
        field = blurred(field, width, width * rng.pick({1: 3, rng.uniform(0.7, 1.5): 1}))
    if kind != "spots" and rng.happens(0.3):  # a favoured spacing
        field = field - blurred(field, width * rng.uniform(1.5, 4))
    if kind == "folds":
        field = (field / field.std() * rng.uniform(0.7, 3)).tanh()
    if rng.happens(0.3):  # fainter in places, as in the solvent between molecules
        region = (rng.uniform(1, 6) * smooth_field(rng, side, 2 + rng.below(6))).sigmoid()
        field = torch.lerp(field, field * region, rng.uniform(0.3, 1))
    field = (field - field.min()) / (field.max() - field.min() + 1e-9)
    return (field if rng.happens(0.8) else 1 - field) * rng.uniform(0.5, 1) ** rng.rand(3, 1, 1)


def cells(rng: RandomSource, side: int) -> Tensor:
    """Fluorescence: bodies, filaments and spots on a dark ground, a stain to each channel."""
    stains = []
    for _ in range(3):
        shape = pink_field(rng, side, rng.uniform(2, 3)) + rng.uniform(-1, 1)
        inner = pink_field(rng, side, rng.uniform(1, 2.2), rng.log_uniform(1, 5))
        detail = rng.pick(
            {
                (0.5 * inner).exp(): 1,
                0.1 + 2 * (-((inner * rng.uniform(3, 10)) ** 2)).exp(): 1,
                0.2 + _points(rng, side, rng.log_uniform(0.002, 0.03), 1.2) / 2: 1,
            }
        )
        stain = blurred((shape * rng.log_uniform(2, 20)).sigmoid() * detail, rng.uniform(0.6, 2.2))
        stains.append(stain * rng.log_uniform(0.1, 0.6) + rng.log_uniform(0.002, 0.08))
    return torch.cat(stains).clamp(0, 1)
