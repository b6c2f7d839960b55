"""The `shrink` operator: projection, gain and overlap averaging of patches in one pass."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from patchpca.geometry import Crop, covering_axis, gather, scatter_add, source_indices
from patchpca.ops import checks, dispatch, exportable
from patchpca.ops.backends import ShrinkCall
from patchpca.ops.backends.torch_eager import unfold
from patchpca.ops.steps import gradients
from patchpca.resampling import patch_rms
from patchpca.rules import RULES, Rule, SeparableRule
from patchpca.support.torch_private import example_shape, exporting, tracer_paused

_ARGUMENTS = (
    "Tensor x, Tensor rows, Tensor cols, Tensor sigma, Tensor[] weights, int stride, "
    "SymInt[] crop, str rule"
)
torch.library.define("patchpca::shrink", f"({_ARGUMENTS}, str backend) -> Tensor")
# torch.compile keeps graphs on disk that call this operator, so a new argument needs a default.
torch.library.define(
    "patchpca::shrink_backward",
    f'(Tensor grad, {_ARGUMENTS}, *, str backend="auto", int[] frozen=[]) -> Tensor[]',
)
_shrink = torch.ops.patchpca.shrink.default


def shrink(
    x: Tensor,
    sigma: Tensor,
    rule: Rule,
    stride: int = 1,
    border: str = "reflect",
    backend: str = "auto",
    offset: tuple[int, int] = (0, 0),
) -> Tensor:
    """Apply `rule` to the patches of `x` on a regular grid, and blend the overlaps.

    Args:
        x: (N, C, H, W), float32 or float64, in any memory layout.
        sigma: (N or 1, 1, 1, 1), or a map (N or 1, 1, H, W) whose RMS each patch takes.
        rule: a `FixedRule`, `SeparableRule` or `DenseRule`, with tensors of x's dtype.
        stride: from 1 to the patch size. A `SeparableRule` needs 4.
        border: "reflect", "circular" or, for a `FixedRule`, "valid".
        backend: "auto", "torch", "simd", "triton" or "cuda".
        offset: the row and the column at which one of the patches starts, each below `stride`.

    Returns:
        (N, C, H, W), contiguous. Differentiable once, in `x`, `sigma` and the rule's tensors.
    """
    checks.refuse_transforms()
    if not isinstance(sigma, Tensor):
        raise TypeError(f"shrink takes sigma as a tensor, not {type(sigma).__name__}")
    if not isinstance(rule, Rule):
        raise TypeError(f"shrink takes a rule, such as a FixedRule, not {type(rule).__name__}")
    if exporting():
        with tracer_paused():
            _checked_patch_size(
                example_shape(x), example_shape(sigma), rule, stride, border, offset
            )
        return exportable.shrink(x, sigma.abs(), rule, stride, border, offset)
    p = _checked_patch_size(x.shape, sigma.shape, rule, stride, border, offset)

    def on_grid(down: tuple[int, int], across: tuple[int, int], crop: Crop) -> Tensor:
        rows, cols = source_indices(x, 2, *down, border), source_indices(x, 3, *across, border)
        per_patch = (
            sigma[:, 0] if sigma.shape[2:] == (1, 1) else patch_rms(sigma, rows, cols, p, stride)
        )
        return _shrink(x, rows, cols, per_patch, list(rule), stride, list(crop), rule.name, backend)

    height, width = x.shape[2:]
    if border != "valid":
        down = covering_axis(height, p, stride, offset[0])
        across = covering_axis(width, p, stride, offset[1])
        return on_grid(
            (-down.lead, down.extent(p, stride) - down.lead),
            (-across.lead, across.extent(p, stride) - across.lead),
            Crop(down.lead, across.lead, height, width),
        )

    if (height - p) % stride == 0 and (width - p) % stride == 0:
        return on_grid((0, height), (0, width), Crop(0, 0, height, width))
    # A last patch flush with the edge is off the grid, so it gets a grid of its own.
    out = x.new_zeros(x.shape)
    for (down_part, down_share), (across_part, across_share) in product(
        _valid_grids(height, p, stride, x), _valid_grids(width, p, stride, x)
    ):
        part = on_grid(down_part, across_part, Crop(0, 0, len(down_share), len(across_share)))
        window = out[..., down_part[0] : down_part[1], across_part[0] : across_part[1]]
        window.addcmul_(part, down_share[:, None] * across_share)
    return out


def _checked_patch_size(
    shape: tuple[int, ...],
    sigma_shape: tuple[int, ...],
    rule: Rule,
    stride: int,
    border: str,
    offset: tuple[int, int],
) -> int:
    checks.choice("border", border, rule.borders)
    if len(shape) != 4 or sigma_shape[1:] not in ((1, 1, 1), (1, *shape[2:])):
        raise ValueError(
            "shrink takes x as (N, C, H, W) and sigma as (N or 1, 1, 1, 1) or (N or 1, 1, H, W), "
            f"not {tuple(shape)} and {tuple(sigma_shape)}"
        )
    p = rule.patch_size(shape[1])
    _check_stride(stride, rule, p)
    for start in offset:
        checks.whole_number("offset", start, 0, 0 if border == "valid" else stride - 1)
    if border == "valid":
        checks.holds_patch(shape, p)
    return p


def _check_stride(stride: int, rule: Rule, p: int) -> None:
    checks.whole_number("stride", stride, 1, p)
    if rule.only_stride not in (None, stride):
        raise ValueError(f"the {rule.name} rule needs a stride of {rule.only_stride}, not {stride}")


def _valid_grids(
    size: int, p: int, stride: int, like: Tensor
) -> list[tuple[tuple[int, int], Tensor]]:
    """Along one axis, each regular grid's pixels and its share of the patches over them."""
    last = (size - p) // stride
    end = last * stride + p
    pixel = torch.arange(size, device=like.device)
    regular = (pixel // stride).clamp_max(last) - ((pixel - p) // stride).clamp_min(-1)
    flush = (pixel >= size - p) & (end < size)
    share = regular.to(like.dtype) / (regular + flush)
    grids = [((0, end), share[:end])]
    return grids if end == size else [*grids, ((size - p, size), 1 - share[size - p :])]


def allocate(call: ShrinkCall) -> Tensor:
    """Check the operands, and return room for the result."""
    check(call)
    return call.x.new_empty((*call.x.shape[:2], call.crop.height, call.crop.width))


def check(call: ShrinkCall) -> None:
    x, rows, cols, sigma, rule, stride, crop = call
    checks.image(x, rows, cols)
    check_rule(rule, x)
    p = rule.patch_size(x.shape[1])
    _check_stride(stride, rule, p)
    margin = p - stride if rule.only_stride else 0  # a lapped basis needs every overlap
    for extent, lead, size in (
        (rows.shape[0], crop.top, crop.height),
        (cols.shape[0], crop.left, crop.width),
    ):
        if (
            extent < p
            or (extent - p) % stride
            or not margin <= lead < lead + size <= extent - margin
        ):
            raise ValueError("the extended image must be a whole patch grid that holds the crop")
    grid = (rows.shape[0] - p) // stride + 1, (cols.shape[0] - p) // stride + 1
    checks.operand("sigma", sigma, x, (1, 1) if sigma.shape[1:] == (1, 1) else grid, batched=True)


def check_rule(rule: Rule, x: Tensor) -> None:
    for name, tensor, shape in zip(rule.fields(), rule, rule.shapes(x.shape[1]), strict=True):
        checks.operand(name, tensor, x, shape, batched=name in rule.per_image)


def _as_call(*arguments: Any) -> ShrinkCall:
    """The registered operators' `_ARGUMENTS`, with their types."""
    x, rows, cols, sigma, weights, stride, crop, name = arguments
    checks.choice("rule", name, RULES)
    if len(weights) != len(fields := RULES[name].fields()):
        raise ValueError(f"the {name} rule takes {len(fields)} tensors, not {len(weights)}")
    rule = RULES[name](*(tensor.contiguous() for tensor in weights))
    return ShrinkCall(x, rows, cols, sigma, rule, stride, Crop(*crop))


def _fake(*arguments: Any) -> Tensor:
    return allocate(_as_call(*arguments[:-1]))


def _run(*arguments: Any) -> Tensor:
    call, backend = _as_call(*arguments[:-1]), arguments[-1]
    out = allocate(call)
    chosen = dispatch.for_shrink(backend, call.x, call.rule, call.stride)
    if out.numel():
        chosen.shrink(out, call)
    return out


def _without(frozen: Sequence[int], grads: list[Tensor]) -> list[Tensor]:
    """The gradients in x, σ and the rule's fields, of which those at `frozen` are left empty."""
    return [one.new_empty(0) if at in frozen else one for at, one in enumerate(grads, -2)]


def _zero_grads(call: ShrinkCall) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape) for tensor in (call.x, call.sigma, *call.rule)]


def _recompute(grad: Tensor, call: ShrinkCall, frozen: Sequence[int]) -> list[Tensor]:
    """The gradients in x, σ and the rule, by running each tile again in plain torch."""
    x, rows, cols, sigma, rule, stride, crop = call
    grad_x, grad_sigma, *grad_rule = grads = _zero_grads(call)

    def run(crop: Crop, extended: Tensor, sigma: Tensor, *weights: Tensor) -> Tensor:
        return unfold.shrink_whole(extended, sigma, type(rule)(*weights), stride, crop)

    for tile in unfold.shrink_tiles(x, rows, cols, rule.patch_size(x.shape[1]), stride, crop):
        sources = rows[tile.pixels[0]], cols[tile.pixels[1]]
        operands = gather(x[tile.batch], *sources), tile.sigma(sigma), *tile.rule(rule)
        pull_back = torch.func.vjp(partial(run, tile.crop), *operands)[1]
        of_extended, of_sigma, *of_rule = pull_back(grad[tile.batch, :, *tile.out])
        scatter_add(grad_x[tile.batch], of_extended, *sources)
        tile.sigma(grad_sigma).add_(of_sigma)
        for total, part in zip(tile.rule(type(rule)(*grad_rule)), of_rule, strict=True):
            total.add_(part)
    return _without(frozen, grads)


_separable_gradients = dispatch.Step("gradients", _recompute, gradients.KERNELS, gradients.CHECK)


def _fake_gradients(
    grad: Tensor, *arguments: Any, backend: str = "auto", frozen: Sequence[int] = ()
) -> list[Tensor]:
    return _without(frozen, _zero_grads(_as_call(*arguments)))


def _gradients(
    grad: Tensor, *arguments: Any, backend: str = "auto", frozen: Sequence[int] = ()
) -> list[Tensor]:
    call = _as_call(*arguments)
    checks.operand("the gradient", grad, call.x, allocate(call).shape)
    has_kernel = isinstance(call.rule, SeparableRule) and backend != "torch"
    return (_separable_gradients if has_kernel else _recompute)(grad, call, frozen)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, weights, ctx.stride, ctx.crop, ctx.rule, ctx.backend = inputs
    ctx.save_for_backward(*tensors, *weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, rows, cols, sigma, *weights = ctx.saved_tensors
    frozen = [at for at, learns in enumerate(ctx.needs_input_grad[4]) if not learns]
    arguments = x, rows, cols, sigma, weights, ctx.stride, ctx.crop, ctx.rule
    grad_x, grad_sigma, *grads = torch.ops.patchpca.shrink_backward(
        grad, *arguments, backend=ctx.backend, frozen=frozen
    )
    grad_rule = [None if at in frozen else one for at, one in enumerate(grads)]
    return grad_x, None, None, grad_sigma, grad_rule, None, None, None, None


torch.library.impl("patchpca::shrink", "default", _run)
torch.library.register_fake("patchpca::shrink", _fake)
torch.library.register_autograd("patchpca::shrink", _backward, setup_context=_remember)
torch.library.impl("patchpca::shrink_backward", "default", _gradients)
torch.library.register_fake("patchpca::shrink_backward", _fake_gradients)
torch.library.register_autograd("patchpca::shrink_backward", checks.refuse_second_derivative)
