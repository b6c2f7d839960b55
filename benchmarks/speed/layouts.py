"""`search` and `sample` at 3×64×64 with 15×15 patches, each beside the plain way to do it."""

import argparse
import statistics
import timeit
from collections.abc import Callable

import torch

from benchmarks.quality.diffusion.inputs import references
from benchmarks.quality.diffusion.report import print_table
from patchpca import PatchPCA, diffusion

SHAPE = (3, 64, 64)


def timed(function: Callable[[], object], repeats: int) -> float:
    return statistics.median(timeit.repeat(function, number=1, repeat=repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20_000)
    parser.add_argument("--noises", type=int, default=64)
    parser.add_argument(
        "--peer-noises", type=int, help="run unfold/fold on only so many, and compare rates"
    )
    arguments = parser.parse_args()
    prior, unfolding = PatchPCA.load("rgb"), PatchPCA.load("rgb", backend="reference")
    photo, seeds = references(None, 1, SHAPE[1:]), range(arguments.seeds)
    noise = diffusion.noise(range(arguments.noises), SHAPE)
    peer_noise = noise[: arguments.peer_noises]

    def draw_only() -> None:
        for seed in seeds:
            torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))

    searching = len(seeds) / timed(lambda: diffusion.search(photo, prior, seeds, SHAPE), 3)
    drawing = len(seeds) / timed(draw_only, 3)
    fused = len(noise) / timed(lambda: diffusion.sample(prior, noise), 5)
    # One noise at a time is unfold/fold's best case: all 64 need a gigabyte for each temporary.
    slow: list[torch.Tensor] = []
    unfolded = len(peer_noise) / timed(
        lambda: slow.extend(diffusion.sample(unfolding, one) for one in peer_noise), 1
    )
    difference = (torch.stack(slow) - diffusion.sample(prior, peer_noise)).abs().max()

    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}\n")
    rows = [
        ("search", f"{searching:,.0f} seeds", "drawing the noise alone", f"{drawing:,.0f}"),
        ("sample", f"{fused:.1f} images", "the sampler on unfold/fold", f"{unfolded:.3f}"),
    ]
    ratios = (f"{searching / drawing:.2f}×", f"{fused / unfolded:.0f}×")
    header = ("function", "a second", "peer", "a second", "ratio")
    print_table(header, [(*row, ratio) for row, ratio in zip(rows, ratios, strict=True)])
    print(f"\nThe two samplers differ by at most {difference:.1e}.")


if __name__ == "__main__":
    main()
