"""One kernel on one case: its largest error against the float64 reference, and the bound."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from patchpca.models.base import Sigma
from patchpca.ops.self_check import Result
from patchpca.support.precision import working_dtype
from patchpca.validation.cases import Case
from patchpca.validation.models import Model

Kernel = Callable[[Tensor, Sigma, Model], Tensor]

_CPU = torch.device("cpu")


def backend_kernel(backend: str) -> Kernel:
    def run(x: Tensor, sigma: Sigma, model: Model) -> Tensor:
        model.backend = backend
        return model(x, sigma)

    return run


def _run(
    kernel: Kernel, x: Tensor, sigma: Sigma, model: Model, gradients: bool
) -> dict[str, Tensor]:
    leaves = {"gradient in x": x.detach().requires_grad_(gradients)}
    if isinstance(sigma, Tensor):
        sigma = leaves["gradient in sigma"] = sigma.detach().requires_grad_(gradients)
    with torch.set_grad_enabled(gradients):
        out = kernel(leaves["gradient in x"], sigma, model)
    found = {"values": out.detach()}
    if out.requires_grad:
        # Small whole numbers are exact in every dtype.
        weights = (torch.arange(out.numel(), device=out.device) * 7919 % 11 - 5).view(out.shape)
        grads = torch.autograd.grad(
            out, list(leaves.values()), weights.to(out.dtype), allow_unused=True
        )
        found |= {what: g for what, g in zip(leaves, grads, strict=True) if g is not None}
    return found


@lru_cache(maxsize=256)
def _reference(case: Case, dtype: torch.dtype, computed_in: torch.dtype) -> dict[str, Tensor]:
    x, sigma = case.inputs(dtype, _CPU)
    sigma = sigma.to(computed_in) if isinstance(sigma, Tensor) else sigma
    return _run(backend_kernel("reference"), x.to(computed_in), sigma, case.model(), case.gradients)


def _value_bound(case: Case, x: Tensor, sigma: Sigma, tensor_cores: bool) -> float:
    """Rounding errors add like a random walk over a patch's d numbers. tf32 is 100 times over."""
    d = case.shape[1] * case.patch_size**2
    size = max(x.abs().max().item(), 1.0)
    bound = (8 + 2 * math.sqrt(d)) * torch.finfo(working_dtype(x.dtype)).eps * size
    if tensor_cores and case.is_adaptive:
        # One tf32 step of the centred patch, and one bf16 step of a residual of up to 2σ.
        contrast = (x.max().double() - x.min().double()).item()
        largest_sigma = torch.as_tensor(sigma).max().item()
        bound += 2**-10 * contrast + 2**-7 * min(2 * largest_sigma, contrast)
    return bound


def measure(
    kernel: Kernel,
    case: Case,
    dtype: torch.dtype = torch.float32,
    device: torch.device = _CPU,
    tensor_cores: bool = False,
    repeat: bool = True,
) -> list[Result]:
    """Run `kernel(x, sigma, model)` on `case`. `tensor_cores` allows the adaptive rule 16 bits."""
    x, sigma = case.inputs(dtype, device)
    model, untouched = case.model().to(device), x.clone()
    found = _run(kernel, x, sigma, model, case.gradients)
    values = found["values"]
    if (values.shape, values.dtype) != (x.shape, x.dtype):
        return [Result(f"shape and dtype, {tuple(values.shape)} {values.dtype}", math.inf, 0)]

    results = [Result("input left alone", distance(x, untouched), 0)]
    for what, actual in found.items():
        expected = _reference(case, dtype, torch.float64)[what]
        size = expected.abs().max().item()
        if what == "values":
            bound = _value_bound(case, x, sigma, tensor_cores)
        else:
            # Gradients are sums with heavy cancellation, so plain torch's own error sets the scale.
            work = working_dtype(dtype)
            plain_error = distance(_reference(case, dtype, torch.float32)[what], expected)
            relative = torch.finfo(work).eps / torch.finfo(torch.float32).eps
            bound = 8 * plain_error * relative + 64 * torch.finfo(work).eps * size
        output_rounding = torch.finfo(actual.dtype).eps / 2 * size
        results.append(Result(what, distance(actual, expected), bound + output_rounding))
    if repeat:
        # With a gradient to record, a model takes other steps, which round differently.
        again = _run(kernel, x, sigma, model, case.gradients)["values"]
        results.append(Result("repeatability", distance(again, values), 0))
    return results


def distance(a: Tensor, b: Tensor) -> float:
    return (a.cpu().double() - b.cpu().double()).abs().max().item()
