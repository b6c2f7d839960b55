"""Samples that lie in one block after a header, and the scaling that gives them their meaning."""

import os
import shutil
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from patchpca.files.formats import gzipped


class Scaling(NamedTuple):
    """A value is `slope` × what is stored + `intercept`."""

    stored: np.dtype
    slope: float = 1
    intercept: float = 0

    @property
    def _flips_sign(self) -> bool:
        """Whether it only turns signed integers into unsigned ones, or back."""
        is_integer = self.stored.kind in "iu" and self.slope == 1
        half = 2 ** (8 * self.stored.itemsize - 1)
        return is_integer and self.intercept == (half if self.stored.kind == "i" else -half)

    @property
    def _changes(self) -> bool:
        return (self.slope, self.intercept) != (1, 0)

    @property
    def of_integers(self) -> "Scaling | None":
        """Itself, if it makes floats of stored integers."""
        return self if self.stored.kind in "iu" and self.dtype.kind == "f" else None

    @property
    def dtype(self) -> np.dtype:
        """Of the values. It tells any two stored integers apart."""
        if self._flips_sign:
            return np.dtype(f"{'u' if self.stored.kind == 'i' else 'i'}{self.stored.itemsize}")
        if not self._changes:
            return self.stored.newbyteorder("=")
        is_coarse = self.stored.itemsize <= 2 and abs(self.intercept / self.slope) < 2**18
        return np.promote_types(self.stored, np.float32 if is_coarse else np.float64)

    def values(self, stored: np.ndarray) -> np.ndarray:
        values = stored.astype(self.dtype, copy=False)
        if self._flips_sign:
            return values ^ self.dtype.type(int(self.intercept))
        return values * self.slope + self.intercept if self._changes else values

    def store(self, values: np.ndarray) -> np.ndarray:
        if self._flips_sign:
            values = values ^ self.dtype.type(int(self.intercept))
        elif self._changes:
            values = (values - self.intercept) / self.slope
            if self.stored.kind in "iu":  # they lie on whole numbers, but for the division's error
                limits = np.iinfo(self.stored)
                largest = np.nextafter(limits.max, 0)  # 2**63 - 1 would round up and overflow
                values = values.clip(limits.min, largest).round()
        return np.ascontiguousarray(values, self.stored)


class Block(NamedTuple):
    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    scaling: Scaling

    @property
    def size(self) -> int:
        return prod(self.shape) * self.scaling.stored.itemsize

    def check_whole(self) -> None:
        if min(self.offset, *self.shape) < 0:
            raise ValueError("its header is damaged")
        if self.file.seek(0, os.SEEK_END) < self.offset + self.size:
            raise ValueError("it is truncated")

    def load(self) -> np.ndarray:
        self.file.seek(self.offset)
        stored = np.frombuffer(self.file.read(self.size), self.scaling.stored)
        return self.scaling.values(stored.reshape(self.shape))

    def write(self, path: Path, values: np.ndarray, header: bytes = b"") -> None:
        """Copy the file byte for byte, but with these `values` and beginning with `header`."""
        with gzipped.created(path) as copy:
            self.file.seek(len(header))
            copy.write(header + self.file.read(self.offset - len(header)))
            copy.write(self.scaling.store(values).ravel().view(np.uint8))
            self.file.seek(self.offset + self.size)
            shutil.copyfileobj(self.file, copy)
