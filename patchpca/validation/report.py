"""The table that `patchpca validate` prints: one row per backend, operator and dtype."""

import math
import platform
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from itertools import product
from pathlib import Path

import torch

from patchpca.ops.dispatch import BackendError
from patchpca.ops.self_check import Result
from patchpca.validation.cases import OPERATORS
from patchpca.validation.steps import STEP_ROWS
from patchpca.validation.subjects import ALL_DTYPES, Subject
from patchpca.validation.worker import Worker

ALL_OPERATORS = (*OPERATORS, *STEP_ROWS)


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
    detail: str = ""  # why it failed, or why it could not run or finish
    skipped: dict[str, int] = field(default_factory=dict)  # how many cases, for each reason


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


def _attempt(subject: Subject, operator: str, dtype: torch.dtype, index: int) -> Result | str:
    """The result of one case that came closest to its bound, or the reason to skip the case."""
    case = subject.cases(operator, dtype)[index]
    if subject.is_too_slow(case, dtype):
        return "it would take too long in the interpreter"
    repeat = not subject.interpreted or (index == 0 and dtype == torch.float32)
    try:
        return max(subject.measure(case, dtype, repeat), key=lambda one: (one.share, one.bound))
    except (BackendError, NotImplementedError) as refusal:
        return str(refusal).rpartition("this call: ")[2] or "not implemented"
    except Exception as error:  # only its text is sure to reach the other process
        raise ChildProcessError(f"{type(error).__name__}: {error}") from None


def _row(
    worker: Worker, subject: Subject, operator: str, dtype: torch.dtype, deadline: float
) -> Row:
    ran_on = "interpreter" if subject.interpreted else {"cpu": "CPU", "cuda": "GPU"}[subject.device]
    row = Row(subject.name, ran_on, operator, str(dtype).removeprefix("torch."))
    chosen, worst = subject.cases(operator, dtype), -1.0
    for index, case in enumerate(chosen):
        try:
            left = deadline - time.monotonic()
            result = worker.call(_attempt, subject, operator, dtype, index, seconds=left)
        except TimeoutError:
            if row.status != "FAIL":
                row.status, row.detail = "not run", f"out of time, {len(chosen) - index} cases left"
            break
        except ChildProcessError as error:
            row.status, row.detail = "FAIL", f"{error} [{case}]"
            break
        if isinstance(result, str):
            row.skipped[result] = row.skipped.get(result, 0) + 1
            continue
        row.cases += 1
        if result.share > worst:
            worst, row.error, row.bound = result.share, result.error, result.bound
            row.status = "pass" if worst <= 1 else "FAIL"
            row.detail = "" if worst <= 1 else f"{result.what} [{case}]"
    return row


def rows(
    worker: Worker, subjects: list[Subject], operators: Sequence[str], seconds: float = math.inf
) -> Iterator[Row]:
    """Each row as it is finished. Those that are left after `seconds` count as not run."""
    deadline = time.monotonic() + seconds
    for subject in subjects:
        if subject.unavailable:
            yield Row(subject.name, "", "all", "all", detail=subject.unavailable)
            continue
        for operator, dtype in product(operators, ALL_DTYPES):
            if subject.cases(operator, dtype):
                row = _row(worker, subject, operator, dtype, deadline)
                # A stray write may have spoilt memory, and an illegal one ends CUDA in a process.
                if row.status == "FAIL":
                    worker.close()
                yield row
