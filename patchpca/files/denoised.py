"""Denoising a document: which samples go together, and which pass unchanged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

import patchpca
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

    def check(self) -> None:
        """Raise now what an unusable device or backend would raise for every file."""
        sample = np.arange(256, dtype=np.float32).reshape(16, 16)
        try:
            patchpca.denoise(sample, **replace(self, sigma=1, model=None).arguments())
        except AssertionError as error:  # torch's way to say that it was built without a device
            raise RuntimeError(str(error)) from error


class Denoised:
    """A document whose pixels are denoised as a writer asks for them."""

    def __init__(self, noisy: Document, options: DenoiseOptions) -> None:
        self._options = options
        self._variance = self._samples = 0.0
        rasters = [replace(one, load=partial(self._load, one)) for one in noisy.rasters]
        self.document = replace(noisy, rasters=rasters)

    @property
    def sigma(self) -> float:
        """The noise's standard deviation, given or estimated, over all that was loaded."""
        return math.sqrt(self._variance / max(self._samples, 1))

    def _load(self, raster: Raster) -> Any:
        pixels = raster.load()
        parts = [
            pixels[..., samples]
            if role == "alpha"
            else self._clean(pixels[..., samples], raster, role == "color")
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

    def _clean(self, pixels: Any, raster: Raster, color: bool) -> Any:
        if raster.nodata is None or not (missing := pixels == raster.nodata).any():
            result = self._denoise(pixels, raster, color)
        else:
            result = self._denoise(np.where(missing, np.float32(np.nan), pixels), raster, color)
            result = _with_nodata(result, pixels, raster.nodata)
        return np.minimum(result, raster.largest) if raster.largest else result

    def _denoise(self, pixels: Any, raster: Raster, color: bool) -> Any:
        options = self._options.arguments()
        options |= {"channel_axis": -1, "color": color}
        if (model := options["model"]) is not None:  # its channels settle what belongs together
            options["color"] = "auto" if model.channels > 1 else False
        if self._options.sigma is None:
            options["sigma"] = patchpca.estimate_noise(
                pixels, channel_axis=-1, color=options["color"]
            )
            level = options["sigma"].sigma
        else:
            # Reducing an image averages its noise down by as much.
            level = options["sigma"] = self._options.sigma * raster.scale
        if raster.scale == 1:
            self._variance += level * level * pixels.size
            self._samples += pixels.size
        return patchpca.denoise(pixels, **options)


def _groups(raster: Raster) -> Iterator[tuple[str, slice]]:
    """Runs of samples that are "color", "alpha" or "separate". CMY is RGB's negative."""

    def role(sample: int) -> str:
        if sample in raster.alpha:
            return "alpha"
        return "color" if sample < 3 and raster.color in ("rgb", "cmyk") else "separate"

    for name, run in groupby(range(raster.shape[-1]), role):
        samples = list(run)
        yield name, slice(samples[0], samples[-1] + 1)


def _with_nodata(result: np.ndarray, pixels: np.ndarray, nodata: float) -> np.ndarray:
    """`result` in the type of `pixels`, with the mark on the missing pixels and on no others."""
    if pixels.dtype.kind != "f":
        limits = np.iinfo(pixels.dtype)
        result = np.rint(result).clip(limits.min, limits.max)
    return np.where((pixels == nodata) | (result == nodata), pixels, result).astype(pixels.dtype)
