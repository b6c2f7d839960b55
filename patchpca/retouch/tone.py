"""Undoing the shift in tone where a colour photo's noise was clipped at black or white.

Clipping cuts off one tail of the noise and a camera's tone curve stretches the other, so the mean
that denoising finds is not the true tone. A small fitted network says how far off it is, for
each cell, from how many pixels near it lie at the limits and what the noise is like there.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchpca.noise import shipped
from patchpca.noise.description import CELL
from patchpca.ops.dispatch import Step
from patchpca.ops.steps.tone import CHECK, KERNELS

NEIGHBOURS = 3  # cells along the side of the area that is described
# How far the correction of a pixel looks: half of that area, and the interpolation between cells.
TONE_REACH = (NEIGHBOURS // 2 + 2) * CELL
INPUTS, HIDDEN = 28, 24


class ToneNetwork(nn.Sequential):
    def __init__(self) -> None:
        hidden = nn.Linear(INPUTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
        super().__init__(*hidden, nn.Linear(HIDDEN, 3))


def _cell_means(x: Tensor) -> Tensor:
    """A last, partial cell is filled out with its edge."""
    spare = [-size % CELL for size in x.shape[2:]]
    x = F.pad(x, (0, spare[1], 0, spare[0]), mode="replicate") if any(spare) else x
    rows = x.unflatten(2, (-1, CELL)).sum(3)
    return rows.unflatten(3, (-1, CELL)) @ rows.new_full((CELL,), CELL**-2)


def cell_statistics(noisy: Tensor, denoised: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """(N, 18, h, w): the shares at each limit, the means of the second, third and first power of
    what was removed, and the mean of what is left. The range between the limits counts as 1."""
    spare = torch.empty_like(noisy)
    shares = [_cell_means(torch.eq(noisy, limit, out=spare)) for limit in (low, high)]
    removed = torch.sub(noisy, denoised).div_(high - low)
    second = _cell_means(torch.square(removed, out=spare))
    moments = second, _cell_means(spare.mul_(removed)), _cell_means(removed)
    return torch.cat([*shares, *moments, (_cell_means(denoised) - low) / (high - low)], 1)


def tone_shift(network: nn.Module, cells: Tensor) -> Tensor:
    """(N, 3, h, w), as a share of the range between the limits. Zero where nothing is clipped."""
    local, mean = cells[:, :12], cells[:, 15:]
    local = torch.cat([local, cells[:, 12:15].square().mean(1, keepdim=True)], 1)
    around = F.pad(local, (NEIGHBOURS // 2,) * 4, mode="replicate")
    for dim in (2, 3):
        first, *others = (around.narrow(dim, at, cells.shape[dim]) for at in range(NEIGHBOURS))
        around = sum(others, first)
    shares, variance, third, coarse = (around / NEIGHBOURS**2).split([6, 3, 3, 1], 1)
    sigma = (variance + 1e-8).sqrt()
    overall = sigma.mean(1, keepdim=True)
    distances = (torch.cat([mean, 1 - mean], 1).relu() / overall + 0.1).log().clamp_max(3) / 2
    # A camera's tone curve skews its noise, and its demosaicking makes the noise coarse.
    shape = (third / sigma**3).clamp(-3, 3), 4 * coarse.sqrt() / overall - 1, sigma / overall - 1
    inputs = torch.cat([3 * cells[:, :6], 3 * shares, distances, *shape, 2 * mean - 1], 1)
    # The shift grows from nothing as the first few pixels reach a limit.
    gate = (30 * shares.sum(1, keepdim=True)).clamp_max(1)
    return network(inputs.movedim(1, -1)).movedim(-1, 1) * (overall * gate)


@cache
def shipped_network(device: torch.device) -> ToneNetwork:
    return shipped.load("rgb-tone", ToneNetwork, device)


def _restore_tone(denoised: Tensor, noisy: Tensor, limits: Tensor) -> Tensor:
    """`denoised` (N, 3, H, W) as if `noisy` had not been clipped. A kernel may overwrite it.

    `limits` is (N, 2), with NaN for an image that was not clipped. The shift has no gradient.
    """
    low, high = limits.T[..., None, None, None]
    with torch.no_grad():
        cells = cell_statistics(noisy, denoised, low, high).float()
        shift = tone_shift(shipped_network(noisy.device), cells).to(noisy.dtype) * (high - low)
    change = F.interpolate(shift, scale_factor=CELL, mode="bilinear")
    moved = denoised + change[..., : denoised.shape[2], : denoised.shape[3]]
    # The shift never takes a pixel across a limit.
    return moved.clamp(denoised.minimum(low), denoised.maximum(high)).where(low < high, denoised)


restore_tone = Step(
    "tone correction",
    _restore_tone,
    KERNELS,
    CHECK,
    lambda denoised, *others: (denoised, *others, shipped_network(denoised.device)),
)
