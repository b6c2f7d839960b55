"""The methods for volumes, video and spectra, which denoise across slices, frames or bands."""

from patchpca.arrays.axes import Kind
from patchpca.arrays.method import Method
from patchpca.stacks.spectra import Spectra
from patchpca.stacks.streaming import denoise_frames
from patchpca.stacks.video import Video
from patchpca.stacks.volumes import Volume

__all__ = ["denoise_frames"]


def method_for(kind: Kind) -> Method:
    return Volume() if kind == "volume" else Video() if kind == "video" else Spectra()
