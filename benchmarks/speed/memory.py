"""The memory that a call needs."""

import ctypes
import re
import sys
from pathlib import Path

import torch

from patchpca.bench.tables import Row
from patchpca.bench.timing import Contender


def _status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@torch.no_grad()
def measured_row(contender: Contender) -> Row:
    """Its row, with the most memory that one more call holds above what was held before."""
    row = contender.row()
    if contender.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        contender.call()
        return row | {"memory": torch.cuda.max_memory_allocated() - before}
    if sys.platform != "linux":
        return row | {"memory": None}
    ctypes.CDLL(None).malloc_trim(0)  # memory that the allocator kept would not count
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    contender.call()
    return row | {"memory": _status("VmHWM") - before}
