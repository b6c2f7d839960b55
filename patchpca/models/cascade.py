"""The adaptive model's passes: each runs `shrink` once, on the image or on a reduced copy."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.rules import AdaptiveRule, SeparableRule
from patchpca.rules.adaptive import ADAPTIVE_PATCH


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
    rule: SeparableRule | AdaptiveRule
    feedback: Tensor | None = None  # the share of the noisy image that is mixed back in first
    context: Tensor | None = None  # (32, 64), from the noise's shape to the hidden layers' biases


Shrink = Callable[..., Tensor]


# torch's pooling and resizing are scalar loops on the CPU. Both functions below leave them only
# the columns of a short image, and handle whole rows with vectorised arithmetic.


def reduced(x: Tensor, scale: int) -> Tensor:
    """The means of whole blocks. A partial one would be noisier than the pass expects."""
    tall, wide = min(scale, x.shape[2]), min(scale, x.shape[3])
    end = x.shape[2] // tall * tall
    rows = [x[:, :, first:end:tall] for first in range(tall)]
    return F.avg_pool2d(sum(rows[1:], rows[0]), (1, wide), divisor_override=tall * wide)


def enlarged(small: Tensor, scale: int, height: int, width: int) -> Tensor:
    """Bilinear interpolation between the centres of the blocks."""
    padded = F.pad(small, (0, 1, 1, 2), mode="replicate")
    # Channel by channel: for three channels on one thread, torch rounds differently.
    rows = F.interpolate(padded.flatten(0, 1)[:, None], scale_factor=(1, scale), mode="bilinear")
    rows = rows.view(*padded.shape[:3], 1, rows.shape[3])[..., :width]
    steps = torch.arange(scale, dtype=small.dtype, device=small.device)[:, None]
    shares = (steps + (scale // 2 + 0.5)) / scale - 0.5
    between = (rows.diff(dim=2) * shares).add_(rows[:, :, :-1]).flatten(2, 3)
    return between[:, :, scale - scale // 2 :][:, :, :height]


def run_passes(noisy: Tensor, sigma: Tensor, passes: Iterable[Pass], shrink: Shrink) -> Tensor:
    """Run `shrink(x, sigma, rule, stride, offset=offset)` for each pass. `sigma` is per image or a map."""
    x = noisy
    for (scale, stride, offset), rule, feedback, _ in passes:
        if feedback is not None:
            x = torch.lerp(x, noisy, feedback)
        if scale == 1:
            x = shrink(x, sigma, rule, stride, offset=offset)
            continue
        if x.is_cuda and x.shape[2] * x.shape[3] >= 2**30:  # torch's resizing counts in 32 bits
            raise ValueError(
                "a GPU takes under 2³⁰ pixels at once here; denoise() tiles larger images"
            )
        small = reduced(x, scale)
        change = shrink(small, _reduced_sigma(sigma, scale), rule, stride, offset=offset) - small
        x = enlarged(change, scale, *x.shape[2:]).add_(x)
    return x


def _reduced_sigma(sigma: Tensor, scale: int) -> Tensor:
    return sigma if sigma.shape[2:] == (1, 1) else reduced(sigma, scale)
