"""`shrink`: where its patches lie."""

from itertools import product
from typing import NamedTuple

from torch import Tensor

from patchpca.geometry import covering_axis
from patchpca.ops.exportable.indices import inside, positions, selected
from patchpca.ops.exportable.rules import NETWORKS
from patchpca.resampling import patch_rms
from patchpca.rules import Rule
from patchpca.support.torch_private import example_shape, tracer_paused


class _Run(NamedTuple):
    """A regular run of patches along one axis."""

    sources: Tensor  # the pixel that each of its positions shows
    places: Tensor  # the position of each pixel, or any position if the run does not cover it
    share: Tensor | None = None  # its part in each pixel's average, if there is a second run


def shrink(
    x: Tensor, sigma: Tensor, rule: Rule, stride: int, border: str, offset: tuple[int, int] = (0, 0)
) -> Tensor:
    """`ops.shrink`, on arguments that have been checked."""
    with tracer_paused():
        p = rule.patch_size(x.shape[1])
    parts = []
    for down, across in product(
        _runs(x.shape[2], p, stride, border, offset[0], x),
        _runs(x.shape[3], p, stride, border, offset[1], x),
    ):
        per_patch = sigma
        if example_shape(sigma)[2:] != (1, 1):
            per_patch = patch_rms(sigma, down.sources, across.sources, p, stride)[:, None]
        extended = selected(x, down.sources, across.sources)
        denoised = NETWORKS[rule.name](extended, per_patch, rule, p, stride)
        part = selected(denoised, down.places, across.places)
        if down.share is not None and across.share is not None:
            part = part * (down.share[:, None] * across.share)
        parts.append(part)
    return sum(parts[1:], parts[0])


def _runs(size: int, p: int, stride: int, border: str, offset: int, like: Tensor) -> list[_Run]:
    pixel = positions(0, size, like)
    if border != "valid":
        axis = covering_axis(size, p, stride, offset)
        extended = positions(-axis.lead, axis.extent(p, stride), like)
        return [_Run(inside(extended, size, border), pixel + axis.lead)]
    if stride == 1:
        return [_Run(pixel, pixel)]
    # The patch that is flush with the edge has no share if the regular ones end there too.
    last = (size - p) // stride
    end = last * stride + p
    regular = inside(pixel // stride, last + 1) + 1 - (pixel - p + stride).clamp_min(0) // stride
    flush = (pixel >= size - p) & (pixel.new_zeros(1) + end < size)
    share = regular.to(like.dtype) / (regular + flush.long()).to(like.dtype)
    return [
        _Run(positions(0, end, like), inside(pixel, end), share),
        _Run(positions(size - p, p, like), (pixel - (size - p)).clamp_min(0), 1 - share),
    ]
