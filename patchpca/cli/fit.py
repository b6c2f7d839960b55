"""`patchpca fit`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchpca.cli.console import complain
from patchpca.cli.parsing import check_output, height_and_width
from patchpca.training import DEFAULT_STEPS, SMALLEST_SIDE

if TYPE_CHECKING:
    from torch import Tensor

    from patchpca import PatchPCA

_PATCH_SIDE = 15
# With fewer patches than this for each number in a patch, the covariance is nearly singular.
_PATCHES_PER_NUMBER = 2


def fit(
    inputs: Annotated[list[Path], typer.Argument(help="Clean pictures, or folders of them.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file.")] = Path(
        "prior.safetensors"
    ),
    patch_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=31,
            help="A patch's side. [default: 15; less for many channels or little data]",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            help="Crop and resize each picture to this side or WIDTHxHEIGHT first: a diffusion "
            "model's own size suits its prior. [default: as it is; 512 with --vae]"
        ),
    ] = None,
    gray: Annotated[bool, typer.Option("--gray", help="Fit one channel, not RGB.")] = False,
    vae: Annotated[
        str | None,
        typer.Option(
            help="Fit the latents of this VAE: a folder or Hugging Face name, or NAME#vae for a "
            "subfolder."
        ),
    ] = None,
    adaptive: Annotated[
        bool, typer.Option("--adaptive", help="Fit an adaptive denoiser, not a prior.")
    ] = False,
    quality: Annotated[
        str | None,
        typer.Option(help="With --adaptive: fast, balanced or best. [default: balanced]"),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help=f"With --adaptive: training steps. [default: {DEFAULT_STEPS}]"),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
) -> None:
    """Fit a patch prior, or an adaptive denoiser, to your own pictures."""
    if adaptive and (vae or patch_size):
        raise ValueError("--adaptive fits 8×8 patches of pixels, so takes no --vae or --patch-size")
    if not adaptive and (quality or steps):
        raise ValueError("--quality and --steps go with --adaptive")
    pixels = height_and_width(size) if size else None
    check_output(output, (".safetensors",), overwrite)

    from patchpca import AdaptivePatchPCA, PatchPCA, files
    from patchpca.cli.bars import counting
    from patchpca.diffusion.networks import load_vae
    from patchpca.diffusion.vaes import latent_space
    from patchpca.ops.dispatch import best_device

    paths, channels = files.find_images(inputs), 1 if gray else 3
    steps = steps or DEFAULT_STEPS
    output.parent.mkdir(parents=True, exist_ok=True)
    model: PatchPCA | AdaptivePatchPCA
    if adaptive:
        pictures = list(_pictures(paths, channels, pixels, SMALLEST_SIDE))
        with counting("Fitting", steps) as advance:
            model = AdaptivePatchPCA.fit(
                pictures, quality or "balanced", steps=steps, device=best_device(), progress=advance
            )
    elif vae:
        # A local VAE is recorded by its full path, so that the prior works from any folder.
        name = str(Path(vae).resolve()) if Path(vae.partition("#")[0]).is_dir() else vae
        space = latent_space(load_vae(name).to(best_device()))
        stream = _pictures(paths, min(channels, space.picture_channels), None, 1)
        model = space.fit(stream, pixels or 512, patch_size, warn=_warn)
    else:
        model = _pixel_prior(partial(_pictures, paths, channels, pixels), patch_size)
    model.save(output)
    complain(f"wrote {output}")


def _warn(message: str) -> None:
    complain(f"warning: {message}")


def _pixel_prior(read: Callable[[int], Iterator["Tensor"]], patch_size: int | None) -> "PatchPCA":
    from patchpca import PatchPCA
    from patchpca.models.moments import PatchMoments

    # The default patch shrinks until there are enough. Only a little data is ever read again.
    for side in [patch_size] if patch_size else range(_PATCH_SIDE, 0, -1):
        moments = PatchMoments(side).update(read(side))
        if moments.count >= (needed := _PATCHES_PER_NUMBER * len(moments.mean)):
            break
    else:
        found = f"they hold {moments.count:,} patches, and {needed:,} would do"
        if moments.count <= len(moments.mean):
            raise ValueError(f"too few pictures for a prior: {found}; or lower --patch-size")
        _warn(f"too few pictures for a steady prior: {found}")
    if not patch_size and side < _PATCH_SIDE:
        _warn(f"too few pictures for the usual patch size of {_PATCH_SIDE}, so it is {side}")
    return PatchPCA.fit(moments, side, value_range=(-1, 1))


def _pictures(
    paths: list[Path], channels: int, size: tuple[int, int] | None, smallest: int
) -> Iterator["Tensor"]:
    """Each page of each file, from −1 to 1."""
    from patchpca import files
    from patchpca.cli.bars import tracked
    from patchpca.diffusion.inputs import cover

    for path in tracked(paths, "Pictures"):
        for page in files.read_pictures(path, channels):
            picture = cover(page[None], size) if size else page[None]
            height, width = picture.shape[2:]
            if min(height, width) < smallest:
                raise ValueError(
                    f"'{path}' is {width}×{height}, and the fit needs {smallest} a side"
                )
            yield picture * 2 - 1
