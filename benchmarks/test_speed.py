"""Times each case of the grid: the whole public call, and on a GPU until it has finished."""

import time
from typing import Any

import numpy as np
import pytest
import torch

from benchmarks import machine
from benchmarks.workloads import Entry

# Contenders take turns, so that a machine whose speed drifts treats them all alike.
TURNS = 6


class Contender:
    def __init__(self, entry: Entry, device: str) -> None:
        self.entry, self.device, self.call = entry, device, entry.prepare()
        self.times: list[float] = []
        self._run(1)  # compiles, plans and loads
        start = time.perf_counter()
        result, self.memory = machine.with_peak_memory(self.call, device)
        self.calls = max(round(0.002 / self._finish(start)), 1)
        assert (
            np.isfinite(result).all() if isinstance(result, np.ndarray) else result.isfinite().all()
        )
        self.psnr = round(entry.score(result), 2) if entry.score else None

    def _finish(self, start: float) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _run(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
        return self._finish(start)

    def take_turn(self, seconds: float) -> None:
        if sum(self.times) * self.calls > 4 * seconds:  # a very slow one sits the rest out
            return
        end = time.perf_counter() + seconds / TURNS
        self.times.append(self._run(self.calls) / self.calls)
        while time.perf_counter() < end:
            self.times.append(self._run(self.calls) / self.calls)

    def row(self) -> dict[str, Any]:
        entry = self.entry
        return {
            "case": entry.case,
            "name": entry.name,
            "peer": entry.peer,
            "pixels": entry.shape[0] * entry.shape[1] * entry.shape[2],
            "seconds": [float(f"{t:.4g}") for t in np.quantile(self.times, (0.25, 0.5, 0.75))],
            "memory": self.memory,
            "multiply_adds": entry.multiply_adds,
            "tensor_cores": entry.tensor_cores,
            "psnr": self.psnr,
        }


@torch.no_grad()
def test_speed(
    entries: list[Entry], benchmark: Any, rows: list[dict[str, Any]], pytestconfig: pytest.Config
) -> None:
    option = pytestconfig.option
    torch.backends.cudnn.benchmark = True  # with its default tf32, which is faster and less exact
    contenders = [Contender(entry, option.device) for entry in entries]

    def everyone() -> None:
        for contender in contenders:
            contender.take_turn(option.seconds)

    benchmark.pedantic(everyone, rounds=TURNS)
    benchmark.extra_info["contenders"] = [contender.row() for contender in contenders]
    rows += benchmark.extra_info["contenders"]
