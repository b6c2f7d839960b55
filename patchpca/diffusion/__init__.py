"""See, choose and steer a diffusion model's layout from its initial noise."""

from patchpca.diffusion.adapters import as_edm, as_unet, from_unet
from patchpca.diffusion.editing import align, perturb
from patchpca.diffusion.latents import check_vae, decode, encode, fit_latent_prior
from patchpca.diffusion.layout import preview
from patchpca.diffusion.networks import generate
from patchpca.diffusion.sampler import sample
from patchpca.diffusion.seeds import noise, search

__all__ = [
    "align",
    "as_edm",
    "as_unet",
    "check_vae",
    "decode",
    "encode",
    "fit_latent_prior",
    "from_unet",
    "generate",
    "noise",
    "perturb",
    "preview",
    "sample",
    "search",
]
