"""Times every entry of the grid: the whole public call, and on a GPU until it has finished."""

import time
from typing import Any

import pytest
import torch

from benchmarks import machine
from benchmarks.workloads import Entry


@torch.no_grad()
def test_speed(
    entry: Entry, benchmark: Any, rows: list[dict[str, Any]], pytestconfig: pytest.Config
) -> None:
    device, seconds = pytestconfig.option.device, pytestconfig.option.seconds
    torch.backends.cudnn.benchmark = True  # with its default tf32, which is faster and less exact
    call = entry.prepare()

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    run(1)  # compiles, plans and loads
    start = time.perf_counter()
    result, memory = machine.with_peak_memory(call, device)
    once = time.perf_counter() - start
    once = min(run(1), run(1)) if once < seconds / 4 else once
    assert torch.as_tensor(result.copy() if hasattr(result, "copy") else result).isfinite().all()
    psnr = entry.score(result) if entry.score else None
    del result

    calls = max(round(0.004 / once), 1)
    rounds = max(round(seconds / (calls * once)), 3 if once < 3 * seconds else 1)
    benchmark.pedantic(run, (calls,), rounds=rounds)
    stats = benchmark.stats.stats
    rows.append(
        {
            "case": entry.case,
            "name": entry.name,
            "peer": entry.peer,
            "pixels": entry.shape[0] * entry.shape[1] * entry.shape[2],
            "seconds": [float(f"{t / calls:.4g}") for t in (stats.q1, stats.median, stats.q3)],
            "memory": memory,
            "multiply_adds": entry.multiply_adds,
            "tensor_cores": entry.tensor_cores,
            "psnr": psnr and round(psnr, 2),
        }
    )
