"""Descriptions of noise, free of any model's basis."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from patchpca.noise.bands import BANDS, LAGS, RINGS, NoiseShape, colour_axes, white_spectrum
from patchpca.support.array_types import Array
from patchpca.support.precision import LARGEST_VALUE

if TYPE_CHECKING:
    from patchpca.arrays.axes import ChannelAxis, Color

# Brightness, for noise that depends on it, is the mean of the channels over cells of this side.
CELL = 4
# `repr` names a trait once variances differ by these factors.
_CORRELATED, _STRIPED, _UNEVEN = 2.5, 0.05, 2.0


class Curve(NamedTuple):
    """Variance, as a multiple of σ², against brightness. It is linear between the knots."""

    brightness: np.ndarray  # of each knot, ascending
    variance: np.ndarray  # at each knot, and below the first
    slope: float = 0.0  # above the last

    def in_units(self, offset: float, scale: float) -> "Curve":
        """The same for pixels that are given as (value − offset) / scale."""
        if scale < 0:
            brightness, variance = self.knots()[:, ::-1]
            return Curve((brightness - offset) / scale, variance)
        return Curve((self.brightness - offset) / scale, self.variance, self.slope * scale)

    def is_uneven(self) -> bool:
        """Whether the variance clearly changes. An estimate is never quite level."""
        inner = self.variance[1:-1]
        return bool(self.slope or (inner.size and inner.max() > _UNEVEN * inner.min()))

    def knots(self) -> np.ndarray:
        """(2, knots), for a model. The slope becomes one more knot, very far away."""
        knots = np.array(self[:2], float)
        if self.slope:
            distance = min(LARGEST_VALUE, LARGEST_VALUE / self.slope)
            knots = np.column_stack(
                [knots, np.add(knots[:, -1], (distance, distance * self.slope))]
            )
        return knots


class LevelMap(NamedTuple):
    """A factor on σ that varies with position. It is bilinear between the nodes of a grid."""

    factors: np.ndarray  # at each node. Those at the corners lie on the plane's corner pixels.
    size: tuple[int, ...]  # the plane's height and width

    def at(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """(len(rows), len(cols)). No value depends on which others are asked for."""
        values = self.factors.T
        for places, length in zip((cols, rows), self.size[::-1], strict=True):
            last = len(values) - 1
            places = np.clip(places * (last / max(length - 1, 1)), 0, last)
            below, steps = places.astype(int), np.diff(values, axis=0, append=values[-1:])
            values = (values[below] + (places - below)[:, None] * steps[below]).T
        return values.T


class Logarithm(NamedTuple):
    """Noise that multiplies the signal, as it shows in asinh(value / knee)."""

    knee: float
    noise: "PlaneNoise"


@dataclass(frozen=True, eq=False)
class PlaneNoise:
    """The noise of c channels that are denoised together."""

    sigma: float
    # (c, BANDS): the noise to remove from the channels once they are divided by their gains, as a
    # multiple of σ². None for white noise. See `patchpca.noise.bands`.
    spectrum: np.ndarray | None = None
    gains: np.ndarray | None = None  # (c,), or None if they are equal
    curve: Curve | None = None
    limits: tuple[float, float] | None = None  # at which the noise of a colour photo was clipped
    level_map: LevelMap | None = None
    # (c, LAGS, LAGS), in the spectrum's units. A model takes it in place of the spectrum.
    autocovariance: np.ndarray | None = None
    logarithm: Logarithm | None = None  # in which a picture is denoised, if there is one

    @property
    def largest_level(self) -> float:
        """The multiple of σ at the noisiest knot of the curve, in the noisiest place."""
        level = 1 if self.curve is None else math.sqrt(self.curve.variance.max())
        return level if self.level_map is None else level * float(self.level_map.factors.max())

    @property
    def is_grey(self) -> bool:
        """Whether the channels share one noise, as those of grey stored as RGB do."""
        return self.spectrum is not None and len(self.spectrum) > 1 and not self.spectrum[1:].any()

    def in_units(self, offset: float, scale: float) -> "PlaneNoise":
        """The same for pixels that are given as (value − offset) / scale."""
        limits = self.limits and tuple(sorted((one - offset) / scale for one in self.limits))
        curve = self.curve and self.curve.in_units(offset, scale)
        return replace(self, sigma=self.sigma / abs(scale), curve=curve, limits=limits)  # type: ignore[arg-type]

    def of_channel(self, index: int) -> "PlaneNoise":
        if self.spectrum is None:
            return self
        shares = colour_axes(len(self.spectrum)).numpy().T[index, None].astype(float) ** 2
        gains = np.ones(len(self.spectrum)) if self.gains is None else self.gains
        overall = math.sqrt(np.mean(gains**2))
        sigma = self.sigma * float(gains[index]) / overall
        own, log = self.mixed(shares * overall**2), self.logarithm
        log = log and Logarithm(log.knee, log.noise.of_channel(index))
        return replace(own, sigma=sigma, gains=None, limits=None, logarithm=log)

    def mixed(self, shares: np.ndarray) -> "PlaneNoise":
        """With a colour axis for each row of `shares`, which has that much of each present one."""
        spectrum, lags = (
            None if one is None else np.tensordot(shares, one, 1)
            for one in (self.spectrum, self.autocovariance)
        )
        return replace(self, spectrum=spectrum, autocovariance=lags)

    def for_size(self, size: tuple[int, ...]) -> "PlaneNoise":
        """A plane of another size may be any part of this one, or turned, so its noise is even."""
        fits = self.level_map is None or tuple(self.level_map.size) == size
        return self if fits else replace(self, level_map=None)

    def traits(self) -> set[str]:
        found = set()
        if self.spectrum is not None:
            rings = self.spectrum[:, 2 : len(RINGS)]  # the lowest are hard to tell from the picture
            if (rings.max(1) > _CORRELATED * rings.min(1)).any():
                found.add("correlated")
            if self.spectrum[0, len(RINGS) :].max() > _STRIPED * rings[0].mean():
                found.add("striped")
        if self.curve is not None and self.curve.is_uneven():
            found.add("varies with brightness")
        if self.level_map is not None:
            found.add("varies with position")
        return found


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

    @classmethod
    def from_sensor(cls, gain: float, offset: float = 0, read: float = 0) -> Self:
        """The noise of a calibrated sensor: variance = gain · (value − offset) + read².

        `gain` is in counts per electron, and `offset` and `read` are in counts. It suits images of
        any shape. Its `sigma` is the standard deviation where one electron is expected.

        >>> Noise.from_sensor(gain=2, offset=100, read=1.5)
        Noise(sigma=2.5, white, varies with brightness)
        """
        for name, value in (("gain", gain), ("offset", offset), ("read", read)):
            if not isinstance(value, Real) or not math.isfinite(value):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
            if value < 0 and name != "offset":
                raise ValueError(f"{name} must be zero or more, not {value!r}")
        sigma, curve = math.hypot(gain, read), None
        if gain:
            dark = np.array([(read / sigma) ** 2])
            curve = Curve(np.array([float(offset)]), dark, gain / sigma / sigma)
        return cls(np.array([PlaneNoise(sigma, curve=curve)]), 1)

    @classmethod
    def from_sample(
        cls,
        sample: Array,
        *,
        channel_axis: "ChannelAxis" = "auto",
        color: "Color" = "auto",
        z_axis: int | None = None,
        time_axis: int | None = None,
    ) -> "Noise":
        """Measure the noise of pixels that show nothing else, with its direction and its grain.

        `sample` is a blank part of an image, a dark frame, or the difference of two exposures over
        √2. It needs 32×32 pixels, and 96×96 is good. One that is too small, constant or plainly not
        blank raises a `ValueError`. The other arguments are those of `denoise`.

        >>> sky = np.random.default_rng(0).normal(100, 10, (96, 96))
        >>> round(Noise.from_sample(sky).sigma)
        10
        """
        from patchpca.arrays import noise_of_pixels

        source = noise_of_pixels.source_of(sample, None, channel_axis, color, z_axis, time_axis)
        return noise_of_pixels.noise_of_sample(source)

    def sigma_map(
        self,
        image: Array,
        *,
        channel_axis: "ChannelAxis" = "auto",
        color: "Color" = "auto",
        z_axis: int | None = None,
        time_axis: int | None = None,
    ) -> Array:
        """The standard deviation of each value of `image`, as floats of the same shape.

        It follows the channel, the brightness and the position. Alpha gets 0. The arguments are
        those of `denoise`, and a Dask array is read at once.

        >>> Noise.from_sensor(gain=4).sigma_map(np.full((1, 2), 25.0))
        array([[10., 10.]])
        """
        from patchpca.arrays import noise_of_pixels

        source = noise_of_pixels.source_of(image, self, channel_axis, color, z_axis, time_axis)
        return noise_of_pixels.sigma_map_of(source)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the noise as JSON."""
        from patchpca.noise import json_format

        json_format.write(path, self.planes, self.joint)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        from patchpca.noise import json_format

        return cls(*json_format.read(path))

    def __repr__(self) -> str:
        planes = list(self.planes.flat)
        level = f"sigma={self.sigma:.4g}"
        if len(planes) > 1:
            sigmas = [plane.sigma for plane in planes]
            level += f", from {min(sigmas):.4g} to {max(sigmas):.4g} over {len(planes)} planes"
        traits = set().union(*(plane.traits() for plane in planes))
        white = [] if traits & {"correlated", "striped"} else ["white"]
        return f"Noise({level}, {', '.join(white + sorted(traits))})"


def shape_of(noises: Sequence[PlaneNoise], channels: int, chroma: float = 1) -> NoiseShape | None:
    """For a model, with the colour noise multiplied by `chroma`. None if all of them are white."""
    is_white = all(noise.spectrum is None and noise.gains is None for noise in noises)
    if is_white and (chroma == 1 or channels == 1):
        return None
    white, equal = white_spectrum(channels), np.ones(channels)
    spectra = np.array([white if one.spectrum is None else one.spectrum for one in noises], float)
    if any(one.autocovariance is not None for one in noises):
        spectra = np.pad(spectra, ((0, 0), (0, 0), (0, LAGS**2)))
        for rows, one in zip(spectra, noises, strict=True):
            if one.autocovariance is not None:
                rows[:, :BANDS], rows[:, BANDS:] = 0, one.autocovariance.reshape(channels, -1)
    gains = np.array([equal if one.gains is None else one.gains for one in noises], float)
    return NoiseShape(torch.from_numpy(spectra), torch.from_numpy(gains), chroma)


def mean_shape(noises: Iterable[PlaneNoise], channels: int, chroma: float = 1) -> NoiseShape | None:
    """One shape for layers that are mixed: the mean over those that have any noise."""
    if (
        each := shape_of([one for one in noises if one.sigma] or [PlaneNoise(1)], channels, chroma)
    ) is None:
        return None
    return NoiseShape(each.spectrum.mean(0, True), each.gains.mean(0, True), chroma)


def knots_of_curves(curves: Sequence[Curve | None]) -> Tensor | None:
    """(N, 2, knots), for `fused.read_in`. None if there are no curves."""
    if not any(curves):
        return None
    each = [curve.knots() if curve else np.array([[0.0], [1]]) for curve in curves]
    places = np.arange(max(one.shape[1] for one in each))
    return torch.from_numpy(np.array([one.take(places, 1, mode="clip") for one in each])).float()


def levels_of_cells(maps: Sequence[LevelMap | None], area: Sequence[slice]) -> Tensor | None:
    """(N, 1, h, w): the maps at the cells of these rows and columns. None if there are no maps."""
    if not any(maps):
        return None
    centres = [
        part.start + CELL * np.arange(max((part.stop - part.start) // CELL, 1)) + (CELL - 1) / 2
        for part in area
    ]
    levels = np.ones((len(maps), 1, *map(len, centres)), np.float32)
    distinct = {id(one): one for one in maps if one is not None}  # the bands of a slice share one
    values = {key: one.at(*centres) for key, one in distinct.items()}
    for own, level_map in zip(levels, maps, strict=True):
        own[0] = values.get(id(level_map), 1)
    return torch.from_numpy(levels)


def noise_of_planes(sigma: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`denoise`'s argument as a `PlaneNoise` for each plane of (*batch, groups, c, H, W)."""
    if type(sigma) in (float, int) and sigma >= 0:
        planes = np.empty(shape[:-3], object)
        planes.fill(PlaneNoise(float(sigma)))
        return planes
    *batch, groups, joint = shape[:-2]
    if isinstance(sigma, Noise):
        planes = _regrouped(sigma, groups, joint)
        sized = {plane: plane.for_size(tuple(shape[-2:])) for plane in planes.flat}
        planes = np.frompyfunc(sized.get, 1, 1)(planes)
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
    suits_any = found == (1, 1) and all(plane.spectrum is None for plane in noise.planes.flat)
    if found == (groups, joint) or suits_any:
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
