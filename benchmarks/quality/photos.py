"""Print the PSNR of `patchpca.denoise` on public test sets.

    python -m benchmarks.quality.photos DATA [--every N] [--parts given blind real clean]

DATA holds the clean images cbsd68/ and set12/, and the real noise of cc15/, sidd/ and fmd/ as
pairs named *_real and *_mean. Added noise is Gaussian and unclipped, and results are clipped to
the range. Clean and real images are denoised as 8-bit integers.
A figure is the images' mean PSNR.
"""

from argparse import ArgumentParser, RawTextHelpFormatter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from skimage.io import imread

import patchpca
from patchpca.bench.workloads import QUALITIES

SIGMAS = (15, 25, 50)
PARTS = ("given", "blind", "real", "clean")
# Far above any visible change. It keeps one untouched image from making a mean infinite.
HIGHEST_PSNR = 60.0


def read(paths: Iterable[Path]) -> list[np.ndarray]:
    return [imread(path) for path in paths]


def psnr(result: np.ndarray, clean: np.ndarray) -> float:
    error = np.mean((result.astype(np.float32).clip(0, 255) - clean) ** 2, dtype=np.float64)
    return float(-10 * np.log10(max(error / 255**2, 10 ** (-HIGHEST_PSNR / 10))))


def score(inputs: Iterable[np.ndarray], clean: list[np.ndarray], **options: Any) -> float:
    results = (patchpca.denoise(image, **options) for image in inputs)
    return float(np.mean([psnr(*pair) for pair in zip(results, clean, strict=True)]))


def with_noise(images: list[np.ndarray], sigma: float) -> Iterable[np.ndarray]:
    random = np.random.default_rng(0)
    return (image + sigma * random.standard_normal(image.shape, np.float32) for image in images)


def report(label: str, figures: Iterable[float]) -> None:
    print(f"{label:<52}", " / ".join(f"{figure:.2f}" for figure in figures), flush=True)


def options(description: str, parts: Sequence[str]) -> ArgumentParser:
    parser = ArgumentParser(description=description, formatter_class=RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--qualities", nargs="+", choices=QUALITIES, default=QUALITIES)
    return parser


def main() -> None:
    parser = options(__doc__, PARTS)
    parser.add_argument("--every", type=int, default=1, help="use every Nth image")
    args = parser.parse_args()

    def files(pattern: str) -> list[Path]:
        found = sorted(args.data.glob(pattern))
        if not found:
            parser.error(f"nothing matches {args.data / pattern}")
        return found[:: args.every]

    sets = {"CBSD68": read(files("cbsd68/*")), "Set12": read(files("set12/*"))}
    levels = "σ = " + " / ".join(map(str, SIGMAS))
    for name, clean in sets.items():
        for quality in args.qualities if "given" in args.parts else ():
            figures = (score(with_noise(clean, s), clean, sigma=s, quality=quality) for s in SIGMAS)
            report(f"{name}, {quality}, {levels}", figures)
        if "blind" in args.parts:
            figures = (score(with_noise(clean, sigma), clean) for sigma in SIGMAS)
            report(f"{name}, balanced, {levels} not given", figures)
        if "clean" in args.parts:
            each = [score([image], [image]) for image in clean]
            report(f"{name}, balanced, clean input: mean / worst", [np.mean(each), min(each)])
    for name in ("cc15", "sidd", "fmd") if "real" in args.parts else ():
        noisy, clean = read(files(f"{name}/*_real.*")), read(files(f"{name}/*_mean.*"))
        report(f"{name}, the input", [float(np.mean(list(map(psnr, noisy, clean))))])
        for quality in args.qualities:
            report(f"{name}, {quality}, σ not given", [score(noisy, clean, quality=quality)])


if __name__ == "__main__":
    main()
