"""Draw the pictures of docs/stacks.md: python -m benchmarks.publishing.stack_pictures"""

from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage.transform import rotate

import patchpca
from benchmarks.quality.photos import psnr, with_noise

FOLDER = Path(__file__).parents[2] / "docs" / "images"
ZOOM, CAPTION = 2, 22


def save(name: str, clean: np.ndarray, panels: dict[str, np.ndarray]) -> None:
    height, width = (ZOOM * size for size in clean.shape[:2])
    sheet = Image.new("RGB", (len(panels) * (width + 4) - 4, height + CAPTION), "white")
    for index, (label, panel) in enumerate(panels.items()):
        picture = Image.fromarray(panel.clip(0, 255).astype(np.uint8))
        sheet.paste(
            picture.resize((width, height), Image.Resampling.NEAREST), (index * (width + 4), 0)
        )
        caption = f"{label}, {psnr(panel, clean):.1f} dB"
        ImageDraw.Draw(sheet).text(
            (index * (width + 4), height + 3), caption, "black", font_size=14
        )
    sheet.save(FOLDER / name, quality=88)


def volume() -> None:
    field = gaussian_filter(np.random.default_rng(0).standard_normal((112, 40, 140)), 4.5)
    field /= field.std()
    clean = (120 + 45 * np.tanh(5 * field) + 35 * np.tanh(6 * (field - 0.9))).astype(np.float32)
    (noisy,) = with_noise([clean], 35)
    alone, joint = (patchpca.denoise(noisy, channel_axis=None, z_axis=axis) for axis in (None, 0))
    panels = {"noisy": noisy, "slice by slice": alone, "z_axis=0": joint}
    save("stacks-volume.jpg", clean[:, 20], {label: one[:, 20] for label, one in panels.items()})


def video() -> None:
    photo = skimage.data.astronaut()
    turned = (rotate(photo, 0.3 * index, order=3, preserve_range=True) for index in range(13))
    clean = np.stack([frame[60:172, 155:295] for frame in turned]).astype(np.float32)
    (noisy,) = with_noise([clean], 35)
    alone, joint = (patchpca.denoise(noisy, channel_axis=-1, time_axis=axis) for axis in (None, 0))
    panels = {"noisy": noisy, "frame by frame": alone, "time_axis=0": joint}
    save("stacks-video.jpg", clean[6], {label: one[6] for label, one in panels.items()})


if __name__ == "__main__":
    volume()
    video()
