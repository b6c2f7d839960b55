"""Running a model on a tile of any type under any description of its noise."""

import copy
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.arrays.rim import RIM_REACH, calm_rim
from patchpca.models.adaptive import shipped_model
from patchpca.models.base import Denoiser, Units
from patchpca.noise.clipping import TONE_REACH, with_tone_restored
from patchpca.noise.description import CELL, Curve, PlaneNoise
from patchpca.precision import has_float64


@dataclass(frozen=True)
class Settings:
    """The choices of one call to `denoise`. Small, since Dask sends them to its workers."""

    strength: float
    quality: str
    model: Denoiser | None
    device: torch.device
    backend: str

    def model_for(self, channels: int) -> Denoiser:
        if self.model is None:
            return shipped_model(channels, self.quality, self.backend, self.device)
        model = self.model
        if next(model.buffers()).device != self.device:
            model = copy.deepcopy(model)
            model = (model if has_float64(self.device) else model.float()).to(self.device)
        if self.backend not in ("auto", model.backend):
            model = copy.copy(model)
            model.backend = self.backend
        return model


class Reach(NamedTuple):
    """What a tile needs to give the same result as the whole image."""

    halo: int
    period: int


def reach_of(model: Denoiser) -> Reach | None:
    """None if opposite edges of the image affect each other, so that it cannot be tiled."""
    if model.halo is None:
        return None
    halo = model.halo + (RIM_REACH + TONE_REACH) * model.allows_retouching
    return Reach(halo + CELL, math.lcm(model.period, CELL))


def to_model(tile: Tensor, units: Units) -> Tensor:
    if units.rescales:
        tile = (tile.double() - units.offset).div_(units.scale)
    return tile.to(units.dtype, memory_format=torch.contiguous_format)


def denoised(
    model: Denoiser, x: Tensor, noise: PlaneNoise, units: Units, device: torch.device
) -> Tensor:
    """The model's answer for `x` (N, c, H, W), which is finite and in `units`, as a new tensor."""
    sigma: float | Tensor = noise.sigma / units.scale
    if noise.curve is not None:
        sigma = _sigma_map(x, noise.sigma / units.scale, noise.curve, units)
    shown = (x if has_float64(device) else x.float()).to(device)
    result = model(shown, sigma, noise_shape=noise.shape(x.shape[1])).to(x.device).to(x.dtype)
    if model.allows_retouching:
        calm_rim(result, sigma)
        if noise.limits is not None:
            low, high = ((limit - units.offset) / units.scale for limit in noise.limits)
            result = with_tone_restored(x, result, (low, high))
    return result


def _sigma_map(x: Tensor, sigma: float, curve: Curve, units: Units) -> Tensor:
    total = sum(x.split(1, 1)[1:], x[:, :1])
    brightness = F.avg_pool2d(total, CELL, ceil_mode=True) / x.shape[1]
    cells = sigma * curve.in_units(units.offset, units.scale).at(brightness).sqrt()
    pixels = F.interpolate(cells, scale_factor=CELL)
    return pixels[..., : x.shape[2], : x.shape[3]]


def from_model(result: Tensor, x: Tensor, tile: Tensor, units: Units) -> Tensor:
    """`result` in the tile's units, as floats that its type can hold. Overwrites `result`."""
    if units.rescales:
        change = result.sub_(x).double()
        result = torch.add(tile.double(), change, alpha=units.scale, out=change)
    if tile.dtype == torch.float16:  # an overshoot must not become infinite
        return result.clamp_(torch.finfo(tile.dtype).min, torch.finfo(tile.dtype).max)
    if tile.is_floating_point():
        return result
    limits = torch.iinfo(tile.dtype)
    highest = limits.max if tile.itemsize < 8 else math.nextafter(limits.max, 0)
    return result.round_().clamp_(float(limits.min), float(highest))
