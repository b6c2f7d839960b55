"""Draw the pictures of docs/stacks.md: python -m benchmarks.publishing.stack_pictures"""

from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage.transform import rotate

import patchpca
from benchmarks.quality.photos import psnr, with_noise

FOLDER = Path(__file__).parents[2] / "docs" / "images"
ZOOM, CAPTION = 2, 22


def save(name: str, stack: np.ndarray, shown: Any, axis: str, plane: str, **options: Any) -> None:
    """One plane of the stack: noisy, denoised alone, and denoised with the others along `axis`."""
    (noisy,), clean = with_noise([stack], 35), stack[shown]
    alone, joint = (patchpca.denoise(noisy, **options, **{axis: along}) for along in (None, 0))
    panels = {"noisy": noisy[shown], f"{plane} by {plane}": alone[shown], f"{axis}=0": joint[shown]}
    height, width = (ZOOM * size for size in clean.shape[:2])
    sheet = Image.new("RGB", (len(panels) * (width + 4) - 4, height + CAPTION), "white")
    for index, (label, panel) in enumerate(panels.items()):
        picture = Image.fromarray(panel.clip(0, 255).astype(np.uint8))
        left, caption = index * (width + 4), f"{label}, {psnr(panel, clean):.1f} dB"
        sheet.paste(picture.resize((width, height), Image.Resampling.NEAREST), (left, 0))
        ImageDraw.Draw(sheet).text((left, height + 3), caption, "black", font_size=14)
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


if __name__ == "__main__":
    volume()
    video()
