"""A document in the shape that another format needs, or the reason that it cannot have it."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sized

import numpy as np

from patchpca.files import axis_letters
from patchpca.files.document import COLOR_SAMPLES, Document, Metadata, Raster

# Colour primaries and transfer curves, as H.273 numbers them.
_BT709, _UNSPECIFIED, _SRGB_CURVE = 1, 2, 13
_LIKE_SRGB = (_BT709, _UNSPECIFIED, 5, 6)
_LINEAR_OR_HDR = (8, 16, 18)
_TRIAL_PIXELS, _TRIAL_ROWS = 2**19, 64  # a quality is tried on so many, in stripes so high


def cannot_hold(format: str, what: str) -> ValueError:
    return ValueError(f"{format} cannot hold {what}; write a .tif file instead")


def cicp(metadata: Metadata) -> tuple[int, int]:
    """The colour primaries and transfer curve. A picture that names none is sRGB."""
    return metadata.cicp or ((_UNSPECIFIED,) * 2 if metadata.icc else (_BT709, _SRGB_CURVE))


def check_colors(document: Document, format: str) -> None:
    """For a format that knows colour spaces only by ICC profiles."""
    primaries, transfer = cicp(document.metadata)
    is_usual = primaries in _LIKE_SRGB and transfer not in _LINEAR_OR_HDR
    if not (is_usual or document.metadata.icc):
        raise ValueError(
            f"{format} cannot hold its wide-gamut or HDR colours; write a .png instead"
        )


def frames(
    document: Document,
    format: str,
    bits: tuple[int, ...],
    longest_side: int,
    *,
    alpha: bool = True,
    cmyk: bool = False,
    animates: bool = True,
    any_colors: bool = False,
) -> Iterator[np.ndarray]:
    """The planes as they are displayed, for a photo format. Refuses what it would have to lose."""
    raster = document.full_size[0]
    depths = (8, 16) if 16 in bits or raster.sample_type in [f"{n}-bit" for n in bits] else (8,)
    height, width, samples = raster.shape[-3:]
    is_animation = animates and document.metadata.durations
    has_extras = samples != COLOR_SAMPLES[raster.color] + len(raster.alpha[:1])
    for lost, what in (
        (document.planes > 1 and not is_animation, f"{document.planes} pages or frames"),
        (raster.dtype.name not in [f"uint{n}" for n in depths], f"{raster.dtype.name} samples"),
        (raster.color == "cmyk" and not cmyk, "CMYK"),
        (has_extras, f"{samples} channels that are not just colour and alpha"),
        (raster.alpha and not alpha, "alpha"),
        (raster.premultiplied, "premultiplied alpha"),
        (max(height, width) > longest_side, f"a side of over {longest_side:,} pixels"),
    ):
        if lost:
            raise cannot_hold(format, what)
    if not any_colors:
        check_colors(document, format)
    return (displayed(plane, one) for one in document.full_size for plane in planes(one))


def still_frame(document: Document, format: str, longest_side: int) -> tuple[np.ndarray, int]:
    """The one frame and its bits a sample, for the formats that have 8, 10 or 12."""
    (frame,) = frames(document, format, (8, 10, 12), longest_side, animates=False, any_colors=True)
    bits = (document.full_size[0].largest or 255).bit_length()
    return (frame >> 8 * frame.itemsize - bits).ravel().reshape(frame.shape), bits


def quality(
    document: Document, frame: np.ndarray, encode: Callable[[np.ndarray, int], Sized], steps: range
) -> int | None:
    """The user's, or None for a lossless input. Otherwise the input's, within these `steps`.

    Most formats do not record it, so it is the highest at which `frame` takes no more room.
    """
    metadata = document.metadata
    if metadata.quality or not metadata.lossy_bytes:
        return metadata.quality
    stripes = np.arange(len(frame)) // _TRIAL_ROWS
    period = min(math.ceil(frame[..., 0].size / _TRIAL_PIXELS), stripes[-1] + 1)
    trial = frame[stripes % period == period // 2]
    room = metadata.lossy_bytes / document.planes * len(trial) / len(frame)
    return steps[bisect_right(steps[1:], room, key=lambda step: len(encode(trial, step)))]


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


def stacked(document: Document) -> np.ndarray:
    """Everything as the one array that `axes_and_shape` describes."""
    axes, shape = document.axes_and_shape()
    rasters = document.full_size
    axes = axis_letters.as_stored(axes, rasters[0].shape[-1])
    if len(rasters) == 1:
        pixels = np.asarray(rasters[0].load())
    else:
        pixels = np.empty((len(rasters), *rasters[0].shape), rasters[0].dtype)
        for index, raster in enumerate(rasters):
            pixels[index] = raster.load()
    return axis_letters.from_raster(pixels.reshape(axis_letters.raster_shape(axes, shape)), axes)


def as_grey_stack(document: Document, format: str, types: str, most_axes: int) -> np.ndarray:
    """(..., H, W) for a format of measured values. `types` are the codes of those it holds."""
    raster = document.full_size[0]
    if raster.color in ("rgb", "cmyk") or raster.alpha:
        raise cannot_hold(format, "colour or alpha")
    if raster.dtype.str[1:] not in types.split():
        raise cannot_hold(format, f"{raster.dtype.name} samples")
    array, axes = as_array(document)
    if array.ndim > most_axes:
        raise cannot_hold(format, f"{array.ndim} axes")
    order = sorted(range(array.ndim), key=lambda axis: "TZYX".find(axes[axis]))
    return np.ascontiguousarray(array.transpose(order), array.dtype.newbyteorder("="))


def as_array(document: Document) -> tuple[np.ndarray, str]:
    """Everything as one array, turned upright as it can carry no tag, and its axis letters."""
    array, axes = stacked(document), document.axes_and_shape()[0]
    return upright(array, document.metadata.orientation, axes.index("Y"), axes.index("X")), axes
