"""Small image operations for the simulator. Pictures are (C, H, W), from 0 to 1."""

import io
import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from patchpca.training.random_source import RandomSource

LUMA = torch.tensor([0.299, 0.587, 0.114])


def luma(picture: Tensor) -> Tensor:
    return picture if len(picture) == 1 else mixed(LUMA[None], picture)


def mixed(matrix: Tensor, picture: Tensor) -> Tensor:
    return (matrix @ picture.flatten(1)).unflatten(1, picture.shape[1:])


def blurred(picture: Tensor, down: float, across: float | None = None) -> Tensor:
    """A Gaussian blur with these standard deviations, which keeps constants at the edges."""

    def matrix(size: int, deviation: float) -> Tensor:
        apart = torch.arange(1 - size, size) / max(deviation, 1e-3)
        rows = ((-apart.square() / 2).exp() * (apart.abs() < 5)).unfold(0, size, 1).flip(0)
        return rows / rows.sum(1, keepdim=True)

    height, width = picture.shape[1:]
    first = matrix(height, down)
    second = first if across is None and width == height else matrix(width, across or down)
    return first @ picture @ second.T


def resized(picture: Tensor, height: int, width: int, mode: str = "bicubic") -> Tensor:
    smooth = mode != "nearest" and height < picture.shape[1]
    return F.interpolate(picture[None], (height, width), mode=mode, antialias=smooth)[0]


def with_soft_colour(picture: Tensor, deviation: float) -> Tensor:
    """Colour at a lower resolution than brightness, as JPEG and most cameras give it."""
    grey = luma(picture)
    return grey + blurred(picture - grey, deviation)


def smoothed_where_flat(
    picture: Tensor, radius: float, threshold: float, extra: float = 0
) -> Tensor:
    """Blur detail that is weaker than `threshold`, as if it had noise of `extra` on top."""
    smooth = blurred(picture, radius)
    energy = blurred(luma(picture - smooth).square(), 1.5) + extra**2
    return torch.lerp(smooth, picture, energy / (energy + threshold**2 + 1e-12))


def sharpened(picture: Tensor, radius: float, amount: float) -> Tensor:
    return torch.lerp(picture, blurred(picture, radius), -amount)


def smooth_field(rng: RandomSource, side: int, bumps: int) -> Tensor:
    """(1, side, side) of about unit variance, with this many bumps along a side."""
    return resized(rng.randn(1, bumps + 1, bumps + 1), side, side)


def pink_field(rng: RandomSource, side: int, slope: float, stretch: float = 1) -> Tensor:
    """(1, side, side) of unit variance, with an amplitude of frequency to the power of −slope."""
    down, across = torch.fft.fftfreq(side)[:, None], torch.fft.rfftfreq(side)
    angle = rng.uniform(0, math.pi)
    along = down * math.cos(angle) + across * math.sin(angle)
    radius = (down**2 + across**2 + (stretch**2 - 1) * along**2 + 4 / side**2).sqrt()
    field = torch.fft.irfft2(torch.fft.rfft2(rng.randn(1, side, side)) * radius**-slope)
    return (field - field.mean()) / field.std()


def band_limited(picture: Tensor, highest: float, norm: float, taper: float = 0) -> Tensor:
    """Without the frequencies above `highest`, as if a smaller spectrum was filled out with zeros.

    A `norm` of 1 keeps a diamond of frequencies, 2 a disc, and ∞ a square. Those just inside its
    edge are weakened by the share `taper`.
    """
    frequencies = torch.meshgrid(*map(torch.fft.fftfreq, picture.shape[1:]), indexing="ij")
    radius = torch.linalg.vector_norm(torch.stack(frequencies, 2), norm, 2) / highest
    window = (radius <= 1) * (1 - taper * (math.pi / 2 * radius).sin() ** 2)
    return torch.fft.ifft2(torch.fft.fft2(picture) * window).real


def eight_bits(picture: Tensor) -> Tensor:
    return (picture.clamp(0, 1) * 255).round() / 255


def from_pillow(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous() / 255


def through_jpeg(picture: Tensor, quality: int, subsampling: int) -> Tensor:
    pixels = (picture * 255).round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2).numpy()
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=subsampling)
    return from_pillow(Image.open(file))
