from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from file_samples import camera_exif, noisy
from PIL import Image, ImageOps

from patchpca import PatchPCA, files

pytestmark = pytest.mark.usefixtures("run")


def as_array(picture):
    return picture.permute(1, 2, 0).numpy()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "extension"),
    [("1", "tif"), ("L", "png"), ("LA", "png"), ("P", "png"), ("RGBA", "webp"), ("CMYK", "jpg")],
)
def test_any_mode_reads_as_it_is_shown(mode, extension, channels):
    Image.fromarray(noisy(12, 16, 4 if "A" in mode else 3)).convert(mode).save(
        f"a.{extension}", exif=camera_exif()
    )
    with Image.open(f"a.{extension}") as image:
        image = ImageOps.exif_transpose(image).convert("RGBA")
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    expected = np.atleast_3d(shown.convert("RGB" if channels == 3 else "L")) / 255
    picture = files.read_picture(f"a.{extension}", channels)
    assert picture.dtype == torch.float32 and picture.shape == (channels, 16, 12)
    np.testing.assert_allclose(as_array(picture), expected, atol=1.5 / 255)  # Pillow rounds


def test_deep_and_float_pages():
    stack = noisy(2, 8, 9, dtype=np.uint16)
    tifffile.imwrite("a.tif", stack)
    np.testing.assert_allclose(torch.cat([*files.read_pictures("a.tif", 1)]), stack / 65535, 1e-6)
    np.save("b.npy", [[0, 50.0], [100, 200]])
    assert files.read_picture("b.npy", 1).flatten().tolist() == [0, 0.25, 0.5, 1]


def test_errors_name_the_file():
    Path("a.png").write_text("no")
    with pytest.raises(ValueError, match=r"'a\.png'.*not an image"):
        files.read_picture("a.png", 3)
    with pytest.raises(FileNotFoundError, match=r"'b\.png'"):
        files.read_picture("b.png", 3)


@pytest.mark.parametrize("name", ["a [1].PNG", "new/a.tif", "a.webp", "a.npy"])
@pytest.mark.parametrize("channels", [1, 3])
def test_written_picture_reads_back(name, channels):
    picture = torch.randint(-20, 280, (channels, 9, 11)) / 255
    files.write_picture(name, picture)
    with pytest.raises(FileExistsError):
        files.write_picture(name, picture * 0)
    torch.testing.assert_close(files.read_picture(name, channels), picture.clamp(0, 1))


def test_finding_images():
    for name in ("in/b.JPG", "in/sub/a.png", "in/.hidden.png", "in/notes.txt", "c.tif"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    found = files.find_images(["c.tif", "in", "in/b.JPG"])
    assert found == [Path("c.tif"), Path("in/b.JPG"), Path("in/sub/a.png")]
    Path("empty").mkdir()
    for path in ("empty", "gone"):
        with pytest.raises(FileNotFoundError, match=path):
            files.find_images([path])


def test_fit_reads_every_page_of_a_stack(run):
    pages = noisy(2, 24, 24) // np.array([1, 4], np.uint8)[:, None, None]
    tifffile.imwrite("stack.tif", pages, photometric="minisblack")
    assert run("fit", "stack.tif", "--gray", "--patch-size", 1).code == 0
    mean = PatchPCA.load("prior.safetensors").mean.item()
    assert mean == pytest.approx(pages.mean() / 127.5 - 1, abs=1e-5)
