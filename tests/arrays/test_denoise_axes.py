"""Channels, alpha, batches and a caller's own model."""

import numpy as np
import pytest
import torch
from array_cases import assert_same_to_rounding, blotchy, noisy_photo, photo, psnr, white

from patchpca import AdaptivePatchPCA, PatchPCA, denoise, estimate_noise


@pytest.mark.parametrize("sigma", [None, 10])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7, 100])
def test_independent_channels_equal_a_loop(channels, sigma):
    image = white((24, 20, channels)) * np.arange(1, channels + 1, dtype=np.float32)
    wanted = np.stack([denoise(image[..., c], sigma) for c in range(channels)], -1)
    color = False if channels == 3 else "auto"
    np.testing.assert_array_equal(denoise(image, sigma, channel_axis=-1, color=color), wanted)


def test_every_arrangement_of_rgb_gives_one_result():
    image = noisy_photo(3, 56)
    wanted, tensor = denoise(image), torch.from_numpy(image).permute(2, 0, 1)
    np.testing.assert_array_equal(denoise(tensor).permute(1, 2, 0), wanted)
    np.testing.assert_array_equal(denoise(tensor[None])[0].permute(1, 2, 0), wanted)
    for axis in (0, 1, -1):
        found = denoise(np.moveaxis(image, -1, axis), channel_axis=axis)
        np.testing.assert_array_equal(np.moveaxis(found, axis, -1), wanted)


@pytest.mark.parametrize(
    "image",
    [np.zeros((3, 9, 9)), np.zeros((2, 9, 9, 3)), torch.zeros(9, 9, 3), torch.zeros(1, 5, 9, 9)],
)
def test_unusual_shapes_ask_for_the_channel_axis(image):
    with pytest.raises(ValueError, match="pass channel_axis"):
        denoise(image)


def test_alpha_passes_through():
    rgba = np.dstack([noisy_photo(3, 48), white((48, 48))])
    result = denoise(rgba, color=True)
    np.testing.assert_array_equal(result[..., 3], rgba[..., 3])
    np.testing.assert_array_equal(result[..., :3], denoise(rgba[..., :3]))
    assert denoise(rgba, color=False)[..., 3].std() < 0.3


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("sigma", [None, 10, np.array([[5, 10], [20, 0]])])
def test_a_batch_equals_a_loop(sigma, dtype):
    levels = np.array([[5, 10], [20, 1]]).reshape(2, 2, 1, 1, 1)
    batch = (photo(3, 48) * levels / 5 + levels * white((2, 2, 48, 48, 3))).astype(dtype)
    result = denoise(batch, sigma, channel_axis=-1)
    for index in np.ndindex(2, 2):
        own = sigma[index] if isinstance(sigma, np.ndarray) else sigma
        np.testing.assert_array_equal(result[index], denoise(batch[index], own))


@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 1, 1, 1)])
def test_sigma_may_be_a_tensor(shape):
    x = torch.from_numpy(white((2, 3, 16, 16)))
    assert torch.equal(denoise(x, torch.full(shape, 0.5)), denoise(x, 0.5))


def test_one_noise_serves_a_whole_time_lapse():
    frames = photo(1, 64) + 10 * np.stack([blotchy((64, 64), seed) for seed in range(3)])
    noise = estimate_noise(frames[0])
    wanted = np.stack([denoise(frame, noise) for frame in frames])
    assert_same_to_rounding(denoise(frames, noise, channel_axis=None), wanted)


def test_a_noise_must_match_the_channels():
    noise = estimate_noise(noisy_photo(3, 64))
    assert psnr(denoise(noisy_photo(3, 64), noise, color=False), photo(3, 64)) > 30
    with pytest.raises(ValueError, match="same channel_axis and color"):
        denoise(photo(1), noise)


@pytest.mark.parametrize("sigma", [None, 15])
@pytest.mark.parametrize("noise", [white, blotchy])
def test_grey_stored_as_rgb_does_as_well_as_grey(noise, sigma):
    grey = photo(1) + 15 * noise((128, 128))
    found = denoise(np.dstack([grey] * 3), sigma)
    assert_same_to_rounding(found, np.dstack([denoise(grey, sigma)] * 3))


def test_one_coloured_pixel_is_not_grey():
    image = np.dstack([noisy_photo(1, 64)] * 3)
    image[13, 14] = 900, 0, 0
    assert np.ptp(denoise(image, 15)[13, 14]) > 600


def test_an_empty_batch_stays_empty():
    assert denoise(torch.zeros(0, 3, 8, 8)).shape == (0, 3, 8, 8)


def test_a_prior_sees_floats_as_they_are():
    prior = PatchPCA.load("rgb", patch_size=5, value_range=(0, 255))
    x = torch.from_numpy(noisy_photo(3, 32)).permute(2, 0, 1)[None]
    for dtype in (torch.float32, torch.float64):
        assert torch.equal(denoise(x.to(dtype), 15, model=prior), prior(x.to(dtype), 15.0))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2"])
def test_a_prior_sees_integers_in_its_own_range(dtype):
    prior, limits = PatchPCA.load("gray", patch_size=5), np.iinfo(dtype)
    half = (limits.max - limits.min) / 2
    image = (noisy_photo(1, 32).clip(0, 255) / 127.5 * half + limits.min).astype(dtype)
    x = torch.from_numpy((image.astype(float) - limits.min) / half - 1)
    wanted = (prior(x[None, None], 0.1)[0, 0].numpy() + 1) * half + limits.min
    error = denoise(image, 0.1 * half, model=prior) - wanted.clip(limits.min, limits.max)
    assert np.abs(error).max() < 1 + 1e-6 * half


def test_a_prior_takes_estimated_noise():
    prior = PatchPCA.load("rgb", patch_size=5, value_range=(0, 255))
    found, given = (psnr(denoise(noisy_photo(), s, model=prior), photo()) for s in (None, 15))
    assert found > given - 0.1


def test_a_prior_stays_one_filter_under_even_noise():
    prior, noisy = PatchPCA.load("rgb", 3, value_range=(0, 255)), noisy_photo()
    wanted = denoise(noisy, estimate_noise(noisy).sigma, model=prior)
    np.testing.assert_array_equal(denoise(noisy, model=prior), wanted)


@pytest.mark.parametrize("channels", [2, 4])
def test_noise_is_estimated_for_a_model_of_any_channel_count(channels):
    clean = np.dstack([photo(), photo(1)[::-1]])[..., :channels]
    noisy, images = clean + 15 * white(clean.shape), torch.from_numpy(clean).permute(2, 0, 1)
    for model in (PatchPCA.fit(images, 3), AdaptivePatchPCA.fit(images, "fast", steps=2)):
        found, given = (psnr(denoise(noisy, s, model=model), clean) for s in (None, 15))
        assert found > given - 0.3 and given > psnr(noisy, clean) + 1


def test_an_adaptive_model_replaces_the_shipped_one():
    image, grey = noisy_photo(3, 48), AdaptivePatchPCA.load("gray", "fast")
    wanted = denoise(image, quality="fast", color=False)
    np.testing.assert_array_equal(denoise(image, model=grey), wanted)
    assert_same_to_rounding(denoise(image, model=grey, backend="reference"), wanted)
    assert grey.backend == "auto"


def test_a_model_that_does_not_fit_is_named():
    with pytest.raises(ValueError, match="model has 3 channels and the image has 1"):
        denoise(photo(1), 5, model=AdaptivePatchPCA.load("rgb"))
    unranged = PatchPCA.fit(torch.from_numpy(photo(1))[None], 3)
    with pytest.raises(ValueError, match="no value_range"):
        denoise(photo(1).astype(np.uint8), 5, model=unranged)
