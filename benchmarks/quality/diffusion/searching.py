"""How well a network's image from the best of many seeds matches a reference photo."""

from pathlib import Path

import torch

from benchmarks.quality.diffusion.inputs import Network, options, references
from benchmarks.quality.diffusion.measures import correlation
from benchmarks.quality.diffusion.report import draw, print_table, spread
from patchpca import PatchPCA, diffusion


def main() -> None:
    parser = options(__doc__, "searching", 32)
    parser.add_argument("data", type=Path, nargs="?", help="use DATA/cbsd68, not scikit-image's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10_000])
    arguments = parser.parse_args()
    prior, network = PatchPCA.load(arguments.prior), Network(arguments.network, arguments)
    photos = references(arguments.data, arguments.count, network.shape[1:])

    images = network(diffusion.noise(range(len(photos)), network.shape))
    columns = {"reference": photos, "any seed": images}
    rows = [(1, "", spread(correlation(images, photos)))]
    for count in arguments.seeds:
        best = [diffusion.search(photo, prior, range(count), network.shape)[0] for photo in photos]
        seeds, scores = zip(*best, strict=True)
        noise = diffusion.noise(seeds, network.shape)
        images = columns[f"best of {count}"] = network(noise)
        columns[f"preview, {count}"] = diffusion.preview(noise, prior)
        rows.append((count, spread(torch.tensor(scores)), spread(correlation(images, photos))))
    print_table(("seeds", "best score", "correlation of its generation"), rows)
    draw(arguments.figure, columns)


if __name__ == "__main__":
    main()
