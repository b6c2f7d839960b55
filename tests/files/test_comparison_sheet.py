from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import noisy, with_noise
from PIL import Image

from patchpca.files.comparison import GAIN, MARGIN, SIDE


def panels(name, height=SIDE, width=SIDE):
    """By row and column."""
    sheet = np.asarray(Image.open(name), int)
    tops, lefts = (MARGIN + np.arange(3) * (side + MARGIN) for side in (height, SIDE))
    return [[sheet[top : top + height, left : left + width] for left in lefts] for top in tops]


def test_sheet_shows_a_flat_a_detailed_and_a_dark_part(denoise):
    waves = np.sin(np.arange(SIDE) / 4) * np.ones((SIDE, 1))
    parts = {"clipped": 400 + 0 * waves, "detailed": 128 + 90 * waves}
    parts |= {"flat": 180 + 0 * waves, "dark": 30 + 8 * waves}
    clean = np.repeat(np.hstack(list(parts.values()))[..., None], 3, 2)
    before = with_noise(clean, 5, int).clip(0, 255).astype(np.uint8)
    Image.fromarray(before).save("a.png")
    denoise("a.png", "a.png", "--overwrite", "--compare", "sheet.png")
    after = np.asarray(Image.open("a.png"), int)
    for name, row in zip(("flat", "detailed", "dark"), panels("sheet.png"), strict=True):
        left = SIDE * list(parts).index(name)
        expected = [image[:, left : left + SIDE] for image in (before, after)]
        expected.append((128 + GAIN * (expected[0] - expected[1])).clip(0, 255))
        np.testing.assert_array_equal(row, expected)


@pytest.mark.parametrize("extension", ["tif", "zarr"])
def test_faint_measurements_are_stretched(denoise, extension):
    stack = with_noise(np.full((3, 40, 50), 500), 20, np.float32)
    stack[:, :5] = np.nan
    if extension == "tif":
        tifffile.imwrite("a.tif", stack, photometric="minisblack")
    else:
        pytest.importorskip("zarr").create_array("a.zarr", data=stack, dimension_names="zyx")
    denoise(f"a.{extension}", f"b.{extension}", "--compare", "sheet.png")
    before, after, _ = (panel[5:] for panel in panels("sheet.png", 40, 50)[0])
    assert before.std() > 30 and after.std() < before.std() / 2


def test_sheet_replaces_nothing_unasked(refuse):
    Image.fromarray(noisy(16, 16)).save("a.png")
    Path("old.png").write_text("precious")
    assert "--overwrite" in refuse("a.png", "b.png", "--compare", "old.png")
    assert "an input" in refuse("a.png", "b.png", "--compare", "a.png", "--overwrite")
    assert "an image would be" in refuse("a.png", "b.png", "--compare", "b.png", "--overwrite")
    assert "must end in" in refuse("a.png", "b.png", "--compare", "sheet.txt")
