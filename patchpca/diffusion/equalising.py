"""Scaling a whitened reference so that a network takes it for noise."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.diffusion.spectrum import DCT, mix

# In deviations. A white page lies far beyond any mean colour that a network has met in noise.
_MEAN_LIMIT = 2.5
# A flat reference stays flat: its rounding errors are no layout.
_LARGEST_GAIN = 100.0
# The first octave holds most of an image's contrast. It keeps the reference's own deviation within
# these limits. Raising a faint photo all the way to white noise would make a harsh image.
_FIRST_OCTAVE_DEVIATIONS = 0.65, 1.1
# The least and the most: a vivid reference stays vivid, and a grey one stays grey.
_TINT_GAINS = 0.8, 1.15


class MixedPower:
    """The power that an edit mixes into the noise, under `mask` and by `shares` (C, C, H, W)."""

    def __init__(self, mask: Tensor, shares: Tensor, dct: DCT) -> None:
        self.mask, self.shares, self.dct = mask, shares, dct
        self.tiny = torch.finfo(mask.dtype).tiny
        self.area = mask.sum((2, 3), keepdim=True).clamp_min(self.tiny)
        # The power at each frequency of masked white noise less its mean.
        by_mean = dct.forward(mask.sqrt()) / self.area
        white = dct.rows.square() @ mask @ dct.cols.T.square()
        white = white - 2 * by_mean * dct.forward(mask**1.5)
        self._white = white + by_mean.square() * mask.square().sum((2, 3), keepdim=True)

    def mean(self, x: Tensor) -> Tensor:
        return (x * self.mask).sum((2, 3), keepdim=True) / self.area

    def of(self, x: Tensor) -> Tensor:
        """(N, 1, H, W): that of `x` at each frequency."""
        mixed = mix(self.shares, self.dct.forward(x * self.mask.sqrt()))
        return mixed.square().sum(1, keepdim=True)

    def of_noise(self) -> Tensor:
        """That of white noise less its mean, on average."""
        return self._white * self.shares.square().sum((0, 1))

    def grey_share(self) -> Tensor:
        """(H, W): how much of `of_noise` comes from the mean over the channels."""
        whole = self.shares.square().sum((0, 1)).clamp_min(self.tiny)
        return self.shares.sum(1).square().mean(0) / whole

    def gains(self, x: Tensor, wanted: Tensor, bands: Tensor | None = None) -> Tensor:
        """What gives `x` the `wanted` power in each of `bands` (B, H, W), or else in sum."""
        bands = torch.ones_like(self.mask[0]) if bands is None else bands
        wanted, found = (torch.tensordot(p, bands.permute(1, 2, 0)) for p in (wanted, self.of(x)))
        squares = (wanted.clamp_min(self.tiny) / found).clamp_max(_LARGEST_GAIN**2)
        return torch.tensordot(squares.sqrt(), bands, 1)


def equalise(whitened: Tensor, power: MixedPower, is_rgb: bool) -> Tensor:
    """Give what will be mixed in of `whitened` the power of white noise, octave by octave.

    A sketch is far from the prior: with one scale its white page would take all the power, or
    failing that its thin lines, and neither is a layout. The mean is only limited.
    """
    mean, dct = power.mean(whitened), power.dct
    layout = (whitened - mean) * (power.mask > 0)
    octaves = _octaves(layout)
    to_white = power.gains(layout, power.of_noise(), octaves)
    deviations = (1 / to_white).clamp(*_FIRST_OCTAVE_DEVIATIONS).where(octaves[0] > 0, 1)
    layout = dct.inverse(dct.forward(layout) * to_white * deviations)
    layout = layout - power.mean(layout)
    wanted = power.of_noise() * deviations.square()
    if is_rgb:
        layout = _balance_colours(layout, power, wanted)
    # A mask smears the octaves into each other, so the sum can still come out too large.
    layout = layout * power.gains(layout, wanted).clamp_max(1)
    limit = _MEAN_LIMIT * power.area.rsqrt()
    return layout + mean.clamp(-limit, limit)


def _balance_colours(layout: Tensor, power: MixedPower, wanted: Tensor) -> Tensor:
    """Keep a pale photo's brightness from taking the power that its tints lack, which is harsh."""
    brightness = layout.mean(1, keepdim=True).expand_as(layout)
    tints = layout - brightness
    grey = wanted * power.grey_share()
    brightness = brightness * power.gains(brightness, grey).clamp_max(1)
    return brightness + tints * power.gains(tints, wanted - grey).clamp(*_TINT_GAINS)


def _octaves(like: Tensor) -> Tensor:
    """(B, H, W), 1 in each band. The first reaches two cycles across the image."""
    sizes = like.shape[-2:]
    down, across = (
        torch.arange(size).to(like) * (math.sqrt(sizes.numel()) / size) for size in sizes
    )
    octave = (down[:, None].hypot(across) / 2).clamp_min(1).log2().long()
    return F.one_hot(octave).permute(2, 0, 1).to(like)
