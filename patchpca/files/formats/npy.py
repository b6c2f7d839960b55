"""NumPy's .npy files."""

from pathlib import Path

import numpy as np

from patchpca.files import axes as axis_letters
from patchpca.files import convert
from patchpca.files.document import Document, Reading
from patchpca.files.limits import check_size


def read(path: Path, reading: Reading) -> Document:
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # never runs a pickle
    except ValueError as error:
        raise ValueError(f"it is truncated or is not an array of numbers ({error})") from error
    axes = axis_letters.resolve(reading.axes, array.shape)
    raster = axis_letters.to_raster(axes, array.shape, array.dtype, lambda: np.asarray(array))
    check_size(raster.shape[-3:], reading.max_megapixels)
    return Document("NumPy", [raster], lambda: (axes, array.shape))


def write(path: Path, document: Document) -> None:
    array, _ = convert.as_array(document)
    with path.open("wb") as file:  # given a name, NumPy would add ".npy" to ".NPY"
        np.save(file, np.ascontiguousarray(array))
