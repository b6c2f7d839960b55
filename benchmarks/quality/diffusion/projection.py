"""How much of a network's image is in the top components of its noise's patches?"""

from pathlib import Path

from benchmarks.quality.diffusion.inputs import Network, options, recorded_ffhq
from benchmarks.quality.diffusion.measures import correlation, other_seeds
from benchmarks.quality.diffusion.report import draw, print_table, spread
from patchpca import PatchPCA, diffusion


def main() -> None:
    parser = options(__doc__, "projection", 64)
    parser.add_argument("data", type=Path, nargs="?", help="use DATA/edm-ffhq, not the network")
    arguments = parser.parse_args()
    prior = PatchPCA.load(arguments.prior)
    if arguments.data:
        noise, images = (part[: arguments.count] for part in recorded_ffhq(arguments.data))
    else:
        network = Network(arguments.network, arguments)
        noise = diffusion.noise(range(arguments.count), network.shape)
        images = network(noise)

    # The mean patch is no part of the noise, and would tint every projection.
    views = {f"top {k}": prior.project(noise, k) - prior.project(0 * noise, k) for k in (1, 2, 8)}
    views |= {"whole noise": noise, "preview": diffusion.preview(noise, prior)}
    rows = [
        (label, spread(correlation(view, images)), spread(other_seeds(correlation, view, images)))
        for label, view in views.items()
    ]
    print_table(("view of the noise", "correlation, same seed", "random pairs"), rows)
    print("\nNo numbers of the paper's are known for this experiment.")
    shown = {label: view / (2 * view.std()) for label, view in views.items()}
    draw(arguments.figure, shown | {"network": images})


if __name__ == "__main__":
    main()
