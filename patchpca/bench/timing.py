"""Times one entry: the whole public call, and on a GPU until it has finished."""

import time
from typing import Any

import numpy as np
import torch

from patchpca.bench import images, machine
from patchpca.bench.workloads import Entry

# Contenders take turns, so that a machine whose speed drifts treats them all alike.
TURNS = 6
# Quicker calls are timed several in a row.
SHORTEST_SAMPLE = 0.002


class Contender:
    def __init__(self, entry: Entry, device: str, seconds: float) -> None:
        self.entry, self.device, self.seconds = entry, device, seconds
        self.call = entry.prepare()
        self._timed(1)  # compiles, plans and loads
        (once, result), self.memory = machine.with_peak_memory(lambda: self._timed(1), device)
        self.calls = max(round(SHORTEST_SAMPLE / once), 1)
        self.times = [once] if once > seconds else []  # a slow call is too costly to discard
        finite = np.isfinite(result) if isinstance(result, np.ndarray) else result.isfinite()
        if not finite.all():
            raise ValueError("the result is not finite")
        self.psnr = round(images.psnr(entry.shape, result), 2) if entry.scored else None

    @torch.no_grad()
    def _timed(self, calls: int) -> tuple[float, Any]:
        start = time.perf_counter()
        for _ in range(calls - 1):
            self.call()
        result = self.call()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls, result

    def take_turn(self) -> None:
        # A very slow one sits the rest out, though ours need three samples for a median.
        enough = self.entry.peer or len(self.times) >= 3
        if enough and sum(self.times) * self.calls > 4 * self.seconds:
            return
        end = time.perf_counter() + self.seconds / TURNS
        self.times.append(self._timed(self.calls)[0])
        while time.perf_counter() < end:
            self.times.append(self._timed(self.calls)[0])

    def measured(self) -> dict[str, Any]:
        return {
            "seconds": [float(f"{t:.4g}") for t in np.quantile(self.times, (0.25, 0.5, 0.75))],
            "memory": self.memory,
            "psnr": self.psnr,
        }
