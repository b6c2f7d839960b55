"""The file of `--noise-map`: each pixel's standard deviation, in the input's geometry."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from patchpca.files import axis_letters, convert, formats, saving
from patchpca.files.document import Document, Metadata

SUFFIXES = (".tif", ".tiff", ".npy", ".nii", ".nii.gz")
_SPACE = 3  # a NIfTI file's first axes


class NoiseMap(NamedTuple):
    sigmas: np.ndarray
    axes: str
    metadata: Metadata
    nifti_header: Any = None

    @classmethod
    def of(cls, noisy: Document, maps: list[np.ndarray]) -> Self:
        """From a map for each full-size raster, which has all its samples but alpha."""
        axes, shape = noisy.axes_and_shape()
        axes = axis_letters.as_stored(axes, noisy.full_size[0].shape[-1])
        stack = axis_letters.raster_shape(axes, shape)[:-1]
        sigmas = axis_letters.from_raster(
            np.reshape(maps if maps[1:] else maps[0], (*stack, -1)), axes
        )
        sigmas = convert.upright(sigmas, noisy.metadata.orientation, *map(axes.index, "YX"))
        metadata = Metadata(dpi=noisy.metadata.dpi)
        if noisy.format != "NIfTI":
            return cls(sigmas, axes, metadata)
        # A series gets one volume, which is what the tools for diffusion MRI expect.
        series = sigmas.reshape(-1, *sigmas.shape[-_SPACE:])
        variances = sum(np.square(volume, dtype=float) for volume in series) / len(series)
        sigmas = np.sqrt(variances, dtype=np.float32)
        header = formats.module("NIfTI").header_of(noisy.original.file)
        return cls(sigmas, axes[-_SPACE:], metadata, header)

    def save(self, path: Path, overwrite: bool, source: Path) -> None:
        format, sigmas, axes = formats.output_format(path), self.sigmas, self.axes
        with saving.destination(path, format, overwrite, source) as partial:
            if format == "NIfTI" and self.nifti_header is not None:
                formats.module(format).write_map(partial, sigmas, self.nifti_header)
                return
            raster = axis_letters.to_raster(axes, sigmas.shape, sigmas.dtype, lambda: sigmas)
            raster = replace(raster, alpha=())
            document = Document("pixels", [raster], lambda: (axes, sigmas.shape), self.metadata)
            saving.write(partial, document, format)
