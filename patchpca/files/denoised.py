"""Denoising a document: which samples go together, and which pass unchanged."""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import xor
from typing import Any

import numpy as np

import patchpca
from patchpca.files import comparison
from patchpca.files.document import Document, Raster
from patchpca.files.formats.sample_block import Scaling
from patchpca.files.noise_map import NoiseMap
from patchpca.files.noise_profile import NoiseProfile, channels_of_planes, stack_of
from patchpca.files.region import Region


@dataclass(frozen=True)
class DenoiseOptions:
    """The arguments of `patchpca.denoise` that are the same for every file."""

    sigma: float | NoiseProfile | Region | None = None
    strength: float = 1.0
    quality: str = "balanced"
    model: Any = None
    device: str | None = None  # None for a GPU if there is one
    backend: str = "auto"
    chroma: float = 1.0
    grain: float = 0.0
    remove_outliers: bool = False
    rician: bool = False

    def arguments(self) -> dict[str, Any]:
        from patchpca.ops.dispatch import best_device

        return vars(self) | {"device": self.device or best_device(self.backend).type}

    def channel_arguments(self, raster: Raster, samples: slice) -> dict[str, Any]:
        color: Any = samples.start == 0 and raster.color in ("rgb", "cmyk")
        if self.model is not None:  # its channels settle what belongs together
            color = "auto" if self.model.channels > 1 else False
        if self.model is not None and raster.along:
            raise ValueError(
                f"--model takes single planes, and it is read jointly along {raster.along.letter}"
            )
        layout, along = {"channel_axis": -1, "color": color}, raster.along
        if along and along.letter != "C":
            layout["z_axis" if along.letter == "Z" else "time_axis"] = along.axis
        if along and (bands := along.axis if along.letter == "C" else along.series) is not None:
            layout |= {"channel_axis": bands, "color": "spectral"}
        return layout

    def check(self) -> None:
        """Raise now what an unusable device or backend would raise for every file."""
        sample = np.arange(256, dtype=np.float32).reshape(16, 16)
        try:
            patchpca.denoise(sample, **replace(self, sigma=1, model=None).arguments())
        except AssertionError as error:  # torch's way to say that it was built without a device
            raise RuntimeError(str(error)) from error


class Denoised:
    """A document whose pixels are denoised as a writer asks for them."""

    def __init__(
        self,
        noisy: Document,
        options: DenoiseOptions,
        compare: bool = False,
        maps_noise: bool = False,
    ) -> None:
        self._noisy, self._options = noisy, options
        self._compared = noisy.full_size[len(noisy.full_size) // 2] if compare else None
        self.comparison: comparison.Comparison | None = None
        self._maps: dict[int, dict[int, np.ndarray]] = {}  # by raster, and by first sample
        if maps_noise:
            noisy.axes_and_shape()  # it raises if the pages make up no array
            self._maps = {id(raster): {} for raster in noisy.full_size}
        self._were_little: list[bool] = []
        if isinstance(options.sigma, NoiseProfile):
            channels = channels_of_planes(noisy)
            self._channels = dict(zip(map(id, noisy.full_size), channels, strict=True))
            self._channel_count = 1 + max(int(one.max()) for one in channels)
        # Each page has its place in the stack, so that the pages' rounding errors do not add up.
        pages = noisy.full_size
        stack = stack_of(noisy)[1] if 1 < len(pages) == noisy.planes else ()
        places = (tuple(zip(index, stack, strict=True)) for index in np.ndindex(stack))
        self._places = dict(zip(map(id, pages), places, strict=False))
        self._variance = self._samples = 0.0
        rasters = [replace(one, load=partial(self._load, one)) for one in noisy.rasters]
        self.document = replace(noisy, rasters=rasters)

    @property
    def sigma(self) -> float:
        """The noise's standard deviation, given or estimated, over all that was loaded."""
        return math.sqrt(self._variance / max(self._samples, 1))

    @property
    def removed_little(self) -> bool:
        """Whether that holds for all that was loaded. A lazy result is not looked at."""
        return bool(self._options.strength and self._were_little) and all(self._were_little)

    @property
    def noise_map(self) -> NoiseMap | None:
        each = (list(parts.values()) for parts in self._maps.values())
        maps = [np.concatenate(parts, -1) if parts[1:] else parts[0] for parts in each]
        return NoiseMap.of(self._noisy, maps) if maps else None

    def _load(self, raster: Raster) -> Any:
        pixels = raster.load()
        result = self._clean_all(pixels, raster)
        if raster.scale == 1 and isinstance(result, np.ndarray) and all(self._were_little):
            middle = tuple(size // 2 for size in raster.shape[:-3])
            self._were_little.append(comparison.removed_little(pixels[middle], result[middle]))
        if raster is self._compared:
            self.comparison = comparison.compare(pixels, result, raster, self._noisy.metadata)
        return result

    def _clean_all(self, pixels: Any, raster: Raster) -> Any:
        parts = [
            pixels[..., samples] if role == "alpha" else self._clean(pixels, samples, raster)
            for role, samples in raster.groups()
        ]
        if len(parts) == 1:
            return parts[0]
        result = np.concatenate(parts, axis=-1).astype(raster.dtype, copy=False)
        if raster.premultiplied and raster.dtype.kind == "u":
            # No brighter than its coverage allows, unless it was so already.
            first = raster.alpha[0]
            ceiling = np.maximum(pixels[..., first, None], pixels[..., :first])
            result[..., :first] = np.minimum(result[..., :first], ceiling)
        return result

    def _clean(self, pixels: Any, samples: slice, raster: Raster) -> Any:
        """One run of the samples, denoised."""
        from patchpca import denoising
        from patchpca.arrays.axes import read_axes
        from patchpca.arrays.noise_of_pixels import noise_of_sample, sigma_map_of
        from patchpca.arrays.settings import checked_settings
        from patchpca.arrays.source import Source

        values, visible = pixels[..., samples], raster.visible(pixels, samples)
        # Scaled values are denoised as the integers that they are stored in, and so rounded alike.
        scaling = raster.scaling or Scaling(raster.dtype)
        if self._options.rician and (scaling.intercept or scaling.slope < 0):
            scaling = Scaling(raster.dtype)  # the floor lies above the values' own zero
        stored = scaling.store(values) if scaling is raster.scaling else values
        layout, options = (
            self._options.channel_arguments(raster, samples),
            self._options.arguments(),
        )
        # Bands take the place of a pixel's one sample.
        bands = layout["channel_axis"]
        own = (..., 0 if 0 <= bands < len(raster.shape) - 1 else slice(None))
        image, visible = (None if one is None else one[own] for one in (stored, visible))
        restored = (..., None) if own[1] == 0 else own
        axes = read_axes(
            image, **layout, model_channels=getattr(options["model"], "channels", None)
        )

        if (noise := self._given(raster, samples)) is None:
            noise = denoising.estimate_source(Source.of(image, axes, None, visible))
        elif isinstance(noise, Region):
            rows, cols = noise.stored(raster.shape[-3:-1], self._noisy.metadata.orientation)
            region = (..., rows, cols) if own[1] == 0 else (..., rows, cols, slice(None))
            part, shown = (None if one is None else one[region] for one in (image, visible))
            noise = noise_of_sample(Source.of(part, axes, None, shown))
        elif isinstance(noise, patchpca.Noise):
            in_units = np.frompyfunc(
                lambda one: one.in_units(scaling.intercept, scaling.slope), 1, 1
            )
            planes = np.moveaxis(noise.planes[own], bands, -1) if own[1] == 0 else noise.planes
            noise = replace(noise, planes=in_units(planes))
        else:
            noise /= abs(scaling.slope)
        if raster.scale == 1:
            self._variance += (getattr(noise, "sigma", noise) * scaling.slope) ** 2 * values.size
            self._samples += values.size

        del options["sigma"]
        source, settings = (
            Source.of(image, axes, noise, visible),
            checked_settings(image, **options),
        )
        source = source._replace(place=self._places.get(id(raster), ()))
        if id(raster) in self._maps:
            sigmas = sigma_map_of(source)[restored]
            sigmas *= abs(scaling.slope)
            self._maps[id(raster)][samples.start] = sigmas.astype(np.float32, copy=False)
        result = denoising.denoise_source(source, settings)[restored]
        meaning = scaling.values if scaling is raster.scaling else lambda one: one
        if raster.nodata is not None:  # no other pixel may get the mark
            is_marked = (meaning(result) == raster.nodata) & (result != stored)
            result = np.where(is_marked, _beside(result, stored), result)
        result = meaning(result)
        return np.minimum(result, raster.largest) if raster.largest else result

    def _given(self, raster: Raster, samples: slice) -> Any:
        """The noise that the options give for these samples, or None if it is to be estimated."""
        given = self._options.sigma
        if isinstance(given, Region):
            return given if raster.scale == 1 else None
        if isinstance(given, NoiseProfile):
            if raster.scale < 1 or samples.start > 0:  # it describes the main samples at full size
                return None
            return given.of_planes(raster, self._channels[id(raster)], self._channel_count, samples)
        # A microscope's 8-bit thumbnail is not in the units of its 16-bit planes.
        if given is None or (raster.scale < 1 and raster.dtype != self._noisy.full_size[0].dtype):
            return None
        return given * raster.scale  # reducing an image averages its noise down by as much


def _beside(result: Any, noisy: Any) -> Any:
    """Another value for each pixel. Integers go up and down by turns, which keeps their total."""
    if result.dtype.kind == "f":
        return noisy
    limits, one = np.iinfo(result.dtype), result.dtype.type(1)
    places = np.indices(result.shape, sparse=True)
    goes_up = reduce(xor, (place % 2 == 1 for place in places), np.zeros_like(result, bool))
    goes_up = (goes_up | (result == limits.min)) & (result < limits.max)
    return np.where(goes_up, result + one, result - one)
