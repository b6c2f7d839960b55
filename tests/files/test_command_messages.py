"""What the command says of each file, and of each failure."""

import io
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from file_samples import noisy, png_chunks, press_ctrl_c, raw_png
from PIL import Image

import patchpca

imagecodecs = pytest.importorskip("imagecodecs")

DENOISE = "patchpca.denoising.denoise_source"
IMAGE = Image.fromarray(noisy(32, 40, 3))


def test_version(run):
    assert run("--version") == (0, f"patchpca {version('patchpca')}\n", "")


@pytest.mark.parametrize(
    ("shape", "options", "summary"),
    [
        ((16, 16), [], "NumPy, 16×16, 8-bit grey"),
        ((16, 16, 2), [], "NumPy, 16×16, 8-bit, 2 separate channels"),
        ((5, 16, 16, 4), ["--axes", "TYXS"], "NumPy, 16×16, 8-bit colour, 5 images, alpha copied"),
    ],
)
def test_line_says_how_the_file_was_read(denoise, shape, options, summary):
    np.save("a.npy", noisy(*shape))
    assert denoise("a.npy", "b.npy", *options).out.endswith(f"): {summary}\n")


def test_name_that_the_output_cannot_encode_is_spelled_out(denoise, monkeypatch):
    IMAGE.save("é写真.png")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    denoise("é写真.png", "b.png")
    assert r"é\u5199\u771f.png -> b.png" in sys.stdout.buffer.getvalue().decode("cp1252")


@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.npy", "a.zarr", "a.dng", "a.dat", "a"])
def test_file_is_read_by_its_content_and_keeps_its_format(denoise, name):
    pixels, text = noisy(32, 40, 4), (b"tEXt", b"note\0kept")
    Path("in").mkdir()
    Path("in", name).write_bytes(raw_png(pixels, 6, 8, after=[text]))
    assert ": PNG, " in denoise("in", "out").out
    assert text in png_chunks(Path("out", name).read_bytes())
    denoise(Path("in", name), "b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif"), patchpca.denoise(pixels, color=True))


def test_jpeg_of_an_unreadable_kind_is_not_called_damaged(refuse):
    pixels = noisy(32, 32, dtype=np.uint16)
    for cause, data in {
        "12-bit JPEG": imagecodecs.jpeg8_encode(pixels >> 4, bitspersample=12),
        "16-bit JPEG": imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16),
        "JPEG XL": imagecodecs.jpegxl_encode(pixels),
        "JPEG2000": imagecodecs.jpeg2k_encode(pixels),
    }.items():
        Path("a.jpg").write_bytes(data)
        message = refuse("a.jpg", "b.jpg")
        assert cause in message and "convert it" in message and "damaged" not in message


@pytest.mark.parametrize(
    ("tag", "value", "cause"),
    [("Compression", 32809, "THUNDERSCAN"), ("YCbCrSubSampling", (2, 2), "subsampling")],
)
def test_tiff_of_an_unreadable_kind_is_not_called_damaged(refuse, tag, value, cause):
    tifffile.imwrite("a.tif", noisy(32, 32, 3), photometric="ycbcr", compression="zlib")
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        tiff.pages[0].tags[tag].overwrite(value)
    message = refuse("a.tif", "b.tif")
    assert cause in message and "damaged" not in message


def test_unreadable_pictures_of_a_folder_are_listed(run):
    Path("in/raw").mkdir(parents=True)
    IMAGE.save("in/a.jpg")
    IMAGE.save("in/raw/a.NEF", "TIFF")
    IMAGE.save("in/b.gif")
    for name in ("c.cr3", "d.jxl", "e.dcm", "other.xmp"):
        Path("in", name).write_text("something")
    result = run("denoise", "in", "-o", "out")
    assert result.code == 1 and "1 of 6" in result.out and "(.xmp)" in result.out
    assert [path.name for path in Path("out").iterdir()] == ["a.jpg"]
    steps = ["GIF", "developed first", "JPEG XL", "DICOM", "developed first"]
    assert all(step in line for step, line in zip(steps, result.err.splitlines(), strict=True))


# The limit is set after the imports, whose size differs from one machine to the next.
_WITH_LITTLE_MEMORY = """
import resource, sys
from pathlib import Path
import patchpca.denoising, patchpca.cli.outcomes
from patchpca.cli import main
from patchpca.files.formats import jpeg, png, tiff, webp
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 150 * 2**20, resource.RLIM_INFINITY))
for name in sys.argv[1:]:
    try:
        main(["denoise", name, "-o", "out/", "--device", "cpu"])
    except SystemExit:
        pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_lack_of_memory_is_not_called_damage(run):
    image = Image.new("RGB", (5600, 5600))
    image.save("a.jpg", progressive=True, subsampling=0)
    image.save("a.webp", lossless=True, method=0, quality=0)
    command = [sys.executable, "-c", _WITH_LITTLE_MEMORY, "a.jpg", "a.webp"]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == ["there is not enough memory"] * 2


def test_torch_out_of_memory(refuse, monkeypatch):
    IMAGE.save("a.png")
    monkeypatch.setattr(DENOISE, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert refuse("a.png", "b.png").endswith(": there is not enough memory\n")


@pytest.mark.parametrize("name", ["clean.v2/", "clean.png/"])
def test_slash_marks_a_folder(denoise, name):
    IMAGE.save("a.png")
    denoise("a.png", name)
    assert Path(name, "a.png").is_file()


@pytest.mark.parametrize("broken", [DENOISE, "patchpca.files.planning.plan"])
def test_internal_error_can_show_its_traceback(run, refuse, monkeypatch, broken):
    def faulty(*_, **__):
        raise KeyError("\x1b[2J")

    IMAGE.save("a.png")
    monkeypatch.setattr(broken, faulty)
    message = refuse("a.png", "b.png")
    assert "internal error" in message and "--traceback" in message and "damaged" not in message
    command = ["denoise", "a.png", "-o", "b.png"]
    for result in (run("--traceback", *command), run(*command, "--traceback")):
        assert result.code == 1 and ", in faulty" in result.err and "\x1b" not in result.err


@pytest.mark.parametrize("count", [1, 12])
def test_interrupt_lists_every_finished_file(run, monkeypatch, count):
    Path("in").mkdir()
    for index in range(count):
        IMAGE.save(f"in/{index}.png")
    replace = Path.replace

    def interrupted(path, target):
        replace(path, target)
        if target.name == "0.png":
            press_ctrl_c()

    monkeypatch.setattr(Path, "replace", interrupted)
    result = run("denoise", "in", "-o", "out")
    finished = list(Path("out").iterdir())
    assert result.code == 130 and 1 <= len(finished) < 12
    assert all(f"-> {path} " in result.out for path in finished)
