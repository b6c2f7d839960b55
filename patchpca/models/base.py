"""What both denoisers share: checking a call, and keeping their state at full precision."""

from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from patchpca.ops import checks, dispatch
from patchpca.precision import working_dtype

MODEL_BACKENDS = ("auto", "reference", *dispatch.BACKENDS)

Sigma = float | Tensor


class Denoiser(nn.Module):
    """A callable of `(x, sigma)` on float (N, C, H, W) tensors."""

    channels: int
    backend: str

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def at_least_float32(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if moved.dtype in (torch.float16, torch.bfloat16):
                return tensor.to(moved.device)
            return moved

        return super()._apply(at_least_float32, recurse)

    def _runs_reference(self) -> bool:
        return self.backend == "reference" or (self.backend == "auto" and checks.transformed())

    def _working_copy(self, x: Tensor, state: Tensor) -> Tensor:
        """Check `x`, and return it as float32 or float64."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(
                f"{type(self).__name__} takes a floating-point tensor, not {found}; "
                "patchpca.denoise takes integers and NumPy arrays"
            )
        if x.ndim != 4 or 0 in x.shape[2:]:
            raise ValueError(f"x must be (N, C, H, W) with H and W above 0, not {tuple(x.shape)}")
        if x.shape[1] != self.channels:
            raise ValueError(f"the model has {self.channels} channels and x has {x.shape[1]}")
        if x.device != state.device:
            raise ValueError(f"the model is on {state.device} and x is on {x.device}")
        checks.choice("backend", self.backend, MODEL_BACKENDS)
        dtype = working_dtype(x.dtype)
        return x if x.dtype == dtype else x.to(dtype)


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
    n, _, height, width = x.shape
    shaped = sigma.reshape(-1, 1, 1, 1) if sigma.ndim <= 1 else sigma
    if shaped.shape[0] not in (1, n) or shaped.shape[1:] not in ((1, 1, 1), (1, height, width)):
        raise ValueError(
            f"sigma must be a number, 0-d, ({n},), ({n}, 1, 1, 1) or ({n}, 1, {height}, {width}), "
            f"not {tuple(sigma.shape)}"
        )
    return shaped.to(x.device, x.dtype, non_blocking=x.is_cuda)


def sigma_tensor(sigma: Sigma, x: Tensor) -> Tensor:
    """A checked σ as a tensor that is never negative."""
    return sigma.abs() if isinstance(sigma, Tensor) else x.new_ones((1, 1, 1, 1)) * sigma
