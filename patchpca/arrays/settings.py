"""The choices of a call to `denoise`."""

import copy
import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from patchpca.models.adaptive import QUALITIES, shipped_model
from patchpca.models.base import MODEL_BACKENDS, Denoiser
from patchpca.ops import checks
from patchpca.support.array_types import Array
from patchpca.support.precision import CPU, has_float64
from patchpca.support.remembering import remembered


@dataclass(frozen=True)
class Settings:
    """Small, since Dask sends them to its workers."""

    strength: float
    chroma: float
    grain: float
    quality: str
    remove_outliers: bool
    model: Denoiser | None
    device: torch.device
    backend: str
    rician: bool = False

    @property
    def retouches(self) -> bool:
        return self.model is None or self.model.allows_retouching

    @property
    def changes_nothing(self) -> bool:
        return not (self.strength or self.remove_outliers)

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


def checked_settings(
    image: Array | None,
    strength: Any,
    chroma: Any,
    grain: Any,
    quality: str,
    remove_outliers: bool,
    model: Any,
    device: Any,
    backend: str,
    rician: bool = False,
) -> Settings:
    if model is not None and not isinstance(model, Denoiser):
        raise TypeError(f"model must be a PatchPCA or AdaptivePatchPCA, not {type(model).__name__}")
    if device is None:
        device = image.device if isinstance(image, Tensor) else CPU
        if model is not None and device.type == "cpu":
            device = next(model.buffers()).device
    if device != CPU:
        device = usable_device(torch.device(device))
    options = strength, chroma, grain, quality, bool(remove_outliers), None, device, backend
    settings = _checked(*options, bool(rician))
    return settings if model is None else replace(settings, model=model)


def usable_device(device: torch.device) -> torch.device:
    """A CUDA GPU gets its index, and the CPU has none."""
    if device.type != "cuda":
        return CPU if device.type == "cpu" else device
    if not torch.cuda.is_available():
        raise ValueError(f"device is '{device}' and torch finds no CUDA GPU")
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "denoise and estimate_noise choose their steps by the pixels, so a CUDA graph cannot "
            "hold them: capture AdaptivePatchPCA.load('rgb').cuda()(x, sigma) in their place"
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@remembered
def _checked(strength: Any, chroma: Any, grain: Any, *others: Any) -> Settings:
    for name, value in (("strength", strength), ("chroma", chroma)):
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number, zero or more, not {value!r}")
    if not isinstance(grain, Real) or not 0 <= float(grain) <= 1:
        raise ValueError(f"grain must be a number from 0 to 1, not {grain!r}")
    settings = Settings(float(strength), float(chroma), float(grain), *others)
    checks.choice("quality", settings.quality, QUALITIES)
    checks.choice("backend", settings.backend, MODEL_BACKENDS)
    return settings
