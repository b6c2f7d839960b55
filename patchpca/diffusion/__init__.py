"""See, choose and steer a diffusion model's layout from its initial noise."""

from patchpca.diffusion.adapters import as_edm, as_unet, from_unet
from patchpca.diffusion.editing import align, perturb
from patchpca.diffusion.latents import LatentSpace
from patchpca.diffusion.layout import preview
from patchpca.diffusion.networks import generate
from patchpca.diffusion.pipelines import noise_shape, pipeline_kwargs
from patchpca.diffusion.sampler import sample
from patchpca.diffusion.seeds import noise, search
from patchpca.diffusion.vaes import check_vae, decode, encode, fit_latent_prior

__all__ = [
    "LatentSpace",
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
    "noise_shape",
    "perturb",
    "pipeline_kwargs",
    "preview",
    "sample",
    "search",
]
