"""Denoising a document: which samples go together, and which pass unchanged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

import patchpca
from patchpca.files import comparison
from patchpca.files.document import Document, Raster


@dataclass(frozen=True)
class DenoiseOptions:
    """The arguments of `patchpca.denoise` that are the same for every file."""

    sigma: float | None = None
    strength: float = 1.0
    quality: str = "balanced"
    model: Any = None
    device: str | None = None  # None for a GPU if there is one
    backend: str = "auto"

    def arguments(self) -> dict[str, Any]:
        from patchpca.ops.dispatch import best_device

        return vars(self) | {"device": self.device or best_device(self.backend).type}

    def channel_arguments(self, raster: Raster, samples: slice) -> dict[str, Any]:
        color: Any = samples.start == 0 and raster.color in ("rgb", "cmyk")
        if self.model is not None:  # its channels settle what belongs together
            color = "auto" if self.model.channels > 1 else False
        return {"channel_axis": -1, "color": color}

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
            for role, samples in _groups(raster)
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
        if raster.is_rgba and options["color"] and not has_gaps:
            # `denoise` takes a fourth channel as alpha only in a single picture.
            options["channel_axis"] = "auto"
            pictures = pixels.reshape(-1, *raster.shape[-3:])
            cleaned = [self._denoise(one, one, raster, options)[..., :3] for one in pictures]
            result = (np.stack(cleaned) if len(cleaned) > 1 else cleaned[0]).reshape(values.shape)
        else:
            known = _without(values, values == raster.nodata) if has_gaps else values
            result = self._denoise(known, measurable(pixels, samples, raster), raster, options)
            result = _with_nodata(result, values, raster.nodata) if has_gaps else result
        return np.minimum(result, raster.largest) if raster.largest else result

    def _denoise(self, pixels: Any, measured: Any, raster: Raster, options: dict[str, Any]) -> Any:
        # A microscope's 8-bit thumbnail is not in the units of its 16-bit planes.
        other_units = raster.scale < 1 and raster.dtype != self._noisy.full_size[0].dtype
        if self._options.sigma is None or other_units:
            sigma: Any = patchpca.estimate_noise(
                measured, channel_axis=options["channel_axis"], color=options["color"]
            )
            level = sigma.sigma
        else:
            # Reducing an image averages its noise down by as much.
            level = sigma = self._options.sigma * raster.scale
        if raster.scale == 1:
            self._variance += level * level * pixels.size
            self._samples += pixels.size
        return patchpca.denoise(pixels, **options | {"sigma": sigma})


def measurable(pixels: Any, samples: slice, raster: Raster) -> Any:
    """These samples, with NaN where they have no data or are wholly transparent."""
    values = pixels[..., samples]
    if raster.nodata is not None:
        values = _without(values, values == raster.nodata)
    return _without(values, pixels[..., raster.alpha[0], None] == 0) if raster.alpha else values


def _without(values: Any, missing: Any) -> Any:
    return np.where(missing, np.float32(np.nan), values) if missing.any() else values


def _groups(raster: Raster) -> Iterator[tuple[str, slice]]:
    """Runs of samples that are "color", "alpha" or "separate". CMY is RGB's negative."""

    def role(sample: int) -> str:
        if sample in raster.alpha:
            return "alpha"
        return "color" if sample < 3 and raster.color in ("rgb", "cmyk") else "separate"

    for name, run in groupby(range(raster.shape[-1]), role):
        samples = list(run)
        yield name, slice(samples[0], samples[-1] + 1)


def _with_nodata(result: np.ndarray, pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """`result` in the type of `pixels`, with the mark on the missing pixels and on no others."""
    if pixels.dtype.kind != "f":
        limits = np.iinfo(pixels.dtype)
        result = np.rint(result).clip(limits.min, limits.max)
    return np.where((pixels == nodata) | (result == nodata), pixels, result).astype(pixels.dtype)
