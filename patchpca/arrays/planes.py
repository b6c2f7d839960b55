"""Which axis of an array is what, and which channels belong together."""

from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from patchpca.array_types import Array, move_axis
from patchpca.ops import checks

ChannelAxis = int | Literal["auto"] | None
Color = bool | Literal["auto", "spectral"]


class Axes(NamedTuple):
    """How an array splits into planes. A plane is (c, H, W): channels denoised together."""

    channel: int | None
    joint: int  # c
    has_alpha: bool

    def planes(self, array: Array) -> Array:
        """A view (*batch, groups, c, H, W) of everything but alpha."""
        channels = self._channels_first(array)
        if self.has_alpha:
            channels = channels[..., :-1, :, :]
        return channels[..., None, :, :] if self.joint == 1 else channels[..., None, :, :, :]

    def alpha(self, array: Array) -> Array:
        return self._channels_first(array)[..., -1:, :, :]

    def visibility(self, array: Array) -> Array | None:
        """The alpha channel if there is one. Pixels under alpha 0 are not part of the picture."""
        return self.alpha(array) if self.has_alpha else None

    def assemble(self, planes: Array, original: Array) -> Array:
        """The inverse of `planes`, with the alpha of `original`."""
        channels = planes[..., 0, :, :] if self.joint == 1 else planes[..., 0, :, :, :]
        if self.has_alpha:
            channels = np.concatenate([channels, self.alpha(original)], -3)
        if self.channel is None:
            return channels[..., 0, :, :]
        return move_axis(channels, -3, self.channel)

    def _channels_first(self, array: Array) -> Array:
        if self.channel is None:
            return array[..., None, :, :]
        return move_axis(array, self.channel, -3)


def read_axes(
    image: Array, channel_axis: ChannelAxis, color: Color, model_channels: int | None = None
) -> Axes:
    """`model_channels` is that of a caller's own model, which settles what belongs together."""
    if color not in ("auto", True, False):
        raise ValueError(f"color must be 'auto', 'spectral', True or False, not {color!r}")
    channel = _channel_position(image, channel_axis)
    count = 1 if channel is None else image.shape[channel]
    has_alpha = bool(color) and count == 4 and channel_axis == "auto" and model_channels != 4
    colours = count - has_alpha
    if model_channels is None:
        if color is True and colours != 3:
            raise ValueError(f"color=True needs 3 channels and the image has {count}")
        return Axes(channel, 3 if color and colours == 3 else 1, has_alpha)
    if model_channels not in (1, colours):
        raise ValueError(f"the model has {model_channels} channels and the image has {count}")
    if model_channels > 1 and not color:
        raise ValueError(f"color=False needs a model of 1 channel, not {model_channels}")
    return Axes(channel, model_channels, has_alpha)


def _channel_position(image: Array, channel_axis: ChannelAxis) -> int | None:
    shape = tuple(image.shape)
    if len(shape) < 2:
        raise ValueError(f"an image needs at least 2 axes, and this one has shape {shape}")
    if channel_axis is None or (channel_axis == "auto" and len(shape) == 2):
        return None
    if channel_axis == "auto":
        usual, most_axes = (-3, 4) if isinstance(image, Tensor) else (-1, 3)
        if len(shape) > most_axes or shape[usual] > 4:
            raise ValueError(
                f"cannot tell which axis of shape {shape} holds the channels: "
                "pass channel_axis, or channel_axis=None if there are none"
            )
        return usual
    if len(shape) == 2:
        raise ValueError(f"shape {shape} leaves no room for channel_axis={channel_axis!r}")
    checks.whole_number("channel_axis", channel_axis, -len(shape), len(shape) - 1)
    return int(channel_axis)
