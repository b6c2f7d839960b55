"""Constant regions, such as borders, masks and saturated areas, which carry no noise.

Counts of well under one photon a pixel have squares of zeros too, by chance. Copying those would
lose the share of each photon that denoising spreads over them. Such data shows itself by specks:
single pixels in an area that is otherwise constant. Near a speck, a region has to be large to
count, and near a very lonely one, none does.

Masks here are bytes, on which torch's logic is vectorised.
"""

from functools import reduce
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.ops.dispatch import Step
from patchpca.ops.steps.regions import COPY_KERNELS, PATCHWORK
from patchpca.resampling import repeated

# A region is a union of constant squares, which are one pixel wider than a JPEG block.
SQUARE = 9
# How many squares, one cell apart, make a region large: 33×33, 17×65 or 65×17 pixels.
# At 0.02 photons a pixel, the chance that one of these holds none is 3 in 10¹⁰.
LARGE = ((7, 7), (3, 15), (15, 3))
# How far around a speck, and around a lonely one, all other pixels are equal.
SPECK, LONELY_SPECK = 3, 11
SPREAD = 13  # cells over which denoising spreads a speck
REGION_REACH = 68  # no pixel further away decides whether one lies in a region


def constant_regions(x: Tensor) -> Tensor | None:
    """Where each channel of `x` (N, c, H, W) lies in a constant region. None for nowhere."""
    if min(x.shape[2:]) < SQUARE:
        return None
    as_right, as_below = _equal(x[..., 1:], x[..., :-1]), _equal(x[..., 1:, :], x[..., :-1, :])

    def starts(height: int, width: int) -> Tensor:
        """1 at the first pixel of each constant rectangle."""
        rows = _all_in(as_right, height, width - 1)
        return rows & _all_in(as_below[..., : rows.shape[3]], height - 1, 1)

    squares = starts(SQUARE, SQUARE)
    if _is_empty(squares):
        return None
    inside = _spread(squares, (SQUARE, SQUARE), (0, 0), x.shape[2:])

    side, beyond = 2 * SPECK + 1, SPECK + 1
    wide, tall = starts(SPECK, side), starts(side, SPECK)
    centre = x[..., SPECK:-SPECK, SPECK:-SPECK]
    specks = wide[..., :-beyond, :] & wide[..., beyond:, :] & tall[..., :-beyond]
    specks &= tall[..., beyond:] & (as_right[..., SPECK:-SPECK, SPECK : 1 - SPECK] ^ 1)
    if not _is_empty(specks):
        specks &= _equal(centre, centre)  # a hole is no speck
        inside &= repeated(_trusted_cells(squares, F.pad(specks, (SPECK,) * 4)), CELL, *x.shape[2:])
    return inside.view(torch.bool)


def _restore_regions(result: Tensor, x: Tensor, seen: Tensor) -> None:
    """Copy `x` into `result` in the constant regions of `seen`, which has NaN in x's holes."""
    if (inside := constant_regions(seen.detach())) is not None:
        result.copy_(x.where(inside, result))


restore_regions = Step("copy of constant regions", _restore_regions, COPY_KERNELS, PATCHWORK)


def _trusted_cells(squares: Tensor, specks: Tensor) -> Tensor:
    """1 in the cells whose constant squares are not likely to be there by chance."""
    height, width = specks.shape[2:]
    cells = -(-height // CELL), -(-width // CELL)

    def near(pixels: Tensor) -> Tensor:
        whole = F.pad(pixels, (0, -width % CELL, 0, -height % CELL))
        rows = whole.unflatten(2, (-1, CELL)).amax(3)
        in_cell = (rows.view(torch.int32) != 0).view(torch.uint8)  # four bytes at a time
        return _spread(in_cell, (2 * SPREAD + 1,) * 2, (SPREAD,) * 2, cells)

    # Eight squares fill the ring between the two distances around a speck.
    padded, lonely = F.pad(squares, (LONELY_SPECK,) * 4), specks.clone()
    last = 2 * LONELY_SPECK + 1 - SQUARE
    for top, left in set(product((0, last // 2, last), repeat=2)) - {(last // 2,) * 2}:
        lonely &= padded[..., top : top + height, left : left + width]

    # A large rectangle also vouches for the cells along its edge, into which its region may reach.
    aligned = squares[..., ::CELL, ::CELL].contiguous()
    large = (
        _spread(_all_in(aligned, down, across), (down + 3, across + 3), (1, 1), cells)
        for down, across in LARGE
    )
    return (near(specks) ^ 1) | (reduce(torch.bitwise_or, large) & (near(lonely) ^ 1))


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return torch.eq(a, b, out=a.new_empty(a.shape, dtype=torch.bool)).view(torch.uint8)


def _is_empty(mask: Tensor) -> bool:
    """Whether it is known to be all zero. Asking a GPU would stall it."""
    return mask.is_cpu and not mask.max()


def _all_in(mask: Tensor, height: int, width: int) -> Tensor:
    """1 where a rectangle of ones starts. The result leaves out the places where none fits."""
    for dim, length in ((2, height), (3, width)):
        spanned = 1
        while step := min(spanned, length - spanned):
            kept = max(mask.shape[dim] - step, 0)
            mask = mask.narrow(dim, 0, kept) & mask.narrow(dim, mask.shape[dim] - kept, kept)
            spanned += step
    return mask


def _spread(
    mask: Tensor, size: tuple[int, ...], lead: tuple[int, ...], shape: tuple[int, ...]
) -> Tensor:
    """A mask of `shape`, with a rectangle of `size` that starts `lead` before each 1 of `mask`."""
    if not mask.numel():
        return mask.new_zeros((*mask.shape[:2], *shape))
    margins = []
    for axis in (1, 0):
        margins += [size[axis] - 1 - lead[axis], shape[axis] - mask.shape[2 + axis] + lead[axis]]
    return _all_in(F.pad(mask ^ 1, margins, value=1), *size) ^ 1
