"""The mean and covariance of patches, gathered in a stream."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from patchpca.geometry import spans
from patchpca.support.precision import float64_device

_BLOCK_NUMBERS = 1 << 21


def each_image(images: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
    """The (C, H, W) images in a tensor, or in an iterable of images or batches."""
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
        for image in item.detach().reshape(-1, *item.shape[-3:]):
            if not image.isfinite().all():
                raise ValueError("an image to fit holds NaN or infinite values")
            yield image
    if channels is None:
        raise ValueError("there are no images to fit")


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
        for image in each_image(images):
            if min(image.shape[1:]) < p:
                raise ValueError(
                    f"a {image.shape[1]}×{image.shape[2]} image holds no {p}×{p} patch"
                )
            self.dtype = torch.promote_types(self.dtype, image.dtype)
            image = image.to(float64_device(image.device))
            windows = image.unfold(1, p, 1).unfold(2, p, 1).permute(1, 2, 0, 3, 4)
            per_block = max(_BLOCK_NUMBERS // windows[0, 0].numel(), 1)
            for rows in spans(windows.shape[0], max(per_block // windows.shape[1], 1)):
                for cols in spans(windows.shape[1], per_block):
                    patches = windows[rows.write, cols.write].flatten(2).flatten(0, 1).double()
                    mean = patches.mean(0)
                    centred = patches - mean
                    self._add(len(patches), mean.cpu(), (centred.T @ centred).cpu())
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
        self.scatter = self.scatter + scatter + shift.outer(shift * (self.count * count / total))
        self.mean = self.mean + shift * (count / total)
        self.count = total

    @property
    def covariance(self) -> Tensor:
        if not self.count:
            raise ValueError("there are no images to fit")
        return self.scatter / self.count
