"""The orthonormal discrete cosine transform (DCT-II)."""

import numpy as np


def dct_matrix(size: int) -> np.ndarray:
    """One frequency to a row, in float64. On three channels it gives luma and two chroma axes."""
    index = np.arange(size)
    waves = np.cos(np.pi * index[:, None] * (index + 0.5) / size)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)
