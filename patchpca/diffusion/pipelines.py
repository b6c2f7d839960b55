"""The noise that diffusers' text-to-image pipelines draw, and the form in which they take it."""

from typing import Any, NamedTuple

from torch import Tensor

from patchpca.diffusion.inputs import as_batch
from patchpca.diffusion.latents import Size, height_and_width
from patchpca.diffusion.tokens import FLUX_1
from patchpca.diffusion.vaes import normalisation_kind


class _Family(NamedTuple):
    network: str  # the pipeline's attribute
    normalisations: tuple[str, ...]  # those that it undoes before it decodes
    fold: int = 1  # the side of the squares of the VAE's latents that become one latent
    packed: bool = False


_SD = _Family("unet", ("scaling_factor",))
_SDXL = _Family("unet", ("scaling_factor", "latents_mean"))
_SD3 = _Family("transformer", ("scaling_factor", "shift_factor"))
_FLUX_1 = _SD3._replace(packed=True)
_FLUX_2 = _Family("transformer", ("batch norm",), fold=2)
# By name: image-to-image and inpainting pipelines give `latents=` other meanings.
_FAMILIES = {
    "StableDiffusionPipeline": _SD,
    "StableDiffusionControlNetPipeline": _SD,
    "StableDiffusionPAGPipeline": _SD,
    "StableDiffusionControlNetPAGPipeline": _SD,
    "StableDiffusionXLPipeline": _SDXL,
    "StableDiffusionXLControlNetPipeline": _SDXL,
    "StableDiffusionXLPAGPipeline": _SDXL,
    "StableDiffusionXLControlNetPAGPipeline": _SDXL,
    "StableDiffusion3Pipeline": _SD3,
    "StableDiffusion3ControlNetPipeline": _SD3,
    "StableDiffusion3PAGPipeline": _SD3,
    "FluxPipeline": _FLUX_1,
    "FluxControlNetPipeline": _FLUX_1,
    "Flux2Pipeline": _FLUX_2,
    "Flux2KleinPipeline": _FLUX_2,
}


def noise_shape(pipeline: Any, size: Size) -> tuple[int, int, int]:
    """The (C, H, W) in which `pipeline` draws its noise, for `noise` and `search`.

    `size` is the generated picture's, in pixels: a side or (height, width).
    """
    family = _family(pipeline)
    config, factor = getattr(pipeline, family.network).config, _pixels_per_latent(pipeline)
    if family.packed:
        channels, token_side = config.in_channels // FLUX_1.side**2, FLUX_1.side
    else:
        channels, token_side = config.in_channels, getattr(config, "patch_size", 1)
    height, width = height_and_width(size, factor * token_side, type(pipeline).__name__)
    return channels, height // factor, width // factor


def pipeline_kwargs(pipeline: Any, noise: Tensor) -> dict[str, Any]:
    """The `latents`, `height` and `width` that start `pipeline` from unit `noise` (N, C, H, W).

    The three belong together: given another size, FLUX.1 would shuffle the noise, and SDXL would
    tell its network the wrong one. The pipeline moves the latents to its own device.
    """
    family, latents = _family(pipeline), as_batch("noise", noise)
    height, width = (side * _pixels_per_latent(pipeline) for side in latents.shape[2:])
    channels = noise_shape(pipeline, (height, width))[0]
    if latents.shape[1] != channels:
        raise ValueError(
            f"{type(pipeline).__name__} has {channels} channels and the noise has "
            f"{latents.shape[1]}: draw it in the shape that `noise_shape` gives"
        )
    latents = latents.to(getattr(pipeline, family.network).dtype)
    return {
        "latents": FLUX_1.pack(latents) if family.packed else latents,
        "height": height,
        "width": width,
    }


def _pixels_per_latent(pipeline: Any) -> int:
    return pipeline.vae_scale_factor * _family(pipeline).fold


def _family(pipeline: Any) -> _Family:
    name = type(pipeline).__name__
    known: Any = next((base for base in type(pipeline).__mro__ if base.__name__ in _FAMILIES), None)
    # A subclass takes noise as its parent does, unless it prepares its latents itself.
    if known is None or type(pipeline).prepare_latents is not known.prepare_latents:
        raise ValueError(
            f"{name} is not supported, since pipelines differ in how they draw and take noise: "
            f"use one of {', '.join(_FAMILIES)}"
        )
    family = _FAMILIES[known.__name__]
    # A pipeline may be loaded without its VAE, to save memory.
    if pipeline.vae is not None:
        kind = normalisation_kind(pipeline.vae)
        if kind not in family.normalisations:
            raise ValueError(
                f"{name} does not apply its VAE's {kind} and `encode` does, so their latents "
                "would differ: use the VAE that came with the model"
            )
    return family
