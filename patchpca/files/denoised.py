"""Denoising a document: which samples go together, and which pass unchanged."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import patchpca
from patchpca.files import comparison
from patchpca.files.document import Document, Raster, without
from patchpca.files.noise_profile import NoiseProfile, channels_of_planes

_LAYOUT = ("channel_axis", "color", "z_axis", "time_axis")


@dataclass(frozen=True)
class DenoiseOptions:
    """The arguments of `patchpca.denoise` that are the same for every file."""

    sigma: float | NoiseProfile | None = None
    strength: float = 1.0
    quality: str = "balanced"
    model: Any = None
    device: str | None = None  # None for a GPU if there is one
    backend: str = "auto"
    chroma: float = 1.0
    grain: float = 0.0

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
        joint = {}
        if raster.along and raster.along.letter == "C":
            color = "spectral"
        elif raster.along:
            joint = {"z_axis" if raster.along.letter == "Z" else "time_axis": raster.along.axis}
        return {"channel_axis": -1, "color": color, **joint}

    def check(self) -> None:
        """Raise now what an unusable device or backend would raise for every file."""
        sample = np.arange(256, dtype=np.float32).reshape(16, 16)
        try:
            patchpca.denoise(sample, **replace(self, sigma=1, model=None).arguments())
        except AssertionError as error:  # torch's way to say that it was built without a device
            raise RuntimeError(str(error)) from error


class Denoised:
    """A document whose pixels are denoised as a writer asks for them."""

    def __init__(self, noisy: Document, options: DenoiseOptions, compare: bool = False) -> None:
        self._noisy, self._options = noisy, options
        self._compared = noisy.full_size[len(noisy.full_size) // 2] if compare else None
        self.comparison: comparison.Comparison | None = None
        if isinstance(options.sigma, NoiseProfile):
            channels = channels_of_planes(noisy)
            self._channels = dict(zip(map(id, noisy.full_size), channels, strict=True))
            self._channel_count = 1 + max(int(one.max()) for one in channels)
        self._variance = self._samples = 0.0
        rasters = [replace(one, load=partial(self._load, one)) for one in noisy.rasters]
        self.document = replace(noisy, rasters=rasters)

    @property
    def sigma(self) -> float:
        """The noise's standard deviation, given or estimated, over all that was loaded."""
        return math.sqrt(self._variance / max(self._samples, 1))

    def _load(self, raster: Raster) -> Any:
        pixels = raster.load()
        result = self._clean_all(pixels, raster)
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
        options = self._options.arguments() | self._options.channel_arguments(raster, samples)
        values = pixels[..., samples]
        has_gaps = raster.nodata is not None and (values == raster.nodata).any()
        given = self._given(raster, samples)
        if raster.is_rgba and options["color"] and not (has_gaps or raster.along):
            # `denoise` takes a fourth channel as alpha only in a single picture.
            options["channel_axis"] = "auto"
            cleaned = []
            for index in np.ndindex(raster.shape[:-3]):
                picture, sigma = pixels[index], _of_plane(given, index)
                cleaned.append(self._denoise(picture, picture, sigma, raster, options)[..., :3])
            result = (np.stack(cleaned) if len(cleaned) > 1 else cleaned[0]).reshape(values.shape)
        else:
            known = without(values, values == raster.nodata) if has_gaps else values
            measured = raster.measurable(pixels, samples) if given is None else None
            result = self._denoise(known, measured, given, raster, options)
            result = _with_nodata(result, values, raster.nodata) if has_gaps else result
        return np.minimum(result, raster.largest) if raster.largest else result

    def _given(self, raster: Raster, samples: slice) -> Any:
        """The noise that the options give for these samples, or None if it is to be estimated."""
        given = self._options.sigma
        if isinstance(given, NoiseProfile):
            if raster.scale < 1 or samples.start > 0:  # it describes the main samples at full size
                return None
            return given.of_planes(raster, self._channels[id(raster)], self._channel_count, samples)
        # A microscope's 8-bit thumbnail is not in the units of its 16-bit planes.
        if given is None or (raster.scale < 1 and raster.dtype != self._noisy.full_size[0].dtype):
            return None
        return given * raster.scale  # reducing an image averages its noise down by as much

    def _denoise(
        self, pixels: Any, measured: Any, sigma: Any, raster: Raster, options: dict[str, Any]
    ) -> Any:
        # Bands take the place of a pixel's one sample.
        is_spectral = options["color"] == "spectral" and raster.shape[-1] == 1
        bands = raster.along.axis if raster.along and is_spectral else -1
        if sigma is None:
            layout = {name: options[name] for name in _LAYOUT if name in options}
            sigma = patchpca.estimate_noise(measured.swapaxes(bands, -1), **layout)
        elif isinstance(sigma, patchpca.Noise):
            sigma = replace(sigma, planes=sigma.planes.swapaxes(bands, -1))
        if raster.scale == 1:
            level = sigma.sigma if isinstance(sigma, patchpca.Noise) else sigma
            self._variance += level * level * pixels.size
            self._samples += pixels.size
        result = patchpca.denoise(pixels.swapaxes(bands, -1), **options | {"sigma": sigma})
        return result.swapaxes(bands, -1)


def _of_plane(sigma: Any, index: tuple[int, ...]) -> Any:
    is_noise = isinstance(sigma, patchpca.Noise)
    return replace(sigma, planes=sigma.planes[index]) if is_noise else sigma


def _with_nodata(result: np.ndarray, pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """`result` in the type of `pixels`, with the mark on the missing pixels and on no others."""
    if pixels.dtype.kind != "f":
        limits = np.iinfo(pixels.dtype)
        result = np.rint(result).clip(limits.min, limits.max)
    return np.where((pixels == nodata) | (result == nodata), pixels, result).astype(pixels.dtype)
