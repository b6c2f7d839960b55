"""The CPU kernel for the gradients of `shrink` with a `SeparableRule`. `shrink_op` defines them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from patchpca.geometry import source_indices
from patchpca.ops.backends import ShrinkCall, native, simd
from patchpca.ops.steps import EPS, Check, Kernel, Move, Shape, operators, random
from patchpca.rules.separable import ADAPTIVE_PATCH, SEPARABLE_STRIDE, SeparableRule

_TILE = 12, 63  # patches, at most. What a tile needs then stays in the second level of cache.
# Each share of the tiles has its own sums for the weights, which take 100 patches' time to add up.
_SHARE_PATCHES, _MOST_SHARES = 1024, 64
# The kernel finds the gradients of each of these sets of fields together, or not at all.
_TOGETHER = slice(0, 2), slice(2, 4), slice(4, None)


def on_simd(
    grad: Tensor, call: ShrinkCall, frozen: Sequence[int], sums_ties: bool = False
) -> list[Tensor]:
    """The gradients in x, σ and each field of the rule. Those at `frozen` are left empty.

    `sums_ties` is for a caller whose equal rows of `pool` and columns of `head` are copies of one
    parameter. The first of them then gets the gradient of all, which takes half the time.
    """
    x, rows, cols, sigma, rule, _, crop = call
    grid = [(len(axis) - ADAPTIVE_PATCH) // SEPARABLE_STRIDE + 1 for axis in (rows, cols)]
    down, across = (-(-patches // most) for patches, most in zip(grid, _TILE, strict=True))
    tiles = len(x) * down * across
    shares = min(len(x) * grid[0] * grid[1] // _SHARE_PATCHES + 1, tiles, _MOST_SHARES)

    of_x, of_sigma = x.new_empty(x.shape), x.new_empty(len(x), *grid)
    wanted = [at not in frozen for at in range(len(rule))]
    found = [any(wanted[part]) for part in _TOGETHER for _ in wanted[part]]
    parts = [
        x.new_zeros(*((len(x), down * across) if name in rule.per_image else (1, shares)), *shape)
        if finds
        else x.new_empty(0)
        for name, shape, finds in zip(rule.fields(), rule.shapes(x.shape[1]), found, strict=True)
    ]
    around = (
        source_indices(grad, 2, -crop.top, len(rows) - crop.top, "valid"),
        source_indices(grad, 3, -crop.left, len(cols) - crop.left, "valid"),
    )
    fields = (
        *native.source_fields(grad, *around), down, across, shares, sums_ties,
        *(tensor.data_ptr() for tensor in (of_sigma, *parts)),  # 0 for an empty tensor
    )  # fmt: skip
    if len(x):
        args = native.shrink_args(of_x, call)[1] + native.packed(*fields)
        simd.launch("separable_gradients", args)
    of_rule = (
        part.sum(1).sum_to_size(tensor.shape) if wants else x.new_empty(0)
        for part, tensor, wants in zip(parts, rule, wanted, strict=True)
    )
    return [of_x, of_sigma.sum_to_size(sigma.shape), *of_rule]


KERNELS = {"simd": Kernel(on_simd)}


def _inputs(move: Move, shape: Shape, dtype: torch.dtype, learns: bool) -> list[Any]:
    sizes = ADAPTIVE_PATCH, SEPARABLE_STRIDE, SeparableRule
    call = operators.shrink_inputs(move, shape, dtype, *sizes)[1]
    each = move(0.5 + random((shape[0], 1, 1), 5))
    changes = {name: getattr(call.rule, name) * each for name in ("mix", "unmix", "hidden_bias")}
    rule = replace(call.rule, profile=call.rule.profile * each[:, 0], **changes)
    return [
        move(random(shape, 6) - 0.5),
        call._replace(rule=rule),
        range(0 if learns else len(rule)),
    ]


_EXAMPLES = (
    (2, 3, 9, 21, True),
    (1, 1, 1, 1, True),
    (2, 2, 49, 250, True),
    (1, 3, 50, 7, False),
    (1, 5, 3, 253, False),
)
CHECK = Check(
    "gradients",
    _inputs,
    _EXAMPLES,
    rounding=256 * EPS,
    results=lambda gradients: [tensor for tensor in gradients if tensor.numel()],
    in_float64=True,
)
