"""Do two denoisers make the same layout from the same noise?"""

import argparse
from pathlib import Path

from torch import Tensor

from benchmarks.quality.diffusion.inputs import Network, options, recorded_ffhq
from benchmarks.quality.diffusion.measures import mse, other_seeds, ssim
from benchmarks.quality.diffusion.report import draw, print_table, spread
from patchpca import PatchPCA, diffusion
from patchpca.models.fixed import SHIPPED_PRIORS

HEADER = ("pair", "SSIM, same seed", "SSIM, random pairs", "MSE, same seed", "MSE, random pairs")
PAPER = (
    ("paper: Patch PCA, ImageNet", "0.474 ± 0.137", "0.031", "0.049", "0.115"),
    ("paper: Patch PCA, FFHQ", "0.473 ± 0.077", "0.029", "0.045", "0.114"),
    ("paper: Patch PCA, AFHQ", "0.548 ± 0.084", "0.029", "0.036", "0.104"),
)


def load(name: str, arguments: argparse.Namespace) -> PatchPCA | Network:
    is_prior = name in SHIPPED_PRIORS or Path(name).is_file()
    return PatchPCA.load(name) if is_prior else Network(name, arguments)


def run(denoiser: PatchPCA | Network, noise: Tensor) -> Tensor:
    return denoiser(noise) if isinstance(denoiser, Network) else diffusion.sample(denoiser, noise)


def main() -> None:
    parser = options(f"{__doc__} --prior and --network each take either kind.", "agreement", 64)
    parser.add_argument("data", type=Path, nargs="?", help="compare with DATA/edm-ffhq instead")
    arguments = parser.parse_args()
    first = load(arguments.prior, arguments)
    if arguments.data:
        name = "EDM FFHQ"
        noise, theirs = (part[: arguments.count] for part in recorded_ffhq(arguments.data))
    else:
        name, second = arguments.network, load(arguments.network, arguments)
        shapes = [one.shape for one in (first, second) if isinstance(one, Network)]
        noise = diffusion.noise(
            range(arguments.count), shapes[0] if shapes else (first.channels, 64, 64)
        )
        theirs = run(second, noise)
    ours = run(first, noise)

    row = [f"{arguments.prior}, {name}"]
    for measure in (ssim, mse):
        row += [spread(measure(ours, theirs)), spread(other_seeds(measure, ours, theirs))]
    print_table(HEADER, [row, *PAPER])
    columns = {Path(name).name: theirs, f"{Path(arguments.prior).name} sample": ours}
    if isinstance(first, PatchPCA):
        columns["preview"] = diffusion.preview(noise, first)
    draw(arguments.figure, columns)


if __name__ == "__main__":
    main()
