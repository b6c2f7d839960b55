"""Draw the pictures of stacks.md and mri.md: python -m benchmarks.publishing.stack_pictures"""

from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage.transform import rotate

import patchpca
from benchmarks.quality import phantoms
from benchmarks.quality.photos import psnr, with_noise

FOLDER = Path(__file__).parents[2] / "docs" / "images"
CAPTION = 22


def save(name: str, stack: np.ndarray, shown: Any, axis: str, plane: str, **options: Any) -> None:
    """One plane of the stack: noisy, denoised alone, and denoised with the others along `axis`."""
    (noisy,), clean = with_noise([stack], 35), stack[shown]
    alone, joint = (patchpca.denoise(noisy, **options, **{axis: along}) for along in (None, 0))
    panels = {"noisy": noisy[shown], f"{plane} by {plane}": alone[shown], f"{axis}=0": joint[shown]}
    draw(name, {f"{label}, {psnr(panel, clean):.1f} dB": panel for label, panel in panels.items()})


def draw(name: str, panels: dict[str, np.ndarray], across: int = 3, zoom: int = 2) -> None:
    height, width = (zoom * size for size in next(iter(panels.values())).shape[:2])
    size = across * (width + 4) - 4, len(panels) // across * (height + CAPTION)
    sheet = Image.new("RGB", size, "white")
    for index, (caption, panel) in enumerate(panels.items()):
        picture = Image.fromarray(panel.clip(0, 255).astype(np.uint8))
        left, top = index % across * (width + 4), index // across * (height + CAPTION)
        sheet.paste(picture.resize((width, height), Image.Resampling.NEAREST), (left, top))
        ImageDraw.Draw(sheet).text((left, top + height + 3), caption, "black", font_size=14)
    sheet.save(FOLDER / name, quality=88)


def volume() -> None:
    field = gaussian_filter(np.random.default_rng(0).standard_normal((112, 40, 140)), 4.5)
    field /= field.std()
    clean = (120 + 45 * np.tanh(5 * field) + 35 * np.tanh(6 * (field - 0.9))).astype(np.float32)
    save("stacks-volume.jpg", clean, np.s_[:, 20], "z_axis", "slice", channel_axis=None)


def video() -> None:
    photo = skimage.data.astronaut()
    turned = (rotate(photo, 0.3 * index, order=3, preserve_range=True) for index in range(13))
    clean = np.stack([frame[60:172, 155:295] for frame in turned]).astype(np.float32)
    save("stacks-video.jpg", clean, 6, "time_axis", "frame", channel_axis=-1)


def series() -> None:
    scan = phantoms.diffusion_scan()
    noisy = phantoms.magnitudes(scan, 10).astype(np.float32)
    result = patchpca.denoise(noisy, color="spectral", z_axis=2)
    one = {"one volume, noisy": noisy, "denoised": result, "removed": noisy - result + 100}
    panels = {label: 1.3 * volumes[..., 1] for label, volumes in one.items()}
    for label, volumes in {
        "FA, noisy": noisy,
        "FA, denoised": result,
        "FA, true": scan.truth,
    }.items():
        panels[label] = np.zeros(scan.brain.shape)
        panels[label][scan.brain] = 300 * phantoms.anisotropy(scan, volumes)
    draw("mri-series.jpg", {label: panel[..., 16] for label, panel in panels.items()}, 3, 4)


if __name__ == "__main__":
    series()
    volume()
    video()
