"""Constant regions, such as borders, masks and saturated areas, which carry no noise.

Counts of well under one photon a pixel have squares of zeros too, by chance. Copying those would
lose the share of each photon that denoising spreads over them. Such data shows itself by specks:
single pixels in an area that is otherwise constant. Near a speck, a region has to be larger to
count, and near a very lonely one, none does.
"""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

# A region is a union of constant rectangles. The small one is a pixel wider than a JPEG block.
_SMALL = (9, 9)
# At 0.02 photons a pixel, the chance that one of these holds none is 3 in 10¹⁰.
_LARGE = ((33, 33), (17, 65), (65, 17))
# How far around a speck, and around a lonely one, all pixels are equal.
_SPECK, _LONELY_SPECK = 3, 11
_SPREAD = 32  # how far denoising spreads a speck
REGION_REACH = 64  # no pixel further away decides whether one lies in a region


def constant_regions(x: Tensor) -> Tensor | None:
    """Where each channel of `x` (N, c, H, W) lies in a constant region. None for nowhere."""
    flatness = _Flatness(x)
    squares = flatness.starts(*_SMALL)
    if _is_empty(squares):
        return None
    inside = _covered(squares, *_SMALL, x.shape)
    if not _is_empty(specks := flatness.specks(_SPECK)):
        large = reduce(
            torch.bitwise_or, (_covered(flatness.starts(*size), *size, x.shape) for size in _LARGE)
        )
        inside &= _far_from(specks) | (large & _far_from(flatness.specks(_LONELY_SPECK)))
    return inside.view(torch.bool)


class _Flatness:
    """Masks here are bytes of the image's shape, on which torch's logic is vectorised."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self._as_right, self._as_below = (x.new_zeros(x.shape, dtype=torch.uint8) for _ in "xy")
        torch.eq(x[..., 1:], x[..., :-1], out=self._as_right.view(torch.bool)[..., :-1])
        torch.eq(x[..., 1:, :], x[..., :-1, :], out=self._as_below.view(torch.bool)[..., :-1, :])

    def starts(self, height: int, width: int) -> Tensor:
        """1 at the first pixel of each constant rectangle. It is smaller than the image by that."""
        rows = _all_along(_all_along(self._as_right, -1, width - 1)[..., :-1], -2, height)
        first_column = _all_along(self._as_below, -2, height - 1)[..., :-1, :]
        return rows & first_column[..., : rows.shape[-1]]

    def specks(self, radius: int) -> Tensor:
        """1 at each finite pixel that differs from all others within `radius`, which are equal."""
        side, beyond = 2 * radius + 1, radius + 1
        specks = torch.zeros_like(self._as_right)
        if min(specks.shape[-2:]) < side:
            return specks
        wide, tall = self.starts(radius, side), self.starts(side, radius)
        ring = wide[..., :-beyond, :] & wide[..., beyond:, :]
        ring &= tall[..., :-beyond] & tall[..., beyond:]
        centre = (..., slice(radius, -radius), slice(radius, -radius))
        ring &= self._as_right[centre] ^ 1
        if not _is_empty(ring):
            specks[centre] = ring & self._x[centre].isfinite()
        return specks


def _is_empty(mask: Tensor) -> bool:
    """Whether it is known to be all zero. Asking a GPU would stall it."""
    return mask.is_cpu and not (mask.numel() and mask.max())


def _steps(length: int) -> list[int]:
    """Shifts that, combined one after the other, span `length` pixels."""
    whole = length.bit_length() - 1
    return [1 << power for power in range(whole)] + [length - (1 << whole)] * (length > 1 << whole)


def _all_along(mask: Tensor, dim: int, length: int) -> Tensor:
    """1 where `length` ones start. It is `length` − 1 shorter along `dim`, or else empty."""
    for step in _steps(length):
        kept = max(mask.shape[dim] - step, 0)
        mask = mask.narrow(dim, 0, kept) & mask.narrow(dim, mask.shape[dim] - kept, kept)
    return mask


def _covered(starts: Tensor, height: int, width: int, shape: torch.Size) -> Tensor:
    """1 in each rectangle that starts at a 1 of `starts`."""
    if not starts.numel():
        return starts.new_zeros(shape)
    outside = F.pad(starts ^ 1, (width - 1, width - 1, height - 1, height - 1), value=1)
    return _all_along(_all_along(outside, -2, height), -1, width) ^ 1


def _far_from(specks: Tensor) -> Tensor:
    clear = F.pad(specks ^ 1, (_SPREAD,) * 4, value=1)
    return _all_along(_all_along(clear, -2, 2 * _SPREAD + 1), -1, 2 * _SPREAD + 1)
