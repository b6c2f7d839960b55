"""A document in the shape that another format needs, or the reason that it cannot have it."""

from collections.abc import Iterator

import numpy as np

from patchpca.files import axis_letters
from patchpca.files.document import COLOR_SAMPLES, Document, Raster


def cannot_hold(format: str, what: str) -> ValueError:
    return ValueError(f"{format} cannot hold {what}; write a .tif file instead")


def frames(
    document: Document,
    format: str,
    bits: tuple[int, ...],
    longest_side: int,
    *,
    alpha: bool = True,
    cmyk: bool = False,
    animates: bool = True,
) -> Iterator[np.ndarray]:
    """The planes as they are displayed, for a photo format. Refuses what it would have to lose."""
    raster = document.full_size[0]
    height, width, samples = raster.shape[-3:]
    is_animation = animates and document.metadata.durations
    has_extras = samples != COLOR_SAMPLES[raster.color] + len(raster.alpha[:1])
    for lost, what in (
        (document.planes > 1 and not is_animation, f"{document.planes} pages or frames"),
        (raster.dtype.name not in [f"uint{n}" for n in bits], f"{raster.dtype.name} samples"),
        (raster.color == "cmyk" and not cmyk, "CMYK"),
        (has_extras, f"{samples} channels that are not just colour and alpha"),
        (raster.alpha and not alpha, "alpha"),
        (raster.premultiplied, "premultiplied alpha"),
        (max(height, width) > longest_side, f"a side of over {longest_side:,} pixels"),
    ):
        if lost:
            raise cannot_hold(format, what)
    return (displayed(plane, one) for one in document.full_size for plane in planes(one))


def planes(raster: Raster) -> Iterator[np.ndarray]:
    """The raster's 2-D images, each (H, W, S)."""
    pixels = raster.load()
    for index in np.ndindex(pixels.shape[:-3]):
        yield np.asarray(pixels[index])


def displayed(plane: np.ndarray, raster: Raster) -> np.ndarray:
    """`plane` with 0 as black and, for unsigned samples, the type's largest value as white."""
    if raster.dtype.kind != "u":
        return plane
    plane = plane.astype(plane.dtype.newbyteorder("="), copy=False)
    white = np.iinfo(plane.dtype).max
    if raster.largest:
        plane = np.rint(plane * (white / raster.largest)).astype(plane.dtype)
    if raster.inverted:
        plane = np.concatenate([white - plane[..., :1], plane[..., 1:]], axis=-1)
    return plane


def upright(array: np.ndarray, orientation: int, y: int = 0, x: int = 1) -> np.ndarray:
    """`array` as an EXIF orientation says to show it."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(y, x)
    flips = {2: (x,), 3: (y, x), 4: (y,), 6: (x,), 7: (y, x), 8: (y,)}
    return np.flip(array, flips.get(orientation, ()))


def as_array(document: Document) -> tuple[np.ndarray, str]:
    """Everything as one array, turned upright as it can carry no tag, and its axis letters."""
    axes, shape = document.axes_and_shape()
    rasters = document.full_size
    if len(rasters) == 1:
        pixels = np.asarray(rasters[0].load())
    else:
        pixels = np.empty((len(rasters), *rasters[0].shape), rasters[0].dtype)
        for index, raster in enumerate(rasters):
            pixels[index] = raster.load()
    array = axis_letters.from_raster(pixels.reshape(axis_letters.raster_shape(axes, shape)), axes)
    return upright(array, document.metadata.orientation, axes.index("Y"), axes.index("X")), axes
