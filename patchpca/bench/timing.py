"""Times whole calls, on a GPU until it has finished them, and the kernels that they launch."""

import math
import time
from collections import Counter
from typing import Any

import numpy as np
import torch

from patchpca.bench import images
from patchpca.bench.tables import Row
from patchpca.bench.workloads import Call, Entry

# Contenders take turns, so that a machine whose speed drifts treats them all alike.
TURNS = 10
# Quicker calls are timed several in a row.
SHORTEST_SAMPLE = 0.002


@torch.no_grad()
def _timed(call: Call, count: int, device: str) -> tuple[float, float, Any]:
    """A call's seconds until it is finished and until it returns, and the last result."""
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    result, returned = call(), time.perf_counter()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count, (returned - start) / count, result


class Contender:
    """An entry that is warmed up, and is then timed for about `seconds` over all its turns."""

    def __init__(self, entry: Entry, device: str, seconds: float) -> None:
        self.entry, self.device, self.seconds = entry, device, seconds
        self.call = entry.prepare()
        _timed(self.call, 1, device)  # compiles, plans and loads
        once, returned, result = _timed(self.call, 1, device)
        self.count, self.samples = max(round(SHORTEST_SAMPLE / once), 1), [(once, returned)]
        self.psnr = round(images.psnr(entry.shape, result), 2) if entry.scored else None
        self.bytes = 2 * getattr(result, "nbytes", 0)  # to read and write each pixel once

    def take_turn(self) -> None:
        # A very slow one sits the rest out, though ours need three samples for a median.
        enough = self.entry.peer or len(self.samples) >= 3
        if enough and sum(whole for whole, _ in self.samples) * self.count > 4 * self.seconds:
            return
        end = time.perf_counter() + self.seconds / TURNS
        self.samples.append(_timed(self.call, self.count, self.device)[:2])
        while time.perf_counter() < end:
            self.samples.append(_timed(self.call, self.count, self.device)[:2])

    def row(self) -> Row:
        entry, (whole, host) = self.entry, np.quantile(self.samples, (0.25, 0.5, 0.75), 0).T
        return {
            "case": entry.case,
            "name": entry.name,
            "peer": entry.peer,
            "pixels": math.prod(entry.shape),
            "bytes": self.bytes,
            "multiply_adds": entry.count_work() if entry.count_work else None,
            "tensor_cores": entry.tensor_cores,
            "seconds": [float(f"{quartile:.4g}") for quartile in whole],
            "host_seconds": float(f"{host[1]:.4g}") if self.device == "cuda" else None,
            "psnr": self.psnr,
        }


class Contest:
    """The entries of one case. None starts after `deadline`, and one that fails stops no other."""

    def __init__(
        self, entries: list[Entry], device: str, seconds: float, deadline: float = math.inf
    ) -> None:
        torch.backends.cudnn.benchmark = True  # the peers get cuDNN's fastest algorithm
        self.deadline = deadline
        self.contenders: list[Contender] = []
        self.absent: list[tuple[Entry, Exception]] = []
        for entry in entries:
            try:
                if time.monotonic() > deadline:
                    raise TimeoutError("out of time; with --size there is no limit")
                self.contenders.append(Contender(entry, device, seconds))
            except Exception as error:
                self.absent.append((entry, error))

    def take_turns(self) -> None:
        for contender in self.contenders:
            if time.monotonic() < self.deadline:
                contender.take_turn()


def kernel_times(call: Call, device: str, count: int = 5) -> list[dict[str, Any]]:
    """Each kernel's launches and seconds on the device in one call, the slowest first.

    Time nothing else after this: the profiler stays attached to CUDA, and slows every launch.
    """
    _timed(call, 1, device)
    with torch.profiler.profile(acc_events=True) as profile:
        _timed(call, count, device)
    launches, microseconds = Counter[str](), Counter[str]()
    for event in profile.events():
        if event.device_type.name == device.upper() and not event.is_user_annotation:
            launches[event.name] += 1
            microseconds[event.name] += event.time_range.elapsed_us()
    return [
        {"name": name, "launches": launches[name] / count, "seconds": total / count / 1e6}
        for name, total in microseconds.most_common()
    ]
