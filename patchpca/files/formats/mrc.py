"""MRC files: the maps, tomograms and image stacks of electron microscopy."""

import io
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
    from mrcfile.mrcinterpreter import MrcInterpreter
except ImportError as error:
    raise ImportError("MRC needs the science extra: pip install 'patchpca[science]'") from error

_HEADER_BYTES = 1024
_EXTENDED_SIZE = slice(92, 96)
# IMOD puts a stamp at this place, and flags after it.
_IMOD_PLACE, _IMOD_STAMP, _SIGNED, _FOUR_BITS = 152, 1146047817, 1, 16
# Programs mark tilt series and movies as volumes too, so the sections' axis is left unnamed.
_AXES = {2: "YX", 3: "QYX", 4: "QZYX"}


def read(file: IO[bytes], options: ReadOptions) -> Document:
    if len(start := bytearray(file.read(_HEADER_BYTES))) < _HEADER_BYTES:
        raise ValueError("it is truncated")
    # mrcfile would set aside whatever size is claimed for the extended header.
    claimed, start[_EXTENDED_SIZE] = start[_EXTENDED_SIZE], bytes(4)
    header = MrcInterpreter(io.BytesIO(start), permissive=True, header_only=True).header.copy()
    number = header.dtype["nsymbt"]
    header.nsymbt = np.frombuffer(claimed, number)[0]
    dtype, shape = utils.data_dtype_from_header(header), utils.data_shape_from_header(header)
    if dtype == np.int8:
        stamp, flags = np.frombuffer(start, number, 2, _IMOD_PLACE)
        if stamp == _IMOD_STAMP and flags & _FOUR_BITS:
            raise ValueError("it has 4-bit samples, which cannot be read")
        # Bytes were unsigned before the 2014 standard. Without the flag, only the maximum tells.
        is_signed = flags & _SIGNED if stamp == _IMOD_STAMP else not header.dmax > 127
        dtype = np.dtype(np.int8 if is_signed else np.uint8)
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
