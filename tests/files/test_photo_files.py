"""JPEG, WebP, and metadata on the way from one format to another."""

import io
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import ICC, XMP, camera_exif, exif_fields, is_smoothed, noisy, ramp, with_noise
from PIL import Image, ImageOps, PngImagePlugin

import patchpca

EXTENSIONS = ("jpg", "png", "webp", "tif")


def shown(name):
    with Image.open(name) as image:
        return np.asarray(ImageOps.exif_transpose(image))


def jpeg_bytes(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=98, **options)
    return file.getvalue()


def test_only_the_right_picture_counts_as_smoothed():
    clean = 255 * ramp(40, 40, 3)
    before = with_noise(clean, 10, np.uint8)
    assert is_smoothed(clean, before, clean)
    flipped = [np.flip(clean, axis) for axis in range(3)]
    for wrong in (before, np.full_like(clean, clean.mean()), clean + 6, *flipped):
        assert not is_smoothed(wrong, before, clean)


@pytest.mark.parametrize(("source", "target"), list(product(EXTENSIONS, EXTENSIONS)))
def test_metadata_survives_between_formats(denoise, source, target):
    exif = Image.Exif()
    exif.load(camera_exif())
    exif.update({282: 300, 283: 150, 296: 2} | ({700: XMP} if source == "tif" else {}))
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    options = {"exif": exif.tobytes(), "icc_profile": ICC, "xmp": XMP, "pnginfo": text}
    image = Image.fromarray(noisy(48, 64, 3))
    image.save(f"a.{source}", dpi=(300, 150), **options)

    denoise(f"a.{source}", f"b.{target}")
    with Image.open(f"a.{source}") as before, Image.open(f"b.{target}") as after:
        assert after.info["icc_profile"] == ICC
        assert after.info["xmp"] == XMP
        assert exif_fields(after) == exif_fields(before)
        assert exif_fields(after)[2][37500] == b"notes\0\1\2"
        dpi = after.info.get("dpi") or (after.getexif()[282], after.getexif()[283])
        assert [float(dots) for dots in dpi] == pytest.approx([300, 150], abs=0.02)
    assert shown(f"b.{target}").shape == (64, 48, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_as_displayed(denoise, orientation):
    pixels = np.kron(np.arange(6, dtype=np.uint8).reshape(2, 3) * 40, np.ones((16, 16), np.uint8))
    Path("a.jpg").write_bytes(jpeg_bytes(pixels, exif=camera_exif(orientation)))
    for name in ("b.jpg", "b.npy"):
        denoise("a.jpg", name, "--strength", 0)
    np.testing.assert_array_equal(shown("b.jpg"), shown("a.jpg"))
    np.testing.assert_array_equal(np.load("b.npy"), shown("a.jpg"))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_keeps_its_mode_at_high_quality(denoise, mode, progressive):
    clean = 255 * ramp(64, 64, len(mode)).squeeze()
    image = Image.frombytes(mode, (64, 64), with_noise(clean, 5, np.uint8).tobytes())
    image.save("a.jpg", quality=100, subsampling=0, progressive=progressive)
    denoise("a.jpg", "b.jpg", "--sigma", 5)
    with Image.open("b.jpg") as result:
        assert result.mode == mode
        assert is_smoothed(result, image, clean)
        assert max(result.quantization[0]) <= 12


def test_cmyk_jpeg_to_tiff_keeps_its_inks(denoise):
    Image.new("CMYK", (16, 16), (10, 60, 200, 30)).save("a.jpg", quality=100)
    denoise("a.jpg", "b.tif")
    with Image.open("b.tif") as result:
        assert (result.mode, result.getpixel((3, 3))) == ("CMYK", (10, 60, 200, 30))


def test_jpeg_segments_and_trailer_survive_byte_for_byte(denoise):
    iptc = b"\xff\xed\x00\x10Photoshop 3.0\0"
    options = {"exif": camera_exif(), "comment": b"caf\xe9", "extra": iptc, "dpi": (240, 240)}
    clip = b"\0\0\0\x18ftypmp42\xff\xd9 a film"
    data = jpeg_bytes(noisy(40, 40, 3), icc_profile=ICC * 200, restart_marker_blocks=1, **options)
    Path("a.jpg").write_bytes(data + clip)
    denoise("a.jpg", "b.jpg")
    with Image.open("a.jpg") as before, Image.open("b.jpg") as after:
        assert after.applist == before.applist
    assert Path("b.jpg").read_bytes().endswith(b"\xff\xd9" + clip)


def test_second_picture_of_a_phone_photo_can_still_be_found(denoise):
    gain_map = Image.fromarray(noisy(20, 20, 3, seed=1))
    Image.fromarray(noisy(64, 64, 3)).save("a.jpg", "MPO", append_images=[gain_map])
    denoise("a.jpg", "b.jpg")
    with Image.open("a.jpg") as before, Image.open("b.jpg") as after:
        before.seek(1)
        after.seek(1)
        np.testing.assert_array_equal(after, before)


def test_padding_that_cameras_leave_is_no_error(denoise):
    data = jpeg_bytes(noisy(40, 40, 3))
    Path("clean.jpg").write_bytes(data)
    Path("padded.jpg").write_bytes(
        data[:-2].replace(b"\xff\xdb", b"\0\0\xff\xdb", 1) + bytes(20) + data[-2:]
    )
    denoise("clean.jpg", "a.png")
    denoise("padded.jpg", "b.png")
    np.testing.assert_array_equal(shown("a.png"), shown("b.png"))


@pytest.mark.parametrize("ending", [b"\xff\xd9", bytes(9000)], ids=["closed", "zero-filled"])
def test_jpeg_cut_short_is_an_error_however_it_ends(refuse, ending):
    data = jpeg_bytes(noisy(96, 96, 3))
    Path("a.jpg").write_bytes(data[: len(data) // 2] + ending)
    assert "truncated" in refuse("a.jpg", "b.jpg")


def test_picture_saved_under_the_wrong_extension(denoise, refuse):
    image = Image.fromarray(noisy(32, 32, 3))
    image.save("a.jpg", "PNG")
    denoise("a.jpg", "b.png")
    np.testing.assert_array_equal(shown("b.png"), patchpca.denoise(np.asarray(image)))
    image.save("c.jpg", "GIF")
    assert "GIF" in refuse("c.jpg", "d.jpg")


def test_lossless_webp_stays_lossless(denoise):
    pixels = noisy(40, 40, 4)
    pixels[:9, :, 3] = 0
    Image.fromarray(pixels).save("a.webp", lossless=True, exact=True)
    denoise("a.webp", "b.webp")
    np.testing.assert_array_equal(shown("b.webp"), patchpca.denoise(pixels, color=True))


def test_lossy_webp_keeps_alpha_exactly(denoise):
    clean = 255 * ramp(40, 40, 4)
    pixels = with_noise(clean, 10, np.uint8)
    Image.fromarray(pixels).save("a.webp", quality=100)
    denoise("a.webp", "b.webp", "--sigma", 10)
    assert b"VP8 " in Path("b.webp").read_bytes()
    np.testing.assert_array_equal(shown("b.webp")[..., 3], pixels[..., 3])
    assert is_smoothed(shown("b.webp")[..., :3], shown("a.webp")[..., :3], clean[..., :3])


@pytest.mark.parametrize(("source", "target"), list(product(["webp", "png"], ["webp", "png"])))
def test_animation_between_formats(denoise, refuse, source, target):
    frames, durations = noisy(3, 32, 40, 3), [40, 250, 1000]
    first, *rest = map(Image.fromarray, frames)
    first.save(f"a.{source}", append_images=rest, duration=durations, loop=2, lossless=True)
    expected = patchpca.denoise(frames, channel_axis=-1)
    denoise(f"a.{source}", f"b.{target}")
    with Image.open(f"b.{target}") as result:
        assert (result.n_frames, result.info["loop"]) == (3, 2)
        for index in range(3):
            result.seek(index)
            np.testing.assert_array_equal(result.convert("RGB"), expected[index])
            assert result.info["duration"] == durations[index]
    denoise(f"a.{source}", "c.tif")
    np.testing.assert_array_equal(tifffile.imread("c.tif")[..., :3], expected)
    assert "3 pages or frames" in refuse(f"a.{source}", "c.jpg")


@pytest.mark.parametrize(
    ("pixels", "options", "target", "cause"),
    [
        (noisy(8, 8, dtype=np.uint16), {}, "jpg", "uint16"),
        (noisy(8, 8, dtype=np.uint16), {}, "webp", "uint16"),
        (noisy(8, 8, dtype=np.int16), {}, "png", "int16"),
        (noisy(8, 8, dtype=np.float32), {}, "png", "float32"),
        (noisy(8, 8, 4), {}, "jpg", "alpha"),
        (noisy(8, 8, 4), {"extrasamples": ["assocalpha"]}, "png", "premultiplied"),
        (noisy(8, 8, 4), {"extrasamples": ["unspecified"]}, "png", "4 channels"),
        (noisy(8, 8, 4), {"photometric": "separated"}, "png", "CMYK"),
        (noisy(2, 8, 8), {}, "png", "2 pages"),
        (noisy(2, 8, 8), {}, "webp", "2 pages"),
        (noisy(1, 17000), {}, "webp", "16,383"),
    ],
)
def test_format_that_cannot_hold_the_data(refuse, pixels, options, target, cause):
    tifffile.imwrite("a.tif", pixels, **options)
    message = refuse("a.tif", f"b.{target}")
    assert "cannot hold" in message and cause in message


def test_jpeg_cut_short_in_its_second_picture_is_an_error(refuse):
    picture = jpeg_bytes(noisy(40, 40, 3))
    Path("a.jpg").write_bytes(picture + picture[:-100])
    assert "truncated" in refuse("a.jpg", "b.jpg")
