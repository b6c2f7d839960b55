"""The seeded inputs that every backend is put through."""

import math
import random
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch
from torch import Tensor

from patchpca.geometry import BORDERS
from patchpca.models.base import Sigma
from patchpca.validation.models import Model, random_prior, separable_model

OPERATORS = ("stencil", "shrink", "shrink separable")


@dataclass(frozen=True)
class Case:
    operator: str
    shape: tuple[int, int, int, int]
    patch_size: int = 8
    stride: int = 1  # 0 for an adaptive model's whole run of passes
    border: str = "reflect"
    sigma: float | str = 0.1  # or "per sample" or "map"
    layout: str = "contiguous"  # or "channels last" or "sliced"
    scale: float = 1  # of the pixels and of σ
    offset: float = 0
    noise: float = 0.1  # what the image really has, before scaling
    weights: str = "shipped"  # or "random", for the separable rule
    gradients: bool = False
    slow: bool = False  # too large for an interpreter or an emulator

    @property
    def is_adaptive(self) -> bool:
        return self.operator in ("shrink separable")

    @property
    def is_first(self) -> bool:
        return self == _chosen(self.operator)[0]

    def __str__(self) -> str:
        parts = [self.operator, "x".join(map(str, self.shape)), f"p={self.patch_size}"]
        parts += [f"stride={self.stride}", self.border, f"sigma={self.sigma}", self.layout]
        if self.scale != 1 or self.offset:
            parts.append(f"scale={self.scale}, offset={self.offset}")
        if self.operator == "shrink separable":
            parts.append(f"{self.weights} weights")
        return ", ".join(parts)

    def model(self) -> Model:
        channels = self.shape[1]
        if self.operator == "shrink separable":
            return separable_model(channels, self.stride, self.weights)
        prior = random_prior(channels, self.patch_size, offset=self.offset)
        prior.stride, prior.border = self.stride, self.border
        return prior

    def inputs(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Sigma]:
        """An image with edges, flat parts and noise, and its σ."""
        generator = torch.Generator().manual_seed(math.prod(self.shape))
        n, _, height, width = self.shape
        levels = torch.rand(*self.shape[:2], height // 11 + 1, width // 7 + 1, generator=generator)
        x = levels.repeat_interleave(11, 2).repeat_interleave(7, 3)[..., :height, :width]
        x = x + self.noise * torch.randn(self.shape, generator=generator)
        x = (x * self.scale + self.offset).to(device, dtype)
        if self.layout == "channels last":
            x = x.contiguous(memory_format=torch.channels_last)
        elif self.layout == "sliced":
            x = x.mT.repeat_interleave(2, 3)[..., 1::2].mT
        if not isinstance(self.sigma, str):
            return x, self.sigma * self.scale
        shape = (n, 1, height, width) if self.sigma == "map" else (n,)
        return x, ((0.02 + 0.3 * torch.rand(shape, generator=generator)) * self.scale).to(device)


def _chosen(operator: str) -> list[Case]:
    if operator == "stencil":
        return [
            Case(operator, (2, 3, 13, 17), 3, sigma="per sample", gradients=True),
            Case(operator, (1, 3, 37, 71), 7, layout="channels last"),
            Case(operator, (1, 1, 1, 1), 5),
            Case(operator, (1, 2, 2, 3), 4, border="circular"),
            Case(operator, (2, 1, 19, 23), 3, border="valid", sigma="per sample", gradients=True),
            Case(operator, (1, 1, 5, 67), 9, sigma=0),
            Case(operator, (1, 4, 3, 5), 1, sigma=math.inf),
            Case(operator, (1, 1, 11, 7), 2, offset=1000, layout="sliced"),
            Case(operator, (3, 3, 64, 64), 15, border="valid", slow=True),
            Case(operator, (1, 1, 11, 29), 31, slow=True),
            Case(operator, (1, 4, 131, 1031), 3, border="circular", slow=True),
            Case(operator, (3, 3, 67, 257), 7, sigma="per sample", slow=True),
        ]
    if operator == "shrink":
        return [
            Case(operator, (2, 2, 11, 13), 3, 2, sigma="map", gradients=True),
            Case(operator, (1, 3, 2, 19), 8, 8, layout="channels last"),
            Case(operator, (1, 1, 1, 1), 3, 2),
            Case(operator, (1, 1, 5, 151), 3, 1, "circular", "map"),
            Case(operator, (2, 1, 12, 17), 5, 3, "valid", "per sample", gradients=True),
            Case(operator, (1, 1, 7, 5), 4, 4, sigma=0),
            Case(operator, (1, 5, 3, 4), 2, 2, sigma=math.inf),
            Case(operator, (1, 1, 7, 9), 2, 2, offset=1000, layout="sliced"),
            Case(operator, (1, 3, 149, 211), 7, 1, sigma="map", slow=True),
            Case(operator, (1, 1, 61, 613), 13, 3, "valid", slow=True),
        ]
    return [
        Case(operator, (2, 3, 11, 13), 8, 4, sigma="per sample", gradients=True),
        Case(operator, (1, 3, 19, 23), 8, 0, layout="channels last"),
        Case(operator, (1, 1, 1, 1), 8, 0),
        Case(operator, (1, 1, 9, 151), 8, 4, sigma="map", gradients=True),
        Case(operator, (1, 1, 3, 5), 8, 4, layout="sliced"),
        Case(operator, (1, 3, 7, 5), 8, 0, sigma=0),
        Case(operator, (1, 1, 7, 9), 8, 4, sigma=math.inf),
        Case(operator, (1, 3, 13, 17), 8, 4, sigma=0.005, noise=0.005, scale=100_000),
        Case(operator, (1, 1, 13, 9), 8, 0, offset=1000),
        Case(operator, (2, 3, 13, 11), 8, 4, sigma="map", weights="random", gradients=True),
        Case(operator, (2, 1, 18, 71), 8, 0, sigma="map", weights="random"),
        Case(operator, (1, 3, 17, 14), 8, 0, weights="random"),
        Case(operator, (1, 5, 6, 7), 8, 4, sigma="map", weights="random"),
        Case(operator, (2, 4, 9, 14), 8, 4, sigma="map"),  # the slabs of a volume
        Case(operator, (3, 4, 75, 139), 8, 0, sigma="map", weights="random", slow=True),
        Case(operator, (2, 16, 41, 263), 8, 0, sigma="map", weights="random", slow=True),
        Case(operator, (2, 3, 251, 423), 8, 0, sigma="map", slow=True),
        Case(operator, (1, 1, 211, 773), 8, 0, weights="random", slow=True),
        Case(operator, (2, 3, 9001, 1), 8, 0, sigma="map", weights="random", slow=True),
        Case(operator, (1, 3, 1, 603), 8, 0, weights="random", slow=True),
        Case(operator, (1, 5, 301, 2), 8, 0, weights="random", slow=True),
    ]


def _random(operator: str, draw: random.Random, weights: str) -> Case:
    adaptive = operator == "shrink separable"
    p = 8 if adaptive else draw.randint(2, 8)
    border = "reflect" if adaptive else draw.choice(BORDERS)
    least = p if border == "valid" else 0
    height, width = (least + draw.choice((1, 2, 3, 7, 16, 31, 53, 97)) for _ in "yx")
    case = Case(
        operator,
        (draw.randint(1, 3), draw.choice((1, 3) if adaptive else (1, 2, 3, 4)), height, width),
        p,
        border=border,
        sigma=draw.choice((0.03, 0.5, "per sample")),
        layout=draw.choice(("contiguous", "channels last", "sliced")),
        weights=weights,
        slow=True,
    )
    if operator == "shrink separable":
        return replace(case, stride=draw.choice((0, 4)))
    return case if operator == "stencil" else replace(case, stride=draw.randint(2, min(p, 4)))


def cases(operator: str, random_count: int = 8) -> list[Case]:
    """Shapes chosen to be awkward, then seeded random ones."""
    draw = random.Random(operator)
    weights = islice(cycle(("random", "shipped")), random_count)
    return _chosen(operator) + [_random(operator, draw, kind) for kind in weights]
