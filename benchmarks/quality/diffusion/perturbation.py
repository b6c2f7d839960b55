"""Changes of equal norm to the leading and to the trailing components of the noise."""

import torch
from scipy.optimize import brentq
from torch import Tensor

from benchmarks.quality.diffusion.inputs import Network, options
from benchmarks.quality.diffusion.measures import mse, ssim
from benchmarks.quality.diffusion.report import draw, print_table, spread
from patchpca import PatchPCA, diffusion


def main() -> None:
    parser = options(__doc__, "perturbation", 32)
    parser.add_argument("--components", type=int, default=32, help="how many at each end")
    arguments = parser.parse_args()
    prior, network = PatchPCA.load(arguments.prior), Network(arguments.network, arguments)
    noise = diffusion.noise(range(arguments.count), network.shape)
    k = arguments.components
    ends = {f"leading {k}": slice(k), f"trailing {k}": slice(-k, None)}

    def perturbed(components: slice, amount: float) -> Tensor:
        return diffusion.perturb(noise, prior, components, amount, torch.Generator().manual_seed(0))

    def change(edited: Tensor) -> float:
        return (edited - noise).square().mean().sqrt().item()

    norm = min(change(perturbed(components, 1)) for components in ends.values())
    columns, rows = {"original": network(noise)}, []
    for label, components in ends.items():
        amount = brentq(lambda a, chosen: change(perturbed(chosen, a)) - norm, 0, 1, (components,))
        edited = perturbed(components, amount)
        columns[label] = network(edited)
        scores = [spread(measure(columns[label], columns["original"])) for measure in (ssim, mse)]
        rows.append((label, f"{amount:.3f}", f"{change(edited):.3f}", *scores))
    print_table(("components", "amount", "RMS change", "SSIM to the original", "MSE"), rows)
    print("\nNo numbers of the paper's are known for this experiment.")
    draw(arguments.figure, columns)


if __name__ == "__main__":
    main()
