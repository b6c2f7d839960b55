"""The options, network and reference pictures that the experiments share."""

import argparse
import hashlib
from pathlib import Path

import numpy as np
import skimage.data
import torch
from torch import Tensor

from patchpca import diffusion, files
from patchpca.diffusion.inputs import cover
from patchpca.diffusion.networks import load_pipeline

CIFAR = "google/ddpm-cifar10-32"
PHOTOS = ("astronaut", "coffee", "chelsea", "rocket")


def options(description: str, name: str, count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--prior", default="rgb")
    parser.add_argument("--network", default=CIFAR, help="an unconditional diffusers pipeline")
    parser.add_argument("--count", type=int, default=count, help="images for each figure measured")
    parser.add_argument("--steps", type=int, default=20, help="the network's DDIM steps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="run the network under autocast")
    parser.add_argument("--cache", type=Path, help="a folder in which to keep generations")
    parser.add_argument("--figure", type=Path, default=Path(f"build/figures/{name}.png"))
    return parser


class Network:
    """From noise to a network's images, by DDIM."""

    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.name, self.arguments = name, arguments
        self.pipeline = load_pipeline(name).to(arguments.device)
        self.pipeline.unet.to(memory_format=torch.channels_last)  # faster on a CPU
        config = self.pipeline.unet.config
        self.shape = (config.in_channels, config.sample_size, config.sample_size)

    def __call__(self, noise: Tensor) -> Tensor:
        return torch.cat([self._cached(batch) for batch in noise.split(8)])

    def _cached(self, noise: Tensor) -> Tensor:
        if self.arguments.cache is None:
            return self._generate(noise)
        settings = repr((self.name, self.arguments.steps, self.arguments.bfloat16)).encode()
        path = self.arguments.cache / hashlib.sha256(settings + noise.numpy().tobytes()).hexdigest()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(self._generate(noise), path)
        return torch.load(path)

    def _generate(self, noise: Tensor) -> Tensor:
        unet, scheduler = self.pipeline.unet, self.pipeline.scheduler
        with torch.autocast(unet.device.type, torch.bfloat16, enabled=self.arguments.bfloat16):
            return diffusion.generate(unet, scheduler, noise, self.arguments.steps)


def references(data: Path | None, count: int, size: tuple[int, ...]) -> Tensor:
    """`count` photos from −1 to 1: spread evenly over data/cbsd68, or else scikit-image's four."""
    if data is None:
        arrays = (getattr(skimage.data, name)() for name in PHOTOS[:count])
        photos = [torch.from_numpy(array).permute(2, 0, 1) / 255 for array in arrays]
    else:
        paths = files.find_images([data / "cbsd68"])
        photos = [files.read_picture(p, 3) for p in paths[:: max(len(paths) // count, 1)][:count]]
    return torch.cat([cover(photo[None], size) for photo in photos]) * 2 - 1


def recorded_ffhq(data: Path) -> tuple[Tensor, Tensor]:
    """The noise and the images of data/edm-ffhq."""
    noise = torch.from_numpy(np.load(data / "edm-ffhq" / "noise.npy")).float()
    grid, side = files.read_picture(data / "edm-ffhq" / "images.png", 3), noise.shape[-1]
    images = grid.unfold(1, side, side).unfold(2, side, side).flatten(1, 2).transpose(0, 1)
    return noise, images * 2 - 1
