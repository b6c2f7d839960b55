"""Giving back what is no noise among all that was removed from many bands.

Neighbours only ever suggest a direction or a gain here, and a pixel gets back its own part along
that, so nothing spreads from one pixel to the next. Tensors are (n, slices, rows, columns).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.description import CELL
from patchpca.stacks.components import Components, square_variance
from patchpca.stacks.families import STANDARD_ERRORS

BANDS_REACH = 3  # of `keep_small_things`
REACH = BANDS_REACH + 2  # of all the steps in turn
_LONE = 2  # the least energy of a pixel that needs no neighbour, as a multiple of its noise's
_HALF_KEPT = 0.25  # the energy of a change of which half is kept, as a multiple of its noise's
_LITTLE = 0.15  # of the noise's variance
_IN_CACHE = 2**16  # numbers
_TINY = torch.finfo(torch.float32).tiny


def _box_sums(x: Tensor) -> Tensor:
    """Over 3 pixels along each of the last three axes."""
    x = F.pad(x, [int(size > 1) for size in x.shape[:-4:-1] for _ in range(2)])
    for axis in (-3, -2, -1):
        if (size := x.shape[axis] - 2) > 0:
            x = (x.narrow(axis, 0, size) + x.narrow(axis, 1, size)).add_(x.narrow(axis, 2, size))
    return x


def _parts(*tensors: Tensor) -> zip:
    return zip(*(one.split(_IN_CACHE // one[0].numel() + 1) for one in tensors), strict=True)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    total = torch.zeros_like(first[0])
    for own, other in _parts(first, second):
        total += (own * other).sum(0)
    return total


def restore_contrast(noisy: Tensor, clean: Tensor, found: Components) -> None:
    """Undo the shrinking of faint components, which would lower a diffusion scan's anisotropy.

    Shrinking takes from each in inverse proportion to its variance. How much it took around a
    voxel is one number, which is fitted by least squares.
    """
    weights = (1 / found.variances.clamp_min(1)).tolist()
    sums = noisy.new_zeros(2, *noisy.shape[1:])
    for before, after, weight in zip(noisy, clean, weights, strict=True):
        sums[0].addcmul_(before - after, after, value=weight)
        sums[1].addcmul_(after, after, value=weight**2)
    share = torch.div(*_box_sums(sums)).nan_to_num_(0, 0, 0)
    for after, weight in zip(clean, weights, strict=True):
        after.addcmul_(after, share, value=weight)


def unsmoothed(noisy: Tensor, clean: Tensor, variance: Tensor) -> Tensor:
    """Each pixel's own value, times the gain that suits the `clean` ones around it."""
    energy = _box_sums(clean.square()) / _box_sums(torch.ones_like(clean))
    return noisy * (1 - variance / (energy / _HALF_KEPT + variance)).nan_to_num_(1)


def sparing_texture(noisy: Tensor, clean: Tensor, variance: Tensor) -> Tensor:
    """Where far less than the noise was removed, much of that is anatomy, so it is put back."""
    removed = noisy - clean
    share = (_box_sums(removed.square()) / _box_sums(variance)).nan_to_num_(0)
    return noisy - removed * (share / _LITTLE - 1).clamp_(0, 1)


def keep_small_things(removed: Tensor, variance: Tensor, found: Components) -> None:
    """Take them out of what was `removed`. `variance` is the noise's, summed over the bands.

    An object with a spectrum of its own, or an activation, may weigh too little to be a component.
    """
    error, near = math.sqrt(2 / len(removed)), torch.empty_like(removed)
    for own, around in _parts(removed, near):
        torch.sub(_box_sums(own), own, out=around)
    energy, together = _dot(removed, removed), _dot(near, near).add_(_TINY)
    # The empty pixels of sparse counts agree too, but on far less than their noise.
    expected = energy.maximum(variance)
    apart = (_box_sums(expected) - expected) * max(square_variance(found.spectrum, 3), 1)
    # Where neighbours agree by more than chance, each counts by how much it has of that.
    sure = ((together / apart.clamp_min_(_TINY) - 1) / error - STANDARD_ERRORS).clamp_(0, 1)
    if sure.any():
        weights = (_dot(near, removed) / together.sqrt()).clamp_min_(0).mul_(sure)
        weights, centre = weights.nan_to_num_(0, 0, 0), _box_sums(torch.ones_like(weights))
        for own, around in _parts(removed, near):
            own = own * weights
            torch.addcmul(_box_sums(_box_sums(own)), own, centre, value=-1, out=around)
        along, least = _dot(near, removed), variance.square() / len(removed) + _TINY
        share = (along / (_dot(near, near) + least)).nan_to_num_(0, 0, 0)
        removed.addcmul_(near, share, value=-1)
        energy -= (share * along).nan_to_num_(0, 0, 0)

    # A lone pixel keeps what it has beyond noise, except along the components, which kept theirs.
    most = max(_LONE, 1 + 2 * STANDARD_ERRORS * error) * variance
    most *= CELL if found.has_curves else 1  # a bright pixel has more noise than its cell
    lone, axes = energy > most, found.axes.to(removed)
    spectra = removed[:, lone] * (1 - (most / energy).square())[lone]
    removed[:, lone] -= spectra - axes.T @ (axes @ spectra)
