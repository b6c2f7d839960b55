"""Enlarging the change that a pass on block means made, as an image is read."""

import triton
import triton.language as tl


@triton.jit
def _between(pixel: tl.tensor, blocks: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The blocks whose centres lie on each side of a pixel, and the share of the second."""
    shifted = pixel + (scale >> 1)
    following = shifted >> (scale >> 1)  # divides by a scale of 2 or 4
    share = ((shifted & (scale - 1)).to(tl.float32) + 0.5) * tl.where(scale == 4, 0.25, 0.5)
    first = tl.minimum(tl.maximum(following - 1, 0), blocks - 1)
    return first, tl.minimum(following, blocks - 1), share


@triton.jit
def _blend(first: tl.tensor, second: tl.tensor, share: tl.tensor) -> tl.tensor:
    return first + share * (second - first)


@triton.jit
def enlarged(coarse: tl.tuple, plane: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Bilinear between the centres of the blocks, and level beyond the outer ones."""
    change, height, width, scale = coarse
    above, below, down = _between(y, height, scale)
    left, right, across = _between(x, width, scale)
    change += plane * height * width
    upper, lower = change + above.to(tl.int64) * width, change + below.to(tl.int64) * width
    return _blend(
        _blend(tl.load(upper + left), tl.load(lower + left), down),
        _blend(tl.load(upper + right), tl.load(lower + right), down),
        across,
    )
