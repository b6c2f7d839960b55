"""Finding hot pixels, cosmic rays and fireflies, for `remove_outliers`.

What comes through a lens is blurred, and what strikes the sensor is not. So an outlier falls to its
surroundings within one pixel, which a star does not, and it ends soon, which a line does not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# An outlier's height is at least these multiples of σ, and of the median distance of the pixels
# around it from their median.
_SIGNIFICANT, _ROUGH = 6, 4
# The share of its height that its neighbours keep at most. Those of a star that is 1.3 pixels wide
# at half its height keep this much.
_SHARP = 0.2
_GROUND = 3  # pixels to each side, which are its surroundings
REACH = 12  # the longest track, in pixels
_AT_ONCE = 2**14


def find(x: Tensor, sigma: Tensor) -> Tensor:
    """Where `x` (N, c, H, W), with NaN in its holes, has them. `sigma` is (N, 1, H, W)."""
    padded, (height, width) = F.pad(x, (REACH,) * 4, value=torch.nan), x.shape[2:]

    def stands_out(down: int, across: int) -> Tensor:
        before, after = (
            padded[..., top : top + height, left : left + width]
            for top, left in ((REACH - down, REACH - across), (REACH + down, REACH + across))
        )
        return (x - before.fmax(after)).fmax(before.fmin(after) - x)

    found = stands_out(2, 0).fmax(stands_out(0, 2)) > _SIGNIFICANT / 2 * sigma
    windows = padded.unfold(2, 2 * REACH + 1, 1).unfold(3, 2 * REACH + 1, 1)
    for some in found.nonzero().split(_AT_ONCE):
        at = tuple(some.T)
        found[at] = _are_outliers(windows, some, sigma.expand_as(x)[at])
    return found


def _are_outliers(windows: Tensor, places: Tensor, sigma: Tensor) -> Tensor:
    near = slice(REACH - _GROUND, REACH + _GROUND + 1)
    around = windows[..., near, near][*places.T]
    ground = around.flatten(1).nanmedian(1)[0][:, None, None]
    around = around - ground
    height, rough = around[:, _GROUND, _GROUND], around.abs().flatten(1).nanmedian(1)[0]
    # A star's profile is a Gaussian, so one that lies between two pixels keeps the square.
    kept = (around / height[:, None, None]).nan_to_num(0) + (sigma / height.abs())[:, None, None]
    lines = torch.stack([kept[:, _GROUND], kept[:, :, _GROUND]])[..., _GROUND - 2 : _GROUND + 3]
    is_thin = lines[..., 1].maximum(lines[..., 3]) < _SHARP
    is_thin |= lines[..., :2].maximum(lines[..., 3:]).amin(2) < _SHARP**2
    found = is_thin.any(0) & (height.abs() > (_SIGNIFICANT * sigma).maximum(_ROUGH * rough))

    beside = kept[:, _GROUND - 1 : _GROUND + 2, _GROUND - 1 : _GROUND + 2] > _SHARP
    (tracks,) = (found & (beside.sum((1, 2)) > 1)).nonzero().T
    shares = (windows[*places[tracks].T] - ground[tracks]) / height[tracks, None, None]
    found[tracks] = (
        _extent(shares > _SHARP + (sigma / height.abs() / 2)[tracks, None, None]) <= REACH
    )
    return found


def _extent(masks: Tensor) -> Tensor:
    """The longer side of the connected part in the middle of each square of `masks`."""
    masks = masks.permute(1, 2, 0).contiguous().view(torch.uint8)
    part = F.pad(masks[REACH, None, REACH, None], (0, 0, *[REACH] * 4))
    for _ in range(REACH):
        part = F.pad(part, (0, 0, 1, 1, 1, 1))
        part = part[:-2] | part[1:-1] | part[2:]
        part = (part[:, :-2] | part[:, 1:-1] | part[:, 2:]) & masks
    return part.amax(0).sum(0).maximum(part.amax(1).sum(0))
