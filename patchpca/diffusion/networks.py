"""Loading diffusers models, and generating from a given noise."""

from collections.abc import Callable
from importlib import import_module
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
    if NoiseLevels(scheduler).is_flow:
        raise ValueError("DDIM cannot run a flow model: use `sample` with `from_unet`")
    # DDIM clips by default, which ruins latents. Most other schedulers have no such setting.
    clips = scheduler.config.get("clip_sample", False)
    ddim = import_diffusers().DDIMScheduler.from_config(scheduler.config, clip_sample=clips)
    checks.whole_number("steps", steps, 1, ddim.config.num_train_timesteps)
    ddim.set_timesteps(steps)
    for timestep in ddim.timesteps:
        # A network with a learned variance returns it as further channels.
        prediction = unet(x.to(unet.dtype), timestep).sample[:, : x.shape[1]]
        x = ddim.step(prediction.to(x.dtype), timestep, x).prev_sample
        progress()
    return x.to(noise).view(noise.shape)
