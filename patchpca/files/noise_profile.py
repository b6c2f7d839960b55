"""One description of noise for a whole series: measured on a picture, saved, and applied."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import patchpca
from patchpca.files import axis_letters, formats, saving
from patchpca.files.document import Document, Raster, ReadOptions
from patchpca.files.region import Region

if TYPE_CHECKING:
    from patchpca import Noise

_MOST_PLANES = 5  # of each channel of a stack
_TYPE_KEY = "sample_type"


class NoiseProfile(NamedTuple):
    noise: "Noise"  # its planes are (groups,), or (channels, groups) for a stack of channels
    sample_type: str | None  # of the picture, whose units the noise has

    def of_planes(
        self, raster: Raster, channels: np.ndarray, count: int, samples: slice
    ) -> "Noise":
        """For these `samples` of a raster, whose planes are those `channels` of `count`."""
        if self.sample_type not in (None, raster.sample_type):
            raise ValueError(
                f"it has {raster.sample_type} samples, and the noise profile was measured on "
                f"{self.sample_type} ones"
            )
        planes = self.noise.planes.reshape(-1, self.noise.planes.shape[-1])
        described = len(planes), planes.shape[1] * self.noise.joint
        needed = count if len(planes) > 1 else 1, samples.stop - samples.start
        # One plane that was not measured here, such as a sensor's, may suit any channels.
        if described != needed and (self.sample_type or planes.size > 1):
            raise ValueError(
                f"it has {count * needed[1]} channels, and the noise profile describes "
                f"{math.prod(described)} or has them in another order"
            )
        return replace(self.noise, planes=planes[channels % len(planes)])


def stack_of(document: Document) -> tuple[str, tuple[int, ...]]:
    """The letters and the shape of the stack that the planes of the full-size rasters make up."""
    rasters = document.full_size
    if len({(raster.shape, raster.dtype) for raster in rasters}) > 1 or (
        len(rasters) > 1 and document.format != "TIFF"
    ):
        return "Q", (document.planes,)
    axes, shape = document.axes_and_shape()
    axes = axis_letters.as_stored(axes, rasters[0].shape[-1])
    stack = axis_letters.raster_shape(axes, shape)[:-3]
    return "".join(axes[axis] for axis in axis_letters.raster_order(axes))[: len(stack)], stack


def channels_of_planes(document: Document) -> list[np.ndarray]:
    """For each full-size raster, the place of each of its planes along the stack's C axis."""
    rasters, places, (letters, stack) = (
        document.full_size,
        np.zeros(document.planes, int),
        stack_of(document),
    )
    if "C" in letters:
        places = np.indices(stack)[letters.index("C")].ravel()
    ends = np.cumsum([math.prod(raster.shape[:-3]) for raster in rasters])
    parts = np.split(places, ends[:-1])
    return [part.reshape(raster.shape[:-3]) for part, raster in zip(parts, rasters, strict=True)]


def measure(path: Path, options: ReadOptions, region: Region | None = None) -> NoiseProfile:
    """The noise of a picture, or of its `region`. A stack's channels get a typical plane's."""
    with formats.opened(path, options) as document:
        first = document.full_size[0]
        box = region and region.stored(first.shape[-3:-1], document.metadata.orientation)
        by_channel: dict[int, list[tuple[Raster, Any]]] = {}
        for raster, channels in zip(document.full_size, channels_of_planes(document), strict=True):
            if raster.summary == first.summary:
                for index, channel in np.ndenumerate(channels):
                    by_channel.setdefault(int(channel), []).append((raster, index))
        typical = []
        for planes in by_channel.values():
            chosen = planes[:: math.ceil(len(planes) / _MOST_PLANES)]
            if first.along and first.along.letter != "C":
                chosen = [planes[len(planes) // 2]]  # which stands for its whole volume or clip
            noises = [one for raster, index in chosen for one in _estimates(raster, index, box)]
            noises = [noise for noise in noises if noise.sigma] or noises  # padding has none
            typical.append(sorted(noises, key=lambda noise: noise.sigma)[len(noises) // 2])
    stacked = np.stack([noise.planes for noise in typical])
    noise = replace(typical[0], planes=stacked) if len(typical) > 1 else typical[0]
    return NoiseProfile(noise, first.sample_type)


def _estimates(
    raster: Raster, index: tuple[int, ...], box: tuple[slice, slice] | None
) -> list["Noise"]:
    """Of the plane at `index`, and of those that are denoised together with it."""
    from patchpca.arrays.axes import read_axes
    from patchpca.arrays.noise_of_pixels import noise_of_sample
    from patchpca.arrays.source import Source
    from patchpca.denoising import estimate_source

    (role, samples), *_ = raster.groups()
    place: list[Any] = list(index)
    joint = {}
    if (along := raster.along) and along.letter != "C":
        place[along.axis], joint = (
            slice(None),
            {"z_axis" if along.letter == "Z" else "time_axis": 0},
        )
    pixels = raster.load()[(*place, *(box or ()))]
    values = pixels[..., samples]
    axes = read_axes(values, -1, role == "color", **joint)
    source = Source.of(values, axes, None, raster.visible(pixels, samples))
    noise = noise_of_sample(source) if box else estimate_source(source)
    return [replace(noise, planes=one) for one in np.atleast_2d(noise.planes)]


def load(path: Path, options: ReadOptions, region: Region | None = None) -> NoiseProfile:
    """A saved profile, or that of a reference picture."""
    if not path.exists():
        raise FileNotFoundError(f"there is no noise profile or picture named '{path}'")
    if not formats.is_picture(path):
        if region:
            raise ValueError(f"--noise-from needs a picture after --noise, and '{path}' is none")
        noise = patchpca.Noise.load(path)
        return NoiseProfile(noise, json.loads(path.read_bytes()).get(_TYPE_KEY))
    try:
        return measure(path, options, region)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot measure the noise of '{path}': {error}") from error


def save(path: Path, profile: NoiseProfile, overwrite: bool) -> None:
    """As `Noise.save` does, with one more entry."""
    with saving.destination(path, "JSON", overwrite) as partial:
        profile.noise.save(partial)
        entries = json.loads(partial.read_bytes()) | {_TYPE_KEY: profile.sample_type}
        partial.write_text(json.dumps(entries) + "\n")
