"""Checking noises, pictures and priors, and bringing a picture to a noise's size."""

from collections.abc import Sequence
from numbers import Real

import torch.nn.functional as F
from torch import Tensor

from patchpca.models.adaptive import AdaptivePatchPCA
from patchpca.models.fixed import PatchPCA, Range
from patchpca.support.precision import no_autocast, working_dtype
from patchpca.support.torch_private import unwrapped


def as_batch(name: str, x: Tensor) -> Tensor:
    """A finite (C, H, W) or (N, C, H, W) tensor as (N, C, H, W), in float32 or float64."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"the {name} must be a floating-point tensor, not {found}")
    if x.ndim not in (3, 4) or 0 in x.shape[-3:]:
        raise ValueError(f"the {name} must be (C, H, W) or (N, C, H, W), not {tuple(x.shape)}")
    if not x.isfinite().all():
        raise ValueError(f"the {name} holds NaN or infinite values")
    return (x if x.ndim == 4 else x[None]).to(working_dtype(x.dtype))


def check_fraction(name: str, value: float) -> None:
    if not isinstance(value, Real) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value!r}")


def check_range(name: str, x: Tensor, value_range: Range) -> None:
    """Catch 8-bit values. The margin lets through a Gaussian sample, which overshoots."""
    low, high = value_range
    if ((x - (low + high) / 2).abs() > 5 * (high - low)).any():
        raise ValueError(
            f"the {name} runs from {x.min():.4g} to {x.max():.4g}: scale it so that black is "
            f"{low:g} and white is {high:g}"
        )


def refuse_adaptive(denoiser: object) -> None:
    if isinstance(denoiser, AdaptivePatchPCA):
        raise TypeError(
            "AdaptivePatchPCA leaves patch means alone, so it cannot make an image out of pure "
            'noise: use a PatchPCA prior, such as PatchPCA.load("rgb")'
        )


def check_is_prior(prior: object) -> None:
    refuse_adaptive(prior)
    if not isinstance(prior, PatchPCA):
        raise TypeError(f"the prior must be a PatchPCA, not {type(prior).__name__}")


def check_prior(prior: PatchPCA, name: str, channels: int) -> None:
    check_is_prior(prior)
    if prior.channels != channels:
        raise ValueError(f"the prior has {prior.channels} channels and the {name} has {channels}")


def class_names(model: object) -> list[str]:
    """The names of a model's class and its bases."""
    return [kind.__name__ for kind in type(unwrapped(model)).__mro__]


def cover(images: Tensor, size: Sequence[int]) -> Tensor:
    """Crop the centre of (N, C, H, W) to the aspect of `size`, and resize it to `size`."""
    height, width = images.shape[2:]
    if (height, width) == tuple(size):
        return images
    scale = min(height / size[0], width / size[1])
    rows, cols = (max(round(side * scale), 1) for side in size)
    top, left = (height - rows) // 2, (width - cols) // 2
    crop = images[:, :, top : top + rows, left : left + cols]
    # On the CPU: CUDA's kernel runs out of shared memory when it shrinks about a hundredfold.
    crop = crop.cpu()
    with no_autocast(crop):
        return F.interpolate(crop, tuple(size), mode="bilinear", antialias=True).to(images.device)
