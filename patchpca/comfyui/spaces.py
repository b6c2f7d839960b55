"""ComfyUI's IMAGEs and LATENTs to and from the latents that a diffusion model sees."""

from typing import Any

import torch
from torch import Tensor

from patchpca.comfyui.node import tracked
from patchpca.comfyui.scaling import Scaling
from patchpca.diffusion.inputs import cover
from patchpca.diffusion.latents import LatentSpace, without_stripes
from patchpca.models.fixed import PatchPCA

Latent = dict[str, Any]


class VAESpace(LatentSpace):
    """The latents of a ComfyUI VAE, scaled as a model sees them."""

    def __init__(self, vae: Any, scaling: Scaling) -> None:
        self._vae, self.scaling = vae, scaling
        super().__init__(f"{scaling.family or 'a VAE'} in ComfyUI", self.encode_one)

    @property
    def identity(self) -> dict[str, str]:
        return super().identity | self.scaling.record

    def suits(self, prior: PatchPCA) -> bool:
        if not prior.channels == self._vae.latent_channels == len(self.scaling.scale):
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
                f"the {name} has {planes.shape[1]} channels and the prior's latents have "
                f"{self.channels}: use the same model and VAE for both"
            )
        return planes.float().cpu()

    def as_sampled(self, latent: Latent) -> Latent:
        """`latent` as a sampler takes it, which fits an empty one to the model's latents."""
        samples = latent["samples"]
        if not samples.is_nested and samples.ndim > 3 and not samples.any():
            # Newer versions of ComfyUI note how many pixels an empty latent's size assumed.
            pixels = latent.get("downscale_ratio_spacial") or self.pixels_per_latent
            size = (round(side * pixels / self.pixels_per_latent) for side in samples.shape[-2:])
            samples = samples.new_zeros(len(samples), self.channels, *samples.shape[2:-2], *size)
        planes = self.planes(samples, "latent")
        return latent | {"samples": self._with_frames(planes).to(samples.dtype)}

    def reference(self, source: Latent | Tensor, size: torch.Size) -> Tensor:
        """A LATENT or an IMAGE as the model's latents, cropped and resized to `size` (h, w)."""
        if isinstance(source, Tensor):
            height, width = (side * self.pixels_per_latent for side in size)
            return self.encode(as_pictures(source), (height, width))
        if not self.planes(source["samples"], "reference").any():
            raise ValueError("the reference is an empty latent: connect a picture")
        return cover(self._scaled(source["samples"]), size)

    def decode_layouts(self, layouts: Tensor) -> Tensor:
        """The model's smooth latents (N, C, h, w), such as a preview's, as an RGB IMAGE."""
        raw = self._with_frames((layouts - self.scaling.offset) / self.scaling.scale)
        # One at a time, so that a cancel is heard. A video VAE gives (1, frames, H, W, C).
        images = [self._vae.decode(one) for one in tracked(raw.split(1), len(raw))]
        pictures = torch.cat([image.flatten(0, -4)[:1, :, :, :3] for image in images]).float()
        return without_stripes(pictures.movedim(-1, 1), layouts).clamp(0, 1).movedim(1, -1)

    def encode_one(self, picture: Tensor) -> Tensor:
        """(1, 3, H, W) from −1 to 1. A video VAE would take a batch for one video."""
        return self._scaled(self._vae.encode(picture.movedim(1, -1) / 2 + 0.5))

    def _scaled(self, samples: Tensor) -> Tensor:
        planes = (samples[:, :, 0] if samples.ndim == 5 else samples).float().cpu()
        return planes * self.scaling.scale + self.scaling.offset

    def _with_frames(self, planes: Tensor) -> Tensor:
        return planes[:, :, None] if self._vae.latent_dim == 3 else planes


def as_pictures(image: Tensor) -> Tensor:
    """An IMAGE as (N, C, H, W) from −1 to 1. Alpha is dropped, as VAE Encode drops it."""
    return image[..., :3].movedim(-1, 1).float().cpu() * 2 - 1
