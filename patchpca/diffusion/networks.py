"""Loading diffusers models, and generating from a given noise."""

from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from patchpca.diffusion.adapters import NoiseLevels
from patchpca.diffusion.inputs import as_batch
from patchpca.ops import checks


def import_diffusers() -> ModuleType:
    try:
        return import_module("diffusers")
    except ModuleNotFoundError as error:
        raise ImportError("this needs diffusers: pip install 'patchpca[diffusion]'") from error


def load_vae(name: str) -> Any:
    """An autoencoder from a folder or a Hugging Face name. NAME#vae looks in a subfolder."""
    source, _, subfolder = name.partition("#")
    vae = import_diffusers().AutoModel.from_pretrained(source, subfolder=subfolder or None)
    if not hasattr(vae, "encode"):
        raise ValueError(f"'{name}' is a {type(vae).__name__}, not a VAE")
    vae.register_to_config(_name_or_path=name)
    return vae


def load_pipeline(name: str) -> Any:
    """An unconditional UNet's pipeline, from a folder or a Hugging Face name."""
    pipelines = import_diffusers().DiffusionPipeline
    # Read first, so that a text-to-image model is refused before gigabytes are downloaded.
    if pipelines.load_config(name).get("unet", [None])[-1] != "UNet2DModel":
        raise ValueError(
            f"'{name}' has no unconditional UNet: run its pipeline yourself, with the noise as "
            "`latents=` from `pipeline_kwargs`"
        )
    return pipelines.from_pretrained(name)


@torch.no_grad()
def generate(
    unet: Any,
    scheduler: Any,
    noise: Tensor,
    steps: int = 20,
    *,
    progress: Callable[[], object] = lambda: None,
) -> Tensor:
    """What deterministic DDIM makes of `noise` (N, C, H, W): `DDIMPipeline` takes no `latents=`.

    `scheduler` is the one that the network came with. `progress` is called after each step.
    """
    x = as_batch("noise", noise).to(unet.device)
    if x.shape[1] != unet.config.in_channels:
        raise ValueError(
            f"the network has {unet.config.in_channels} channels and the noise has {x.shape[1]}"
        )
    levels = NoiseLevels(scheduler)
    if levels.is_flow:
        raise ValueError("DDIM cannot run a flow model: use `sample` with `from_unet`")
    checks.whole_number("steps", steps, 1, levels.steps)
    ddim = import_diffusers().DDIMScheduler.from_config(
        scheduler.config,
        # DDIM clips by default, which ruins latents. Most other schedulers have no such setting.
        clip_sample=scheduler.config.get("clip_sample", False),
        # DDIM does not know every schedule by name.
        trained_betas=scheduler.betas.tolist(),
        rescale_betas_zero_snr=False,
    )
    ddim.set_timesteps(steps)
    # Rounding can list one timestep too many, and an offset one beyond the schedule.
    timesteps = ddim.timesteps[:steps].clamp_max(levels.steps - 1)
    signals = [*ddim.alphas_cumprod[timesteps], ddim.final_alpha_cumprod]
    for timestep, (signal, following) in zip(timesteps, pairwise(signals), strict=True):
        # A network with a learned variance returns it as further channels.
        prediction = unet(x.to(unet.dtype), timestep).sample[:, : x.shape[1]].to(x.dtype)
        # Only its estimate of the image is of use: DDIM's own step goes back by a whole number of
        # timesteps that never changes, and so misses the next one unless the spacing is "leading".
        image = ddim.step(prediction, timestep, x).pred_original_sample
        alpha, beta = signal.sqrt(), (1 - signal).sqrt()
        a, b = levels.predicted(alpha, beta)
        # Solve x = α·image + β·ε and prediction = a·image + b·ε for the noise ε.
        epsilon = (alpha * prediction - a * x) / (alpha * b - a * beta)
        x = following.sqrt() * image + (1 - following).sqrt() * epsilon
        progress()
    return x.to(noise).view(noise.shape)
