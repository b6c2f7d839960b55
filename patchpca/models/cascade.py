"""The adaptive model's passes: each runs `shrink` once, on the image or on a reduced copy."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from patchpca import resampling
from patchpca.models.base import Sigma, sigma_tensor
from patchpca.ops import exportable, fused
from patchpca.ops.backends import Coarse, Fusion, Levels
from patchpca.rules import DenseRule, SeparableRule
from patchpca.rules.separable import ADAPTIVE_PATCH
from patchpca.support.torch_private import example_shape, exporting


class Grid(NamedTuple):
    scale: int  # the pass sees the means of scale × scale blocks
    stride: int
    offset: tuple[int, int] = (0, 0)  # a pixel at which one of its patches starts

    @property
    def halo(self) -> int:
        """How far, in pixels, the pass looks."""
        return ADAPTIVE_PATCH - 1 if self.scale == 1 else (ADAPTIVE_PATCH + 1) * self.scale


class Pass(NamedTuple):
    grid: Grid
    rule: SeparableRule | DenseRule
    feedback: Tensor | None = None  # the share of the noisy image that is mixed back in first
    context: Tensor | None = None  # (32, 64), from the noise's shape to the hidden layers' biases


Shrink = Callable[..., Tensor]


def run_passes(noisy: Tensor, sigma: Tensor, passes: Iterable[Pass], shrink: Shrink) -> Tensor:
    """Run each pass through `shrink`, which takes `ops.shrink`'s arguments. Differentiable."""
    steps = exportable if exporting() else resampling
    x, is_map = noisy, (example_shape(sigma) if exporting() else sigma.shape)[2:] != (1, 1)
    for (scale, stride, offset), rule, feedback, _ in passes:
        if feedback is not None:
            x = torch.lerp(x, noisy, feedback)
        if scale == 1:
            x = shrink(x, sigma, rule, stride, "reflect", offset=offset)
            continue
        small, level = steps.reduced(x, scale), steps.reduced(sigma, scale) if is_map else sigma
        change = shrink(small, level, rule, stride, "reflect", offset=offset) - small
        x = steps.enlarged(change, scale, *x.shape[2:]).add_(x)
    return x


def can_fuse(passes: Sequence[Pass]) -> bool:
    """Whether these are passes on block means, the coarsest first, and then on the image itself."""
    scales = [one.grid.scale for one in passes]
    coarse = scales.index(1) if 1 in scales else len(scales)
    return (
        isinstance(passes[0].rule, SeparableRule)
        and scales[:coarse] in ([4], [4, 2])
        and set(scales[coarse:]) == {1}
        and all(one.feedback is None for one in passes[: coarse + 1])
    )


def run_fused(read: fused.ReadIn, sigma: Sigma, passes: Sequence[Pass], backend: str) -> Tensor:
    """`run_passes` with no gradient, and with the steps between the passes inside the kernels.

    `read` has blocks of 4, and is left as it is. Its levels scale a σ that is not a map.
    """
    noisy, means, cells, _ = read
    x, spare, coarse = noisy, None, None
    sigma_map = None
    if not isinstance(sigma, Tensor):
        sigma = sigma_tensor(sigma, x, (1, 1, 1))
    elif sigma.shape[2:] == (1, 1):
        sigma = sigma[:, 0]
    else:
        sigma_map, sigma = sigma, sigma.new_ones((1, 1, 1))

    for (grid, rule, _, _), following in zip(passes, (*passes[1:], None), strict=True):
        levels = None if cells is None else Levels(cells, (4 // grid.scale).bit_length() - 1)
        if sigma_map is not None:
            own = sigma_map if grid.scale == 1 else resampling.reduced(sigma_map, grid.scale)
            levels = Levels(own.contiguous(), 0)
        if grid.scale > 1:
            if coarse is not None:
                x, means, *_ = fused.read_in(x, grid.scale, coarse, backend=backend)
            fusion = Fusion(levels=levels, change_only=True)
            change = fused.shrink(means, sigma, rule, grid.offset, fusion, backend)
            coarse = Coarse(change, grid.scale)
            continue
        feedback = None if following is None else following.feedback
        fusion = Fusion(coarse, levels, None if feedback is None else (noisy, feedback))
        result = fused.shrink(x, sigma, rule, grid.offset, fusion, backend, spare)
        x, spare, coarse = result, None if x is noisy else x, None
    return x
