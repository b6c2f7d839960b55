"""Steering a network toward reference photos by editing its noise, at several strengths."""

from pathlib import Path

from benchmarks.quality.diffusion.inputs import Network, options, references
from benchmarks.quality.diffusion.measures import contrast, correlation
from benchmarks.quality.diffusion.report import draw, print_table, spread
from patchpca import PatchPCA, diffusion

HEADER = ("strength", "correlation", "without tint", "contrast / references'", "noise deviation")


def main() -> None:
    parser = options(__doc__, "editing", 32)
    parser.add_argument("data", type=Path, nargs="?", help="use DATA/cbsd68, not scikit-image's")
    parser.add_argument("--strengths", type=float, nargs="+", default=[0, 0.3, 0.5, 0.7, 0.9])
    arguments = parser.parse_args()
    prior, network = PatchPCA.load(arguments.prior), Network(arguments.network, arguments)
    photos = references(arguments.data, arguments.count, network.shape[1:])
    noise = diffusion.noise(range(len(photos)), network.shape)

    columns, rows = {"reference": photos}, []
    for strength in arguments.strengths:
        edited = diffusion.align(noise, photos, prior, strength)
        images = columns[f"strength {strength:g}"] = network(edited)
        rows.append(
            (
                f"{strength:g}",
                spread(correlation(images, photos)),
                spread(correlation(images, photos, per_channel=True)),
                f"{contrast(images).mean() / contrast(photos).mean():.2f}",
                f"{edited.std():.3f}",
            )
        )
    print_table(HEADER, rows)
    print("\nNo numbers of the paper's are known for this experiment.")
    draw(arguments.figure, columns)


if __name__ == "__main__":
    main()
