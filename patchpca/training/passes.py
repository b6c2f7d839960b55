"""One pass of the separable rule on a batch of crops, with the gradients that fitting needs.

Crops lie along the last axis of every tensor, where they fill the lanes of the CPU's vectors. The
native code in csrc/cpu/fitting.h is several times quicker than the same arithmetic in torch.
"""

from struct import pack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.ops.backends import simd
from patchpca.rules.separable import (
    ADAPTIVE_PATCH,
    ENERGY_FLOOR,
    FEATURES,
    HIDDEN_LAYERS,
    OWN_SHARE,
    SEPARABLE_STRIDE,
    patch_axis,
)

NATIVE_BATCH = 16  # the native code takes multiples of this many crops
_WIDEST_STRIP = 64


class Operands(NamedTuple):
    """The fields of a `SeparableRule`, with the colours already rotated. B counts the crops."""

    x: Tensor  # (C, H, W, B)
    patch_precision: Tensor  # (patch rows, patch columns, B), 1/σ²
    component_precision: Tensor  # (m, B), 1/profile²
    analysis: Tensor  # (8, 8)
    synthesis: Tensor  # (8, 8)
    pool: Tensor  # (m, 32)
    hidden: Tensor  # (2, 32, 32)
    hidden_bias: Tensor  # (2, 32, B)
    head: Tensor  # (32, m)
    head_bias: Tensor  # (m, B)


def removed_by_pass(operands: Operands, offset: tuple[int, int]) -> Tensor:
    """What the pass takes out of `operands.x`."""
    x = operands.x
    if x.is_cpu and x.shape[3] % NATIVE_BATCH == 0 and not simd.unavailable():
        return _NativePass.apply(offset, *operands)
    return removed_in_torch(operands, offset)


def removed_in_torch(w: Operands, offset: tuple[int, int]) -> Tensor:
    p, stride = ADAPTIVE_PATCH, SEPARABLE_STRIDE
    (down, rows), (across, cols) = patch_axis(w.x, 1, offset[0]), patch_axis(w.x, 2, offset[1])
    extended = w.x[:, rows[:, None], cols].permute(3, 0, 1, 2)
    q = F.unfold(extended, p, stride=stride).mT.unflatten(2, (len(w.x), p * p))
    c = F.pad(q @ torch.kron(w.analysis, w.analysis)[1:].T, (1, 0)).flatten(2)
    precision = w.patch_precision.flatten(0, 1).T[..., None] * w.component_precision.T[:, None]
    energy = c.square() * precision
    h = torch.log(ENERGY_FLOOR + energy @ w.pool)
    for matrix, bias in zip(w.hidden, w.hidden_bias, strict=True):
        h = h + (h @ matrix + bias.T[:, None]).relu()
    t = h @ w.head + w.head_bias.T[:, None]
    removed = (c / (1 + t * t + OWN_SHARE * energy)).view(q.shape)
    patches = (removed @ torch.kron(w.synthesis, w.synthesis)).flatten(2).mT
    total = F.fold(patches, extended.shape[2:], p, stride=stride).permute(1, 2, 3, 0)
    return total.narrow(1, down.lead, down.size).narrow(2, across.lead, across.size)


class _NativePass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offset: tuple[int, int], *operands: Tensor) -> Tensor:
        w = Operands(*(operand.contiguous() for operand in operands))
        rows = 2 * len(w.pool) + (HIDDEN_LAYERS + 2) * FEATURES
        saved = w.x.new_empty(w.patch_precision.numel() + _WIDEST_STRIP, rows)
        removed = torch.zeros_like(w.x)
        _launch(offset, saved, removed, w, None)
        ctx.offset = offset
        ctx.save_for_backward(saved, *w)
        return removed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, *operands = ctx.saved_tensors
        gradients = Operands(*map(torch.zeros_like, operands))
        if not any(Operands(*ctx.needs_input_grad[1:])[3:5]):  # the bases cost a third of the time
            gradients = gradients._replace(analysis=None, synthesis=None)  # type: ignore[arg-type]
        _launch(ctx.offset, saved, grad.contiguous(), Operands(*operands), gradients)
        return None, *gradients


def _launch(
    offset: tuple[int, int], saved: Tensor, removed: Tensor, w: Operands, gradients: Operands | None
) -> None:
    (down, rows), (across, cols) = patch_axis(w.x, 1, offset[0]), patch_axis(w.x, 2, offset[1])
    fields = [
        *w.x.shape, down.lead, across.lead, down.patches, across.patches,
        *(tensor.data_ptr() for tensor in (rows, cols, saved, removed, *w)),
        *(0 if tensor is None else tensor.data_ptr() for tensor in gradients or [None] * len(w)),
    ]  # fmt: skip
    simd.launch("fitting_pass", pack(f"{len(fields)}q", *fields))
