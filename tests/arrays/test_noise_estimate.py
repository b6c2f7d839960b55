"""`estimate_noise` on noises whose truth is known."""

import io
import pickle

import numpy as np
import pytest
import torch
from array_cases import blotchy, noisy_photo, photo, psnr, white
from PIL import Image, ImageDraw
from skimage import data

from patchpca import denoise, estimate_noise
from patchpca.noise import steps

SIDE = 256


@pytest.mark.parametrize("sigma", [8, 25, 50])
@pytest.mark.parametrize("channels", [1, 3])
def test_white_noise_is_denoised_as_if_it_were_known(channels, sigma):
    clean, noisy = photo(channels, SIDE), noisy_photo(channels, SIDE, sigma)
    noise = estimate_noise(noisy)
    assert noise.sigma == pytest.approx(sigma, rel=0.07) and "white" in repr(noise)
    assert psnr(denoise(noisy), clean) > psnr(denoise(noisy, sigma), clean) - 0.3


def _as_jpeg(image):
    file = io.BytesIO()
    Image.fromarray(image.round().clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=85)
    return np.asarray(Image.open(file), np.float32)


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda clean: clean + 12 * blotchy(clean.shape), id="blurred"),
        pytest.param(lambda clean: _as_jpeg(clean + 15 * white(clean.shape)), id="jpeg"),
    ],
)
def test_correlated_noise_beats_its_true_sigma_taken_as_white(spoil):
    clean = photo(3, SIDE)
    noisy = spoil(clean)
    noise = estimate_noise(noisy)
    assert "correlated" in repr(noise)
    as_white = psnr(denoise(noisy, np.std(noisy - clean)), clean)
    assert psnr(denoise(noisy, noise), clean) > as_white + 1


@pytest.mark.parametrize("channels", [1, 3])
def test_photon_noise_beats_its_true_sigma_taken_as_even(channels):
    clean = photo(channels, SIDE) ** 2 / 255
    noisy = 3 * np.random.default_rng(0).poisson(clean / 3).astype(np.float32)
    noise = estimate_noise(noisy)
    assert "brightness" in repr(noise)
    as_even = psnr(denoise(noisy, np.std(noisy - clean)), clean)
    assert psnr(denoise(noisy, noise), clean) > as_even + 0.5


@pytest.mark.parametrize("background", [0.05, 0.5, 5])
def test_bright_cells_on_a_dark_ground_are_both_cleaned(background):
    y, x = np.indices((SIDE, SIDE)) % 64 - 32
    clean = background + 300 * np.exp(-(((x**2 + y**2) / 200) ** 2))
    counts = np.random.default_rng(0).poisson(clean).astype(np.float32)
    result = denoise(counts)
    for part in (clean > 150, clean < background * 1.01):
        assert np.std((result - clean)[part]) < 0.6 * np.std((counts - clean)[part])


def _mostly_constant(image):
    image[:, 50:] = 70
    return image


def _mostly_clipped(image):
    return (image + np.linspace(-100, 500, SIDE)[:, None, None]).round().clip(0, 255)


def _one_channel_clipped(image):
    image[80:, :, 0] += 150
    return image.clip(0, 255)


def _speckled_with_holes(image):
    image[white(image.shape, 1) > 1.3] = np.nan
    return image


def _hot_pixels(image):
    image[::37, ::41] = 1e25
    return image


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mislead", [_mostly_constant, _speckled_with_holes, _hot_pixels])
def test_the_estimate_is_not_fooled(mislead, channels):
    image = mislead(100 + 10 * white((SIDE, SIDE, channels)))
    assert estimate_noise(image).sigma == pytest.approx(10, rel=0.07)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("share", [0.02, 0.05])
@pytest.mark.parametrize("kind", ["saturated", "offset", "far", "wild", "marked", "among holes"])
def test_many_hot_pixels_do_not_mislead(kind, share, channels):
    rng, image = np.random.default_rng(0), noisy_photo(channels, 128, 3)
    hot = {
        "saturated": 255,
        "offset": image + rng.uniform(60, 250, image.shape),
        "far": image + rng.exponential(3000, image.shape),
        "wild": 1e25,
        "marked": -9999,
        "among holes": 6e4,
    }[kind]
    spoilt = np.where(rng.random(image.shape) < share, hot, image).astype(np.float32)
    if kind == "among holes":
        spoilt[rng.random(image.shape) < 0.05] = np.nan
    assert estimate_noise(spoilt).sigma == pytest.approx(estimate_noise(image).sigma, rel=0.2)


def test_single_photons_above_faint_read_noise_are_not_hot_pixels():
    y, x = np.indices((SIDE, SIDE)) % 128 - 64
    clean = 0.1 + 10 * np.exp(-(((x**2 + y**2) / 500) ** 2))
    counts = np.random.default_rng(0).poisson(clean) + 0.02 * white(clean.shape)
    assert np.std(denoise(counts) - clean) < 0.2 * np.std(counts - clean)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_region_of_wild_values_is_a_hole(channels):
    marked, missing = (noisy_photo(channels).copy() for _ in range(2))
    marked[:37, :53], missing[:37, :53] = 1e20, np.nan
    assert estimate_noise(marked).sigma == pytest.approx(estimate_noise(missing).sigma, rel=0.02)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("clip", [_mostly_clipped, _one_channel_clipped])
def test_clipped_noise_is_measured_as_what_is_left_of_it(clip, channels):
    image = clip(100 + 10 * white((SIDE, SIDE, channels)))
    variances = image.var(1)  # each row has one true value
    truth = np.sqrt(variances[variances.any(1)].mean())
    assert estimate_noise(image).sigma == pytest.approx(truth, rel=0.15)


@pytest.mark.parametrize("shape", [(1, 3000), (3000, 3), (24, 24), (40, 40, 3)])
def test_thin_and_small_images_give_a_level(shape):
    assert estimate_noise(5 * white(shape)).sigma == pytest.approx(5, rel=0.15)


@pytest.mark.parametrize("picture", [data.astronaut, data.camera, data.coffee, data.checkerboard])
def test_clean_pictures_come_back_nearly_unchanged(picture):
    image = picture()
    assert np.mean((denoise(image).astype(float) - image) ** 2) < 255**2 / 10**3.8


def test_drawn_text_is_not_noise():
    page = Image.new("L", (SIDE, SIDE), 255)
    ImageDraw.Draw(page).multiline_text(
        (2, 2), "Sphinx of black quartz, judge my vow. 0123456789\n" * 18
    )
    np.testing.assert_array_equal(denoise(np.asarray(page)), page)


@pytest.mark.parametrize("options", [{}, {"color": False}, {"channel_axis": None}])
def test_passing_the_estimate_changes_nothing(options):
    image = photo(3, 64) + 10 * blotchy((64, 64, 3))
    noise = pickle.loads(pickle.dumps(estimate_noise(image, **options)))
    np.testing.assert_array_equal(denoise(image, noise, **options), denoise(image, **options))


def test_sigma_is_the_rms_over_channels():
    image = white((128, 128, 2)) * np.float32([1, 7])
    assert estimate_noise(image).sigma == pytest.approx(5, rel=0.05)


def _page(size, margin=0):
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz    "), (30, 90))
    page = Image.new("L", (SIDE, SIDE), 255)
    for row, line in enumerate(letters):
        ImageDraw.Draw(page).text((0, row * size * 1.2), "".join(line), 0, font_size=size)
    return np.pad(np.asarray(page, np.float32), margin, constant_values=255)


@pytest.mark.parametrize("margin", [0, 60])
@pytest.mark.parametrize("size", [9, 14])
@pytest.mark.parametrize(
    "spoil",
    [_as_jpeg, lambda page: (page + 10 * white(page.shape)).clip(0, 255)],
    ids=["screenshot", "scan"],
)
def test_text_is_not_taken_for_noise(spoil, size, margin):
    clean = _page(size, margin)
    spoiled = spoil(clean).round().astype(np.uint8)
    assert psnr(denoise(spoiled), clean) >= psnr(spoiled, clean)


def test_a_small_crop_of_text_is_not_taken_for_noise():
    clean = _page(13)[:40, :40]
    spoiled = _as_jpeg(clean).astype(np.uint8)
    assert psnr(denoise(spoiled), clean) >= psnr(spoiled, clean)


def test_barcodes_and_icons_are_copied():
    dots = (white((96, 96)) > 0) * np.uint8(255)
    tones = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    for drawing in (dots, tones.repeat(4, 0).repeat(4, 1)):
        np.testing.assert_array_equal(denoise(drawing), drawing)


@pytest.mark.parametrize("kind", ["few photons", "speckle", "laplace"])
def test_noise_with_long_tails_is_not_taken_for_text(kind):
    clean, rng = photo(1, SIDE), np.random.default_rng(0)
    noisy, gain = {
        "few photons": (rng.poisson(clean / 600) * 600.0, 15),
        "speckle": (rng.exponential(clean), 12),
        "laplace": (rng.laplace(clean, 15), 8),
    }[kind]
    assert psnr(denoise(noisy), clean) > psnr(noisy, clean) + gain


def test_white_noise_may_differ_between_colours():
    clean, sigmas = photo(3, SIDE), np.array([10, 10, 20])
    noisy, overall = clean + sigmas * white(clean.shape), np.sqrt(np.mean(sigmas**2))
    assert estimate_noise(noisy).sigma == pytest.approx(overall, rel=0.07)
    assert psnr(denoise(noisy), clean) > psnr(denoise(noisy, overall), clean) - 0.3


def test_missing_columns_do_not_hide_the_noise():
    noisy = noisy_photo(1, SIDE)
    noisy[:, ::7] = np.nan
    assert estimate_noise(noisy).sigma == pytest.approx(15, rel=0.1)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("scale", "offset"), [(1 / 255, 0), (257, -3e4), (1e-20, 0), (1e22, 1e24)])
def test_the_estimate_is_free_of_scale_and_offset(channels, scale, offset):
    image = photo(channels) + 9 * blotchy(photo(channels).shape)
    moved = image * np.float32(scale) + np.float32(offset)
    assert estimate_noise(moved).sigma / scale == pytest.approx(estimate_noise(image).sigma, 1e-3)
    assert psnr((denoise(moved).astype(float) - offset) / scale, denoise(image)) > 80


def test_what_lies_under_alpha_0_does_not_count():
    image = np.dstack([noisy_photo(), np.full((128, 128), 255, np.float32)])
    image[:, 60:, 3] = 0
    other = image.copy()
    other[:, 60:, :3] = 0
    assert estimate_noise(other).sigma == estimate_noise(image).sigma == pytest.approx(15, rel=0.1)


def test_estimating_leaves_the_callers_random_numbers_alone():
    steps.shipped_estimator.cache_clear()
    state = torch.get_rng_state()
    estimate_noise(noisy_photo())
    assert torch.equal(torch.get_rng_state(), state)
