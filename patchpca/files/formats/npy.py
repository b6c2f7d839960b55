"""NumPy's .npy files."""

import math
import os
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from patchpca.files import axis_letters, convert
from patchpca.files.document import TRAILER, Document, ReadOptions


def _spare_bytes(file: IO[bytes]) -> int:
    """How many follow the array, such as those of a second one."""
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    end = file.tell() + math.prod(shape) * dtype.itemsize
    if (spare := file.seek(0, os.SEEK_END) - end) < 0:  # Windows would call it a lack of memory
        raise ValueError("it is shorter than its header says")
    return spare


def read(file: IO[bytes], options: ReadOptions) -> Document:
    def mapped() -> np.ndarray:
        """The document must not keep this, since Windows cannot replace a file that is mapped."""
        return np.asarray(npy.open_memmap(file.name, mode="r"))  # never runs a pickle

    try:
        has_more, array = _spare_bytes(file) > 0, mapped()
    except ValueError as error:
        raise ValueError(f"it is truncated or is not an array of numbers ({error})") from error
    axes, shape = axis_letters.of_array(options.axes, array, options.along), array.shape
    raster = axis_letters.to_raster(axes, shape, array.dtype, mapped, options.along, "uifc")
    options.check_size(raster.shape[-3:])
    return Document("NumPy", [raster], lambda: (axes, shape), dropped=(TRAILER,) * has_more)


def write(path: Path, document: Document) -> None:
    array, _ = convert.as_array(document)
    with path.open("wb") as file:  # given a name, NumPy would add ".npy" to ".NPY"
        np.save(file, np.ascontiguousarray(array))
