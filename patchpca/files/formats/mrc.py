"""MRC files: the maps, tomograms and image stacks of electron microscopy."""

from math import sqrt
from pathlib import Path
from typing import IO

import numpy as np

from patchpca.files import axis_letters, convert
from patchpca.files.document import Document, ReadOptions
from patchpca.files.formats import gzipped
from patchpca.files.formats.sample_block import Block, Scaling

try:
    import mrcfile
    from mrcfile import utils
except ImportError as error:
    raise ImportError("MRC needs the science extra: pip install 'patchpca[science]'") from error

_HEADER_BYTES = 1024
# Programs mark tilt series and movies as volumes too, so the sections' axis is left unnamed.
_AXES = {2: "YX", 3: "QYX", 4: "QZYX"}


def read(file: IO[bytes], options: ReadOptions) -> Document:
    if len(file.read(_HEADER_BYTES)) < _HEADER_BYTES:
        raise ValueError("it is truncated")
    with mrcfile.open(file.name, permissive=True, header_only=True) as opened:
        header = opened.header.copy()
    dtype, shape = utils.data_dtype_from_header(header), utils.data_shape_from_header(header)
    if dtype == np.int8 and header.dmax > 127:  # bytes were unsigned before the 2014 standard
        dtype = np.dtype(np.uint8)
    block = Block(file, _HEADER_BYTES + int(header.nsymbt), shape, Scaling(dtype))
    axes = axis_letters.resolve(options.axes or _AXES[len(shape)], shape)
    raster = axis_letters.to_raster(axes, shape, block.scaling.dtype, block.load, options.along)
    options.check_size(raster.shape)
    block.check_whole()
    original = block, header
    return Document("MRC", [raster], lambda: (axes, shape), original=original, copied=("header",))


def write(path: Path, document: Document) -> None:
    if document.format != "MRC":
        array = convert.as_grey_stack(document, "MRC", "i1 u2 i2 f2 f4", len(_AXES[4]))
        mrcfile.new(path, array, compression="gzip" if gzipped.is_named(path) else None).close()
        return
    block, header = document.original
    array = convert.stacked(document)
    mean = array.mean(dtype=np.float64)  # viewers set their contrast by these four figures
    squares = sum(np.square(part - mean).sum() for part in array)
    header.dmin, header.dmax, header.dmean = array.min(), array.max(), mean
    header.rms = sqrt(squares / array.size)
    block.write(path, array, header.tobytes())
