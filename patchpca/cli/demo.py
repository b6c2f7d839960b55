"""`patchpca demo`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from patchpca.cli.console import say
from patchpca.support.atomic import atomic_path

if TYPE_CHECKING:
    import numpy as np

_SIGMA = 25
_SIGNATURE = "Software", "patchpca demo"
_CAPTION_HEIGHT = 32


def demo(
    output: Annotated[Path, Option("--output", "-o", help="The PNG file to write.")] = Path(
        "demo.png"
    ),
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a file that an earlier demo did not write.")
    ] = False,
) -> None:
    """Denoise a sample photo, and save before and after side by side."""
    if output.suffix.lower() != ".png":
        raise ValueError(f"the demo writes a .png file, not '{output}'")
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(output, overwrite or _is_earlier_demo(output)) as partial:
        _run(partial)
    say(f"Wrote {output}")


def _is_earlier_demo(path: Path) -> bool:
    return path.is_file() and "\0".join(_SIGNATURE).encode() in path.read_bytes()


def _run(path: Path) -> None:
    import numpy as np
    from skimage.data import astronaut
    from skimage.metrics import peak_signal_noise_ratio

    import patchpca
    from patchpca.ops.dispatch import best_device

    clean = astronaut()
    noise = np.random.default_rng(0).normal(0, _SIGMA, clean.shape)
    noisy = (clean + noise).round().clip(0, 255).astype(np.uint8)
    device = best_device("auto").type
    patchpca.denoise(noisy, device=device)  # loads the model, and on a GPU compiles its kernels
    start = time.perf_counter()
    denoised = patchpca.denoise(noisy, device=device)
    seconds = time.perf_counter() - start

    before, after = (peak_signal_noise_ratio(clean, image) for image in (noisy, denoised))
    _side_by_side(path, {f"noisy, {before:.1f} dB": noisy, f"denoised, {after:.1f} dB": denoised})
    height, width, _ = clean.shape
    say(f"Photo:   {width} x {height}, with noise of sigma {_SIGMA} added")
    say(f"PSNR:    {before:.2f} dB noisy, {after:.2f} dB denoised")
    say(f"Time:    {seconds * 1000:.0f} ms, with estimating the noise")
    say(f"Backend: {_chosen_backend(device)} on {device}")


def _chosen_backend(device: str) -> str:
    import torch

    from patchpca import AdaptivePatchPCA
    from patchpca.ops import dispatch

    grid, rule, *_ = next(AdaptivePatchPCA.load("rgb").to(device).passes())
    chosen = dispatch.for_shrink("auto", torch.empty(1, 3, 8, 8, device=device), rule, grid.stride)
    return next(name for name, module in dispatch.BACKENDS.items() if module is chosen)


def _side_by_side(path: Path, panels: dict[str, "np.ndarray"]) -> None:
    from PIL import Image, ImageDraw, PngImagePlugin

    height, width, _ = next(iter(panels.values())).shape
    sheet = Image.new("RGB", (width * len(panels), height + _CAPTION_HEIGHT), "white")
    for index, (caption, pixels) in enumerate(panels.items()):
        sheet.paste(Image.fromarray(pixels), (index * width, 0))
        ImageDraw.Draw(sheet).text((index * width + 8, height + 5), caption, "black", font_size=18)
    info = PngImagePlugin.PngInfo()
    info.add_text(*_SIGNATURE)
    sheet.save(path, "PNG", pnginfo=info)
