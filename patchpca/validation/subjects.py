"""What is validated: each backend on each of its devices, or a function of the user's."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from patchpca.models.base import Sigma
from patchpca.ops.backends import native, simd, triton_launch
from patchpca.ops.dispatch import available_backends
from patchpca.ops.self_check import Result
from patchpca.support.precision import working_dtype
from patchpca.validation.cases import OPERATORS, Case, cases
from patchpca.validation.measure import Kernel, backend_kernel, measure
from patchpca.validation.models import Model
from patchpca.validation.steps import StepCase, step_cases

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
ALL_DTYPES = tuple(dict.fromkeys((*DTYPES, *native.PIXEL_TYPES)))


@dataclass
class Subject:
    """A kernel, and where it runs. It can be sent to another process."""

    backend: str  # or MODULE:FUNCTION
    device: str = "cpu"
    instruction_set: str | None = None
    interpreted: bool = False
    tensor_cores: bool = False
    unavailable: str | None = None
    users_kernel: Kernel | None = None

    @property
    def name(self) -> str:
        return f"{self.backend} {self.instruction_set or ''}".strip()

    def cases(self, operator: str, dtype: torch.dtype) -> Sequence[Case | StepCase]:
        """Those behind one row of the table. Beside float32, a dtype only adds a conversion."""
        if operator not in OPERATORS:
            return step_cases(operator, self.backend, dtype)
        return cases(operator)[: None if dtype == torch.float32 else 2 * (dtype in DTYPES)]

    def is_too_slow(self, case: Case | StepCase, dtype: torch.dtype) -> bool:
        return self.interpreted and (case.slow or not (dtype == torch.float32 or case.is_first))

    def measure(self, case: Case | StepCase, dtype: torch.dtype, repeat: bool) -> list[Result]:
        device, kernel = torch.device(self.device), self.users_kernel
        simd.instruction_set = self.instruction_set
        try:
            if isinstance(case, StepCase):
                return case.measure(self.backend, dtype, device)
            kernel = kernel or backend_kernel(self.backend)
            return measure(kernel, case, dtype, device, self.tensor_cores, repeat)
        finally:
            simd.instruction_set = None


def backend_subjects() -> list[Subject]:
    reasons, has_gpu = available_backends(), torch.cuda.is_available()
    others = [Subject("torch"), *[Subject("torch", "cuda")] * has_gpu]
    if reasons["simd"]:
        others.append(Subject("simd", unavailable=reasons["simd"]))
    else:
        others += [Subject("simd", instruction_set=name) for name in simd.instruction_sets()]
    on_gpu = []
    for name in ("cuda", "triton"):
        interpreted = name == "triton" and triton_launch.interpreted()
        device = "cpu" if interpreted else "cuda"
        on_gpu.append(Subject(name, device, None, interpreted, True, reasons[name]))
    # The GPU's own kernels come first, so that a run that is cut short has checked them.
    return on_gpu + others if has_gpu else others + on_gpu


def _run_by_name(name: str, x: Tensor, sigma: Sigma, model: Model) -> Tensor:
    # What a kernel asks of the model, such as its taps, must be as precise as x.
    return pkgutil.resolve_name(name)(x, sigma, model.to(working_dtype(x.dtype)))


def users_function(name: str) -> Callable[..., Tensor]:
    """The function that `--kernel MODULE:NAME` names."""
    try:
        if not callable(function := pkgutil.resolve_name(name)):
            raise TypeError("it is not a function")
    except Exception as error:  # importing runs the user's code
        raise ValueError(f"--kernel {name}: {error}") from None
    return function


def users_subject(name: str, device: str) -> Subject:
    users_function(name)  # a bad name is refused before any row
    kernel = partial(_run_by_name, name)
    return Subject(name, device, tensor_cores=device == "cuda", users_kernel=kernel)
