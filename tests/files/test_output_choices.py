"""The quality, the format and the company of an output, and resuming a folder."""

import io
from pathlib import Path

import numpy as np
import pytest
import skimage
import tifffile
from file_samples import noisy
from PIL import Image, JpegImagePlugin

PHOTO = Image.fromarray(skimage.data.astronaut()[64:256, 128:320])


def coding(name):
    with Image.open(name) as image:
        return image.quantization, JpegImagePlugin.get_sampling(image), "progressive" in image.info


def size(name):
    return Path(name).stat().st_size


def save(name, quality):
    if name.endswith("heic"):
        pytest.importorskip("pillow_heif").from_pillow(PHOTO).save(name, quality=quality)
    else:
        PHOTO.save(name, quality=quality)
    return name


@pytest.mark.parametrize(
    "options",
    [
        {"quality": 90, "subsampling": 2},
        {"quality": 98, "subsampling": 0, "progressive": True},
        {"qtables": [[2] * 64, [3] * 64, [5] * 64], "subsampling": 1},
    ],
)
def test_a_jpeg_is_coded_as_its_input(denoise, options):
    PHOTO.save("a.jpg", **options)
    denoise("a.jpg", "b.jpg")
    assert coding("b.jpg") == coding("a.jpg") and size("b.jpg") < 1.05 * size("a.jpg")


def test_a_coarse_jpeg_gets_the_lowest_quality_unless_one_is_chosen(denoise):
    denoise(save("a.jpg", 40), "b.jpg")
    denoise("a.jpg", "c.jpg", "--output-quality", 60)
    assert coding("b.jpg") == coding(save("85.jpg", 85))
    assert coding("c.jpg") == coding(save("60.jpg", 60))


def test_pure_noise_fits_a_jpeg_of_the_highest_quality(denoise):
    pixels = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    Image.fromarray(pixels).save("a.jpg", quality=100, subsampling=0)
    denoise("a.jpg", "b.jpg", "--strength", 0)
    assert coding("b.jpg") == coding("a.jpg")


@pytest.mark.parametrize(("quality", "written"), [(50, 85), (92, 92)])
def test_a_tiff_follows_its_jpeg_coding(denoise, quality, written):
    options = {"compression": "jpeg", "compressionargs": {"level": quality}, "subsampling": (2, 1)}
    tifffile.imwrite("a.tif", np.asarray(PHOTO), **options)
    denoise("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as result:
        strip = Path("b.tif").read_bytes()[result.pages.first.dataoffsets[0] :]
    assert coding(io.BytesIO(strip))[:2] == (coding(save("b.jpg", written))[0], 1)


@pytest.mark.parametrize(
    ("suffix", "low", "fine"), [("heic", 50, 65), ("avif", 70, 85), ("webp", 87, 93)]
)
def test_other_lossy_formats_keep_their_size_above_a_floor(denoise, suffix, low, fine):
    def written(source, *options):
        denoise(source, f"out.{suffix}", "--strength", 0, "--overwrite", *options)
        return size(f"out.{suffix}")

    assert 0.75 * size(save(f"a.{suffix}", fine)) < written(f"a.{suffix}") <= size(f"a.{suffix}")
    assert written(f"a.{suffix}", "--output-quality", 30) < size(f"a.{suffix}") / 2
    assert written(save(f"b.{suffix}", 15)) == written(f"b.{suffix}", "--output-quality", low)


def test_chroma_subsampling_follows_the_input_through_conversions(denoise):
    pillow_heif = pytest.importorskip("pillow_heif")
    PHOTO.save("a.jpg", subsampling=1)
    for source, target in (("a.jpg", "b.avif"), ("b.avif", "c.heic"), ("c.heic", "d.jpg")):
        denoise(source, target, "--strength", 0)
    assert pillow_heif.open_heif("c.heic").info["chroma"] == 422 and coding("d.jpg")[1] == 1


@pytest.fixture
def folder(run):
    Path("in/deep").mkdir(parents=True)
    for name in ("in/a.jpg", "in/deep/b.png"):
        Image.fromarray(noisy(32, 32, 3)).save(name)
    return "in"


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.*"))


def test_format_converts_a_folder(denoise, refuse, folder):
    denoise(folder, "out", "--format", "tif")
    assert listing("out") == ["a.tif", "deep/b.tif"]
    assert tifffile.imread("out/a.tif").shape == (32, 32, 3)
    denoise("in/a.jpg", "v1.2", "--format", ".webp")
    assert listing("v1.2") == ["a.webp"]
    Path("in/a.png").write_bytes(Path("in/deep/b.png").read_bytes())
    assert "would both be written" in refuse(folder, "other", "--format", "tif")


def test_skip_existing_resumes(denoise, folder):
    denoise(folder, "out")
    Path("out/a.jpg").write_text("finished earlier")
    Path("out/deep/b.png").unlink()
    assert "Skipped 1 " in denoise(folder, "out", "--skip-existing").out
    assert Path("out/a.jpg").read_text() == "finished earlier" and Path("out/deep/b.png").exists()
    assert denoise(folder, "out", "--skip-existing").out == "Skipped 2 whose output exists.\n"


def test_sidecars_follow_their_photos(denoise, run, folder):
    for name in ("a.xmp", "deep/b.png.xmp", "stray.xmp"):
        Path("in", name).write_text(name)
    assert "passed over: 1 " in denoise(folder, "out", "--format", "tif").out
    assert listing("out") == ["a.tif", "a.xmp", "deep/b.tif", "deep/b.tif.xmp"]
    assert Path("out/deep/b.tif.xmp").read_text() == "deep/b.png.xmp"
    Path("clean.xmp").write_text("other edits")
    result = run("denoise", "in/a.jpg", "-o", "clean.jpg")
    assert result.code == 1 and "cannot copy" in result.err
    assert Path("clean.xmp").read_text() == "other edits"
    denoise("in/a.jpg", "clean.jpg", "--overwrite")
    assert Path("clean.xmp").read_text() == "a.xmp"


def test_two_sidecars_never_share_an_output(denoise, refuse, folder):
    Path("in/deep/b.png").rename("in/deep/a.png")
    for name in ("in/a.xmp", "in/deep/a.xmp"):
        Path(name).write_text(name)
    assert "would both be written" in refuse("in/a.jpg", "out", "in/deep/a.png", "--overwrite")
    Path("in/deep/a.png").rename("in/a.png")  # now one sidecar belongs to both
    denoise(folder, "out")
    assert listing("out") == ["a.jpg", "a.png", "a.xmp"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out", "--format", "gif"], "--format takes .png"),
        (["out.png", "--format", "tif"], "another format than --format"),
        (["out", "--format", "mp4"], "no input is a video"),
        (["out.jpg", "--output-quality", 0], "from 1 to 100"),
        (["out.png", "--output-quality", 80], "is for JPEG"),
        (["out.jpg", "--crf", 20], "are for videos"),
        (["out.jpg", "--frames", "1:2"], "are for videos"),
        (["out.jpg", "--skip-existing", "--overwrite"], "not both"),
    ],
)
def test_mistakes_are_named(refuse, folder, arguments, message):
    assert message in refuse("in/a.jpg", *arguments)
