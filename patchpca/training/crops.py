"""Random clean crops for fitting the adaptive model."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.models.moments import each_image
from patchpca.training import SMALLEST_SIDE

# Crops are scaled to about the contrast of photos in [0, 1], which the noise levels assume.
_DEVIATION = 0.25
_STRIPED_SHARE = 1 / 8
_SIDE = 64


class Crops:
    """Draws flipped and turned crops from images that it holds in memory."""

    def __init__(self, images: Tensor | Iterable[Tensor], generator: torch.Generator) -> None:
        self.generator = generator
        held = [image.cpu() for image in each_image(images)]
        self.side = min(_SIDE, *(min(image.shape[1:]) // 4 * 4 for image in held))
        if self.side < SMALLEST_SIDE:
            raise ValueError(f"images to fit must be at least {SMALLEST_SIDE} pixels on each side")
        variances, means = zip(*(torch.var_mean(image.double()) for image in held), strict=True)
        deviation = (torch.stack(variances).mean() + torch.stack(means).var(correction=0)).sqrt()
        if not any(variances):
            raise ValueError("the images to fit are all flat")
        self.images = [
            ((image.double() - mean) * (_DEVIATION / deviation)).float()
            for image, mean in zip(held, means, strict=True)
        ]
        self.channels = len(held[0])

    def colour_axes(self) -> Tensor:
        """The principal axes of the colour differences between neighbours, one to a row."""
        steps = (image.diff().flatten(1).double() for image in self.images)
        scatter = torch.stack([step @ step.T for step in steps]).sum(0)
        return torch.linalg.eigh(scatter)[1].T.flip(0).float()

    def draw(self, count: int) -> Tensor:
        """(C, side, side, count)"""
        crops, side = [], self.side
        for which, down, across, pose in torch.rand(count, 4, generator=self.generator).tolist():
            image = self.images[int(which * len(self.images))]
            top, left = (
                int(down * (image.shape[1] - side + 1)),
                int(across * (image.shape[2] - side + 1)),
            )
            crop = image[:, top : top + side, left : left + side].rot90(int(pose * 8), (1, 2))
            crops.append(crop.mT if pose < 0.5 else crop)
        striped = (torch.rand(count, generator=self.generator) < _STRIPED_SHARE).tolist()
        crops = [self._with_stripes(c) if s else c for c, s in zip(crops, striped, strict=True)]
        return torch.stack(crops).permute(1, 2, 3, 0)

    def _with_stripes(self, crop: Tensor) -> Tensor:
        """Lay a bent grating over a crop. A small set of images holds too few periodic textures
        for the rule to learn that one strong frequency is signal."""
        angle, bend, frequency, phase, contrast = torch.rand(5, generator=self.generator).tolist()
        fields = torch.randn(1, 2, 3, 3, generator=self.generator)
        warp, region = F.interpolate(fields, self.side, mode="bicubic", align_corners=True)[0]
        position, angle = torch.arange(self.side), math.pi * angle
        along = position * math.cos(angle) + position[:, None] * math.sin(angle)
        stripes = ((along + 3 * bend * warp) * (0.4 + 2.2 * frequency) + math.tau * phase).sin()
        return crop + (0.04 + 0.2 * contrast) * (20 * region + 6).sigmoid() * stripes * (crop + 0.8)
