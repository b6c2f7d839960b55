"""Going between an image and a coarser grid, in plain, differentiable torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

# torch's pooling and resizing are scalar loops on the CPU. Both functions below leave them only
# the columns of a short image, and handle whole rows with vectorised arithmetic.


def reduced(x: Tensor, scale: int) -> Tensor:
    """The means of whole blocks. A partial one would be noisier than the pass expects."""
    tall, wide = min(scale, x.shape[2]), min(scale, x.shape[3])
    end = x.shape[2] // tall * tall
    rows = [x[:, :, first:end:tall] for first in range(tall)]
    return F.avg_pool2d(sum(rows[1:], rows[0]), (1, wide), divisor_override=tall * wide)


def enlarged(small: Tensor, scale: int, height: int, width: int) -> Tensor:
    """Bilinear interpolation between the centres of the blocks."""
    if small.is_cuda and height * width >= 2**30:  # torch's resizing counts in 32 bits
        raise ValueError("a GPU takes under 2³⁰ pixels at once here; denoise() tiles larger images")
    padded = F.pad(small, (0, 1, 1, 2), mode="replicate")
    # Channel by channel: for three channels on one thread, torch rounds differently.
    rows = F.interpolate(padded.flatten(0, 1)[:, None], scale_factor=(1, scale), mode="bilinear")
    rows = rows.view(*padded.shape[:3], 1, rows.shape[3])[..., :width]
    steps = torch.arange(scale, dtype=small.dtype, device=small.device)[:, None]
    shares = (steps + (scale // 2 + 0.5)) / scale - 0.5
    between = (rows.diff(dim=2) * shares).add_(rows[:, :, :-1]).flatten(2, 3)
    return between[:, :, scale - scale // 2 :][:, :, :height]


def patch_rms(levels: Tensor, rows: Tensor, cols: Tensor, p: int, stride: int) -> Tensor:
    """(N, gh, gw): the RMS of a map (N, 1, H, W) under each patch of its extended image."""
    infinite = levels.isinf()
    squares = levels.masked_fill(infinite, 0).square().masked_fill(infinite, torch.inf)
    variance = F.avg_pool2d(squares.index_select(2, rows), (p, 1), (stride, 1))
    variance = F.avg_pool2d(variance.index_select(3, cols), (1, p), (1, stride))[:, 0]
    zero = variance == 0
    return variance.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def levels_of(means: Tensor, curve: Tensor) -> Tensor:
    """(N, 1, h, w): the root of the variance at the mean of each block's channels.

    `curve` is (2, knots) or (N or 1, 2, knots): ascending brightnesses, and the variance at each.
    It is linear between the knots and level outside them. A knot may be repeated.
    """
    knots, variance = curve.expand(len(means), 2, -1).unbind(1)
    brightness = (sum(means.unbind(1)[1:], means[:, 0]) / means.shape[1]).flatten(1)
    above = torch.searchsorted(knots.contiguous(), brightness.contiguous(), right=True)
    low, high = (above - 1).clamp_min(0), above.clamp_max(knots.shape[1] - 1)
    start, stop = knots.gather(1, low), knots.gather(1, high)
    share = torch.where(low == high, 0, (brightness - start) / (stop - start))
    variances = torch.lerp(variance.gather(1, low), variance.gather(1, high), share)
    return variances.clamp_min(0).sqrt().view(len(means), 1, *means.shape[2:])


def repeated(small: Tensor, scale: int, height: int, width: int) -> Tensor:
    """Each pixel gets the value of its block, or of the last one if its own is not whole."""
    for dim in (2, 3):
        small = torch.cat([small, small.narrow(dim, -1, 1)], dim)
    rows = torch.stack([small] * scale, 4).flatten(3)[..., :width]
    return torch.stack([rows] * scale, 3).flatten(2, 3)[:, :, :height]
