"""The space that a command's noise lives in: pixels or latents, with the models that go with it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchpca import diffusion, files
from patchpca.cli.bars import counting, tracked
from patchpca.cli.parsing import height_and_width
from patchpca.diffusion.inputs import check_prior, cover
from patchpca.diffusion.latents import is_latent
from patchpca.diffusion.networks import load_pipeline, load_vae
from patchpca.diffusion.vaes import pixels_per_latent
from patchpca.models.fixed import PatchPCA
from patchpca.ops.dispatch import best_device

# A layout is smooth and is shown small, so decoding more latents than this only costs time.
_LAYOUT_SIDE = 24
_BATCH = 8


class NoiseSpace:
    black: float
    white: float

    def __init__(
        self, prior: str | None, size: str | None, vae: str | None, network: str | None
    ) -> None:
        pixels = height_and_width(size) if size else None
        self.pipeline = load_pipeline(network).to(best_device()) if network else None
        grey = self.pipeline is not None and self.pipeline.unet.config.in_channels == 1
        self.prior = PatchPCA.load(prior or ("sd-vae" if vae else "gray" if grey else "rgb"))
        if self.pipeline is not None:
            check_prior(self.prior, "network", self.pipeline.unet.config.in_channels)
        self.vae = self._load_vae(vae)
        self.channels = self.prior.channels if self.vae is None else self.vae.config.in_channels
        if self.channels not in (1, 3):
            raise ValueError(f"the prior has {self.channels} channels and pictures have 1 or 3")

        factor = 1 if self.vae is None else pixels_per_latent(self.vae)
        side = 64 if self.pipeline is None else self.pipeline.unet.config.sample_size or 64
        height, width = (side, side) if isinstance(side, int) else side
        self.pixels = pixels or (height * factor, width * factor)
        if self.pipeline is not None:
            multiple = factor * 2 ** (len(self.pipeline.unet.config.block_out_channels) - 1)
        else:
            multiple = factor
        if any(side % multiple for side in self.pixels):
            raise ValueError(f"--size must be a multiple of {multiple} for this model, not {size}")
        self.shape = (self.prior.channels, self.pixels[0] // factor, self.pixels[1] // factor)
        self.black, self.white = self.prior.value_range or (-1.0, 1.0)

    def _load_vae(self, name: str | None) -> Any:
        vae = load_vae(name) if name else getattr(self.pipeline, "vqvae", None)
        if vae is None and is_latent(self.prior):
            vae = load_vae(self.prior.metadata["vae"])
        if vae is not None:
            diffusion.check_vae(self.prior, vae.to(best_device()))
        return vae

    def read(self, path: Path) -> Tensor:
        """The part of a picture that the noise covers, (C, H, W) in [0, 1]."""
        return cover(files.read_picture(path, self.channels)[None], self.pixels)[0]

    def reference(self, picture: Tensor) -> Tensor:
        scaled = self.black + picture * (self.white - self.black)
        return scaled if self.vae is None else diffusion.encode(scaled, self.vae, self.pixels)

    def layouts(self, noise: Tensor) -> list[Tensor]:
        layouts = diffusion.preview(noise, self.prior)
        shrink = _LAYOUT_SIDE / max(self.shape[1:])
        if self.vae is not None and shrink < 1:
            layouts = cover(layouts, [max(round(side * shrink), 1) for side in self.shape[1:]])
        return self._pictures(layouts, self.black, self.white, smooth=True)

    def samples(self, noise: Tensor) -> list[Tensor]:
        batches = tracked(noise.split(_BATCH), "Sampling")
        samples = torch.cat([diffusion.sample(self.prior, batch) for batch in batches])
        return self._pictures(samples, self.black, self.white)

    def generations(self, noise: Tensor, steps: int) -> list[Tensor]:
        assert self.pipeline is not None
        unet, scheduler, batches = self.pipeline.unet, self.pipeline.scheduler, noise.split(_BATCH)
        with counting("Generating", steps * len(batches)) as advance:
            made = [
                diffusion.generate(unet, scheduler, z, steps, progress=advance) for z in batches
            ]
        return self._pictures(torch.cat(made), -1, 1)

    def _pictures(
        self, x: Tensor, black: float, white: float, smooth: bool = False
    ) -> list[Tensor]:
        if self.vae is not None:
            latents = tracked(x, "Decoding")
            x = torch.cat([diffusion.decode(one, self.vae, smooth=smooth) for one in latents])
        return list((x - black) / (white - black))
