"""Whatever a picture's file holds is either in its output, or is named and bars replacing it."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import camera_exif, noisy, png_bytes, png_chunks
from PIL import Image

from patchpca import files
from patchpca.files.formats import isobmff

PIXELS = noisy(96, 128, 3)


def saved(suffix, **options):
    file = io.BytesIO()
    if suffix == "npy":
        np.save(file, PIXELS)
    elif suffix == "heic":
        pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(PIXELS)).save(file)
    else:
        Image.fromarray(PIXELS).save(file, suffix, **options)
    return file.getvalue()


def with_property(suffix, kind, body):
    encoded = isobmff.Encoded(saved(suffix))
    encoded.add_properties([isobmff.Box(kind, body)])
    return encoded.packed()


def png_with(kind):
    header, *rest = png_chunks(saved("png"))
    return png_bytes([header, (kind, b"precious"), *rest])


def webp_with(kind):
    body = saved("webp", exif=camera_exif())[8:] + kind + b"\2\0\0\0hi"
    return b"RIFF" + len(body).to_bytes(4, "little") + body


def tiff_with_private_directory():
    tags = [(65000, 13, 1, 8, True)]
    tifffile.imwrite(file := io.BytesIO(), PIXELS, compression="zlib", extratags=tags)
    return file.getvalue()


CROP = struct.pack(">8i", 64, 1, 48, 1, 10, 1, -4, 1)
CASES = [
    *(
        (s, "after its end", lambda s=s: saved(s) + b"\xffmore")
        for s in ("png", "webp", "npy", "avif")
    ),
    ("heic", "'sefd'", lambda: saved("heic") + b"\0\0\0\x0csefdSEFT"),
    ("heic", "'wxyz'", lambda: with_property("heic", b"wxyz", b"1")),
    ("avif", "'wxyz'", lambda: with_property("avif", b"wxyz", b"1")),
    ("heic", "pixels outside the crop", lambda: with_property("heic", b"clap", CROP)),
    ("png", "'prVT'", lambda: png_with(b"prVT")),
    ("webp", "'PSAI'", lambda: webp_with(b"PSAI")),
    ("tif", "after its end", lambda: saved("tiff", compression="tiff_lzw") + b"a maker's notes"),
    ("tif", "private tags", tiff_with_private_directory),
]


@pytest.mark.parametrize(("suffix", "name", "make"), CASES)
def test_what_no_output_holds_is_named_and_never_lost(denoise, refuse, suffix, name, make):
    Path(source := f"a.{suffix}").write_bytes(make())
    assert f"{name} left out" in denoise(source, f"b.{suffix}", "--strength", 0).out
    assert name in refuse(source, source, "--overwrite")
    assert "left out" not in denoise(f"b.{suffix}", f"b.{suffix}", "--overwrite").out


def test_imagemagicks_orientation_is_copied(denoise):
    Path("a.png").write_bytes(png_with(b"orNT"))
    denoise("a.png", "a.png", "--overwrite")
    assert b"orNT" in dict(png_chunks(Path("a.png").read_bytes()))


@pytest.mark.parametrize("version", [2, 3])
def test_other_files_in_a_zarr_array_are_copied(denoise, version):
    zarr = pytest.importorskip("zarr")
    zarr.create_array("a.zarr", data=PIXELS, chunks=(48, 64, 3), zarr_format=version)
    Path("a.zarr/notes").mkdir()
    for name in (others := ("a.zarr/README.txt", "a.zarr/notes/1")):
        Path(name).write_text(name)
    denoise("a.zarr", "a.zarr", "--overwrite")
    assert all(Path(name).read_text() == name for name in others)
    assert not np.array_equal(zarr.open("a.zarr")[:], PIXELS)


def test_a_conversion_names_what_stays_behind(denoise):
    Path("a.jpg").write_bytes(saved("jpeg", comment="Hello", exif=camera_exif()))
    Path("a.png").write_bytes(png_with(b"tEXt"))
    tifffile.imwrite("a.tif", PIXELS, extratags=[(33550, "d", 3, (1, 1, 0), True)])
    assert denoise("a.jpg", "b.png").out.endswith("96×128, 8-bit colour, comment left out\n")
    assert "comment and EXIF left out" in denoise("a.jpg", "b.npy").out
    assert "text left out" in denoise("a.png", "b.jpg").out
    assert "'ModelPixelScaleTag' left out" in denoise("a.tif", "c.png").out


def test_an_avifs_crop_is_kept_or_carried_out(denoise):
    Path("a.avif").write_bytes(with_property("avif", b"clap", CROP))
    assert "left out" not in denoise("a.avif", "b.avif").out
    assert b"clap" + CROP in Path("b.avif").read_bytes()
    assert "outside the crop left out" in denoise("a.avif", "b.png", "--strength", 0).out
    whole = pytest.importorskip("imagecodecs").avif_decode(Path("a.avif").read_bytes())
    np.testing.assert_array_equal(Image.open("b.png"), whole[20:68, 42:106])
    assert files.read_picture("a.avif").shape == (3, 48, 64)
