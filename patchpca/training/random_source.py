"""Seeded random choices, in the forms that the simulator needs."""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Option = TypeVar("Option")


class RandomSource:
    def __init__(self, *seed: int) -> None:
        self.numpy = np.random.default_rng(seed)
        self.torch = torch.Generator().manual_seed(int(self.numpy.integers(2**62)))

    def happens(self, probability: float) -> bool:
        return self.numpy.random() < probability

    def uniform(self, low: float, high: float) -> float:
        return self.numpy.uniform(low, high)

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def below(self, limit: int) -> int:
        return int(self.numpy.integers(limit))

    def pick(self, weights: Mapping[Option, float]) -> Option:
        totals = np.cumsum(list(weights.values()))
        return list(weights)[np.searchsorted(totals, self.uniform(0, totals[-1]))]

    def rand(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.torch)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.torch)
