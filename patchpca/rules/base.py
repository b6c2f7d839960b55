"""What the operators, the backends and the model files need to know of any rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from patchpca.geometry import PatchGrid


@dataclass(frozen=True, eq=False)
class Rule(ABC):
    """A frozen dataclass whose fields are tensors, in the order that its kernels take them."""

    # Model files record the name and the constants, so other arithmetic needs another name.
    name: ClassVar[str]
    constants: ClassVar[dict[str, float]] = {}
    borders: ClassVar[tuple[str, ...]] = ("reflect", "circular")
    only_stride: ClassVar[int | None] = None  # None if any stride up to the patch size will do
    # The fields that have a first axis of N or 1, before the shape that `shapes` gives.
    per_image: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def fields(cls) -> tuple[str, ...]:
        return cls.__match_args__

    def __iter__(self) -> Iterator[Tensor]:
        return iter([getattr(self, name) for name in self.fields()])

    def __len__(self) -> int:  # torch.compile needs it to unpack a rule
        return len(self.fields())

    @abstractmethod
    def patch_size(self, channels: int) -> int: ...

    @abstractmethod
    def shapes(self, channels: int) -> list[tuple[int, ...]]:
        """The shape that each field must have. The kernels trust these."""

    def kernel_sizes(self) -> list[int]:
        """The whole numbers that the kernels take after the tensors: each batch stride."""
        own = vars(self)
        return [own[name].stride(0) if own[name].shape[0] > 1 else 0 for name in self.per_image]

    @abstractmethod
    def denoise(self, extended: Tensor, sigma: Tensor, grid: PatchGrid) -> Tensor:
        """The rule in plain, differentiable torch. `sigma` is (N or 1, patches or 1, 1)."""

    @classmethod
    @abstractmethod
    def random(cls, channels: int, patch_size: int, generator: torch.Generator) -> Self:
        """Valid weights for pixels of about 0 to 1, with no symmetry to hide a kernel's fault."""
