"""Which axis of an array is what, and which channels belong together."""

from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from patchpca.ops import checks
from patchpca.support.array_types import Array, is_complex, move_axis
from patchpca.support.remembering import remembered

ChannelAxis = int | Literal["auto"] | None
Color = bool | Literal["auto", "spectral"]
Kind = Literal["pictures", "volume", "video", "spectra", "series"]
_EACH_ALONE, _TOGETHER = np.s_[..., None, :, :], np.s_[..., None, :, :, :]


class Axes(NamedTuple):
    """How an array splits into planes. The axes are counted once the array has been `arranged`."""

    channel: int | None
    joint: int  # the channels in a plane
    has_alpha: bool
    guessed_alpha: bool  # whether only its being the fourth channel says that it is alpha
    kind: Kind = "pictures"
    along: int = 0  # the leading axis of `grouped` that runs through the layers
    moved: int | None = None  # that axis in the array, if it lay among the image's own two

    def arranged(self, array: Array) -> Array:
        return array if self.moved is None else move_axis(array, self.moved, 0)

    def grouped(self, array: Array) -> Array:
        """A view (*batch, groups, c, H, W) of all but alpha. A `Noise` has these leading axes."""
        channels = self.channels_first(array)
        if self.has_alpha:
            channels = channels[..., :-1, :, :]
        return channels[_EACH_ALONE if self.joint == 1 else _TOGETHER]

    @remembered
    def grouped_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.grouped(np.broadcast_to(0, shape)).shape

    def alpha(self, array: Array) -> Array:
        return self.channels_first(array)[..., -1:, :, :]

    def layered(self, grouped: Array) -> Array:
        """With the layers last among the leading axes, as in `Planes`."""
        return move_axis(grouped, self.along, grouped.ndim - 4)

    def planes(self, array: Array) -> Array:
        return self.layered(self.grouped(self.arranged(array)))

    def assembled(self, pixels: Array, image: Array) -> Array:
        """Undo `layered`, `grouped` and `arranged`, and add the alpha of the arranged `image`."""
        pixels = move_axis(pixels, -4, self.along)
        result = pixels[..., 0, :, :] if self.joint == 1 else pixels[..., 0, :, :, :]
        if self.has_alpha:
            result = np.concatenate([result, self.alpha(image)], -3)
        if self.channel is None:
            result = result[..., 0, :, :]
        else:
            result = move_axis(result, -3, self.channel)
        return result if self.moved is None else move_axis(result, 0, self.moved)

    def channels_first(self, array: Array) -> Array:
        if self.channel is None:
            return array[..., None, :, :]
        return move_axis(array, self.channel, array.ndim - 3)


def read_axes(
    image: Array,
    channel_axis: ChannelAxis,
    color: Color,
    z_axis: int | None = None,
    time_axis: int | None = None,
    model_channels: int | None = None,
) -> Axes:
    """`model_channels` is that of a caller's own model, which settles what belongs together."""
    usual = -3 if isinstance(image, Tensor) else -1
    color = False if color != "spectral" and is_complex(image) else color
    return _axes(tuple(image.shape), usual, channel_axis, color, z_axis, time_axis, model_channels)


@remembered
def _axes(
    shape: tuple[int, ...],
    usual: int,
    channel_axis: ChannelAxis,
    color: Color,
    z_axis: int | None,
    time_axis: int | None,
    model_channels: int | None,
) -> Axes:
    if time_axis is not None and (z_axis is not None or color == "spectral"):
        raise ValueError(
            "give only one of time_axis and either z_axis or color='spectral'; any other axes are "
            "a batch. For volumes in time, give z_axis and color='spectral', with time as channels"
        )
    if color == "spectral" and z_axis is None:
        channel_axis = usual if channel_axis == "auto" and len(shape) > 2 else channel_axis
        axes = _channel_axes(shape, usual, channel_axis, False)
        return axes._replace(kind="spectra", along=len(shape) - 2 - (axes.channel is not None))
    if z_axis is None and time_axis is None:
        axes = _channel_axes(shape, usual, channel_axis, color, model_channels)
        # A tile is written out in runs along the layers, so those should be long.
        leading = axes.grouped_shape(shape)[:-3]
        return axes._replace(along=max(reversed(range(len(leading))), key=leading.__getitem__))

    name, axis = ("time_axis", time_axis) if z_axis is None else ("z_axis", z_axis)
    assert axis is not None
    if (count := len(shape)) < 3:
        raise ValueError(f"{name} needs at least 3 axes, and the image has shape {shape}")
    checks.whole_number(name, axis, -count, count - 1)
    axis = int(axis) % count
    others = [index for index in range(count) if index != axis]
    if channel_axis not in ("auto", None):
        checks.whole_number("channel_axis", channel_axis, -count, count - 1)
        if int(channel_axis) % count == axis:
            raise ValueError(f"{name} and channel_axis are both axis {axis}")
        channel_axis = others.index(int(channel_axis) % count)
    kind: Kind = "video" if z_axis is None else "volume"
    if color == "spectral":
        if count < 4:
            raise ValueError(
                f"z_axis with color='spectral' needs 4 axes, and the image has shape {shape}"
            )
        kind, color = "series", False
        channel_axis = usual if channel_axis == "auto" else channel_axis
    axes = _channel_axes(tuple(shape[index] for index in others), usual, channel_axis, color)

    channel = None if axes.channel is None else others[axes.channel]
    axes = axes._replace(kind=kind, channel=channel)
    batch = [index for index in range(count) if index != channel][:-2]
    if axis in batch:
        return axes._replace(along=batch.index(axis))
    return axes._replace(
        channel=None if channel is None else channel + (channel < axis), moved=axis
    )


def _channel_axes(
    shape: tuple[int, ...],
    usual: int,
    channel_axis: ChannelAxis,
    color: Color,
    model_channels: int | None = None,
) -> Axes:
    if color not in ("auto", True, False):
        raise ValueError(f"color must be 'auto', 'spectral', True or False, not {color!r}")
    channel = _channel_position(shape, usual, channel_axis)
    count = 1 if channel is None else shape[channel]
    has_alpha = bool(color) and count == 4 and channel_axis == "auto" and model_channels != 4
    colours = count - has_alpha
    if model_channels is None:
        if color is True and colours != 3:
            raise ValueError(f"color=True needs 3 channels and the image has {count}")
    elif model_channels not in (1, colours):
        raise ValueError(f"the model has {model_channels} channels and the image has {count}")
    elif model_channels > 1 and not color:
        raise ValueError(f"color=False needs a model of 1 channel, not {model_channels}")
    joint = model_channels or (3 if color and colours == 3 else 1)
    return Axes(channel, joint, has_alpha, has_alpha and color == "auto")


def _channel_position(shape: tuple[int, ...], usual: int, channel_axis: ChannelAxis) -> int | None:
    if len(shape) < 2:
        raise ValueError(f"an image needs at least 2 axes, and this one has shape {shape}")
    if channel_axis is None or (channel_axis == "auto" and len(shape) == 2):
        return None
    if channel_axis == "auto":
        if len(shape) > (3 if usual == -1 else 4) or shape[usual] > 4:
            raise ValueError(
                f"cannot tell which axis of shape {shape} holds the channels: "
                "pass channel_axis, or channel_axis=None if there are none"
            )
        return usual
    if len(shape) == 2:
        raise ValueError(f"shape {shape} leaves no room for channel_axis={channel_axis!r}")
    checks.whole_number("channel_axis", channel_axis, -len(shape), len(shape) - 1)
    return int(channel_axis)
