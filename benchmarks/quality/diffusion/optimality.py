"""On single Gaussian patches the gain λ/(λ+σ²) reaches the least error, Σ λσ²/(λ+σ²)."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.quality.diffusion.report import print_table
from patchpca import PatchPCA

SIGMAS = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0)


def errors(prior: PatchPCA, sigma: float, count: int) -> dict[str, Tensor]:
    """The mean squared error of each gain. A patch is a whole image here, so nothing overlaps."""
    generator, p, spectrum = torch.Generator().manual_seed(0), prior.patch_size, prior.eigenvalues
    draws = torch.randn(2, count, len(spectrum), generator=generator)
    clean = prior.mean + (draws[0] * spectrum.sqrt()) @ prior.eigenvectors.T
    clean, noise = (part.view(count, -1, p, p) for part in (clean, draws[1]))
    noisy = clean + sigma * noise
    estimates = {
        "λ/(λ+σ²)": prior(noisy, sigma),
        "λ/(λ+σ²/2)": prior(noisy, sigma / 2**0.5),
        "λ/(λ+2σ²)": prior(noisy, sigma * 2**0.5),
        "1 where λ > σ²": prior.project(noisy, int((spectrum > sigma**2).sum())),
        "1": noisy,
    }
    theory = (spectrum * sigma**2 / (spectrum + sigma**2)).mean()
    return {"theory": theory} | {name: (x - clean).square().mean() for name, x in estimates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prior", default="rgb")
    parser.add_argument("--patch-size", type=int, default=7)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--figure", type=Path, default=Path("build/figures/optimality.png"))
    arguments = parser.parse_args()
    prior = PatchPCA.load(arguments.prior, arguments.patch_size, border="valid")
    results = [errors(prior, sigma, arguments.count) for sigma in SIGMAS]
    ratios = {
        gain: [float(result[gain] / result["theory"]) for result in results]
        for gain in list(results[0])[1:]
    }

    rows = [("the paper's least MSE", *(f"{result['theory']:.5f}" for result in results))]
    rows += [(f"gain {gain}", *(f"{r:.3f}×" for r in row)) for gain, row in ratios.items()]
    print_table(("σ", *map(str, SIGMAS)), rows)

    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "σ", "ylabel": "MSE / theory", "ylim": (0.95, 2)})
    for gain, row in ratios.items():
        axes.semilogx(SIGMAS, row, marker="o", label=gain)
    axes.legend(title="gain")
    arguments.figure.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.figure)
    print(f"\nFigure: {arguments.figure}")


if __name__ == "__main__":
    main()
