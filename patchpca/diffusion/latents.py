"""Pictures to and from a diffusers VAE's latents, and priors fitted on those."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.diffusion.inputs import as_batch, check_prior, check_range, cover
from patchpca.models.fixed import PatchPCA
from patchpca.models.moments import each_image
from patchpca.ops import checks

Size = int | tuple[int, int]

_PROBE_SIDE = 64
# bfloat16 moves a signature by about 1%, and another encoder by about 100%.
_SIGNATURE_TOLERANCE = 0.1


def encode(image: Tensor, vae: Any, size: Size) -> Tensor:
    """A picture as the latents (N, C, h, w) that a diffusion model on this VAE works in.

    The result remembers its VAE, so `align` and `search` refuse it with another VAE's prior.

    Args:
        image: (C, H, W) or (N, C, H, W), from −1 to 1. Grey is repeated to RGB.
        vae: a diffusers image autoencoder.
        size: in pixels, a side or (height, width). The picture is cropped at its centre to that
            aspect and resized: 512 gives Stable Diffusion's 64×64 latents.
    """
    latents = _encode(_fitted(image, vae, size, pixels_per_latent(vae)), vae)
    vars(latents)["vae_identity"] = identity(vae)
    return latents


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
    images: Tensor | Iterable[Tensor], vae: Any, size: Size = 512, patch_size: int = 15
) -> PatchPCA:
    """The prior of `images` (from −1 to 1) as `encode` sees them. It records the VAE."""
    factor = pixels_per_latent(vae)

    def latents() -> Iterator[Tensor]:
        for image in each_image(images):
            yield _encode(_fitted(image, vae, size, factor), vae)

    return PatchPCA.fit(latents(), patch_size, metadata=identity(vae))


def check_vae(prior: PatchPCA, vae: Any) -> None:
    """Raise unless `vae` encodes as the one that `prior` was fitted with."""
    if not is_latent(prior):
        raise ValueError("the prior describes pixels, not the latents of a VAE")
    _check_identity(prior, identity(vae))


def is_latent(prior: PatchPCA) -> bool:
    return "vae_signature" in prior.metadata


def identity(vae: Any) -> dict[str, str]:
    """The VAE's name, and what it makes of a fixed picture.

    Names and weights differ between copies, precisions and retrained decoders that all share one
    latent space, so only the second part is compared.
    """
    signature = F.adaptive_avg_pool2d(_probe(vae).cpu(), 2)[0].flatten(1).tolist()
    return {
        "vae": str(vae.config.get("_name_or_path") or type(vae).__name__),
        "vae_signature": json.dumps([[float(f"{v:.4g}") for v in row] for row in signature]),
    }


def pixels_per_latent(vae: Any) -> int:
    return _PROBE_SIDE // _probe(vae).shape[-1]


def fitted_reference(reference: Tensor, prior: PatchPCA, size: tuple[int, int]) -> Tensor:
    """A reference, checked against the prior, as (N, C, *size)."""
    batch = as_batch("reference", reference)
    check_prior(prior, "reference", batch.shape[1])
    if prior.value_range is not None:
        check_range("reference", batch, prior.value_range)
    if not is_latent(prior):
        return cover(batch, size)
    if "vae_identity" in vars(reference):
        _check_identity(prior, vars(reference)["vae_identity"])
    if batch.shape[2:] != size:
        raise ValueError(
            f"the reference's latents are {batch.shape[2]}×{batch.shape[3]} and the noise is "
            f"{size[0]}×{size[1]}: encode the picture at the size, in pixels, to be generated"
        )
    return batch


def _check_identity(prior: PatchPCA, other: dict[str, str]) -> None:
    expected, found = (
        torch.tensor(json.loads(i["vae_signature"])) for i in (prior.metadata, other)
    )
    check_prior(prior, "VAE", len(found))
    if (found - expected).norm() > _SIGNATURE_TOLERANCE * expected.norm():
        raise ValueError(
            f"the prior was fitted with the VAE '{prior.metadata['vae']}', and '{other['vae']}' "
            "encodes differently: fit a prior for it with `patchpca fit --vae`"
        )


def _fitted(image: Tensor, vae: Any, size: Size, factor: int) -> Tensor:
    images, channels = as_batch("picture", image), vae.config.in_channels
    check_range("picture", images, (-1, 1))
    if images.shape[1] not in (1, channels):
        raise ValueError(f"the VAE takes {channels} channels and the picture has {images.shape[1]}")
    height, width = (size, size) if isinstance(size, int) else size
    for side in (height, width):
        checks.whole_number("size", side, factor, 1 << 14)
        if side % factor:
            raise ValueError(f"size must be a multiple of {factor} for this VAE, not {side}")
    return cover(images, (height, width)).expand(-1, channels, -1, -1)


def _probe(vae: Any) -> Tensor:
    ramp = torch.linspace(-1, 1, _PROBE_SIDE)
    rates = torch.arange(1.0, vae.config.in_channels + 1).view(1, -1, 1, 1)
    return _encode(torch.sin(2 * rates * ramp + 5 / rates * ramp[:, None] ** 3 + rates), vae)


@torch.no_grad()
def _encode(images: Tensor, vae: Any) -> Tensor:
    codes = (
        vae.encode(one, return_dict=False)[0] for one in images.to(vae.device, vae.dtype).split(1)
    )
    raw = torch.cat([code if isinstance(code, Tensor) else code.mode() for code in codes])
    if not raw.isfinite().all():
        raise ValueError(f"the VAE overflows in {raw.dtype}: load it in float32")
    shift, scale = _normalisation(vae, images)
    return (raw.to(images) - shift) * scale


def _normalisation(vae: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """A latent is (encoded − shift) · scale."""
    config = vae.config
    shift = like.new_tensor(config.get("latents_mean") or config.get("shift_factor") or 0)
    scale = config.get("scaling_factor", 1) / like.new_tensor(config.get("latents_std") or 1)
    return shift.view(-1, 1, 1), scale.view(-1, 1, 1)
