"""NumPy's .npy files."""

import os
from pathlib import Path
from typing import IO

import numpy as np

from patchpca.files import axis_letters, convert
from patchpca.files.document import TRAILER, Document, ReadOptions


def read(file: IO[bytes], options: ReadOptions) -> Document:
    try:
        array = np.lib.format.open_memmap(file.name, mode="r")  # never runs a pickle
    except ValueError as error:
        raise ValueError(f"it is truncated or is not an array of numbers ({error})") from error
    axes = axis_letters.of_array(options.axes, array, options.along)
    raster = axis_letters.to_raster(
        axes, array.shape, array.dtype, lambda: np.asarray(array), options.along, "uifc"
    )
    options.check_size(raster.shape[-3:])
    has_more = file.seek(0, os.SEEK_END) > array.offset + array.nbytes  # such as a second array
    return Document("NumPy", [raster], lambda: (axes, array.shape), dropped=(TRAILER,) * has_more)


def write(path: Path, document: Document) -> None:
    array, _ = convert.as_array(document)
    with path.open("wb") as file:  # given a name, NumPy would add ".npy" to ".NPY"
        np.save(file, np.ascontiguousarray(array))
