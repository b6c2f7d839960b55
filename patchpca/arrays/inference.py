"""Running a model on a tile of any type under any description of its noise."""

import copy
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from patchpca.models.adaptive import shipped_model
from patchpca.models.base import Denoiser, Units
from patchpca.noise.description import CELL, PlaneNoise
from patchpca.precision import has_float64
from patchpca.retouch import REACH, RESULT_REACH, constrain, restore_tone
from patchpca.retouch.tone import TONE_REACH


@dataclass(frozen=True)
class Settings:
    """The choices of one call to `denoise`. Small, since Dask sends them to its workers."""

    strength: float
    chroma: float
    grain: float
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


def reach_of(model: Denoiser, *noises: PlaneNoise) -> Reach | None:
    """None if opposite edges of the image affect each other, so that it cannot be tiled."""
    if model.halo is None:
        return None
    halo = model.halo + CELL
    if model.allows_retouching:
        halo = max(halo + TONE_REACH + RESULT_REACH, REACH)
    return Reach(halo, math.lcm(model.period, CELL))


def to_model(
    tile: Tensor, units: Units, layout: torch.memory_format = torch.contiguous_format
) -> Tensor:
    if units.rescales:
        tile = (tile.double() - units.offset).div_(units.scale)
    return tile.to(units.dtype, memory_format=layout)


def from_model(result: Tensor, x: Tensor, tile: Tensor, units: Units) -> Tensor:
    """`result` in the tile's units, as floats that hold as much detail as its type."""
    if not units.rescales:
        return result
    return (result - x).double().mul_(units.scale).add_(tile.double())


def denoised(
    model: Denoiser,
    pixels: Tensor,
    noise: PlaneNoise,
    sigma_map: Tensor | None,
    units: Units,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """`pixels` (N, c, H, W) as floats, and the model's answer. They are finite and in `units`."""
    device, channels = settings.device, pixels.shape[1]
    sigma: float | Tensor = noise.sigma / units.scale
    if sigma_map is not None:
        sigma = (sigma_map if sigma == 1 else sigma_map * sigma).to(units.dtype)
    shown = pixels
    if not has_float64(device):
        shown = pixels.float()
        sigma = sigma.float() if isinstance(sigma, Tensor) else sigma
    shape = noise.shape(channels, max(settings.chroma, 1))
    curve = None
    # Under one σ a prior is a single filter, which is many times faster than going patch by patch.
    if noise.curve is not None and (model.adapts_to_noise or noise.curve.is_uneven()):
        curve = noise.curve.in_units(*units[:2]).knots()
    x, result = model.on_pixels(shown.to(device), sigma, shape, curve)
    if shown is not pixels or pixels.device != device:
        x, result = pixels.to(units.dtype), result.to(pixels.device).to(units.dtype)
    return x, adjusted(x, result, noise, units, settings)


def adjusted(
    x: Tensor, result: Tensor, noise: PlaneNoise, units: Units, settings: Settings
) -> Tensor:
    """A model's `result` for `x`, with its tone restored and with `chroma` and `grain` applied."""
    channels, model = x.shape[1], settings.model
    colour_noise = _colour_part(x - result, noise) if settings.chroma < 1 and channels > 1 else None
    if (model is None or model.allows_retouching) and noise.limits is not None and channels == 3:
        ends = [[(end - units.offset) / units.scale for end in noise.limits]] * len(x)
        limits = torch.tensor(ends, dtype=x.dtype, device="cpu")
        result = restore_tone(result, x, limits.to(x.device, non_blocking=x.is_cuda))
    if colour_noise is not None:
        result = result.add(colour_noise, alpha=1 - settings.chroma)
    return result.lerp(x, settings.grain) if settings.grain else result


def _colour_part(removed: Tensor, noise: PlaneNoise) -> Tensor:
    """Each channel counts in units of its own noise, or a strong one's would swamp a weak one."""
    gains = 1 if noise.gains is None else removed.new_tensor(noise.gains)[:, None, None]
    return removed - (removed / gains).mean(1, keepdim=True) * gains


def retouch_flat_parts(
    x: Tensor, seen: Tensor, result: Tensor, noise: PlaneNoise, units: Units, dtype: torch.dtype
) -> None:
    """Put constant regions back into `result`, and keep the total of sparse counts of `dtype`.

    `seen` is `x` with NaN in its holes.
    """
    limits = None
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        limits = (low - units.offset) / units.scale, (high - units.offset) / units.scale
    untrusted = None if seen is x else seen.isnan()
    constrain(result, x, noise.largest_sigma / units.scale, untrusted, limits)
