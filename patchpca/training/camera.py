"""A simulated camera: a noisy colour mosaic, developed as a phone or a still camera would."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchpca.training.filters import (
    blurred,
    eight_bits,
    luma,
    mixed,
    sharpened,
    smooth_field,
    smoothed_where_flat,
    through_jpeg,
)
from patchpca.training.random_source import RandomSource


def _to_linear(picture: Tensor) -> Tensor:
    return torch.where(picture < 0.04045, picture / 12.92, ((picture + 0.055) / 1.055) ** 2.4)


def _to_srgb(light: Tensor) -> Tensor:
    return torch.where(light < 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def bayer_masks(rng: RandomSource, height: int, width: int) -> Tensor:
    """(3, height, width), 1 where the sensor measures that colour."""
    down = (torch.arange(height)[:, None] + rng.below(2)) % 2
    colour = down + (torch.arange(width) + rng.below(2)) % 2
    return (colour == torch.arange(3)[:, None, None]).float()


def _either_side(x: Tensor, step: int, dim: int) -> Tensor:
    return (x.roll(step, dim) + x.roll(-step, dim)) / 2


class _Demosaicking(NamedTuple):
    """From bilinear interpolation, with all three at 0, to one that follows edges."""

    sharpness: float  # how much of red's and blue's curvature green takes on
    steering: float  # how strongly green is interpolated along the smoother direction
    guidance: float  # how much of green's detail red and blue take on

    def __call__(self, raw: Tensor, masks: Tensor) -> Tensor:
        guesses, roughness = [], []
        for dim in (0, 1):
            curvature = raw - _either_side(raw, 2, dim)
            guesses.append(_either_side(raw, 1, dim) + self.sharpness * curvature / 2)
            step = (raw.roll(1, dim) - raw.roll(-1, dim)).abs() + 2 * curvature.abs()
            roughness.append(step + _either_side(step, 1, 1 - dim) + 1e-7)
        across = (self.steering * (roughness[0] / roughness[1]).log()).sigmoid()
        green = torch.lerp(torch.lerp(guesses[0], guesses[1], across), raw, masks[1])
        others = (raw - self.guidance * green) * masks[::2]
        for dim in (1, 2):
            others = others + _either_side(others, 1, dim)
        red, blue = others + self.guidance * green
        return torch.stack([red, green, blue])


class _Finishing(NamedTuple):
    """A camera's own noise reduction and sharpening."""

    colour_radius: float
    colour_kept: float
    radius: float
    threshold: float  # detail weaker than this many times the noise is smoothed
    kept: float
    softening: float
    sharpening: float
    sharpening_radius: float

    def __call__(self, picture: Tensor, noise: float, missing: float) -> Tensor:
        """`missing` is the noise that this picture lacks, which it is smoothed as if it had."""
        grey = luma(picture)
        colour = picture - grey
        colour = torch.lerp(blurred(colour, self.colour_radius), colour, self.colour_kept)
        picture = grey + colour
        smooth = smoothed_where_flat(picture, self.radius, self.threshold * noise, missing)
        picture = torch.lerp(smooth, picture, self.kept)
        grey = blurred(luma(picture), self.softening)
        return sharpened(grey, self.sharpening_radius, self.sharpening) + picture - luma(picture)


def photograph(
    rng: RandomSource, scene: Tensor, noisy: bool, finishes: bool
) -> tuple[Tensor, Tensor]:
    """An 8-bit photo of `scene` (3, H, W), and the same photo with no noise and no JPEG.

    A camera that `finishes` its photos reduces their noise and sharpens them.
    """
    masks = bayer_masks(rng, *scene.shape[1:])
    crosstalk = torch.tensor([[0, 0.6, 0.1], [0.2, 0, 0.25], [0.05, 0.6, 0]])
    crosstalk = crosstalk * rng.uniform(0.3, 1.3) * (0.35 * rng.randn(3, 3)).exp()
    colour_matrix = torch.diag(1 + crosstalk.sum(1)) - crosstalk
    balance = torch.tensor([rng.uniform(1.2, 2.5), 1, rng.uniform(1.3, 2.6)])[:, None, None]
    light = _to_linear(scene)
    nearly_white = rng.uniform(0.8, 1.3) / (float(light.amax(0).quantile(0.6)) + 0.02)
    light = light * rng.pick({1: 1, rng.log_uniform(0.06, 2): 1.5, nearly_white: 0.5})
    raw = (mixed(colour_matrix.inverse(), light) / balance * masks).sum(0).clamp_min(0)

    shot = rng.log_uniform(3e-4, 0.008 if finishes else 0.03) if noisy else 3e-6
    read = shot * rng.log_uniform(0.3, 3)
    noise = (shot * raw + read**2).sqrt() * rng.randn(*raw.shape)
    # Shading, local tone mapping and local smoothing make a real frame's noise uneven.
    noise *= (rng.uniform(0, 0.3) * smooth_field(rng, len(raw), 3 + rng.below(20))[0]).exp()
    if rng.happens(0.2):
        noise += read * rng.uniform(0, 0.25) * rng.randn(len(raw), 1)
    floor = rng.pick({-1: 15, 0: 1})  # most sensors keep the noise that falls below black
    demosaic = _Demosaicking(
        *rng.pick({(0, 0, 0): 0.1, (1, 0, 0.8): 0.2, (1, 8, 1): 0.4, (0.5, 2, 1): 0.3})
    )
    contrast = rng.pick({0: 1, rng.uniform(0, 1): 1})
    lift = rng.pick({0: 1, rng.uniform(0, 1.5): 1})  # of the shadows

    def developed(raw: Tensor) -> Tensor:
        balanced = (raw.clamp(floor, 1) * (balance * masks).sum(0)).clamp_max(1)
        picture = _to_srgb(mixed(colour_matrix, demosaic(balanced, masks)).clamp(0, 1))
        picture = picture * (1 + lift) / (1 + lift * picture)
        return torch.lerp(picture, picture * picture * (3 - 2 * picture), contrast)

    photo, clean = developed(raw + noise), developed(raw)
    if finishes:
        finish = _Finishing(
            colour_radius=rng.log_uniform(0.8, 4),
            colour_kept=rng.pick({0: 3, rng.uniform(0, 0.4): 1}),
            radius=rng.uniform(0.6, 3),
            threshold=rng.pick({0: 1, rng.log_uniform(0.3, 3.5): 4}),
            kept=rng.uniform(0, 0.4),
            softening=rng.pick({0: 1, rng.uniform(0.45, 1): 3}),
            sharpening=rng.uniform(0, 1.2),
            sharpening_radius=rng.uniform(0.7, 2),
        )
        grain = luma(photo - clean)
        # Cameras reduce colour noise at coarse scales too, and some then saturate the colours.
        photo, level = torch.lerp(clean + grain, photo, rng.uniform(0.6, 1.3)), float(grain.std())
        photo, clean = finish(photo, level, 0), finish(clean, level, 0.7 * level).clamp(0, 1)
    if rng.happens(0.8 if finishes else 0.1):
        quality = round(100 - rng.log_uniform(1, 20))
        return through_jpeg(photo, quality, rng.below(3)), clean
    return eight_bits(photo), clean
