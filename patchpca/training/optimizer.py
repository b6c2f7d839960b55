"""Adam in the principal axes of each matrix's gradients (SOAP: Vyas et al., 2024).

The rule's features are strongly correlated, which slows plain Adam down by more than half.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.98


class _Moments:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.mean, self.power = torch.zeros_like(parameter), torch.zeros_like(parameter)
        sides = parameter.shape if parameter.ndim == 2 else ()
        self.scatters = [parameter.new_zeros(side, side) for side in sides]
        self.axes = [torch.eye(side, device=parameter.device) for side in sides]

    def direction(self, grad: Tensor, new_axes: bool) -> Tensor:
        mean = self.mean.lerp_(grad, 1 - _MOMENTUM)
        if self.axes:
            for scatter, side in zip(self.scatters, (grad, grad.T), strict=True):
                scatter.addmm_(side, side.T, beta=_MEMORY)
            left, right = self.axes
            grad, mean = left.T @ grad @ right, left.T @ mean @ right
        direction = mean / (self.power.lerp_(grad.square(), 1 - _MEMORY).sqrt() + 1e-10)
        if self.axes:
            direction = left @ direction @ right.T
        if new_axes:
            self.axes = [torch.linalg.eigh(s.cpu().double())[1].to(s) for s in self.scatters]
        return direction


class RotatedAdam:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.moments = [_Moments(parameter) for parameter in parameters]
        self.steps = 0

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move the parameters, and clear their gradients."""
        self.steps += 1
        rate *= (1 - _MEMORY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        new_axes = self.steps in (1, 10, 25) or self.steps % 40 == 0
        for moments in self.moments:
            parameter = moments.parameter
            assert parameter.grad is not None
            parameter.sub_(moments.direction(parameter.grad, new_axes), alpha=rate)
            parameter.grad = None
