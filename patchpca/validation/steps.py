"""The kernels around the two operators, against their definitions in plain torch."""

import math
from typing import NamedTuple

import torch

import patchpca.stacks.blending  # noqa: F401  (the steps of `denoise` register themselves)
from patchpca.ops.dispatch import BACKENDS, STEPS, BackendError, Step
from patchpca.ops.self_check import Result
from patchpca.ops.steps import Example

STEP_ROWS = tuple(dict.fromkeys(step.check.row for step in STEPS.values() if step.check.row))


class StepCase(NamedTuple):
    step: Step
    example: Example

    @property
    def slow(self) -> bool:
        """Whether it is too large for an interpreter or an emulator."""
        return math.prod(self.example[:4]) > 10_000

    @property
    def is_first(self) -> bool:
        return self.example == self.step.check.examples[0]

    def __str__(self) -> str:
        return f"{self.step.name}, {self.example}"

    def measure(self, backend: str, dtype: torch.dtype, device: torch.device) -> list[Result]:
        if reason := BACKENDS[backend].refuses_pixels(torch.empty(0, dtype=dtype, device=device)):
            raise BackendError(reason)
        return [self.step.compared(backend, self.example, dtype, device, device.type != "cpu")]


def step_cases(row: str, backend: str, dtype: torch.dtype) -> list[StepCase]:
    """Those for which `backend` has a kernel."""
    steps = [it for it in STEPS.values() if it.check.row == row and backend in it.kernels]
    steps = [it for it in steps if dtype in it.kernels[backend].dtypes]
    return [StepCase(step, example) for step in steps for example in step.check.examples]
