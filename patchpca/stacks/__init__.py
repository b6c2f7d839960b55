"""The methods for volumes, video and spectra, which denoise across slices, frames or bands."""

from patchpca.arrays.method import Method
from patchpca.arrays.source import Source
from patchpca.stacks.spectra import MOST_BANDS, Series, Spectra
from patchpca.stacks.streaming import denoise_frames
from patchpca.stacks.video import Video
from patchpca.stacks.volumes import Volume

__all__ = ["denoise_frames"]


def method_for(source: Source) -> Method:
    image, axes = source.image, source.axes
    if axes.kind in ("volume", "video"):
        return Volume() if axes.kind == "volume" else Video()
    if (bands := axes.grouped_shape(axes.arranged(image).shape)[-4]) > MOST_BANDS:
        raise ValueError(
            f"color='spectral' takes at most {MOST_BANDS} bands, of which a complex one counts as "
            f"two, and the image has {bands}: denoise them in parts"
        )
    return Series() if axes.kind == "series" else Spectra()
