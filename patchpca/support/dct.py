"""The orthonormal discrete cosine transform (DCT-II)."""

from functools import lru_cache

import numpy as np


@lru_cache(maxsize=16)  # layouts ask for one as large as each side of their noise
def dct_matrix(size: int) -> np.ndarray:
    """One frequency to a row, in float64. On three channels it gives luma and two chroma axes."""
    index = np.arange(size)
    waves = np.cos(np.pi * index[:, None] * (index + 0.5) / size)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)  # shared by all callers
