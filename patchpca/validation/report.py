"""The table that `patchpca validate` prints: one row per backend, operator and dtype."""

import math
import platform
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

from patchpca.models.base import Sigma
from patchpca.ops.backends import native, simd, triton_launch
from patchpca.ops.dispatch import BackendError, available_backends
from patchpca.ops.self_check import Result
from patchpca.validation.cases import OPERATORS, Case, cases
from patchpca.validation.measure import Kernel, backend_kernel, measure
from patchpca.validation.models import Model
from patchpca.validation.steps import STEP_ROWS, StepCase, step_cases

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
ALL_DTYPES = tuple(dict.fromkeys((*DTYPES, *native.PIXEL_TYPES)))
ALL_OPERATORS = (*OPERATORS, *STEP_ROWS)


@dataclass
class Subject:
    """A kernel, and where it runs."""

    name: str
    kernel: Kernel
    device: str = "cpu"
    interpreted: bool = False
    tensor_cores: bool = False
    unavailable: str | None = None

    def cases(self, operator: str, dtype: torch.dtype) -> list[Case | StepCase]:
        """Those behind one row of the table. Beside float32, a dtype only adds a conversion."""
        found: Sequence[Case | StepCase]
        if operator in OPERATORS:
            few = None if dtype == torch.float32 else 1 if self.interpreted else 2
            found = cases(operator)[:few] if dtype in DTYPES else []
        else:
            found = step_cases(operator, self.name.partition(" ")[0], dtype)
            if self.interpreted and dtype != torch.float32:
                found = [case for case in found if case.example is case.step.check.examples[0]]
        return [case for case in found if not (case.slow and self.interpreted)]

    def measure(self, case: Case | StepCase, dtype: torch.dtype, repeat: bool) -> list[Result]:
        device = torch.device(self.device)
        if isinstance(case, Case):
            return measure(self.kernel, case, dtype, device, self.tensor_cores, repeat)
        backend, _, instruction_set = self.name.partition(" ")
        with _using(instruction_set or None):
            return case.measure(backend, dtype, device)


@dataclass
class Row:
    backend: str
    ran_on: str
    operator: str
    dtype: str
    status: str = "not run"  # or "pass" or "FAIL"
    cases: int = 0
    error: float | None = None  # of the check that came closest to its bound
    bound: float | None = None
    detail: str = ""


def environment() -> dict[str, str]:
    versions = {
        name: next((found.version for found in metadata.distributions(name=name)), "not installed")
        for name in ("patchpca", "triton", "numpy")
    }
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = named[1] if named else platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    return versions | {
        "torch": str(torch.__version__),  # unlike the metadata, it names the CUDA build
        "python": platform.python_version(),
        "cpu": f"{cpu} ({vectors}, {torch.get_num_threads()} threads)",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }


@contextmanager
def _using(instruction_set: str | None) -> Iterator[None]:
    simd.instruction_set = instruction_set
    try:
        yield
    finally:
        simd.instruction_set = None


def simd_kernel(instruction_set: str) -> Kernel:
    def run(x: Tensor, sigma: Sigma, model: Model) -> Tensor:
        with _using(instruction_set):
            return backend_kernel("simd")(x, sigma, model)

    return run


def backend_subjects() -> list[Subject]:
    reasons = available_backends()
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    subjects = [Subject("torch", backend_kernel("torch"), device) for device in devices]
    if reasons["simd"]:
        subjects.append(Subject("simd", backend_kernel("simd"), unavailable=reasons["simd"]))
    else:
        subjects += [Subject(f"simd {name}", simd_kernel(name)) for name in simd.instruction_sets()]
    for name in ("cuda", "triton"):
        interpreted = name == "triton" and triton_launch.interpreted()
        device = "cpu" if interpreted else "cuda"
        subjects.append(
            Subject(name, backend_kernel(name), device, interpreted, True, reasons[name])
        )
    # The GPU's own kernels come first, so that a run that is cut short has checked them.
    if torch.cuda.is_available():
        subjects.sort(key=lambda subject: not subject.tensor_cores)
    return subjects


def _row(subject: Subject, operator: str, dtype: torch.dtype, deadline: float) -> Row:
    ran_on = "interpreter" if subject.interpreted else {"cpu": "CPU", "cuda": "GPU"}[subject.device]
    row = Row(subject.name, ran_on, operator, str(dtype).removeprefix("torch."))
    chosen = subject.cases(operator, dtype)
    worst: Result | None = None
    for index, case in enumerate(chosen):
        if time.monotonic() > deadline:
            if row.status != "FAIL":
                row.status = "not run"
                row.detail = f"out of time, with {len(chosen) - index} cases left"
            break
        repeat = not subject.interpreted or (index == 0 and dtype == torch.float32)
        try:
            results = subject.measure(case, dtype, repeat)
        except (BackendError, NotImplementedError) as refusal:
            row.detail = (
                row.detail or str(refusal).rpartition("this call: ")[2] or "not implemented"
            )
            continue
        except Exception as error:  # a kernel that crashes has failed; the others still get a turn
            row.status, row.detail = "FAIL", f"{type(error).__name__}: {error} [{case}]"
            return row
        row.cases += 1
        result = max(results, key=lambda one: (one.share, one.bound))
        if worst is None or result.share > worst.share:
            worst, row.error, row.bound = result, result.error, result.bound
            row.status = "pass" if result.share <= 1 else "FAIL"
            if row.status == "FAIL":
                row.detail = f"{result.what} [{case}]"
    return row


def rows(
    subjects: list[Subject], operators: Sequence[str] = ALL_OPERATORS, seconds: float = math.inf
) -> Iterator[Row]:
    """Each row as it is finished. No case starts after `seconds`."""
    deadline = time.monotonic() + seconds
    for subject in subjects:
        if subject.unavailable:
            yield Row(subject.name, "", "all", "all", detail=subject.unavailable)
            continue
        for operator in operators:
            for dtype in ALL_DTYPES:
                if subject.cases(operator, dtype):
                    yield _row(subject, operator, dtype, deadline)
