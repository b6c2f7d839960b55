"""HEIC and AVIF."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import (
    ICC,
    XMP,
    camera_exif,
    exif_fields,
    is_smoothed,
    noisy,
    png_chunks,
    ramp,
    with_noise,
)
from PIL import Image, ImageOps

import patchpca

imagecodecs = pytest.importorskip("imagecodecs")
pillow_heif = pytest.importorskip("pillow_heif")

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
BT2020, PQ = 9, 16


def save(name, pixels, bits=8, lossless=False, cicp=(1, 13)):
    primaries, transfer = cicp
    if name.endswith("avif"):
        options = {"bitspersample": bits, "primaries": primaries, "transfer": transfer}
        Path(name).write_bytes(imagecodecs.avif_encode(pixels, 100 if lossless else 98, **options))
        return
    mode = MODES[np.atleast_3d(pixels).shape[2]] + (f";{bits}" if bits > 8 else "")
    options = {"color_primaries": primaries, "transfer_characteristics": transfer, "chroma": 444}
    options |= {"quality": -1 if lossless else 98, "matrix_coefficients": 0 if lossless else 6}
    image = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    image.save(name, bit_depth=bits, **options)


def load(name):
    if name.endswith("avif"):
        return imagecodecs.avif_decode(Path(name).read_bytes())
    return np.asarray(pillow_heif.open_heif(name, convert_hdr_to_8bit=False, hdr_to_16bit=False))


def opened(name):
    return pillow_heif.open_heif(name).to_pillow() if name.endswith("heic") else Image.open(name)


@pytest.mark.parametrize("samples", [1, 3, 4])
@pytest.mark.parametrize("bits", [8, 10, 12])
@pytest.mark.parametrize("extension", ["heic", "avif"])
def test_depth_is_kept(denoise, extension, bits, samples):
    clean = 2**bits * ramp(64, 72, samples).squeeze()
    sigma = 2**bits / 25
    save(f"a.{extension}", with_noise(clean, sigma, np.uint16 if bits > 8 else np.uint8), bits)
    denoise(f"a.{extension}", f"b.{extension}", "--sigma", sigma)
    before, after, clean = map(
        np.atleast_3d, (load(f"a.{extension}"), load(f"b.{extension}"), clean)
    )
    assert after.dtype == before.dtype
    assert is_smoothed(after[..., :3], before[..., :3], clean[..., :3])
    np.testing.assert_array_equal(after[..., 3:], before[..., 3:])


@pytest.mark.parametrize("samples", [2, 4])
def test_a_lossy_heic_has_exact_alpha_when_turned_and_padded(denoise, samples):
    pixels = noisy(35, 51, samples)
    Image.fromarray(pixels).save("a.png", exif=camera_exif(6))
    denoise("a.png", "b.heic", "--output-quality", 30)
    np.testing.assert_array_equal(load("b.heic")[..., -1], np.rot90(pixels[..., -1], -1))
    assert exif_fields(opened("b.heic"))[0] == "Maker"


@pytest.mark.parametrize("extension", ["heic", "avif"])
def test_lossless_stays_lossless(denoise, extension):
    pixels = noisy(64, 72, 4, dtype=np.uint16) >> 6
    save(f"a.{extension}", pixels, 10, lossless=True)
    denoise(f"a.{extension}", f"b.{extension}")
    np.testing.assert_array_equal(load(f"b.{extension}"), patchpca.denoise(pixels, color=True))
    for name, read in (("b.tif", tifffile.imread), ("b.png", imagecodecs.imread)):
        denoise(f"a.{extension}", name)
        np.testing.assert_array_equal(read(name) >> 6, patchpca.denoise(pixels, color=True))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("extension", ["heic", "avif"])
def test_orientation_and_metadata_through_a_chain(denoise, extension, orientation):
    pixels = (255 * ramp(64, 96, 3)).astype(np.uint8)
    options = {"exif": camera_exif(orientation), "icc_profile": ICC, "xmp": XMP}
    Image.fromarray(pixels).save("a.jpg", quality=98, **options)
    chain = ["a.jpg", f"b.{extension}", f"c.{extension}", "d.jpg"]
    for source, target in pairwise(chain):
        denoise(source, target, "--strength", 0)
        with opened("a.jpg") as before, opened(target) as after:
            assert (after.info["icc_profile"], after.info["xmp"]) == (ICC, XMP)
            assert exif_fields(after) == exif_fields(before)
            shown = [np.asarray(ImageOps.exif_transpose(one), int) for one in (after, before)]
            np.testing.assert_allclose(*shown, atol=8)


def test_deep_avif_keeps_metadata_and_alpha(denoise):
    pixels = noisy(64, 72, 4, dtype=np.uint16) >> 6
    image = pillow_heif.from_bytes("RGBA;10", (72, 64), pixels.tobytes())
    image.save("a.heic", bit_depth=10, exif=camera_exif(1), icc_profile=ICC)
    denoise("a.heic", "b.avif")
    assert "10-bit colour" in denoise("b.avif", "c.avif").out
    with Image.open("c.avif") as result:
        assert (result.mode, result.info["icc_profile"]) == ("RGBA", ICC)
        assert result.info["exif"] == camera_exif(1)[6:]


@pytest.mark.parametrize("extension", ["heic", "avif"])
def test_hdr_colours_are_kept_or_refused(denoise, refuse, extension):
    save(f"a.{extension}", noisy(64, 64, 3, dtype=np.uint16) >> 6, 10, cicp=(BT2020, PQ))
    denoise(f"a.{extension}", f"b.{extension}")
    assert bytes([*b"nclx", 0, BT2020, 0, PQ]) in Path(f"b.{extension}").read_bytes()
    denoise(f"a.{extension}", "b.png")
    assert dict(png_chunks(Path("b.png").read_bytes()))[b"cICP"] == bytes([BT2020, PQ, 0, 1])
    assert "HDR colours" in refuse(f"a.{extension}", "b.tif")
    assert "uint16" in refuse("b.png", f"c.{extension}")


def test_what_cannot_be_written_is_named_and_never_lost(denoise, refuse):
    first, second = (Image.fromarray(noisy(64, 64, 3, seed=seed)) for seed in range(2))
    images = pillow_heif.from_pillow(first)
    images.add_from_pillow(second)
    images.save("a.heic")
    assert "further pictures left out" in denoise("a.heic", "b.heic").out
    assert "would lose its further pictures" in refuse("a.heic", "a.heic", "--overwrite")
    for name in ("c.heic", "c.avif"):
        save(name, noisy(64, 64, 4))
        assert "left out" not in denoise(name, "c.png", "--overwrite").out
        data = Path(name).read_bytes().replace(b":alpha", b":depth").replace(b"id:1", b"id:2")
        Path(name).write_bytes(data + b"\0\0\0\x0cmpvdclip")
        assert "gain or depth map and film" in refuse(name, name, "--overwrite")
    first.save("a.avif", append_images=[second], save_all=True)
    assert "animated AVIF" in refuse("a.avif", "b.avif")


def test_heic_thumbnail_is_dropped(denoise):
    pillow_heif.from_pillow(Image.fromarray(noisy(128, 128, 3))).save("a.heic", thumbnails=[64])
    denoise("a.heic", "b.heic")
    assert [pillow_heif.open_heif(f"{n}.heic").info["thumbnails"] for n in "ab"] == [[64], []]


def test_a_second_picture_in_an_avif_is_not_lost(refuse):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 4), np.uint8)
    with_alpha = bytes(imagecodecs.avif_encode(pixels, 90))
    # Without the reference that makes it an alpha, the second item is a picture of its own.
    Path("two.avif").write_bytes(with_alpha.replace(b"auxl", b"none", 1))
    assert "further pictures" in refuse("two.avif", "two.avif", "--overwrite")
