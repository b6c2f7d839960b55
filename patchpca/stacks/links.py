"""How each slice or frame stands to the one before: whether the two may be denoised together."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from patchpca.noise.description import PlaneNoise
from patchpca.stacks.layer_noise import finest_share, log_levels
from patchpca.stacks.samples import finest

LINK_FIELDS = [
    ("like_noise", bool),  # their noise is of about the same level
    ("related", bool),  # their pictures are
    ("like_shading", bool),  # and so are the broadest features, however faint
    ("repeated", np.float32),  # the share of their noise's variance that is the same in both
]
_OTHER_NOISE = 1.8  # a ratio of the energy of fine detail in flat parts
# Neighbours whose noise seems to have less than this share in common count as independent.
_REPEATED = 0.65
# Neighbours are unrelated if they surely have less than this share of their detail in common.
_RELATED, STANDARD_ERRORS = 0.55, 3.5
_FAINT = 30  # the variance of the blocks' means, over that of their noise
_FARTHEST = 2  # a ratio of mean squared differences, between layers and within them


def links_of(blocks: Tensor, noises: np.ndarray, has_map: bool) -> np.ndarray:
    """The `LINK_FIELDS` of each layer. The first one's are all zeros."""
    detail = finest(blocks)
    levels = log_levels(detail)
    noisy = torch.tensor([noise.sigma > 0 for noise in noises])
    links = np.zeros(len(blocks), LINK_FIELDS)
    differ = levels.diff().abs() > math.log(_OTHER_NOISE)
    links["like_noise"][1:] = ~differ & noisy[1:] & noisy[:-1]
    links["related"][1:] = are_related(blocks)
    links["like_shading"][1:] = _are_shaded_alike(blocks)
    if not has_map:
        varies = ((detail[1:].abs() + detail[:-1].abs()) > 0).any(2)  # which no hole does
        apart = log_levels(detail.diff(dim=0) / math.sqrt(2), varies)
        logs = {noise: _log_finest(noise, blocks.shape[2]) for noise in set(noises)}
        expected = levels.new_tensor([logs[noise] for noise in noises])
        repeated = 1 - (apart - levels.minimum(expected)[1:]).exp()
        links["repeated"][1:] = repeated.where(repeated > _REPEATED, 0)
    return links


def _log_finest(noise: PlaneNoise, channels: int) -> float:
    share = finest_share(noise, channels)
    return 2 * math.log(noise.sigma) + math.log(share) if noise.sigma and share else -math.inf


def edge_pairs(blocks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """(layers, n) twice: steps between squares, and the next steps along the same edges.

    The two have their picture in common and not their noise, so their products need no σ. There is
    a pair for squares of 2×2 pixels, and one for 8×8, which shows a smooth picture.
    """
    squares = blocks
    for side in (2, 4, 8):
        rows = squares[..., ::2, :] + squares[..., 1::2, :]
        squares = rows[..., ::2] + rows[..., 1::2]
        if side != 4:
            steps = torch.stack([squares, squares.mT], 2).diff().nan_to_num_(0, 0, 0)
            steps /= steps.abs().amax().clamp_min(torch.finfo(steps.dtype).tiny)
            yield steps[..., ::2, :].flatten(1), steps[..., 1::2, :].flatten(1)


def _quarters(blocks: Tensor) -> Tensor:
    """The means of each block's four squares."""
    return blocks.unflatten(3, (2, -1)).mean(4).unflatten(4, (2, -1)).mean(5)


def _are_near(blocks: Tensor) -> Tensor:
    """Whether neighbours differ about as little as places in one layer that lie 8 pixels apart.

    This tells smooth or very noisy pictures apart, whose edges are too faint for `edge_pairs`.
    """
    means = _quarters(blocks)
    steps = torch.stack([means.diff(dim=3), means.diff(dim=4).mT], 1).flatten(1)
    jumps, unit = means.diff(dim=0).flatten(1), steps.abs().nan_to_num().amax()
    within, between = ((one / unit).square().nanmean(1) for one in (steps, jumps))
    chance = math.exp(2 * STANDARD_ERRORS / math.sqrt(4 * blocks.shape[1]))
    return ~(between > _FARTHEST * chance * (within[1:] + within[:-1]) / 2)


def _are_shaded_alike(blocks: Tensor) -> Tensor:
    """False if the blocks' means surely differ by more than noise, and have little in common.

    This tells apart pictures that are too faint for `are_related`.
    """
    quarters = _quarters(blocks).double()
    quarters /= quarters.abs().nan_to_num().amax()
    means, noise = quarters.mean((3, 4)), finest(quarters).square().nanmean((1, 2)) / 4
    own = (means - means.nanmean(1, keepdim=True)).square().nanmean((1, 2)) - noise
    own, noise = own[1:] + own[:-1], noise[1:] + noise[:-1]
    apart = means.diff(dim=0).square().nanmean((1, 2)) - noise
    error = 3 * noise / math.sqrt(blocks.shape[1])  # generously, since the blocks may overlap
    differ = (apart > (1 - _RELATED) * own) & (apart > STANDARD_ERRORS * error)
    return ~(differ & (own < _FAINT * noise))


def are_related(blocks: Tensor) -> np.ndarray:
    related = _are_near(blocks)
    for first, second in edge_pairs(blocks):
        own, energy = (first * second).mean(1), first.square().mean(1)
        shared = (first[1:] * second[:-1] + first[:-1] * second[1:]).mean(1)
        own, error = own[1:] + own[:-1], (energy[1:] + energy[:-1]) / math.sqrt(first.shape[1])
        related &= (shared >= _RELATED * own) | (own - shared < STANDARD_ERRORS * error)
    return related.numpy()
