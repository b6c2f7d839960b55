"""How many warps of a compiled kernel each card keeps resident."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import triton

# A multiprocessor's threads and KiB of shared memory, by compute capability.
CARDS = {
    80: (2048, 164),
    86: (1536, 100),
    89: (1536, 100),
    90: (2048, 228),
    100: (2048, 228),
    120: (1536, 100),
}


@cache
def _calculator():
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "occupancy.so")
        subprocess.check_call(["g++", "-shared", "-fPIC", f"-I{headers}", source, "-o", library])
        return ctypes.CDLL(str(library)).resident_warps


def resident_warps(capability, threads, registers, shared_bytes):
    card_threads, card_kib = CARDS[capability]
    return _calculator()(capability, card_threads, card_kib << 10, threads, registers, shared_bytes)
