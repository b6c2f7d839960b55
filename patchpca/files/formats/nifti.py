"""NIfTI-1 and NIfTI-2 volumes. Their spatial axes are denoised jointly, and so is a series."""

from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from patchpca.files import axis_letters, convert
from patchpca.files.document import Document, ReadOptions
from patchpca.files.formats import gzipped
from patchpca.files.formats.sample_block import Block, Scaling

try:
    import nibabel
    from nibabel.spatialimages import HeaderDataError
except ImportError as error:
    raise ImportError("NIfTI needs the science extra: pip install 'patchpca[science]'") from error

_AXES = "WVUTZYX"
_TYPES = "u1 i1 u2 i2 u4 i4 u8 i8 f4 f8 c8 c16"
_LABELS_AND_SURFACES = {1002, 1003, *range(3000, 3100)}  # intent codes
_SHORTEST_SERIES = 5  # volumes, from which their noise can be measured
_LONGEST_SIDE = 32767  # of NIfTI-1


def header_of(file: IO[bytes]) -> nibabel.Nifti1Header:
    file.seek(0)
    kind = nibabel.Nifti2Header if file.read(7).endswith(b"n+2") else nibabel.Nifti1Header
    file.seek(0)
    if len(start := file.read(kind.sizeof_hdr)) < kind.sizeof_hdr:
        raise ValueError("it is truncated")
    return kind(start, check=False)


def read(file: IO[bytes], options: ReadOptions) -> Document:
    try:
        header = header_of(file)
        slope, intercept = header.get_slope_inter()
        scaling = Scaling(header.get_data_dtype(), slope or 1, intercept or 0)
        shape = header.get_data_shape()[::-1]
    except HeaderDataError as error:
        raise ValueError(f"its header is damaged ({error})") from error
    if int(header["intent_code"]) in _LABELS_AND_SURFACES:
        raise ValueError("it holds labels or surface data, not a measured image")
    block = Block(file, max(header.get_data_offset(), header.single_vox_offset), shape, scaling)
    axes = axis_letters.resolve(options.axes or _axes(shape), shape)
    along = options.along or ("Z" if "Z" in axes else None)
    raster = axis_letters.to_raster(axes, shape, scaling.dtype, block.load, along, "uifc")
    if options.along is None:
        raster = replace(raster, along=axis_letters.along_series(axes, raster, _SHORTEST_SERIES))
    raster = replace(raster, scaling=scaling.of_integers)
    series = raster.along and raster.along.series  # whose volumes count as a pixel's samples
    options.check_size(raster.shape if series is None else _swapped(raster.shape, series))
    block.check_whole()
    return Document("NIfTI", [raster], lambda: (axes, shape), original=block, copied=("header",))


def _swapped(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], *shape[axis + 1 : -1], shape[axis])


def _axes(shape: tuple[int, ...]) -> str:
    """A single slice may lie in any of the three planes."""
    axes = _AXES[-len(shape) :]
    if len(shape) > 2 and shape[-3] > 1 and 1 in shape[-2:]:
        return axes[:-3] + ("YXZ" if shape[-1] == 1 else "YZX")
    return axes


def write(path: Path, document: Document) -> None:
    if document.format == "NIfTI":
        document.original.write(path, convert.stacked(document))
        return
    array = convert.as_grey_stack(document, "NIfTI", _TYPES, len(_AXES) - 1)
    if array.ndim > 2 and not set("ZQI") & set(document.axes_and_shape()[0]):
        array = array[..., None, :, :]  # the third axis is always space
    kind = nibabel.Nifti1Image if max(array.shape) <= _LONGEST_SIDE else nibabel.Nifti2Image
    with gzipped.created(path) as file:
        kind(array.T, None, dtype=array.dtype).to_stream(file)


def write_map(path: Path, values: np.ndarray, like: nibabel.Nifti1Header) -> None:
    """Floats that lie in space as the voxels under the header `like` do."""
    header = type(like)()
    for name in like:
        if name.startswith(("qform", "sform", "quatern", "qoffset", "srow", "pixdim", "xyzt")):
            header[name] = like[name]
    kind = nibabel.Nifti2Image if isinstance(like, nibabel.Nifti2Header) else nibabel.Nifti1Image
    with gzipped.created(path) as file:
        kind(values.T, None, header, dtype=np.float32).to_stream(file)
