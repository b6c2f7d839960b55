"""Undoing the shift in tone where a colour photo's noise was clipped at black or white.

Clipping cuts off one tail of the noise, so the mean that denoising finds lies too far from the
limit. A small fitted network says by how much, for each cell, from how many pixels near it lie at
the limits and how strong the noise is there.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchpca.noise import shipped
from patchpca.noise.description import CELL

_NEIGHBOURS = 3  # cells along the side of the area that is described
# How far the correction of a pixel looks: half of that area, and the interpolation between cells.
TONE_REACH = (_NEIGHBOURS // 2 + 2) * CELL
_WIDTH = 24


class ToneNetwork(nn.Sequential):
    def __init__(self) -> None:
        hidden = nn.Linear(21, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()
        super().__init__(*hidden, nn.Linear(_WIDTH, 3))


def _cell_means(x: Tensor) -> Tensor:
    """A last, partial cell is filled out with its edge."""
    spare = [-size % CELL for size in x.shape[2:]]
    x = F.pad(x, (0, spare[1], 0, spare[0]), mode="replicate") if any(spare) else x
    rows = x.unflatten(2, (-1, CELL)).sum(3)
    return rows.unflatten(3, (-1, CELL)) @ rows.new_full((CELL,), CELL**-2)


def cell_statistics(noisy: Tensor, denoised: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """(N, 12, h, w): the shares at each limit, the variance that was removed, and the mean."""
    spare = torch.empty_like(noisy)
    parts = (
        lambda: torch.eq(noisy, low, out=spare),
        lambda: torch.eq(noisy, high, out=spare),
        lambda: torch.sub(noisy, denoised, out=spare).div_(high - low).square_(),
        lambda: torch.sub(denoised, low, out=spare).div_(high - low),
    )
    return torch.cat([_cell_means(part()) for part in parts], 1)


def tone_shift(network: nn.Module, cells: Tensor) -> Tensor:
    """(N, 3, h, w), as a share of the range between the limits. Zero where nothing is clipped."""
    around = F.pad(cells[:, :9], (_NEIGHBOURS // 2,) * 4, mode="replicate")
    for dim in (2, 3):
        first, *others = (around.narrow(dim, at, cells.shape[dim]) for at in range(_NEIGHBOURS))
        around = sum(others, first)
    shares, variance = (around / _NEIGHBOURS**2).split([6, 3], 1)
    sigma, mean = (variance + 1e-8).sqrt(), cells[:, 9:]
    overall = sigma.mean(1, keepdim=True)
    distances = (torch.cat([mean, 1 - mean], 1).relu() / overall + 0.1).log().clamp_max(3) / 2
    inputs = torch.cat([3 * cells[:, :6], 3 * shares, distances, sigma / overall - 1], 1)
    # The shift grows from nothing as the first few pixels reach a limit.
    gate = (30 * shares.sum(1, keepdim=True)).clamp_max(1)
    return network(inputs.movedim(1, -1)).movedim(-1, 1) * (overall * gate)


def shifted(denoised: Tensor, shift: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Add the enlarged `shift`, but never so as to cross a limit."""
    change = F.interpolate(shift * (high - low), scale_factor=CELL, mode="bilinear")
    moved = denoised + change[..., : denoised.shape[2], : denoised.shape[3]]
    return moved.clamp(denoised.minimum(low), denoised.maximum(high))


@cache
def shipped_network(device: torch.device) -> ToneNetwork:
    return shipped.load("rgb-tone", ToneNetwork, device)


def with_tone_restored(noisy: Tensor, denoised: Tensor, limits: tuple[float, float]) -> Tensor:
    """`denoised` (N, 3, H, W) as if `noisy` had not been clipped. The shift has no gradient."""
    low, high = noisy.new_tensor(limits)
    with torch.no_grad():
        cells = cell_statistics(noisy, denoised, low, high).float()
        shift = tone_shift(shipped_network(noisy.device), cells).to(noisy.dtype)
    return shifted(denoised, shift, low, high)
