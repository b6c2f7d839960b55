"""Descriptions of noise, free of any model's basis."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

# Brightness, for noise that depends on it, is the mean of cells of this side.
CELL = 4


class Curve(NamedTuple):
    """Variance, as a multiple of σ², against brightness: linear between knots, level outside."""

    brightness: np.ndarray  # ascending; the mean of a plane's channels
    variance: np.ndarray


@dataclass(frozen=True, eq=False)
class PlaneNoise:
    """The noise of c channels that are denoised together."""

    sigma: float
    autocovariance: np.ndarray | None = None  # (c, c, k, k), as a multiple of σ²; None if white
    curve: Curve | None = None

    def of_channel(self, index: int) -> "PlaneNoise":
        if self.autocovariance is None:
            return self
        own = self.autocovariance[index, index]
        variance = float(own[len(own) // 2, len(own) // 2])
        shape = own[None, None] / variance if own.size > 1 and variance > 0 else None
        return replace(self, sigma=self.sigma * math.sqrt(variance), autocovariance=shape)


@dataclass(frozen=True, eq=False, repr=False)
class Noise:
    """What `estimate_noise` found. Pass it whole to `denoise`, as `sigma`.

    Attributes:
        planes: a `PlaneNoise` for each image and group of channels, shaped (*batch, groups).
        joint: the channels in a group: 3 for RGB, else 1.
    """

    planes: np.ndarray
    joint: int

    @property
    def sigma(self) -> float:
        """The overall standard deviation, in the image's units: an RMS over images and channels."""
        sigmas = [plane.sigma for plane in self.planes.flat]
        return math.hypot(*sigmas) / math.sqrt(max(len(sigmas), 1))

    def __repr__(self) -> str:
        correlated = any(plane.autocovariance is not None for plane in self.planes.flat)
        varies = any(plane.curve is not None for plane in self.planes.flat)
        traits = ("correlated" if correlated else "white") + ", varies with brightness" * varies
        return f"Noise(sigma={self.sigma:.4g}, {traits})"


def noise_of_planes(sigma: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`denoise`'s argument as a `PlaneNoise` for each plane of (*batch, groups, c, H, W)."""
    *batch, groups, joint = shape[:-2]
    if isinstance(sigma, Noise):
        planes = _regrouped(sigma, groups, joint)
    else:
        planes = _white(sigma, tuple(batch))
    try:
        return np.broadcast_to(planes, shape[:-3])
    except ValueError:
        raise ValueError(
            f"sigma describes a batch of shape {planes.shape[:-1]}, and the image's is "
            f"{tuple(batch)}: give one value, or one for each image"
        ) from None


def _regrouped(noise: Noise, groups: int, joint: int) -> np.ndarray:
    found = noise.planes.shape[-1], noise.joint
    if found == (groups, joint):
        return noise.planes
    if found == (joint, groups) and joint == 1:
        return np.frompyfunc(PlaneNoise.of_channel, 2, 1)(noise.planes, np.arange(groups))
    raise ValueError(
        f"the Noise describes {found[0]} × {found[1]} channels and the image has "
        f"{groups} × {joint}: estimate it with the same channel_axis and color"
    )


def _white(sigma: Any, batch: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(sigma.tolist() if isinstance(sigma, Tensor) else sigma)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"sigma must be a real number, a Noise or None, not {sigma!r}")
    if not (values >= 0).all():
        raise ValueError(f"sigma must be zero or more, not {sigma}")
    while values.ndim > len(batch) and values.shape[-1] == 1:  # as in (N, 1, 1, 1)
        values = values[..., 0]
    return np.frompyfunc(PlaneNoise, 1, 1)(values[..., None].astype(float))
