"""Do line art and blocks of colour steer layout, in pixels and in a VAE's latents?

Latents are judged by the prior's own sampler, not by a network.
"""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from benchmarks.quality.diffusion.inputs import Network, options
from benchmarks.quality.diffusion.measures import correlation
from benchmarks.quality.diffusion.report import draw, print_table, spread
from patchpca import PatchPCA, diffusion
from patchpca.diffusion.inputs import cover
from patchpca.diffusion.networks import load_vae

HEADER = ("reference", "noise", "judged by", "unedited", "edited", "noise deviation")


def drawings() -> dict[str, Tensor]:
    lines, blocks = Image.new("RGB", (512, 512), "white"), Image.new("RGB", (512, 512), "skyblue")
    pen = ImageDraw.Draw(lines)
    pen.rectangle((90, 250, 330, 450), outline="black", width=6)
    pen.line((60, 250, 210, 110, 360, 250), "black", width=6)
    pen.ellipse((370, 50, 470, 150), outline="black", width=6)
    pen = ImageDraw.Draw(blocks)
    pen.rectangle((0, 340, 512, 512), "forestgreen")
    pen.rectangle((80, 200, 280, 400), "firebrick")
    pen.ellipse((350, 40, 470, 160), "gold")
    return {
        name: torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
        for name, image in (("line art", lines), ("colour blocks", blocks))
    }


def main() -> None:
    parser = options(__doc__, "sketches", 8)
    parser.add_argument("--strength", type=float, default=0.9)
    parser.add_argument("--latent-prior", default="sd-vae")
    parser.add_argument("--sizes", type=int, nargs="*", default=[512, 1024], help="in pixels")
    arguments = parser.parse_args()
    prior, latent_prior = PatchPCA.load(arguments.prior), PatchPCA.load(arguments.latent_prior)
    network = Network(arguments.network, arguments)
    vae = load_vae(latent_prior.metadata["vae"]).to(arguments.device)
    rows, columns = [], {}

    def measure(name: str, reference: Tensor, chosen: PatchPCA) -> Tensor:
        """Correlations on an 8×8 grid, without each channel's mean: brightness earns nothing."""
        noise = diffusion.noise(range(arguments.count), reference.shape[1:])
        edited = diffusion.align(noise, reference, chosen, arguments.strength)
        made = [
            network(z) if chosen is prior else diffusion.sample(chosen, z) for z in (noise, edited)
        ]
        scores = [correlation(x, reference, x.shape[-1] // 8, per_channel=True) for x in made]
        shape, judge = (
            "×".join(map(str, noise.shape[1:])),
            "network" if chosen is prior else "prior",
        )
        rows.append((name, shape, judge, *map(spread, scores), f"{edited.std():.3f}"))
        return made[1]

    for name, drawing in drawings().items():
        columns[name] = drawing.expand(arguments.count, -1, -1, -1)
        columns[f"from {name}"] = measure(name, cover(drawing, network.shape[1:]), prior)
        for size in arguments.sizes:
            with torch.autocast(vae.device.type, torch.bfloat16, enabled=arguments.bfloat16):
                latents = diffusion.encode(drawing, vae, size)
            measure(name, latents, latent_prior)
    print_table(HEADER, rows)
    draw(arguments.figure, columns)


if __name__ == "__main__":
    main()
