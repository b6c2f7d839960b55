"""Which bands show the same things, and which are copies of others. None of it needs their σ."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from patchpca.arrays.planes import cut

RUN = 256  # the most bands that are compared with each other, so that time grows with their number
_RELATED = 0.4  # the least correlation of the detail in two bands that are mixed
STANDARD_ERRORS = 3.5
_FAINT = 2.5  # the energy of a band's coarse detail, over that of its finest
_SCALES = 4  # of detail, each twice as coarse as the last
_MOST_STEPS = 4096  # at each scale
_SAME = 1e-6  # the energy of the difference between a band's detail and its copy's


class Families(NamedTuple):
    labels: Tensor  # (bands,): the same for those of a run that may be mixed
    sources: Tensor  # (bands,): the band that each one repeats, which is mostly itself

    @property
    def are_shared(self) -> bool:
        """Whether most bands have a relative."""
        labels = self.labels[self.sources.unique()]
        return bool((labels.bincount()[labels] > 1).float().mean() > 0.5)


def halved(pixels: Tensor) -> Tensor:
    """Sums over 2×2 of (n, slices, rows, columns), under which white noise keeps its variance."""
    terms = 1
    for axis in (2, 3):
        if (size := pixels.shape[axis]) > 1:
            pairs = pixels.narrow(axis, 0, size // 2 * 2).unflatten(axis, (-1, 2))
            pixels, terms = torch.add(*pairs.unbind(axis + 1)), 2 * terms
    return pixels / math.sqrt(terms)


def _steps(pixels: Tensor) -> Tensor:
    """(bands, n): differences between neighbouring pixels, from all over the sample."""
    steps = []
    for lines in (pixels, pixels.mT):
        lines = lines[:, :, :: math.ceil(2 * lines[0].numel() / _MOST_STEPS)]
        steps.append(lines.diff().flatten(1))
    return torch.cat(steps, 1).nan_to_num_(0, 0, 0).clamp_(-1e15, 1e15)


def families_of(pixels: Tensor) -> Families:
    """From a sample (bands, slices, rows, columns)."""
    each = []
    for run in cut(slice(0, len(pixels)), RUN):
        each.append([part + run.start for part in _within_run(pixels[run])])
    return Families(*map(torch.cat, zip(*each, strict=True)))


def _within_run(pixels: Tensor) -> tuple[Tensor, Tensor]:
    related, energies = torch.eye(len(pixels), dtype=torch.bool), []
    sources = torch.arange(len(pixels))
    for scale in range(_SCALES):
        pixels = halved(pixels) if scale else pixels
        if not (count := (steps := _steps(pixels)).shape[1]):
            break
        steps = steps if scale else steps.double()
        products = steps @ steps.T / count
        energy = products.diagonal()
        correlations = (products / energy.sqrt().outer(energy.sqrt())).nan_to_num(0)
        apart = count / min(pixels.shape[1], 2 << scale)  # neighbouring slices show the same
        related |= correlations.abs() > max(_RELATED, STANDARD_ERRORS / math.sqrt(apart))
        energies.append(energy)
        if not scale and count > len(pixels).bit_length():
            sources = (correlations > 1 - _SAME / 2).fill_diagonal_(True).byte().argmax(1)
    is_own = sources == torch.arange(len(sources))
    related &= is_own & is_own[:, None]
    related.fill_diagonal_(True)
    if energies:  # bands that show too little to tell go with the largest family
        faint = (torch.stack(energies).amax(0) < _FAINT * energies[0]) & is_own
        faint[related.sum(1).argmax()] |= bool(related.sum(1).max() > 1)
        related |= faint & faint[:, None]
    while not related.equal(wider := related.float() @ related.float() > 0):
        related = wider  # through one another, too
    return related.byte().argmax(1), sources
