"""ComfyUI's IMAGEs and LATENTs to and from the latents that a diffusion model sees.

ComfyUI's VAE, and so every LATENT, holds latents before they are shifted and scaled. The model's
latent format does that. Noise is never scaled.
"""

from typing import Any

import torch
from torch import Tensor

from patchpca.diffusion.inputs import cover
from patchpca.diffusion.latents import LatentSpace, without_stripes
from patchpca.models.fixed import PatchPCA

Latent = dict[str, Any]

# Newer versions of ComfyUI note in an empty latent what its size was worked out for.
_SIZE_NOTES = ("downscale_ratio_spacial", "downscale_ratio_temporal")


class ModelSpace(LatentSpace):
    """The latent space of a ComfyUI MODEL and its VAE, by default in the model's own format."""

    def __init__(self, model: Any, vae: Any, latent_format: Any = None) -> None:
        if vae is None:
            raise ValueError("the checkpoint holds no VAE: connect one from Load VAE")
        self._model, self._vae = model, vae
        self._format = latent_format or model.get_model_object("latent_format")
        self.family = type(self._format).__name__
        if self._format.latent_dimensions not in (2, 3):
            raise ValueError(f"the model makes {self.family} latents, which are not pictures")
        if vae.latent_channels != self._format.latent_channels:
            raise ValueError(
                f"the VAE is not this model's: it makes {vae.latent_channels} channels, and the "
                f"model's {self.family} latents have {self._format.latent_channels}"
            )
        super().__init__(f"{self.family} in ComfyUI", self.encode_one)

    def suits(self, prior: PatchPCA) -> bool:
        if prior.channels != self.channels:
            return False
        try:
            self.check(prior)
        except ValueError:
            return False
        return True

    def planes(self, samples: Any, name: str) -> Tensor:
        """A LATENT's samples, or their noise, as (N, C, h, w)."""
        if samples.is_nested:
            raise ValueError(f"the {name} is nested, as video with audio is: give one of pictures")
        if samples.ndim == 5 and samples.shape[2] != 1:
            raise ValueError(
                f"the {name} is a video of {samples.shape[2]} latent frames, and layouts are for "
                "single pictures"
            )
        planes = samples[:, :, 0] if samples.ndim == 5 else samples
        if planes.ndim != 4:
            raise ValueError(f"the {name} holds no pictures: its shape is {tuple(samples.shape)}")
        if planes.shape[1] != self.channels:
            raise ValueError(
                f"the {name} has {planes.shape[1]} channels and the prior's {self.family} latents "
                f"have {self.channels}: use the same model and VAE for both"
            )
        return planes.float().cpu()

    def as_sampled(self, latent: Latent) -> Latent:
        """`latent` as a sampler takes it, which fits an empty one to the model."""
        from comfy.sample import fix_empty_latent_channels

        notes = {key: latent[key] for key in _SIZE_NOTES if key in latent}
        samples = fix_empty_latent_channels(self._model, latent["samples"], **notes)
        return latent | {"samples": samples}

    def reference(self, source: Latent | Tensor, size: torch.Size) -> Tensor:
        """A LATENT or an IMAGE as the model's latents, cropped and resized to `size` (h, w)."""
        if isinstance(source, Tensor):
            height, width = (side * self.pixels_per_latent for side in size)
            return self.encode(as_pictures(source), (height, width))
        if not self.planes(source["samples"], "reference").any():
            raise ValueError("the reference is an empty latent: connect a picture")
        return cover(self._scaled(source["samples"]), size)

    def decode(self, latents: Tensor) -> Tensor:
        """The model's latents (N, C, h, w) as an RGB IMAGE."""
        raw = self._format.process_out(self._with_frames(latents))
        # One at a time, and a video VAE gives (1, frames, H, W, C).
        images = [self._vae.decode(one) for one in raw.split(1)]
        return torch.cat([image.flatten(0, -4)[:1, :, :, :3] for image in images]).float()

    def decode_layouts(self, layouts: Tensor) -> Tensor:
        """Like `decode`, for the smooth latents of a preview."""
        pictures = without_stripes(self.decode(layouts).movedim(-1, 1), layouts)
        return pictures.clamp(0, 1).movedim(1, -1)

    def encode_one(self, picture: Tensor) -> Tensor:
        """(1, 3, H, W) from −1 to 1. A video VAE would take a batch for one video."""
        return self._scaled(self._vae.encode(picture.movedim(1, -1) / 2 + 0.5))

    def _scaled(self, samples: Tensor) -> Tensor:
        planes = (samples[:, :, 0] if samples.ndim == 5 else samples).float().cpu()
        return self._format.process_in(self._with_frames(planes)).reshape(planes.shape)

    def _with_frames(self, planes: Tensor) -> Tensor:
        return planes[:, :, None] if self._format.latent_dimensions == 3 else planes


def as_pictures(image: Tensor) -> Tensor:
    """An IMAGE as (N, C, H, W) from −1 to 1. Alpha is dropped, as VAE Encode drops it."""
    return image[..., :3].movedim(-1, 1).float().cpu() * 2 - 1
