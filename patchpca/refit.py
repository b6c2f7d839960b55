"""Fits the shipped models from a folder of photos: `python -m patchpca.refit PHOTOS [NAME ...]`."""

import argparse
import math
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import skimage.io
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from patchpca.diffusion.networks import load_vae
from patchpca.diffusion.vaes import latent_space
from patchpca.models.adaptive import QUALITIES, AdaptivePatchPCA
from patchpca.models.fixed import SHIPPED_PRIORS, PatchPCA
from patchpca.training.filters import luma
from patchpca.training.recipe import Recipe
from patchpca.training.stacks import VOLUME_STEPS, fit_volume_model

_VAES = {"sd-vae": "stabilityai/sd-vae-ft-mse", "sdxl-vae": "stabilityai/sdxl-vae"}
_PARTS = ("noise", "balanced", "fast", "best")  # each needs only those before it
# The files of a kind follow each other, so that its recipe is run once.
_FITTED = (*(f"gray-{part}" for part in _PARTS), *(f"rgb-{part}" for part in (*_PARTS, "tone")))
NAMES = (*SHIPPED_PRIORS, *_FITTED, "volume")


def read_photos(folder: Path) -> list[Tensor]:
    """The folder's 8-bit RGB photos as (3, H, W) in [0, 1]."""
    pixels = (torch.from_numpy(skimage.io.imread(path)) for path in sorted(folder.iterdir()))
    return [photo.permute(2, 0, 1)[:3] / 255 for photo in pixels]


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


def fit_vae_prior(name: str, photos: list[Tensor], device: str) -> PatchPCA:
    """Each photo's central square at 384 pixels: enough patches for their plain covariance."""
    vae = load_vae(_VAES[name]).to(device)
    space = latent_space(vae)
    # bfloat16 halves the time on a recent CPU. SDXL's VAE is meant to run in float32.
    with torch.autocast(vae.device.type, torch.bfloat16, enabled=name == "sd-vae"):
        latents = (space.encode(photo * 2 - 1, 384) for photo in photos)
        return PatchPCA.fit(latents, 15, metadata=space.identity)


class Refit:
    def __init__(self, photos: list[Tensor], names: list[str], device: str, effort: float) -> None:
        self.photos, self.names, self.device, self.effort = photos, names, device, effort
        # Only the last is held, since each has gigabytes of examples.
        self._recipe_for = lru_cache(1)(self._new_recipe)

    def write(self, name: str, path: Path) -> None:
        kind, _, part = name.partition("-")
        if name in _VAES:
            fit_vae_prior(name, self.photos, self.device).save(path)
        elif name == "volume":
            fit_volume_model(self.photos, math.ceil(VOLUME_STEPS * self.effort)).save(path)
        elif not part:
            photos = list(map(luma, self.photos)) if kind == "gray" else self.photos
            PatchPCA.fit(thumbnails(photos), 15, value_range=(-1, 1)).save(path)
        elif part in QUALITIES:
            AdaptivePatchPCA(self._recipe_for(kind).denoiser(part).passes()).save(path)
        else:
            recipe = self._recipe_for(kind)
            network = recipe.estimator() if part == "noise" else recipe.tone_network()
            save_file(network.state_dict(), path)

    def _new_recipe(self, kind: str) -> Recipe:
        kept = [part for part in _PARTS if f"{kind}-{part}" not in self.names]
        return Recipe(self.photos, 1 if kind == "gray" else 3, self.effort, kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--device", default="cpu", help="where the VAE runs")
    parser.add_argument("--effort", type=float, default=1, help="multiplies steps and examples")
    parser.add_argument("--output", type=Path, default=Path("weights"), help="a folder")
    parser.add_argument("--overwrite", action="store_true", help="replace existing models")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no shipped model is called {', '.join(unknown)}")
    names = sorted(arguments.names, key=NAMES.index)
    paths = {name: arguments.output / f"{name}.safetensors" for name in names}
    for path in paths.values():
        if path.exists() and not arguments.overwrite:
            parser.error(f"'{path}' exists already; pass --overwrite to replace it")
    refit = Refit(read_photos(arguments.folder), names, arguments.device, arguments.effort)
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, path in paths.items():
        start = time.perf_counter()
        refit.write(name, path)
        print(f"{path}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # gradients underflow often, and the CPU is slow with those
    main()
