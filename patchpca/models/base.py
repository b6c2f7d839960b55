"""What the denoisers share: checking a call, running a rule, and what `denoise` asks of them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca import ops, reference
from patchpca.noise.bands import NoiseShape
from patchpca.noise.description import CELL
from patchpca.ops import checks, dispatch
from patchpca.ops.fused import ReadIn
from patchpca.resampling import repeated
from patchpca.rules import Rule
from patchpca.support.precision import no_autocast, working_dtype
from patchpca.support.torch_private import FullPrecisionModule, example_shape, transformed

MODEL_BACKENDS = ("auto", "reference", *dispatch.BACKENDS)
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max

Sigma = float | Tensor


class Units(NamedTuple):
    """A model is shown (pixel − offset) / scale, as `dtype`. Arrays hold one for each image."""

    offset: Any
    scale: Any
    dtype: torch.dtype

    @property
    def rescales(self) -> bool:
        return isinstance(self.offset, np.ndarray) or self.offset != 0 or self.scale != 1

    def to_model(self, pixels: Tensor) -> Tensor:
        if self.rescales:
            offset, scale = self.tensors(pixels)
            pixels = (pixels.double() - offset).div_(scale)
        return pixels.to(self.dtype, memory_format=torch.contiguous_format)

    def tensors(self, like: Tensor) -> list[Tensor]:
        """The offsets and the scales, as (N or 1, 1, 1, 1) in float64."""
        both = np.array(self[:2], float).reshape(2, -1, 1, 1, 1)
        return [torch.from_numpy(one).to(like.device) for one in both]


AS_THEY_ARE = Units(0, 1, torch.float32)


class Denoiser(FullPrecisionModule, ABC):
    """A callable of `(x, sigma)` on float (N, C, H, W) tensors."""

    channels: int
    # Whether `denoise` may correct the tone of the model's result and put constant regions back.
    allows_retouching: ClassVar[bool]
    # Whether it adapts to a `NoiseShape`, and costs no more under a σ that varies.
    adapts_to_noise: ClassVar[bool] = False

    def __init__(self, backend: str) -> None:
        super().__init__()
        checks.choice("backend", backend, MODEL_BACKENDS)
        self.backend = backend
        self.register_load_state_dict_pre_hook(_refuse_other_settings)
        self.register_load_state_dict_post_hook(_after_loading)

    @property
    @abstractmethod
    def halo(self) -> int | None:
        """No pixel further than this from a result's pixel affects it. None if any may."""

    @property
    @abstractmethod
    def period(self) -> int:
        """A tile that starts at a multiple of this sees the same patch grids as the whole image."""

    @abstractmethod
    def units(self, pixels: Tensor, sigmas: list[float]) -> Units:
        """How to show the model `pixels` (N, C, H, W) of any real type, under noise of `sigmas`.

        If there is one and not N, the images share their units.
        """

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that defines the model besides its tensors."""

    def on_read(self, read: ReadIn, sigma: Sigma, shape: NoiseShape | None) -> Tensor:
        """Denoise what `fused.read_in` gave, which may lie on the CPU. Its levels multiply σ."""
        x, device = read.planar, next(self.buffers()).device
        if read.levels is not None:
            sigma = sigma * repeated(read.levels, CELL, *x.shape[2:]).to(x.dtype)
        if x.device == device:
            return self(x, sigma, noise_shape=shape)
        sigma = sigma.float() if isinstance(sigma, Tensor) else sigma  # the device has no float64
        return self(x.float().to(device), sigma, noise_shape=shape).cpu().to(x.dtype)

    def get_extra_state(self) -> Tensor:
        """The settings as the bytes of JSON, since safetensors holds nothing but tensors."""
        return torch.tensor(list(json.dumps(self.settings()).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """There is nothing to set: other settings are refused before any tensor is copied."""

    def _runs_reference(self) -> bool:
        return self.backend == "reference" or (self.backend == "auto" and transformed())

    def _shrink(
        self,
        x: Tensor,
        sigma: Tensor,
        rule: Rule,
        stride: int,
        border: str = "reflect",
        offset: tuple[int, int] = (0, 0),
    ) -> Tensor:
        if not self._runs_reference():
            return ops.shrink(x, sigma, rule, stride, border, self.backend, offset)
        with no_autocast(x):
            return reference.denoise(x, sigma, rule, stride, border, offset)

    def _graph_inputs(self, x: Tensor, sigma: Sigma, state: Tensor) -> tuple[Tensor, Tensor]:
        """What `_working_copy` and `sigma_tensor` give, in steps that may be exported.

        A traced graph checks nothing, so these steps fail on a σ that it was not made for.
        """
        work = self._working_copy(x, state, example_shape)
        if not isinstance(sigma, Tensor) or sigma.is_complex():
            return work, sigma_tensor(checked_sigma(sigma, work), work)
        shape = example_shape(sigma)
        _check_sigma_shape(shape, example_shape(x))
        sigma = sigma.to(work.device, work.dtype).abs()
        if not shape:
            return work, sigma.reshape(1, 1, 1, 1)
        if shape[2:] in ((), (1, 1)):
            return work, sigma.reshape(sigma.shape[0], 1, 1, 1).expand(x.shape[0], 1, 1, 1)
        return work, sigma.expand(x.shape[0], 1, *x.shape[2:])

    def _working_copy(
        self, x: Tensor, state: Tensor, shape_of: Callable[[Tensor], tuple[int, ...]] = Tensor.size
    ) -> Tensor:
        """Check `x`, and return it as float32 or float64."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(
                f"{type(self).__name__} takes a floating-point tensor, not {found}; "
                "patchpca.denoise takes integers and NumPy arrays"
            )
        shape = shape_of(x)
        if len(shape) != 4 or 0 in shape[2:]:
            raise ValueError(f"x must be (N, C, H, W) with H and W above 0, not {tuple(shape)}")
        if shape[1] != self.channels:
            raise ValueError(f"the model has {self.channels} channels and x has {shape[1]}")
        if x.device != state.device:
            raise ValueError(f"the model is on {state.device} and x is on {x.device}")
        checks.choice("backend", self.backend, MODEL_BACKENDS)
        dtype = working_dtype(x.dtype)
        return x if x.dtype == dtype else x.to(dtype)


def _refuse_other_settings(model: Denoiser, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (saved := state.get(f"{prefix}_extra_state")) is not None:
        own, other = (
            json.loads(bytes(s.byte().tolist())) for s in (model.get_extra_state(), saved)
        )
        if other != own:
            raise RuntimeError(
                f"the state is that of a model with {other}, and this one has {own}: "
                "make a model like it first, or use save and load"
            )


def _after_loading(model: Denoiser, _incompatible_keys: object) -> None:
    model._refresh()


def checked_sigma(sigma: Any, x: Tensor) -> Sigma:
    """σ as a number, or on x's device as (N or 1, 1, 1, 1) or (N or 1, 1, H, W).

    The values in a tensor are not looked at, since that would stall a GPU.
    """
    if isinstance(sigma, (float, int, Real, torch.SymFloat)):
        if not sigma >= 0:  # type: ignore[operator]
            raise ValueError(f"sigma must be zero or more, not {sigma}")
        return float(sigma)
    if not isinstance(sigma, Tensor) or sigma.is_complex():
        raise TypeError(f"sigma must be a real number or tensor, not {type(sigma).__name__}")
    _check_sigma_shape(sigma.shape, x.shape)
    shaped = sigma.reshape(-1, 1, 1, 1) if sigma.ndim <= 1 else sigma
    return shaped.to(x.device, working_dtype(x.dtype), non_blocking=x.is_cuda)


def _check_sigma_shape(shape: tuple[int, ...], image_shape: tuple[int, ...]) -> None:
    n, _, height, width = image_shape
    if shape and (shape[0] not in (1, n) or shape[1:] not in ((), (1, 1, 1), (1, height, width))):
        raise ValueError(
            f"sigma must be a number, 0-d, ({n},), ({n}, 1, 1, 1) or ({n}, 1, {height}, {width}), "
            f"not {tuple(shape)}"
        )


def sigma_tensor(sigma: Sigma, x: Tensor, shape: tuple[int, ...] = (1, 1, 1, 1)) -> Tensor:
    """A checked σ as a tensor that is never negative. A number gets this `shape`."""
    if isinstance(sigma, Tensor):
        return sigma.abs()
    dtype = working_dtype(x.dtype)
    if torch.compiler.is_compiling() or sigma > _LARGEST_FLOAT32:
        # A product keeps a compiled σ variable, and rounds a huge one to infinity.
        return x.new_ones(shape, dtype=dtype) * sigma
    return x.new_full(shape, sigma, dtype=dtype)
