"""Measuring the machine: its arithmetic peak, and the memory that a call needs."""

import ctypes
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from patchpca.ops.backends import simd


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(15):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


def peak_multiply_adds(device: str, tensor_cores: bool = False) -> float:
    """A second: from a loop in registers on the CPU, and from a large product on a GPU."""
    if device == "cpu" and not simd.unavailable():
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            return _best_rate(
                lambda: sum(pool.map(simd.module().multiply_add_loop, [10**8 // 2] * threads))
            )
    n = 1024 if device == "cpu" else 8192
    matrix = torch.randn(
        n, n, device=device, dtype=torch.float16 if tensor_cores else torch.float32
    )

    def product() -> float:
        (matrix @ matrix)[0, 0].item()
        return n**3

    return _best_rate(product)


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def with_peak_memory(call: Callable[[], Any], device: str) -> tuple[Any, int | None]:
    """The call's result, and the most memory that it held above what was held before."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(), torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return call(), None
    ctypes.CDLL(None).malloc_trim(0)  # memory that the allocator kept would not count
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    return call(), _status("VmHWM") - before
