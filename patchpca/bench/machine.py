"""What the machine is and can do: its arithmetic peak and its memory's bandwidth."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from patchpca.bench.tables import Results
from patchpca.ops.backends import simd
from patchpca.validation.report import environment


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(15):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


def _peak(device: str, dtype: torch.dtype = torch.float32) -> float:
    """Multiply-adds a second, in the SIMD module's loop in registers or else in a large product."""
    if device == "cpu" and not simd.unavailable():
        rounds = [10**7] * torch.get_num_threads()
        with ThreadPoolExecutor(len(rounds)) as pool:
            return _best_rate(lambda: sum(pool.map(simd.module().multiply_add_loop, rounds)))
    n = 1024 if device == "cpu" else 8192
    matrix = torch.ones(n, n, device=device, dtype=dtype)
    # Reading an element waits for the device.
    return _best_rate(lambda: (matrix @ matrix)[0, 0].item() * n**2)


def _bandwidth(device: str) -> float:
    """Bytes read and written a second, in a copy that is larger than the caches."""
    source, target = torch.ones(2, 2**25 if device == "cpu" else 2**27, device=device)
    return _best_rate(lambda: target.copy_(source)[0].item() * 2 * source.nbytes)


def measured(device: str) -> Results:
    """The results of a run that has timed nothing yet."""
    peak = _peak(device)
    return {
        "environment": environment(),
        "device": device,
        "peak": peak,
        "tensor_peak": peak if device == "cpu" else _peak(device, torch.float16),
        "bandwidth": _bandwidth(device),
        "rows": [],
    }
