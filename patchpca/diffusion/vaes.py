"""Pictures to and from the latents of a diffusers VAE, and priors fitted on those."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from patchpca.diffusion.inputs import as_batch
from patchpca.diffusion.latents import LatentSpace, Size
from patchpca.models.fixed import PatchPCA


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
def decode(latents: Tensor, vae: Any, prior: PatchPCA | None = None) -> Tensor:
    """Latents (N, C, h, w) as pictures from about −1 to 1. A `prior` is checked against `vae`."""
    latents = as_batch("latent", latents)
    if prior is not None:
        check_vae(prior, vae)
    shift, scale = _normalisation(vae, latents)
    raw = (latents / scale + shift).to(vae.device, vae.dtype)
    return torch.cat([vae.decode(one, return_dict=False)[0] for one in raw.split(1)]).to(latents)


def fit_latent_prior(
    images: Tensor | Iterable[Tensor], vae: Any, size: Size = 512, patch_size: int | None = None
) -> PatchPCA:
    """The prior of `images` (from −1 to 1) as `encode` sees them. It records the VAE."""
    return latent_space(vae).fit(images, size, patch_size)


def check_vae(prior: PatchPCA, vae: Any) -> None:
    """Raise unless `vae` encodes as the one that `prior` was fitted with."""
    latent_space(vae).check(prior)


def pixels_per_latent(vae: Any) -> int:
    return latent_space(vae).pixels_per_latent


def latent_space(vae: Any) -> LatentSpace:
    def encoder(picture: Tensor) -> Tensor:
        code = vae.encode(picture.to(vae.device, vae.dtype), return_dict=False)[0]
        raw = code if isinstance(code, Tensor) else code.mode()
        shift, scale = _normalisation(vae, picture)
        return (raw.to(picture) - shift) * scale

    name = str(vae.config.get("_name_or_path") or type(vae).__name__)
    return LatentSpace(name, encoder, vae.config.in_channels)


def _normalisation(vae: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """A latent is (encoded − shift) · scale."""
    config = vae.config
    shift = like.new_tensor(config.get("latents_mean") or config.get("shift_factor") or 0)
    scale = config.get("scaling_factor", 1) / like.new_tensor(config.get("latents_std") or 1)
    return shift.view(-1, 1, 1), scale.view(-1, 1, 1)
