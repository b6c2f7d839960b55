import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from file_samples import (
    ICC,
    camera_exif,
    is_smoothed,
    noisy,
    png_bytes,
    png_chunks,
    ramp,
    raw_png,
    with_noise,
)
from PIL import Image

import patchpca

imagecodecs = pytest.importorskip("imagecodecs")

SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}


def pixels_of(name):
    return np.atleast_3d(imagecodecs.png_decode(Path(name).read_bytes()))


@pytest.mark.parametrize("transparent", [False, True])
@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize(("kind", "depth"), [(k, d) for k in DEPTHS for d in DEPTHS[k]])
def test_every_kind_of_pixel_keeps_its_values(denoise, kind, depth, interlaced, transparent):
    rng = np.random.default_rng(depth)
    samples = rng.integers(0, 2**depth, (9, 11, SAMPLES[kind]))
    expected, before = samples * (255 // (2**depth - 1) if depth < 8 else 1), []
    opaque = 65535 if depth == 16 else 255
    if kind == 3:
        palette = rng.integers(0, 255, (2**depth, 4), np.uint8)
        before = [(b"PLTE", palette[:, :3].tobytes()), (b"bKGD", b"\1")]
        before += [(b"tRNS", palette[:, 3].tobytes())] * transparent
        expected = palette[samples[..., 0], : 3 + transparent]
    elif transparent and kind in (0, 2):
        before = [(b"tRNS", samples[0, 0].astype(">u2").tobytes())]
        expected = np.dstack([expected, (samples != samples[0, 0]).any(2) * opaque])
    Path("a.png").write_bytes(raw_png(samples, kind, depth, interlaced, before))

    denoise("a.png", "b.png", "--strength", 0)
    assert pixels_of("b.png").dtype == (np.uint16 if depth == 16 else np.uint8)
    np.testing.assert_array_equal(pixels_of("b.png"), expected)
    if kind == 3:
        background = dict(png_chunks(Path("b.png").read_bytes()))[b"bKGD"]
        assert struct.unpack(">3H", background) == tuple(palette[1, :3])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("colors", "alpha"), [(1, 0), (1, 1), (3, 0), (3, 1)])
def test_result_is_the_functions_and_alpha_is_untouched(denoise, dtype, colors, alpha):
    white = np.iinfo(dtype).max
    clean = white * ramp(48, 40, colors + alpha)
    image = with_noise(clean, 0.04 * white, dtype)
    Path("a.png").write_bytes(imagecodecs.png_encode(image))
    denoise("a.png", "b.png")
    result = pixels_of("b.png")
    np.testing.assert_array_equal(result[..., :colors], patchpca.denoise(image[..., :colors]))
    np.testing.assert_array_equal(result[..., colors:], image[..., colors:])
    assert is_smoothed(result[..., :colors], image[..., :colors], clean[..., :colors])


def test_descriptive_chunks_survive_byte_for_byte(denoise):
    before = [
        (b"gAMA", struct.pack(">I", 100000)),
        (b"cHRM", bytes(range(32))),
        (b"iCCP", b"mine\0\0" + zlib.compress(ICC)),
        (b"sBIT", b"\5\6\5"),
        (b"bKGD", b"\0\1\0\2\0\3"),
        (b"pHYs", struct.pack(">2IB", 11811, 5905, 1)),
        *[(b"tEXt", b"note %d\0caf\xe9" % i) for i in range(60)],
    ]
    after = [
        (b"eXIf", camera_exif()[6:]),
        (b"zTXt", b"workflow\0\0" + zlib.compress(b"x" * 2_000_000)),
        (b"tIME", b"\7\xe8\1\2\3\4\5"),
        (b"prIv", b"safe to copy"),
    ]
    unsafe = [(b"prIV", b"depends on the pixels")]
    Path("a.png").write_bytes(raw_png(noisy(20, 30, 3), 2, 8, False, before, after + unsafe))
    denoise("a.png", "b.png")
    kept = [chunk for chunk in png_chunks(Path("b.png").read_bytes()) if chunk[0][:1].islower()]
    assert kept == before + after


@pytest.mark.parametrize("cover", [False, True])
@pytest.mark.parametrize("samples", [3, 4])
def test_animation_keeps_frames_and_timing(denoise, cover, samples):
    frames = noisy(3, 32, 40, samples)
    first, *rest = map(Image.fromarray, frames)
    durations = [40, 250, 1000][cover:]
    first.save("a.png", append_images=rest, duration=durations, loop=3, default_image=cover)
    denoise("a.png", "b.png")
    with Image.open("b.png") as result:
        assert (result.n_frames, result.info["loop"], result.default_image) == (3, 3, cover)
        for index, frame in enumerate(frames):
            result.seek(index)
            np.testing.assert_array_equal(result, patchpca.denoise(frame, color=True))
            assert index < cover or result.info["duration"] == durations[index - cover]


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_animation_of_partial_frames_is_composed(denoise, mode):
    frames = np.repeat(noisy(1, 32, 40, 4), 3, 0)
    frames[1:, 5:9, 7:20] = 255
    frames[2, 20:, 30:] = 7
    images = [Image.fromarray(frame).convert("L" if mode == "P" else mode) for frame in frames]
    images = [image.convert(mode) for image in images]
    images[0].save("a.png", append_images=images[1:], duration=50)
    denoise("a.png", "b.png", "--strength", 0)
    with Image.open("b.png") as result:
        for index, image in enumerate(images):
            result.seek(index)
            np.testing.assert_array_equal(result.convert("RGBA"), image.convert("RGBA"))


def test_sixteen_bit_animation(denoise):
    frames = noisy(2, 24, 24, 3, dtype=np.uint16)
    Path("a.png").write_bytes(imagecodecs.apng_encode(frames))
    denoise("a.png", "b.png")
    result = imagecodecs.apng_decode(Path("b.png").read_bytes())
    np.testing.assert_array_equal(result, patchpca.denoise(frames, channel_axis=-1))


def test_rows_missing_from_well_formed_chunks_are_an_error(refuse):
    header, (_, pixels), end = png_chunks(raw_png(noisy(64, 64, 3), 2, 8))
    short = zlib.compress(zlib.decompress(pixels)[:5000])
    Path("a.png").write_bytes(png_bytes([header, (b"IDAT", short), end]))
    assert "truncated" in refuse("a.png", "b.png")
