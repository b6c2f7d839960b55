"""Denoising arrays as people have them: NumPy, torch or Dask, of any type, layout and size."""

from patchpca.arrays.noise import Noise
from patchpca.arrays.public import denoise, estimate_noise

__all__ = ["Noise", "denoise", "estimate_noise"]
