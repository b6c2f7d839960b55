"""Axis letters: Y and X, S for the samples of a pixel, and any other letter for a stack."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from patchpca.files.document import Along, Color, Raster

_NAMED = {"time": "T", "channel": "C", "band": "C", "rgb": "S", "rgba": "S"}
_UNNAMED = "QI"  # as tifffile calls an axis of unknown meaning, and a run of pages


def checked(axes: str) -> str:
    letters = axes.upper()
    valid = letters.isascii() and letters.isalpha() and len(set(letters)) == len(letters)
    if not valid or not {"Y", "X"} <= set(letters):
        raise ValueError(
            f"--axes takes a different letter for each axis, Y and X among them, not '{axes}'"
        )
    return letters


def from_names(names: Sequence[str | None] | None) -> str | None:
    """The letters for an array's dimension names, if those say where Y and X are."""
    lowered = [str(name).lower() for name in names or ()]
    letters = "".join(n.upper() if len(n) == 1 else _NAMED.get(n, "Q") for n in lowered)
    return letters if letters.count("Y") == letters.count("X") == 1 else None


def resolve(axes: str | None, shape: tuple[int, ...], along: str | None = None) -> str:
    """`axes` if they fit `shape`. Without them, only a shape that has one reading will do."""
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"an array of shape {shape} is not an image")
    if axes is None:
        if len(shape) == 2:
            return "YX"
        if len(shape) == 3 and shape[2] <= 4:
            return "YXS" if shape[2] > 2 else "YXC"
        if len(shape) == 3 and along in ("Z", "T"):  # bands are as often last as first
            return f"{along}YX"
        raise ValueError(
            f"the shape {shape} does not say which axes are the image's: pass --axes, such as "
            "ZYX for a stack, CYX for separate channels or TYXS for colour frames"
        )
    if len(axes) != len(shape):
        raise ValueError(f"the axes {axes} do not fit an array of shape {shape}")
    return axes


def of_array(axes: str | None, array: Any, along: str | None) -> str:
    """`resolve`, for an array whose fourth sample may be data and not alpha."""
    letters = resolve(axes, array.shape, along)
    if axes is None and array.shape[2:] == (4,) and array.dtype.kind in "uif":
        from patchpca.arrays import alpha

        advice = "pass --axes YXC to denoise all four channels, or --axes YXS for RGBA"
        alpha.check(alpha.channel_sample(array, -1), advice)
    return letters


def _samples_axis(axes: str) -> int | None:
    if "S" in axes:
        return axes.index("S")
    return len(axes) - 1 if axes.endswith("YXC") else None


def as_stored(axes: str, samples: int) -> str:
    """`axes` with S for the one that a raster holds as its `samples`, whatever a TIFF calls it."""
    if samples == 1 or _samples_axis(axes) is not None:
        return axes
    return axes[:-3] + "SYX" if axes.endswith("YX") else axes[:-1] + "S"


def raster_order(axes: str) -> list[int]:
    """The permutation that puts an array's axes in a raster's order."""
    samples = _samples_axis(axes)
    last = [axes.index("Y"), axes.index("X"), *([] if samples is None else [samples])]
    return [axis for axis in range(len(axes)) if axis not in last] + last


def raster_shape(axes: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    added = (1,) if _samples_axis(axes) is None else ()
    return (*(shape[axis] for axis in raster_order(axes)), *added)


def _along(letter: str, axes: str, shape: tuple[int, ...], color: Color) -> Along | None:
    """Where the axis `letter` is in a raster of this `shape`. None if it has only one plane."""
    stack = [axes[axis] for axis in raster_order(axes)][: len(shape) - 3]
    long = [axis for axis in range(len(stack)) if shape[axis] > 1]
    if letter == "C" and color == "separate" and "C" not in stack:
        return Along(letter, len(shape) - 1)
    if letter in stack:
        axis = stack.index(letter)
    elif len(unnamed := [axis for axis in long if stack[axis] in _UNNAMED]) == 1:
        (axis,) = unnamed
    elif long:
        raise ValueError(f"its axes are {axes}: use --axes to say which of them is {letter}")
    else:
        return None
    if letter == "C" and shape[-1] > 1:
        raise ValueError(f"--along C needs bands of one sample each, and its axes are {axes}")
    return Along(letter, axis) if axis in long else None


def along_series(axes: str, raster: Raster, fewest: int) -> Along | None:
    """For volumes that follow one another along their next axis, if there are `fewest` of them."""
    stack = [axes[axis] for axis in raster_order(axes)][: len(raster.shape) - 3]
    others = [axis for axis, letter in enumerate(stack) if letter != "Z" and raster.shape[axis] > 1]
    if "Z" not in stack or raster.shape[-1] > 1 or not others or raster.shape[others[-1]] < fewest:
        return raster.along
    return Along("Z", stack.index("Z"), others[-1])


def to_raster(
    axes: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    load: Callable,
    along: str | None = None,
    kinds: str = "uif",
) -> Raster:
    """The array that `load` gives, seen as a raster. Its type has to be one of these `kinds`."""
    if dtype.kind not in kinds:
        raise ValueError(f"it holds {dtype} values, and only integers and real floats are denoised")
    shape = raster_shape(axes, shape)
    color: Color = "gray" if shape[-1] == 1 else "separate"
    alpha: tuple[int, ...] = ()
    if "S" in axes and shape[-1] <= 4:
        color = "rgb" if shape[-1] > 2 else "gray"
        alpha = () if shape[-1] % 2 else (shape[-1] - 1,)

    def load_raster() -> Any:
        array = load().transpose(raster_order(axes))
        return array[..., None] if _samples_axis(axes) is None else array

    joint = _along(along, axes, shape, color) if along else None
    return Raster(shape, dtype, load_raster, color, alpha, along=joint)


def from_raster(pixels: Any, axes: str) -> Any:
    """The inverse of `to_raster`."""
    array = pixels[..., 0] if _samples_axis(axes) is None else pixels
    return array.transpose(np.argsort(raster_order(axes)).tolist())
