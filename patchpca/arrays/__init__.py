"""Denoising arrays as people have them: NumPy, torch or Dask, of any type, layout and size."""

from patchpca.arrays.public import denoise, estimate_noise

__all__ = ["denoise", "estimate_noise"]
