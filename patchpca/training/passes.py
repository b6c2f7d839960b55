"""One pass of the separable rule as fitting runs it: unchecked, with one gradient a group."""

from typing import Any

import torch
from torch import Tensor

from patchpca.geometry import Crop
from patchpca.ops.backends import ShrinkCall, simd
from patchpca.ops.steps.gradients import on_simd
from patchpca.rules.separable import SEPARABLE_STRIDE, SeparableRule, patch_axis

NATIVE_BATCH = 16  # the crops of a step


def shrunk(x: Tensor, sigma: Tensor, rule: SeparableRule, offset: tuple[int, int]) -> Tensor:
    """`ops.shrink` for a rule whose equal weights are copies of one parameter.

    `sigma` is (N, 1, 1), or has a value for each patch.
    """
    (down, rows), (across, cols) = patch_axis(x, 2, offset[0]), patch_axis(x, 3, offset[1])
    crop = Crop(down.lead, across.lead, down.size, across.size)
    if simd.unavailable() or simd.refuses_shrink(x, rule):
        operands = x, rows, cols, sigma, list(rule), SEPARABLE_STRIDE, list(crop)
        return torch.ops.patchpca.shrink(*operands, rule.name, "auto")
    return _TiedPass.apply(crop, x, rows, cols, sigma, *(tensor.contiguous() for tensor in rule))


def _call(crop: Crop, x: Tensor, rows: Tensor, cols: Tensor, *rest: Tensor) -> ShrinkCall:
    return ShrinkCall(x, rows, cols, rest[0], SeparableRule(*rest[1:]), SEPARABLE_STRIDE, crop)


class _TiedPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, crop: Crop, *tensors: Tensor) -> Tensor:
        ctx.crop, out = crop, tensors[0].new_empty(tensors[0].shape)
        ctx.save_for_backward(*tensors)
        simd.shrink(out, _call(crop, *tensors))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        frozen = [at for at, learns in enumerate(ctx.needs_input_grad[5:]) if not learns]
        of_x, *others = on_simd(grad, _call(ctx.crop, *ctx.saved_tensors), frozen, sums_ties=True)
        return None, of_x, None, None, *(it if it.numel() else None for it in others)
