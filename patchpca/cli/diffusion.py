"""`patchpca preview`, `align` and `search`."""

from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchpca.cli.console import complain, say
from patchpca.cli.parsing import PICTURES, check_output, count, seed_ranges

if TYPE_CHECKING:
    from torch import Tensor

    from patchpca.cli.noise_space import NoiseSpace

_MOST_TILES = 1024

Reference = Annotated[
    Path, typer.Argument(help="A picture or sketch. Its centre is cropped to the noise's aspect.")
]
Prior = Annotated[
    str | None,
    typer.Option(help="rgb, gray, sd-vae, sdxl-vae or a file from `patchpca fit`. [default: rgb]"),
]
Size = Annotated[
    str | None,
    typer.Option(
        help="The generated picture's side or WIDTHxHEIGHT, in pixels. "
        "[default: the network's, or else 64 pixels or latents]"
    ),
]
Vae = Annotated[
    str | None,
    typer.Option(
        help="A folder or Hugging Face name; NAME#vae for a subfolder. "
        "[default: the one a latent prior records]"
    ),
]
Network = Annotated[
    str | None,
    typer.Option(
        help="Also show what this unconditional diffusers pipeline generates, such as "
        "google/ddpm-cifar10-32."
    ),
]
Steps = Annotated[int, typer.Option(min=1, help="DDIM steps for --network.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs.")]


def preview(
    seeds: Annotated[str, typer.Option(help="Such as 0-15 or 3,7,20-29.")] = "0-15",
    output: Annotated[Path, typer.Option("--output", "-o", help="The sheet.")] = Path(
        "preview.png"
    ),
    raw: Annotated[
        bool, typer.Option("--raw", help="Show the prior's own samples, grain and all.")
    ] = False,
    prior: Prior = None,
    size: Size = None,
    vae: Vae = None,
    network: Network = None,
    steps: Steps = 20,
    overwrite: Overwrite = False,
) -> None:
    """Draw the layouts of some seeds on a contact sheet."""
    ranges = seed_ranges(seeds)
    if count(ranges) > _MOST_TILES:
        raise ValueError(f"a sheet holds {_MOST_TILES} seeds, not {count(ranges)}: try `search`")
    check_output(output, PICTURES, overwrite)

    from patchpca import diffusion
    from patchpca.cli.noise_space import NoiseSpace
    from patchpca.diffusion.sheets import grouped_sheet

    space, listed = NoiseSpace(prior, size, vae, network), list(chain(*ranges))
    noise = diffusion.noise(listed, space.shape)
    groups = _tiles(space, noise, [f"seed {seed}" for seed in listed], steps, raw)
    _write_sheet(output, grouped_sheet(groups), overwrite)


def align(
    reference: Reference,
    seed: Annotated[int, typer.Option(min=0, help="The noise to edit.")] = 0,
    strength: Annotated[float, typer.Option(min=0, max=1, help="0 changes nothing.")] = 0.7,
    mask: Annotated[
        Path | None, typer.Option(help="A picture that is white where to edit.")
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The noise: .pt, .npy or .safetensors.")
    ] = Path("noise.pt"),
    sheet: Annotated[
        Path | None,
        typer.Option(help="Draw before and after. [default: with --network, OUTPUT as .png]"),
    ] = None,
    prior: Prior = None,
    size: Size = None,
    vae: Vae = None,
    network: Network = None,
    steps: Steps = 20,
    overwrite: Overwrite = False,
) -> None:
    """Edit a seed's noise toward a picture's layout, and save it for `latents=`."""
    check_output(output, (".pt", ".npy", ".safetensors"), overwrite, reference, mask)
    sheet = sheet or (output.with_suffix(".png") if network else None)
    if sheet:
        check_output(sheet, PICTURES, overwrite, reference, mask)

    import torch

    from patchpca import diffusion, files
    from patchpca.cli.noise_space import NoiseSpace
    from patchpca.diffusion.sheets import grouped_sheet

    weights = files.read_picture(mask, 1) if mask else None
    space = NoiseSpace(prior, size, vae, network)
    picture, noise = space.read(reference), diffusion.noise(seed, space.shape)
    edited = diffusion.align(noise, space.reference(picture), space.prior, strength, weights)
    _write_noise(output, edited)
    if sheet:
        both, labels = torch.cat([noise, edited]), [f"seed {seed}", f"edited, {strength:g}"]
        before, after = _tiles(space, both, labels, steps)
        _write_sheet(sheet, grouped_sheet([[("reference", picture), *before, *after]]), overwrite)


def search(
    reference: Reference,
    seeds: Annotated[str, typer.Option(help="Such as 0-9999 or 3,7,20-29.")] = "0-9999",
    top: Annotated[int, typer.Option(min=1, max=_MOST_TILES, help="How many to list.")] = 8,
    sheet: Annotated[Path | None, typer.Option(help="Also draw the best seeds.")] = None,
    prior: Prior = None,
    size: Size = None,
    vae: Vae = None,
    network: Network = None,
    steps: Steps = 20,
    overwrite: Overwrite = False,
) -> None:
    """List the seeds whose layouts best match a picture, each with its correlation."""
    ranges = seed_ranges(seeds)
    sheet = sheet or (Path("search.png") if network else None)
    if sheet:
        check_output(sheet, PICTURES, overwrite, reference)

    from patchpca import diffusion
    from patchpca.cli.bars import tracked
    from patchpca.cli.noise_space import NoiseSpace
    from patchpca.diffusion.seeds import warn_if_featureless
    from patchpca.diffusion.sheets import search_sheet

    space = NoiseSpace(prior, size, vae, network)
    picture, candidates = space.read(reference), tracked(chain(*ranges), "Seeds", count(ranges))
    best = diffusion.search(space.reference(picture), space.prior, candidates, space.shape, top)
    warn_if_featureless(picture, lambda message: complain(f"warning: {message}"))
    for seed, score in best:
        say(f"{seed} {score:.3f}")
    if sheet:
        noise = diffusion.noise([seed for seed, _ in best], space.shape)
        generations = space.generations(noise, steps) if network else None
        drawn = search_sheet(picture, best, space.layouts(noise), generations)
        _write_sheet(sheet, drawn, overwrite)


def _tiles(
    space: "NoiseSpace", noise: "Tensor", labels: list[str], steps: int, raw: bool = False
) -> list[list[tuple[str, "Tensor"]]]:
    """For each noise its layout and, with a network, its generation."""
    pictures = space.samples(noise) if raw else space.layouts(noise)
    groups = [[tile] for tile in zip(labels, pictures, strict=True)]
    if space.pipeline is not None:
        for group, generation in zip(groups, space.generations(noise, steps), strict=True):
            group.append(("generated", generation))
    return groups


def _write_sheet(path: Path, sheet: "Tensor", overwrite: bool) -> None:
    from patchpca import files

    files.write_picture(path, sheet, overwrite)
    complain(f"wrote {path}")


def _write_noise(path: Path, noise: "Tensor") -> None:
    import numpy as np
    import torch
    from safetensors.torch import save

    from patchpca.support.atomic import atomic_path

    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial, partial.open("wb") as file:
        match path.suffix.lower():
            case ".pt":
                torch.save(noise, file)
            case ".npy":
                np.save(file, noise.numpy())
            case _:
                file.write(save({"latents": noise.contiguous()}))
    complain(f"wrote {path}")
