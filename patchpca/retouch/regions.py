"""Constant regions, such as borders, masks and saturated areas, which carry no noise.

The value of a constant square is the *ground* around it. All ground is a region, down to the
slivers of a mask, except where noise takes that value too. This shows in two ways:

- Clipped or rounded noise frays the ground: into single pixels with small steps between them, or
  into patches with hardly a step at their edge. There only the squares are regions.
- Sparse counts dot it with specks, and have squares of zeros by chance. There only large
  rectangles are regions, and none are where the specks lie far apart.
"""

import math
from collections.abc import Callable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.ops.dispatch import Step
from patchpca.ops.steps.regions import CLASSIFY_KERNELS, PATCHWORK
from patchpca.resampling import repeated
from patchpca.retouch.cells import around, sums_around

SQUARE = 9  # one pixel wider than a JPEG block
# At 0.02 photons a pixel, the chance that one of these holds none is 3 in 10¹⁰.
LARGE = ((33, 33), (17, 65), (65, 17))
NEAR, BESIDE = 12, 4  # cells to each side: for the ground and its specks, and for its fraying
# A speck is the one pixel that differs in a square of this side. A mask may have a few.
SPECK, LONELY_SPECK, MANY_SPECKS = 5, 17, 8
SMALL_STEP, TINY_STEP = 4, 0.5  # in σ
FRAYING = 6  # there is more than one frayed pixel to this many of ground outside the squares
REGION_REACH = (NEAR + BESIDE + 4) * CELL
GROUND, REGION = 1, 2


def constant_regions(x: Tensor, sigma: Tensor | float) -> Tensor:
    """Where each channel of `x` (N, c, H, W) lies in a region. `sigma` broadcasts to it."""
    sigma = sigma.detach().to(x) if isinstance(sigma, Tensor) else sigma
    return classify(x.detach(), sigma) == REGION


def _classify(x: Tensor, sigma: Tensor | float) -> Tensor:
    """REGION, or else GROUND, or else 0. Masks are bytes, on which torch's logic is vectorised."""
    as_right, as_below = ((x == _at(x, *step, math.nan)).byte() for step in ((0, 1), (1, 0)))

    def pixels(cells: Tensor) -> Tensor:
        return repeated(cells, CELL, *x.shape[2:])

    def starts(height: int, width: int) -> Tensor:
        """1 at the first pixel of each constant rectangle."""
        return _sweep(as_right, height, width - 1) & _sweep(as_below, height - 1, 1)

    def covered(height: int, width: int) -> Tensor:
        return _sweep(starts(height, width), -height, -width, torch.bitwise_or)

    def few_specks(side: int) -> Tensor:
        half = side // 2
        wide, tall = starts(half, side), starts(side, half)
        rings = wide & _at(wide, half + 1, 0) & tall & _at(tall, 0, half + 1)
        specks = _at(rings, -half, -half) & (as_right ^ 1) & ~x.isnan()
        return pixels(sums_around(specks, NEAR) < MANY_SPECKS)

    def edge(down: int, across: int, most: float = SMALL_STEP) -> Tensor:
        step = (x - _at(x, down, across, math.nan)).abs()
        return (ground ^ _at(ground, down, across)) & (step < most * sigma)

    ground = squares = covered(SQUARE, SQUARE)
    for signed in (x, -x):  # of several values nearby, the highest and the lowest count
        values = signed[..., ::CELL, ::CELL].where(squares[..., ::CELL, ::CELL] > 0, -math.inf)
        ground = ground | (signed == pixels(around(values, NEAR, torch.amax, -math.inf)))
    single = (edge(0, 1) & edge(0, -1)) | (edge(1, 0) & edge(-1, 0))
    frayed = single | edge(0, 1, TINY_STEP) | edge(1, 0, TINY_STEP)
    intact = pixels(sums_around(FRAYING * frayed.char() - (ground ^ squares), BESIDE) <= 0)
    small = (squares | (ground & intact)) & few_specks(SPECK)
    regions = reduce(torch.bitwise_or, (covered(*sides) for sides in LARGE), small)
    return ground + (regions & few_specks(LONELY_SPECK))


classify = Step("search for constant regions", _classify, CLASSIFY_KERNELS, PATCHWORK)


def _at(x: Tensor, down: int, across: int, beyond: float = 0) -> Tensor:
    """Each pixel gets the value that lies so far below it and to its right."""
    padded = F.pad(x, [max(it, 0) for it in (-across, across, -down, down)], value=beyond)
    return padded.narrow(2, max(down, 0), x.shape[2]).narrow(3, max(across, 0), x.shape[3])


def _sweep(mask: Tensor, height: int, width: int, merge: Callable = torch.bitwise_and) -> Tensor:
    """Merges each pixel with the rectangle that starts there, or ends there for negative sides."""
    for length, down, across in ((height, 1, 0), (width, 0, 1)):
        spanned = 1
        while step := min(spanned, abs(length) - spanned):
            shift = step if length > 0 else -step
            mask, spanned = merge(mask, _at(mask, down * shift, across * shift)), spanned + step
    return mask
