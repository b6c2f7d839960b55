"""The `stencil` operator: a constant per channel plus a square filter."""

from typing import Any

import torch
from torch import Tensor

from patchpca.geometry import scatter_add, source_indices
from patchpca.ops import checks, dispatch, exportable
from patchpca.ops.backends.torch_eager import fft
from patchpca.support.torch_private import example_shape, exporting, unobserved

torch.library.define(
    "patchpca::stencil",
    "(Tensor x, Tensor rows, Tensor cols, Tensor taps, Tensor bias, str backend) -> Tensor",
)
torch.library.define(
    "patchpca::stencil_taps_grad", "(Tensor x, Tensor rows, Tensor cols, Tensor grad) -> Tensor"
)
_stencil = torch.ops.patchpca.stencil.default


def stencil(
    x: Tensor, taps: Tensor, bias: Tensor, border: str = "reflect", backend: str = "auto"
) -> Tensor:
    """out[n, c, i] = bias[n, c] + Σ taps[n, c, c', δ] · x[n, c', i + δ], with δ centred on 0.

    Args:
        x: (N, C, H, W), float32 or float64, in any memory layout.
        taps: (N or 1, C, C, k, k) with k odd, of x's dtype.
        bias: (N or 1, C), of x's dtype.
        border: "reflect", "circular" or "zero".
        backend: "auto", "torch", "simd", "triton" or "cuda".

    Returns:
        (N, C, H, W), contiguous. Differentiable in `x`, `taps` and `bias`.
    """
    checks.refuse_transforms()
    checks.choice("border", border, ("reflect", "circular", "zero"))
    direct = unobserved(x, taps, bias)
    exported = not direct and exporting()
    shape = example_shape(taps) if exported else taps.shape
    if x.ndim != 4 or len(shape) != 5 or shape[-1] % 2 == 0:
        raise ValueError(
            "stencil takes x as (N, C, H, W) and taps as (N or 1, C, C, k, k) with k odd, "
            f"not {tuple(x.shape)} and {tuple(shape)}"
        )
    if exported:
        return exportable.stencil(x, taps, bias, border)
    reach = shape[-1] // 2
    rows = source_indices(x, 2, -reach, x.shape[2] + reach, border)
    cols = source_indices(x, 3, -reach, x.shape[3] + reach, border)
    # Going through torch's dispatcher would add a quarter to a small call.
    return (_run if direct else _stencil)(x, rows, cols, taps, bias, backend)


def _allocate(x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor, _: str) -> Tensor:
    checks.image(x, rows, cols)
    n, c = x.shape[:2]
    k = taps.shape[-1]
    checks.operand("taps", taps, x, (c, c, k, k), batched=True)
    checks.operand("bias", bias, x, (c,), batched=True)
    if not 1 <= k <= min(rows.shape[0], cols.shape[0]):
        raise ValueError(f"the extended image is smaller than the {k}×{k} taps")
    return x.new_empty((n, c, rows.shape[0] - k + 1, cols.shape[0] - k + 1))


def _run(x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor, backend: str) -> Tensor:
    out = _allocate(x, rows, cols, taps, bias, backend)
    chosen = dispatch.for_stencil(backend, x, taps.shape[-1])
    if out.numel():
        chosen.stencil(out, x, rows, cols, taps.contiguous(), bias.contiguous())
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, rows, cols, taps, bias = ctx.saved_tensors
    grad_x = grad_taps = grad_bias = None
    if ctx.needs_input_grad[0]:
        reach = taps.shape[-1] - 1
        extended = _stencil(
            grad,
            source_indices(grad, 2, -reach, grad.shape[2] + reach, "zero"),
            source_indices(grad, 3, -reach, grad.shape[3] + reach, "zero"),
            taps.transpose(1, 2).flip(3, 4),
            torch.zeros_like(bias),
            ctx.backend,
        )
        grad_x = scatter_add(x.new_zeros(x.shape), extended, rows, cols)
    if ctx.needs_input_grad[3]:
        grad_taps = torch.ops.patchpca.stencil_taps_grad(x, rows, cols, grad).sum_to_size(
            taps.shape
        )
    if ctx.needs_input_grad[4]:
        grad_bias = grad.sum((2, 3)).sum_to_size(bias.shape)
    return grad_x, None, None, grad_taps, grad_bias, None


def _allocate_taps_grad(x: Tensor, rows: Tensor, cols: Tensor, grad: Tensor) -> Tensor:
    k = rows.shape[0] - grad.shape[2] + 1
    return x.new_empty((x.shape[0], x.shape[1], x.shape[1], k, k))


torch.library.impl("patchpca::stencil", "default", _run)
torch.library.register_fake("patchpca::stencil", _allocate)
torch.library.register_autograd("patchpca::stencil", _backward, setup_context=_remember)
torch.library.impl("patchpca::stencil_taps_grad", "default", fft.stencil_taps_grad)
torch.library.register_fake("patchpca::stencil_taps_grad", _allocate_taps_grad)
torch.library.register_autograd("patchpca::stencil_taps_grad", checks.refuse_second_derivative)
