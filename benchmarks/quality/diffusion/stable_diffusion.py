"""`preview` and `search` against real Stable Diffusion 1.5 images of known seed.

DATA/sd15.npz holds the `seeds` of 512×512 images, and their `latents`, scaled and reduced to
4×32×32. Correlations are between latents on a grid of block means, without each channel's mean.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.quality.diffusion.measures import correlation, other_seeds
from benchmarks.quality.diffusion.report import print_table, spread
from patchpca import PatchPCA, diffusion

SHAPE = (4, 64, 64)
GRIDS = (4, 8, 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--prior", default="sd-vae")
    parser.add_argument("--seeds", type=int, default=10_000, help="how many to search")
    arguments = parser.parse_args()
    prior, recorded = PatchPCA.load(arguments.prior), np.load(arguments.data / "sd15.npz")
    seeds = recorded["seeds"].tolist()
    images = F.interpolate(torch.from_numpy(recorded["latents"]).float(), SHAPE[1:])

    def previews(chosen: list[int]) -> Tensor:
        return diffusion.preview(diffusion.noise(chosen, SHAPE), prior)

    # Each image in turn is the reference. Its own seed is hidden among the searched ones.
    found, best_new, best_recorded = 0, [], []
    for seed, image in zip(seeds, images, strict=True):
        ranking = diffusion.search(image, prior, {seed, *range(arguments.seeds)}, SHAPE, top=2)
        found += ranking[0][0] == seed
        best_new.append(next(other for other, _ in ranking if other != seed))
        best_recorded.append(diffusion.search(image, prior, set(seeds) - {seed}, SHAPE)[0][0])

    matches = [partial(correlation, pool=SHAPE[1] // grid, per_channel=True) for grid in GRIDS]

    def row(label: str, latents: Tensor) -> list[str]:
        return [label, *(spread(match(latents, images)) for match in matches)]

    mismatched = (other_seeds(match, previews(seeds), images, len(seeds)) for match in matches)
    others = f"the best of the other {len(seeds) - 1} recorded seeds"
    rows = [
        row("the preview of its own seed", previews(seeds)),
        ["the previews of the other images' seeds", *map(spread, mismatched)],
        row(f"the preview of the best of {arguments.seeds:,} seeds", previews(best_new)),
        row(f"the preview of {others}", previews(best_recorded)),
        row("the real image of that seed", images[[seeds.index(s) for s in best_recorded]]),
    ]
    print_table(("a real image against", *(f"{grid}×{grid}" for grid in GRIDS)), rows)
    print(
        f"\nIts own seed came first among {arguments.seeds:,} for {found} of {len(seeds)} images."
    )


if __name__ == "__main__":
    main()
