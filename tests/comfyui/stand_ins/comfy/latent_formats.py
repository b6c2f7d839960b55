import torch


class Format:
    latent_channels, latent_dimensions, spacial_downscale_ratio = 4, 2, 8
    shift, scale = 0.0, 1.0

    def process_in(self, latent):
        return (latent - self.shift) * self.scale

    def process_out(self, latent):
        return latent / self.scale + self.shift


class SD15(Format):
    scale = 0.18215


class SDXL(Format):
    scale = 0.13025


class SD3(Format):
    latent_channels, shift, scale = 16, 0.0609, 1.5305


class Flux(Format):
    latent_channels, shift, scale = 16, 0.1159, 0.3611


class Flux2(Format):
    latent_channels, spacial_downscale_ratio = 128, 16


class Wan21(Format):
    """Each channel has its own numbers, shaped for (N, C, frames, h, w). The real one has 16."""

    latent_channels, latent_dimensions = 3, 3
    shift = torch.tensor([-8.0, 1.0, 5.0]).view(1, 3, 1, 1, 1)
    scale = torch.tensor([0.1, 0.3, 0.9]).view(1, 3, 1, 1, 1)


class StableAudio1(Format):
    latent_channels, latent_dimensions = 64, 1
