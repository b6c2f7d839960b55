"""Fits the shipped models from a folder of photos: `python -m patchpca.refit PHOTOS [NAME ...]`."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import skimage.io
import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.diffusion.latents import fit_latent_prior
from patchpca.diffusion.networks import load_vae
from patchpca.models.adaptive import QUALITIES, SHIPPED_MODELS, AdaptivePatchPCA
from patchpca.models.fixed import SHIPPED_PRIORS, PatchPCA
from patchpca.training import DEFAULT_STEPS

LUMA = torch.tensor([0.299, 0.587, 0.114])


def read_photos(folder: Path) -> list[Tensor]:
    """The folder's 8-bit RGB photos as (3, H, W) in [0, 1]."""
    pixels = (torch.from_numpy(skimage.io.imread(path)) for path in sorted(folder.iterdir()))
    return [photo.permute(2, 0, 1)[:3] / 255 for photo in pixels]


def to_gray(photo: Tensor) -> Tensor:
    return torch.einsum("c,chw->hw", LUMA, photo)[None]


def thumbnails(photos: list[Tensor], count: int = 660, side: int = 64) -> Iterator[Tensor]:
    """Random square crops reduced to the scale at which pixel diffusion models see a scene."""
    generator = torch.Generator().manual_seed(0)
    for index in range(count):
        photo = photos[index % len(photos)]
        share, down, across, flip = torch.rand(4, generator=generator).tolist()
        size = round(min(photo.shape[1:]) * (0.3 + 0.7 * share))
        top, left = round(down * (photo.shape[1] - size)), round(across * (photo.shape[2] - size))
        crop = photo[None, :, top : top + size, left : left + size]
        crop = crop.flip(3) if flip < 0.5 else crop
        yield F.interpolate(crop, (side, side), mode="bilinear", antialias=True) * 2 - 1


def at_other_scales(photos: list[Tensor]) -> Iterator[Tensor]:
    """Each photo at several sizes, some with the halved colour resolution of JPEG and cameras."""
    for index, photo in enumerate(photos):
        for variant, scale in enumerate((1, 1, 0.7, 0.5, 1.4)):
            image = F.interpolate(photo[None], scale_factor=scale, mode="bicubic", antialias=True)
            if (index + variant) % 5 < 3:
                grey = image.mean(1, keepdim=True)
                colour = F.avg_pool2d(image - grey, 2)
                image = grey + F.interpolate(colour, image.shape[2:], mode="bilinear")
            yield image


def fit_sd_vae(photos: list[Tensor], device: str) -> PatchPCA:
    """Each photo's central square at 384 pixels. bfloat16 halves the time on a recent CPU."""
    vae = load_vae("stabilityai/sd-vae-ft-mse").to(device)
    with torch.autocast(vae.device.type, torch.bfloat16):
        return fit_latent_prior((photo * 2 - 1 for photo in photos), vae, 384)


def fit_shipped(name: str, photos: list[Tensor], device: str) -> PatchPCA | AdaptivePatchPCA:
    if name == "sd-vae":
        return fit_sd_vae(photos, device)
    kind, _, quality = name.partition("-")
    photos = [to_gray(photo) for photo in photos] if kind == "gray" else photos
    if quality:
        steps = {"gray-balanced": 3000, "gray-best": 7000}.get(name, DEFAULT_STEPS)
        return AdaptivePatchPCA.fit(at_other_scales(photos), quality, steps=steps, device=device)
    return PatchPCA.fit(thumbnails(photos), 15, value_range=(-1, 1))


def main() -> None:
    names = [*SHIPPED_PRIORS, *(f"{kind}-{q}" for kind in SHIPPED_MODELS for q in QUALITIES)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=names, help=f"any of {', '.join(names)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("weights"), help="a folder")
    parser.add_argument("--overwrite", action="store_true", help="replace existing models")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no shipped model is called {', '.join(unknown)}")
    paths = {name: arguments.output / f"{name}.safetensors" for name in arguments.names}
    for path in paths.values():
        if path.exists() and not arguments.overwrite:
            parser.error(f"'{path}' exists already; pass --overwrite to replace it")
    photos = read_photos(arguments.folder)
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, path in paths.items():
        start = time.perf_counter()
        model = fit_shipped(name, photos, arguments.device)
        model.save(path)
        print(f"{path}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
