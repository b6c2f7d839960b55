"""Adam in the principal axes of each matrix's gradients (SOAP: Vyas et al., 2024).

The rule's features are strongly correlated, which slows plain Adam down by more than half.
"""

import torch
from torch import Tensor, nn

_MOMENTUM, _MEMORY = 0.9, 0.98
_SAMPLE_EVERY = 3  # steps between the gradients from which the axes are found


class _Moments:
    def __init__(self, parameter: Tensor, matrices: bool) -> None:
        self.parameter, self.steps = parameter, 0
        self.mean, self.power = torch.zeros_like(parameter), torch.zeros_like(parameter)
        sides = parameter.shape[-2:] if matrices else ()
        self.scatters = [parameter.new_zeros(*parameter.shape[:-2], side, side) for side in sides]
        self.axes = [torch.eye(side, device=parameter.device) for side in sides]

    def direction(self, grad: Tensor) -> Tensor:
        self.steps += 1
        mean = self.mean.lerp_(grad, 1 - _MOMENTUM)
        if self.axes:
            if self.steps < 50 or self.steps % _SAMPLE_EVERY == 0:
                for scatter, side in zip(self.scatters, (grad, grad.mT), strict=True):
                    scatter.mul_(_MEMORY**_SAMPLE_EVERY).add_(side @ side.mT)
            left, right = self.axes
            grad, mean = left.mT @ grad @ right, left.mT @ mean @ right
        direction = mean / (self.power.lerp_(grad.square(), 1 - _MEMORY).sqrt() + 1e-10)
        if self.axes:
            direction = left @ direction @ right.mT
        if self.steps in (1, 10, 25, 50) or self.steps % 100 == 0:
            self.axes = [torch.linalg.eigh(s.cpu().double())[1].to(s) for s in self.scatters]
        return direction * ((1 - _MEMORY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps))


class RotatedAdam:
    def __init__(self, module: nn.Module, stacked: int = 0) -> None:
        """`stacked` counts the first axes of each parameter that only list separate ones."""
        self.module = module
        self.moments = [_Moments(one, one.ndim >= stacked + 2) for one in module.parameters()]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move the parameters that have a gradient, and clear it."""
        if not nn.utils.clip_grad_norm_(self.module.parameters(), 1).isfinite():
            self.module.zero_grad()  # one overflow among millions of crops must not end a long fit
        for moments in self.moments:
            parameter = moments.parameter
            if parameter.grad is not None:
                parameter.sub_(moments.direction(parameter.grad), alpha=rate)
                parameter.grad = None
