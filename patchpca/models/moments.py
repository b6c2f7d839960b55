"""The mean and covariance of patches, gathered in a stream."""

from collections.abc import Iterable, Iterator
from functools import partial
from math import prod

import torch
from torch import Tensor

from patchpca.support.precision import float64_device

_BLOCK_NUMBERS = 1 << 21
# In the multiply-adds of a matrix product, about what it costs to copy a number, to start a sum by
# lags, and to find one lag of it even if the length is a prime.
_COPY_COST, _START_COST, _LAG_COST = 100, 1 << 24, 500

Axes = tuple[int, ...]


def each_batch(images: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
    """The images in a tensor, or in an iterable of images or batches, as small (N, C, H, W)."""
    channels = None
    for item in [images] if isinstance(images, Tensor) else images:
        if not isinstance(item, Tensor) or not item.is_floating_point():
            found = item.dtype if isinstance(item, Tensor) else type(item).__name__
            raise TypeError(f"images to fit must be floating-point tensors, not {found}")
        if item.ndim not in (3, 4):
            raise ValueError(
                f"images to fit must be (C, H, W) or (N, C, H, W), not {tuple(item.shape)}"
            )
        channels = channels or item.shape[-3]
        if item.shape[-3] != channels:
            raise ValueError(f"images to fit have both {channels} and {item.shape[-3]} channels")
        whole = item.detach().reshape(-1, *item.shape[-3:])
        step = max(_BLOCK_NUMBERS // prod(item.shape[-3:]), 1)
        for start in range(0, len(whole), step):
            batch = whole[start : start + step]
            if not batch.isfinite().all():
                raise ValueError("an image to fit holds NaN or infinite values")
            yield batch
    if channels is None:
        raise ValueError("there are no images to fit")


def each_image(images: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
    """The same images one at a time, as (C, H, W)."""
    return (image for batch in each_batch(images) for image in batch)


class PatchMoments:
    """Running float64 moments of every p×p patch inside the images seen so far.

    Sums are kept about the running mean, so data far from zero loses nothing. Moments gathered
    apart, on other processes or machines, combine with `merge`.
    """

    def __init__(self, patch_size: int) -> None:
        self.patch_size = patch_size
        self.count = 0
        self.mean = torch.zeros((), dtype=torch.float64)
        self.scatter = torch.zeros((), dtype=torch.float64)
        self.dtype = torch.float32  # of the prior that these moments give

    def update(self, images: Tensor | Iterable[Tensor]) -> "PatchMoments":
        p = self.patch_size
        for batch in each_batch(images):
            if min(batch.shape[2:]) < p:
                raise ValueError(
                    f"a {batch.shape[2]}×{batch.shape[3]} image holds no {p}×{p} patch"
                )
            self.dtype = torch.promote_types(self.dtype, batch.dtype)
            for block, axes in _blocks(batch, p):
                block = block.to(float64_device(block.device)).double()
                count, mean, scatter = _by_lags(block, p, axes) if axes else _directly(block, p)
                self._add(count, mean.cpu(), scatter.cpu())
        return self

    def merge(self, other: "PatchMoments") -> "PatchMoments":
        if other.patch_size != self.patch_size:
            raise ValueError(f"cannot merge patch sizes {self.patch_size} and {other.patch_size}")
        if other.count:
            self.dtype = torch.promote_types(self.dtype, other.dtype)
            self._add(other.count, other.mean, other.scatter)
        return self

    def _add(self, count: int, mean: Tensor, scatter: Tensor) -> None:
        if self.count and len(mean) != len(self.mean):
            old, new = (len(m) // self.patch_size**2 for m in (self.mean, mean))
            raise ValueError(f"images to fit have both {old} and {new} channels")
        total = self.count + count
        shift = mean - self.mean
        self.scatter = (self.scatter + scatter).addr_(shift, shift * (self.count * count / total))
        self.mean = self.mean + shift * (count / total)
        self.count = total

    @property
    def covariance(self) -> Tensor:
        if not self.count:
            raise ValueError("there are no images to fit")
        return self.scatter / self.count


def _blocks(batch: Tensor, p: int) -> Iterator[tuple[Tensor, Axes]]:
    """Parts of bounded size that hold each patch once, with the axes along which to go by lags."""
    n, channels = batch.shape[:2]
    starts = {axis: batch.shape[axis] - p + 1 for axis in (2, 3)}
    axes = _cheapest_axes(batch.shape, p)
    unfolded = (max(size + p, p * p) if a in axes else size * p for a, size in starts.items())
    if n * channels * prod(unfolded) <= max(_BLOCK_NUMBERS, (channels * p * p) ** 2):
        yield batch, axes
        return
    axis, size = (0, n) if n > 1 else max(starts.items(), key=lambda pair: pair[1])
    overlap = p - 1 if axis else 0
    yield from _blocks(batch.narrow(axis, 0, size // 2 + overlap), p)
    yield from _blocks(batch.narrow(axis, size // 2, size - size // 2 + overlap), p)


def _cheapest_axes(shape: torch.Size, p: int) -> Axes:
    n, channels = shape[:2]

    def cost(axes: Axes, sizes: dict[int, int], wrapped: Axes = ()) -> int:
        """Of the steps that `_products` would take."""
        if axes:
            seam = sizes | {axes[0]: 2 * p - 2}
            return cost(axes[1:], sizes, (*wrapped, axes[0])) + cost(axes[1:], seam, wrapped)
        d = channels * p ** (2 - len(wrapped))
        rows = n * prod(size if axis in wrapped else size - p + 1 for axis, size in sizes.items())
        product = rows * d * (d + _COPY_COST)
        if not wrapped:
            return product
        lags = d * d * prod(sizes[axis] for axis in wrapped)
        return 3 * product + _START_COST + _LAG_COST * lags

    whole = partial(cost, sizes={2: shape[2], 3: shape[3]})
    return () if whole(()) < _START_COST else min([(), (2,), (3,), (2, 3)], key=whole)


def _directly(block: Tensor, p: int) -> tuple[int, Tensor, Tensor]:
    """The count, mean and scatter of the patches in (N, C, H, W)."""
    patches = _patches(block, p)
    mean = patches.mean(0)
    centred = patches - mean
    return len(patches), mean, centred.T @ centred


def _by_lags(block: Tensor, p: int, axes: Axes) -> tuple[int, Tensor, Tensor]:
    """The same, with a cost that hardly grows with the length of `axes`."""
    level = block.mean((0, 2, 3), keepdim=True)
    block = block - level
    height, width = (size - p + 1 for size in block.shape[2:])
    count = len(block) * height * width
    mean = block.unfold(3, width, 1).sum((0, 4)).unfold(1, height, 1).sum(3) / count
    scatter = _products(block, p, axes).addr_(mean.flatten(), mean.flatten(), alpha=-count)
    return count, (mean + level[0]).flatten(), (scatter + scatter.T) / 2


def _products(block: Tensor, p: int, axes: Axes, wrapped: Axes = ()) -> Tensor:
    """Σ q qᵀ over the patches q, including those that wrap around along the axes in `wrapped`.

    Along an axis that wraps, the sum for two places in a patch depends only on their lag, and an
    FFT gives every lag at once. So each of `axes` is wrapped too, and the patches that this adds
    are taken away again. They are those of a narrow strip, where the two ends meet.
    """
    if axes:
        axis, rest = axes[0], axes[1:]
        seam = torch.cat([block.narrow(axis, 1 - p, p - 1), block.narrow(axis, 0, p - 1)], axis)
        return _products(block, p, rest, (*wrapped, axis)).sub_(_products(seam, p, rest, wrapped))
    if not wrapped:
        patches = _patches(block, p)
        return patches.T @ patches

    channels, sizes = block.shape[1], [block.shape[axis] for axis in wrapped]
    spectra = _patches(torch.fft.rfftn(block, dim=wrapped), p, wrapped)
    place = torch.arange(p, device=block.device)
    lag = place - place[:, None]
    down, across = (lag if axis in wrapped else lag[:1, :1] for axis in (2, 3))
    periods = [block.shape[axis] if axis in wrapped else 1 for axis in (2, 3)]
    window = [1 if axis in wrapped else p for axis in (2, 3)]
    rows = []
    for own in spectra.chunk(channels, -1):  # a channel at a time, to bound the memory
        sums = torch.fft.irfftn(own.mH @ spectra, sizes, list(range(len(wrapped))))
        pairs = sums.reshape(*periods, *window, channels, *window)[down[..., None, None], across]
        # Each place in a patch now has two indices, of which one has a size of 1.
        rows.append(pairs.permute(0, 4, 2, 5, 6, 1, 7, 3, 8).reshape(p * p, -1))
    return torch.cat(rows)


def _patches(block: Tensor, p: int, apart: Axes = ()) -> Tensor:
    """A patch to a row. The axes in `apart` are not unfolded, and come first."""
    for axis in 2, 3:
        block = block.unfold(axis, 1 if axis in apart else p, 1)
    others = (axis for axis in (0, 2, 3) if axis not in apart)
    return block.permute(*apart, *others, 1, 4, 5).flatten(3).flatten(len(apart), 2)
