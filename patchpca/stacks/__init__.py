"""Volumes, video and spectra, denoised across their slices, frames or bands."""

from patchpca.stacks.streaming import denoise_frames

__all__ = ["denoise_frames"]
