"""`denoise` and `estimate_noise`."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays import complex_parts, in_memory
from patchpca.arrays.axes import ChannelAxis, Color, read_axes
from patchpca.arrays.method import Method
from patchpca.arrays.noise_of_pixels import source_of
from patchpca.arrays.pictures import Pictures
from patchpca.arrays.settings import Settings, checked_settings, usable_device
from patchpca.arrays.source import Source
from patchpca.models.base import Denoiser
from patchpca.noise.description import Noise
from patchpca.ops import checks
from patchpca.support import array_types
from patchpca.support.array_types import Array
from patchpca.support.forking import survive_forks
from patchpca.support.precision import CPU, plain_torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _outside_graphs(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keep `torch.compile` out: it would cut the call into dozens of graphs, and lose the fusion.

    `torch.compiler.disable` as a decorator would import the compiler, which takes seconds.
    """

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        checks.refuse_export()
        chosen = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*args, **kwargs)

    return call


@_outside_graphs
def denoise(
    image: Array,
    sigma: float | Noise | np.ndarray | Tensor | None = None,
    *,
    strength: float = 1.0,
    chroma: float = 1.0,
    grain: float = 0.0,
    quality: str = "balanced",
    remove_outliers: bool = False,
    rician: bool = False,
    channel_axis: ChannelAxis = "auto",
    color: Color = "auto",
    z_axis: int | None = None,
    time_axis: int | None = None,
    model: Denoiser | None = None,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> Array:
    """Remove the noise from `image`, and return a new array of the same kind, shape and type.

    Integers are rounded without bias and saturated, and floats are never clipped. NaN and infinite
    pixels stay as they are. Borders are reflected. A tensor that requires a gradient gets one, with
    the noise estimate held constant, except under `z_axis`, `time_axis` and `color="spectral"`.

    Args:
        image: a NumPy array, torch tensor or Dask array (which gives a lazy result), in any range.
            The real and imaginary parts of a complex one are denoised as two channels.
        sigma: the standard deviation of white noise in the image's own units, as one number, one
            for each image of a batch or band of a spectrum, or a map that is shaped like one
            channel of the image; a `Noise`; or None to estimate each image's own.
        strength: multiplies the noise. Below 1 removes less, and above 1 smooths more.
        chroma: above 1, multiplies the colour noise, on top of `strength`. Below 1, it is the share
            of the colour noise that is removed. It does nothing to a grey image.
        grain: the share of what was removed that is mixed back in, from 0 to 1.
        quality: "fast", "balanced" or "best".
        remove_outliers: replace hot pixels, cosmic rays and fireflies, which are otherwise kept.
        rician: also remove the floor that noise leaves in a magnitude image, as in MRI. A `sigma`
            that is a number or a map is then that of the real or the imaginary part.
        channel_axis: "auto" reads NumPy and Dask (H, W) and (H, W, C), and torch (H, W), (C, H, W)
            and (N, C, H, W), with C up to 4. Otherwise give the axis, or None for no channels.
            The last two other axes are the image, and the rest are a batch.
        color: "auto" takes three channels as RGB and, under `channel_axis="auto"`, four as RGBA,
            whose alpha is copied. It refuses a fourth channel that is noisy, and True does not.
            Other counts, and any under False, are independent channels. "spectral" denoises any
            number of bands together, each with its own noise.
        z_axis: the axis of a volume's slices, which are then denoised together. With
            `color="spectral"` the channels are a series of volumes, as in diffusion MRI.
        time_axis: the axis of a video's frames, which are then denoised together, following
            motion. `channel_axis="auto"` reads the shape that is left without either axis.
        model: a `PatchPCA` or `AdaptivePatchPCA` in place of the shipped model. A `PatchPCA` sees
            floats as they are, and an integer type's whole range as its `value_range`.
        device: where to compute; by default where the image is, or else a model on a GPU.
        backend: "auto", or a name from `available_backends()`.

    >>> noisy = np.random.default_rng(0).normal(100, 10, (64, 64, 3)).astype(np.uint8)
    >>> bool(denoise(noisy).std() < 2)
    True
    """
    array_types.check_image(image, may_be_complex=True)
    options = strength, chroma, grain, quality, remove_outliers, model, device, backend
    settings = checked_settings(image, *options, rician)
    channels = None if model is None else model.channels
    axes = read_axes(image, channel_axis, color, z_axis, time_axis, channels)
    return denoise_source(Source.of(image, axes, sigma), settings)


@_outside_graphs
def estimate_noise(
    image: Array,
    *,
    channel_axis: ChannelAxis = "auto",
    color: Color = "auto",
    z_axis: int | None = None,
    time_axis: int | None = None,
) -> Noise:
    """Measure the noise of `image`: its level, its correlation and how it varies with brightness.

    Each image of a batch and each independent channel gets its own estimate. Slices or frames
    share one for as long as their noise stays the same. Constant, non-finite and fully transparent
    regions are passed over. The arguments are those of `denoise`, and a Dask array is read at once.

    >>> noisy = np.random.default_rng(0).normal(100, 10, (256, 256))
    >>> round(estimate_noise(noisy).sigma)
    10
    """
    if isinstance(image, Tensor):
        usable_device(image.device)
    return estimate_source(source_of(image, None, channel_axis, color, z_axis, time_axis))


def denoise_source(source: Source, settings: Settings) -> Array:
    if (whole := source.complex_image) is not None:
        if settings.rician:
            raise ValueError("rician is for magnitudes, and a complex image has no floor to remove")
        parts = denoise_source(source._replace(complex_image=None), settings)
        return complex_parts.joined(parts, source.axes, whole)
    image, axes, model = source.image, source.axes, settings.model
    if axes.kind != "pictures" and (model is not None or source.wants_gradient):
        why = "give no gradient: detach the tensor first"
        why = why if model is None else "run the shipped models: omit model"
        raise ValueError(f"z_axis, time_axis and color='spectral' {why}")
    if settings.chroma > 1 and axes.joint > 1 and model is not None and not model.adapts_to_noise:
        raise ValueError("chroma above 1 needs an adaptive model: a prior takes all noise as white")
    if 0 in image.shape or (axes.kind == "video" and settings.changes_nothing):
        return image.clone() if isinstance(image, Tensor) else image.copy()
    method = _started(source)
    if array_types.is_lazy(image):
        from patchpca.arrays.chunks import denoise_chunks

        return denoise_chunks(source, method, settings)
    return in_memory.denoise_in_memory(source, method, settings)


def estimate_source(source: Source) -> Noise:
    image, axes = source.image, source.axes
    if 0 in image.shape:
        raise ValueError(f"an image of shape {tuple(image.shape)} has no pixels to measure")
    method = _started(source)
    if array_types.is_lazy(image):
        from patchpca.arrays.chunks import analyse_chunks

        layers = analyse_chunks(source, method).compute()[..., 0, 0, 0]
    else:
        with plain_torch(CPU):
            layers = in_memory.analyse_in_memory(source, method)
    return Noise(np.moveaxis(layers["noise"], -1, axes.along).copy(), axes.joint)


def _started(source: Source) -> Method:
    """The method for `source`, in a process that is ready to run it."""
    survive_forks()
    if source.axes.kind == "pictures":
        return Pictures()
    from patchpca.stacks import method_for

    return method_for(source)
