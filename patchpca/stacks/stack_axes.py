"""Which axis of an array runs through its stacks, and the stacks that it holds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from patchpca.array_types import Array, move_axis
from patchpca.arrays.planes import Axes, ChannelAxis, Color, read_axes
from patchpca.ops import checks
from patchpca.stacks.methods import Kind
from patchpca.stacks.stack import Stack


class StackAxes(NamedTuple):
    kind: Kind
    moved: int | None  # the axis that is brought to the front, if it lay among the image's own
    axes: Axes  # once that is done
    along: int  # the axis of `axes.planes` that runs through the stacks

    def arranged(self, image: Array) -> Array:
        return image if self.moved is None else move_axis(image, self.moved, 0)

    def restored(self, image: Array) -> Array:
        return image if self.moved is None else move_axis(image, 0, self.moved)

    def arranged_sigma(self, sigma: Any, image: Array) -> Any:
        """A map that has all of the image's axes, or all but its channels, moves with it."""
        spare = image.ndim - getattr(sigma, "ndim", 0)
        if self.moved is None or spare not in (0, self.axes.channel is not None):
            return sigma
        channel = self.axes.channel or 0
        channel_comes_first = bool(spare) and channel % image.ndim <= self.moved
        return move_axis(sigma, self.moved - channel_comes_first, 0)

    def by_stack(self, planes: Array) -> Array:
        """(*batch, groups, c, H, W) as (*stacks, layers, c, H, W)."""
        return move_axis(planes, self.along, -4)

    def stacks(
        self, image: Array, sigma_map: Array | None = None
    ) -> Iterator[tuple[tuple[int, ...], Stack]]:
        """Those of an arranged image, each with its index."""
        planes, alpha = self.axes.planes(image), self.axes.visibility(image)
        shape = (*planes.shape[:-3], 1, *planes.shape[-2:])
        pixels, *others = (
            None if one is None else self.by_stack(one if one is planes else _spread(one, shape))
            for one in (planes, None if alpha is None else alpha[..., None, :, :, :], sigma_map)
        )
        assert pixels is not None
        for index in np.ndindex(pixels.shape[:-4]):
            yield index, Stack(*(None if one is None else one[index] for one in (pixels, *others)))


def _spread(array: Array, shape: tuple[int, ...]) -> Array:
    return array.expand(shape) if isinstance(array, Tensor) else np.broadcast_to(array, shape)


def read_stack_axes(
    image: Array, channel_axis: ChannelAxis, color: Color, z_axis: int | None, time_axis: int | None
) -> StackAxes:
    if sum((z_axis is not None, time_axis is not None, color == "spectral")) > 1:
        raise ValueError(
            "give only one of z_axis, time_axis and color='spectral'; any other axes are a batch"
        )
    shape, count = tuple(image.shape), image.ndim
    if color == "spectral":
        if channel_axis == "auto" and count > 2:
            channel_axis = -3 if isinstance(image, Tensor) else -1
        axes = read_axes(image, channel_axis, False)
        return StackAxes("spectra", None, axes, axes.planes(image).ndim - 4)

    name, axis = ("time_axis", time_axis) if z_axis is None else ("z_axis", z_axis)
    assert axis is not None
    if count < 3:
        raise ValueError(f"{name} needs at least 3 axes, and the image has shape {shape}")
    checks.whole_number(name, axis, -count, count - 1)
    axis = int(axis) % count
    others = [index for index in range(count) if index != axis]
    if channel_axis not in ("auto", None):
        checks.whole_number("channel_axis", channel_axis, -count, count - 1)
        if int(channel_axis) % count == axis:
            raise ValueError(f"{name} and channel_axis are both axis {axis}")
        channel_axis = others.index(int(channel_axis) % count)
    one_layer = move_axis(image, axis, 0)[:1]
    one_layer = one_layer[0] if shape[axis] else one_layer.sum(0)
    axes = read_axes(one_layer, channel_axis, color)

    kind: Kind = "video" if z_axis is None else "volume"
    channel = None if axes.channel is None else others[axes.channel]
    batch = [index for index in range(count) if index != channel][:-2]
    if axis in batch:
        return StackAxes(kind, None, axes._replace(channel=channel), batch.index(axis))
    if channel is not None:
        channel += channel < axis
    return StackAxes(kind, axis, axes._replace(channel=channel), 0)
