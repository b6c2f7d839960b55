"""Pictures to and from the latents of a diffusers VAE, and priors fitted on those."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.diffusion.inputs import as_batch, class_names
from patchpca.diffusion.latents import LatentSpace, Size, without_overflow, without_stripes
from patchpca.models.fixed import PatchPCA

# Other autoencoders have a time axis, or leave the scaling of their latents to each pipeline.
_AUTOENCODERS = (
    "AutoencoderKL",
    "AutoencoderKLFlux2",
    "AsymmetricAutoencoderKL",
    "AutoencoderDC",
    "AutoencoderTiny",
    "VQModel",
)


def encode(image: Tensor, vae: Any, size: Size) -> Tensor:
    """A picture as the latents (N, C, h, w) that a diffusion model on this VAE works in.

    The result remembers its VAE, so `align` and `search` refuse it with another VAE's prior.

    Args:
        image: (C, H, W) or (N, C, H, W), from −1 to 1. Grey is repeated to RGB.
        vae: a diffusers image autoencoder.
        size: in pixels, a side or (height, width). The picture is cropped at its centre to that
            aspect and resized: 512 gives Stable Diffusion's 64×64 latents.
    """
    return latent_space(vae).encode(image, size)


@torch.no_grad()
def decode(
    latents: Tensor, vae: Any, prior: PatchPCA | None = None, *, smooth: bool = False
) -> Tensor:
    """Latents (N, C, h, w) as pictures from about −1 to 1. A `prior` is checked against `vae`.

    `smooth` is for a `preview`: it removes the fine stripes that a decoder may draw on one.
    """
    latents = as_batch("latent", latents)
    if prior is not None:
        check_vae(prior, vae)
    shift, scale = _normalisation(vae, latents)
    if len(shift) not in (1, latents.shape[1]):
        raise ValueError(f"the VAE has {len(shift)} channels and the latent has {latents.shape[1]}")
    raw = F.pixel_shuffle(latents / scale + shift, _fold(vae))
    with _running(vae) as (device, dtype):
        decoded = [vae.decode(one.to(device, dtype), return_dict=False)[0] for one in raw.split(1)]
    pictures = without_overflow(torch.cat(decoded), _name(vae)).to(latents)
    return without_stripes(pictures, latents) if smooth else pictures


def fit_latent_prior(
    images: Tensor | Iterable[Tensor], vae: Any, size: Size = 512, patch_size: int | None = None
) -> PatchPCA:
    """The prior of `images` (from −1 to 1) as `encode` sees them. It records the VAE.

    With too few pictures it warns, and says how many would do. By default the patch is 15×15, or
    smaller for many channels or very few latents.
    """
    warn = partial(warnings.warn, stacklevel=3)
    return latent_space(vae).fit(images, size, patch_size, warn=warn)


def check_vae(prior: PatchPCA, vae: Any) -> None:
    """Raise unless `vae` encodes as the one that `prior` was fitted with."""
    latent_space(vae).check(prior)


def pixels_per_latent(vae: Any) -> int:
    return latent_space(vae).pixels_per_latent


def latent_space(vae: Any) -> LatentSpace:
    normalisation_kind(vae)

    def encoder(picture: Tensor) -> Tensor:
        with _running(vae) as (device, dtype):
            code = vae.encode(picture.to(device, dtype), return_dict=False)[0]
        raw = code if isinstance(code, Tensor) else code.mode()
        shift, scale = _normalisation(vae, picture)
        return (F.pixel_unshuffle(raw.to(picture), _fold(vae)) - shift) * scale

    return LatentSpace(_name(vae), encoder, vae.config.in_channels)


def normalisation_kind(vae: Any) -> str:
    """What sets the mean and scale of this VAE's latents. Raises if that is not known."""
    names = class_names(vae)
    if not set(names) & set(_AUTOENCODERS):
        raise ValueError(
            f"{names[0]} is not supported as a VAE: use one of {', '.join(_AUTOENCODERS)}"
        )
    if "AutoencoderKLFlux2" in names:
        return "batch norm"
    config = vae.config
    if config.get("norm_type") == "spatial":
        raise ValueError("Kandinsky's MoVQ is not supported: its pipelines ignore its scaling")
    if not (config.get("latents_mean") or config.get("latents_std")):
        return "shift_factor" if config.get("shift_factor") else "scaling_factor"
    # SDXL's pipelines need both, for 4 channels. Others apply them without the scaling factor.
    counts = {len(config.get(key) or ()) for key in ("latents_mean", "latents_std")}
    if counts != {4} or config.get("shift_factor"):
        raise ValueError(
            f"this {names[0]} is not supported: its latents_mean and latents_std are not of "
            "SDXL's kind, and other pipelines each apply them in their own way"
        )
    return "latents_mean"


def _name(vae: Any) -> str:
    return str(vae.config.get("_name_or_path") or type(vae).__name__)


def _normalisation(vae: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """A latent is (encoded − shift) · scale."""
    kind, config = normalisation_kind(vae), vae.config
    if kind == "batch norm":
        shift = vae.bn.running_mean.to(like)
        scale = (vae.bn.running_var.to(like) + config.batch_norm_eps).rsqrt()
    else:
        shift = like.new_tensor(config.get("latents_mean") or config.get("shift_factor") or 0)
        scale = config.get("scaling_factor", 1) / like.new_tensor(config.get("latents_std") or 1)
    return shift.view(-1, 1, 1), scale.view(-1, 1, 1)


def _fold(vae: Any) -> int:
    """FLUX.2 folds each 2×2 square of its VAE's latents into channels before it normalises."""
    return 2 if normalisation_kind(vae) == "batch norm" else 1


@contextmanager
def _running(vae: Any) -> Iterator[tuple[torch.device, torch.dtype]]:
    """The device and dtype to give the VAE, while it is in a precision that it can run in."""
    # An offloaded VAE keeps its weights on another device than the one that it computes on.
    hooks = (getattr(module, "_hf_hook", None) for module in vae.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    device = next((torch.device(d) for d in devices if d is not None), vae.device)
    # SDXL's VAE overflows in float16. Its pipelines raise the precision for a while, too.
    upcast = vae.dtype == torch.float16 and vae.config.get("force_upcast", False)
    if upcast:
        vae.float()
    try:
        yield device, vae.dtype
    finally:
        if upcast:
            vae.half()
