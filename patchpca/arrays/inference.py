"""Running a model on a tile of any type under any description of its noise."""

import copy
import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.arrays import regions
from patchpca.arrays.rim import RIM_REACH, calm_rim
from patchpca.models.adaptive import AdaptivePatchPCA
from patchpca.models.fixed import PatchPCA
from patchpca.noise.description import Curve, PlaneNoise
from patchpca.precision import working_dtype

Model = AdaptivePatchPCA | PatchPCA

# Brightness, for noise that depends on it, is the mean of cells of this side.
_CELL = 4
# Within these, σ and its square are far from the ends of float32.
_PLAIN_SIGMAS = (1e-9, 1e9)


@cache
def _shipped(name: str, quality: str, backend: str, device: torch.device) -> AdaptivePatchPCA:
    with torch.inference_mode(False):
        return AdaptivePatchPCA.load(name, quality, backend).to(device)


@dataclass(frozen=True)
class Settings:
    """The choices of one call to `denoise`. Small, since Dask sends them to its workers."""

    strength: float
    quality: str
    model: Model | None
    device: torch.device
    backend: str

    def model_for(self, channels: int) -> Model:
        if self.model is None:
            name = "gray" if channels == 1 else "rgb"
            return _shipped(name, self.quality, self.backend, self.device)
        model = self.model
        if next(model.buffers()).device != self.device:
            model = copy.deepcopy(model).to(self.device)
        if self.backend not in ("auto", model.backend):
            model = copy.copy(model)
            model.backend = self.backend
        return model


class Reach(NamedTuple):
    """What a tile needs to give the same result as the whole image."""

    halo: int
    period: int


def reach_of(model: Model) -> Reach | None:
    """None if opposite edges of the image affect each other, so that it cannot be tiled."""
    if isinstance(model, AdaptivePatchPCA):
        halo, period = model.halo + RIM_REACH, model.period
    elif model.border == "circular":
        return None
    else:
        halo, period = model.patch_size, model.stride
    return Reach(halo + _CELL, math.lcm(period, _CELL))


class Units(NamedTuple):
    """The model sees (pixel − offset) / scale, as `dtype`."""

    offset: float
    scale: float
    dtype: torch.dtype

    @property
    def rescales(self) -> bool:
        return self[:2] != (0, 1)


def model_units(model: Model, tile: Tensor, sigma: float) -> Units:
    if isinstance(model, PatchPCA):
        return _prior_units(model, tile.dtype)
    exact = tile.itemsize < 4 or tile.dtype == torch.float32
    if exact and _PLAIN_SIGMAS[0] < sigma < _PLAIN_SIGMAS[1]:
        return Units(0, 1, torch.float32)
    # The kernels are float32, and the rule sees only differences over σ, which survive that.
    glance = tile[..., :: tile.shape[2] // 32 + 1, :: tile.shape[3] // 32 + 1].double()
    middle = glance.masked_fill(
        ~(glance.abs() < regions.LARGEST_VALUE * sigma), math.nan
    ).nanmedian()
    return Units(middle.nan_to_num().item(), sigma if sigma < math.inf else 1, torch.float32)


def _prior_units(prior: PatchPCA, dtype: torch.dtype) -> Units:
    if dtype.is_floating_point:
        return Units(0, 1, working_dtype(dtype))
    if prior.value_range is None:
        raise ValueError(
            "the prior records no value_range to map integers to: give it one, or pass floats"
        )
    limits, (low, high) = torch.iinfo(dtype), prior.value_range
    scale = (limits.max - limits.min) / (high - low)
    return Units(
        limits.min - low * scale, scale, torch.float32 if dtype.itemsize < 4 else torch.float64
    )


def to_model(tile: Tensor, units: Units) -> Tensor:
    if units.rescales:
        tile = (tile.double() - units.offset).div_(units.scale)
    return tile.to(units.dtype, memory_format=torch.contiguous_format)


def denoised(model: Model, x: Tensor, noise: PlaneNoise, units: Units) -> Tensor:
    """The model's answer for `x` (N, c, H, W), which is finite and in `units`, as a new tensor."""
    sigma: float | Tensor = noise.sigma / units.scale
    if noise.curve is not None:
        sigma = _sigma_map(x, noise.sigma / units.scale, noise.curve, units)
    if isinstance(model, PatchPCA):
        return model(x, sigma)
    shape = None if noise.autocovariance is None else torch.tensor(noise.autocovariance[None])
    result = model(x, sigma, autocovariance=shape)
    calm_rim(result, sigma)
    return result


def _sigma_map(x: Tensor, sigma: float, curve: Curve, units: Units) -> Tensor:
    total = sum(x.split(1, 1)[1:], x[:, :1])
    brightness = F.avg_pool2d(total, _CELL, ceil_mode=True).cpu().numpy() / x.shape[1]
    variance = np.interp(
        brightness, (curve.brightness - units.offset) / units.scale, curve.variance
    )
    cells = torch.from_numpy(sigma * np.sqrt(variance)).to(x)
    pixels = F.interpolate(cells, scale_factor=_CELL)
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
