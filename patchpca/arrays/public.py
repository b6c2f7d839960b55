"""`denoise` and `estimate_noise`."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca import array_types
from patchpca.array_types import Array
from patchpca.arrays import tiling
from patchpca.arrays.inference import Settings
from patchpca.arrays.planes import Axes, ChannelAxis, Color, read_axes
from patchpca.models.adaptive import QUALITIES
from patchpca.models.base import MODEL_BACKENDS, Denoiser
from patchpca.noise.description import Noise, noise_of_planes
from patchpca.noise.estimation import estimate_planes
from patchpca.ops import checks


def denoise(
    image: Array,
    sigma: float | Noise | np.ndarray | Tensor | None = None,
    *,
    strength: float = 1.0,
    quality: str = "balanced",
    channel_axis: ChannelAxis = "auto",
    color: Color = "auto",
    model: Denoiser | None = None,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> Array:
    """Remove the noise from `image`, and return a new array of the same kind, shape and type.

    Integers are rounded and saturated, and floats are never clipped. NaN and infinite pixels stay
    as they are. Borders are reflected. No gradient flows: for that, call a model itself.

    Args:
        image: a NumPy array, torch tensor or Dask array (which gives a lazy result), in any range.
        sigma: the standard deviation of white noise in the image's own units, as one number or
            one for each image of a batch; a `Noise`; or None to estimate each image's own.
        strength: multiplies the noise. Below 1 keeps more grain, and above 1 smooths more.
        quality: "fast", "balanced" or "best".
        channel_axis: "auto" reads NumPy and Dask (H, W) and (H, W, C), and torch (H, W), (C, H, W)
            and (N, C, H, W), with C up to 4. Otherwise give the axis, or None for no channels.
            The last two other axes are the image, and the rest are a batch.
        color: "auto" takes three channels as RGB and, under `channel_axis="auto"`, four as RGBA,
            whose alpha is copied. Other counts, and any under False, are independent channels.
        model: a `PatchPCA` or `AdaptivePatchPCA` in place of the shipped model. A `PatchPCA` sees
            floats as they are, and an integer type's whole range as its `value_range`.
        device: where to compute; by default where the image is, or else a model on a GPU.
        backend: "auto", or a name from `available_backends()`.

    >>> noisy = np.random.default_rng(0).normal(100, 10, (64, 64, 3)).astype(np.uint8)
    >>> bool(denoise(noisy).std() < 2)
    True
    """
    array_types.check_image(image)
    settings = _settings(image, strength, quality, model, device, backend)
    axes = read_axes(image, channel_axis, color, None if model is None else model.channels)
    planes = axes.planes(image)
    noises = None if sigma is None else noise_of_planes(sigma, planes.shape)
    if 0 in image.shape:
        return image.clone() if isinstance(image, Tensor) else image.copy()
    if array_types.is_lazy(image):
        from patchpca.arrays import lazy

        return lazy.denoise(image, axes, noises, settings)
    if noises is None:
        noises = estimate_planes(planes, axes.visibility(image))
    return _denoise_now(image, axes, noises, settings)


def estimate_noise(
    image: Array, *, channel_axis: ChannelAxis = "auto", color: Color = "auto"
) -> Noise:
    """Measure the noise of `image`: its level, its correlation and how it varies with brightness.

    Each image of a batch and each independent channel gets its own estimate. Constant,
    non-finite and fully transparent regions are passed over. The arguments are those of `denoise`,
    and a Dask array is read at once.

    >>> noisy = np.random.default_rng(0).normal(100, 10, (256, 256))
    >>> round(estimate_noise(noisy).sigma)
    10
    """
    array_types.check_image(image)
    axes = read_axes(image, channel_axis, color)
    if 0 in image.shape:
        raise ValueError(f"an image of shape {tuple(image.shape)} has no pixels to measure")
    if array_types.is_lazy(image):
        from patchpca.arrays import lazy

        return Noise(
            lazy.estimate_planes(axes.planes(image), axes.visibility(image)).compute(), axes.joint
        )
    return Noise(estimate_planes(axes.planes(image), axes.visibility(image)), axes.joint)


def _settings(
    image: Array, strength: Any, quality: str, model: Any, device: Any, backend: str
) -> Settings:
    checks.choice("quality", quality, QUALITIES)
    checks.choice("backend", backend, MODEL_BACKENDS)
    if not isinstance(strength, Real) or not 0 <= float(strength) < math.inf:
        raise ValueError(f"strength must be a finite number, zero or more, not {strength!r}")
    if not isinstance(model, Denoiser | None):
        raise TypeError(f"model must be a PatchPCA or AdaptivePatchPCA, not {type(model).__name__}")
    if device is None:
        device = image.device if isinstance(image, Tensor) else "cpu"
        if model is not None and torch.device(device).type == "cpu":
            device = next(model.buffers()).device
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is '{device}' and torch finds no CUDA GPU")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return Settings(float(strength), quality, model, device, backend)


@torch.no_grad()
def _denoise_now(image: Array, axes: Axes, noises: np.ndarray, settings: Settings) -> Array:
    planes, out = axes.planes(image), array_types.empty_like(image)
    out_planes = axes.planes(out)
    grey = np.zeros(noises.shape, bool)
    if tiling.may_be_grey(planes, settings):
        grey = tiling.grey_planes(planes)
    for place, values in tiling.denoised_tiles(planes, noises, grey, settings):
        if _can_stand_for(values, out, out_planes[place]):
            out = (
                values.view(out.shape)
                if isinstance(out, Tensor)
                else values.view(out.shape).numpy()
            )
        else:
            tiling.write(out_planes[place], values)
    if axes.has_alpha:
        axes.alpha(out)[...] = axes.alpha(image)
    return array_types.in_byte_order_of(image, out)


def _can_stand_for(values: Tensor, out: Array, part: Array) -> bool:
    """Whether one tile's values are the whole result, laid out as it should be: no copy needed."""
    if values.numel() != math.prod(out.shape) or not values.is_contiguous():
        return False
    target = array_types.as_tensor(part)
    return (target.dtype, target.device) == (values.dtype, values.device) and target.is_contiguous()
