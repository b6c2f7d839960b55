"""Pixels that are not to be trusted take no part in what the others become."""

import numpy as np
import pytest
import torch
from array_cases import noisy_photo, photo, white
from scipy.ndimage import binary_dilation, gaussian_filter, rotate
from skimage import draw

from patchpca import denoise, estimate_noise


def rms(x):
    return np.sqrt(np.mean(np.square(x, dtype=float)))


def scattered(shape, share, seed=5):
    return np.random.default_rng(seed).random(shape) < share


def beside(mask):
    return binary_dilation(mask, iterations=3) & ~mask


def column(shape):
    return np.broadcast_to(np.arange(shape[1]) == 61, shape)


@pytest.mark.parametrize("high", [np.inf, 1e12, 60])
@pytest.mark.parametrize("where", [lambda shape: scattered(shape, 0.01), column])
def test_a_sigma_far_above_its_neighbours_blurs_none_of_them(where, high):
    clean = photo(1)
    bad, noise = where(clean.shape), white(clean.shape)
    noisy = clean + np.where(bad, min(high, 1000), 3) * noise
    result, plain = denoise(noisy, np.where(bad, high, 3)), denoise(clean + 3 * noise, 3)
    assert rms((result - clean)[beside(bad)]) < 1.1 * rms((plain - clean)[beside(bad)])
    assert rms((result - clean)[bad]) < 0.7 * rms((noisy - clean)[bad])


@pytest.mark.parametrize("high", [np.inf, 1e10, 9999])
def test_a_region_of_huge_sigma_blurs_nothing_beside_it(high):
    clean, sigma = np.tile(photo(1)[:48], 3), np.full((48, 384), 3.0)
    noisy, sigma[:, 181:] = clean + 3 * white(clean.shape), high
    result, plain = denoise(noisy, sigma), denoise(noisy, 3)
    assert np.isfinite(result).all()
    assert rms((result - clean)[:, 170:181]) < 1.1 * rms((plain - clean)[:, 170:181])
    lazy = denoise(pytest.importorskip("dask.array").from_array(noisy, 200), sigma)
    np.testing.assert_allclose(lazy.compute(), result, atol=0.01)


@pytest.mark.parametrize("step", [8, 30, 400])
@pytest.mark.parametrize("options", [{"channel_axis": None}, {"z_axis": 0}, {"time_axis": 0}])
def test_both_sides_of_a_step_in_sigma_are_denoised(step, options):
    clean, sigma = np.stack([np.tile(photo(1)[:40], 2)] * 4), np.full((40, 256), 3.0)
    sigma[:, 125:] *= step
    noisy = clean + sigma * white(clean.shape)
    error, plain = (denoise(noisy, one, **options) - clean for one in (sigma, 3))
    assert rms(error[..., 117:125]) < 1.15 * rms(plain[..., 100:117])
    assert rms(error[..., 125:160]) < 0.5 * 3 * step


def test_a_step_in_sigma_gives_one_result_in_tiles_and_with_a_gradient(monkeypatch):
    sigma = np.full((128, 384), 2, np.float32)
    sigma[30:, 150:301] = 80
    noisy = (np.tile(photo(1), 3) + sigma * white(sigma.shape)).astype("f4")
    whole, x = denoise(noisy, sigma), torch.from_numpy(noisy).requires_grad_()
    result = denoise(x, sigma)
    np.testing.assert_allclose(result.detach(), whole, atol=0.01)
    result[:, :150].sum().backward()
    assert x.grad[40:, 152:200].abs().max() < 0.01 < x.grad[:, :150].mean()
    monkeypatch.setattr("patchpca.arrays.pictures.CPU_TILE", 100**2)
    np.testing.assert_allclose(denoise(noisy, sigma), whole, atol=0.01)


@pytest.mark.parametrize("where", [np.s_[::7, ::5], np.s_[:, ::6], np.s_[::3]])
def test_a_few_precise_pixels_leave_the_others_to_be_denoised(where):
    clean, noise, sigma = photo(1), white((128, 128)), np.full((128, 128), 10.0)
    sigma[where] = 1
    result, plain = denoise(clean + sigma * noise, sigma), denoise(clean + 10 * noise, 10)
    assert rms(result - clean) < rms(plain - clean)


@pytest.mark.parametrize("floor", [0, 1e-6, 0.1])
@pytest.mark.parametrize("rate", [0.1, 0.5, 2])
def test_a_map_that_is_read_from_the_counts_keeps_their_total(rate, floor):
    counts = np.random.default_rng(0).poisson(rate, (64, 64)).astype("f4")
    assert denoise(counts, np.sqrt(counts + floor)).mean() == pytest.approx(counts.mean(), rel=0.02)


def test_a_star_with_a_sigma_of_its_own_keeps_its_height():
    clean = np.full((64, 64), 10, np.float32)
    clean[30, 30] = 5000
    result = denoise(clean + np.sqrt(clean) * white(clean.shape), np.sqrt(clean))
    assert result[30, 30] == pytest.approx(5000, rel=0.05)


@pytest.mark.parametrize("sigma", [None, 3])
def test_missing_samples_of_single_channels(sigma):
    clean, noisy = photo(), noisy_photo(sigma=3)
    known = ~scattered(clean.shape, 0.05)
    result, plain = denoise(np.where(known, noisy, np.nan), sigma), denoise(noisy, sigma)
    assert rms((result - clean)[known]) < 1.05 * rms((plain - clean)[known])


@pytest.mark.parametrize("sigma", [None, 6])
@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
def test_hot_pixels_are_kept_and_leave_no_noise_around_them(dtype, sigma):
    clean = photo(1) + 100
    hot, noisy = scattered(clean.shape, 0.02), (clean + 6 * white(clean.shape)).astype(dtype)
    image = np.where(hot, np.random.default_rng(0).uniform(3e3, 6e4, hot.shape), noisy).astype(
        dtype
    )
    result, plain = denoise(image, sigma), denoise(noisy, sigma)
    assert np.median(np.abs(result - image.astype(float))[hot]) == 0
    assert rms((result - clean)[beside(hot)]) < 1.15 * rms((plain - clean)[beside(hot)])


def test_a_cosmic_ray_leaves_the_other_bands_of_its_spectrum_alone():
    amounts = gaussian_filter(np.random.default_rng(0).random((40, 40, 2)), (4, 4, 0))
    clean = 80 + 400 * amounts @ np.abs(np.sin(np.outer([0.05, 0.13], np.arange(60))))
    noisy, rays = clean + 10 * white(clean.shape), scattered(clean.shape, 3e-4)
    result, plain = (denoise(one, color="spectral") for one in (noisy + 4000 * rays, noisy))
    others = rays.any(2, keepdims=True) & ~rays
    assert rms((result - clean)[others]) < 1.5 * rms((plain - clean)[others])


@pytest.mark.parametrize("along", [{"z_axis": 0}, {"color": "spectral", "channel_axis": 0}])
@pytest.mark.parametrize("kind", ["blots", "track", "crowded"])
def test_outliers_of_several_pixels_do_not_part_the_layers(kind, along):
    clean = photo(1, 64) * np.linspace(1, 1.2, 10)[:, None, None]
    noisy, hit = clean + 10 * white(clean.shape), scattered(clean.shape, 0.03 * (kind == "crowded"))
    hit[3, 20:22, 20:22] = hit[7, 40:42, 10:12] = kind == "blots"
    hit[4][draw.line(20, 20, 24, 27)] = kind == "track"
    image = np.where(hit, np.random.default_rng(0).uniform(5e3, 3e4, hit.shape), noisy)
    options = {"channel_axis": None, "remove_outliers": True, **along}
    result, plain = (denoise(one, **options) for one in (image, noisy))
    assert rms((result - clean)[~hit]) < 1.12 * rms((plain - clean)[~hit])


def sky():
    """Stars of many widths and heights, and lines of one pixel, on a slope."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:160, :160]
    clean = 200 + y / 4
    for top, left in np.ndindex(5, 8):
        down, across = 10 + 20 * top + rng.random(), 10 + 20 * left + rng.random()
        width, height = 0.7 + 0.2 * left, 30 * 4**top
        clean += height * np.exp(-((y - down) ** 2 + (x - across) ** 2) / (2 * width**2))
    clean[draw.line(105, 5, 120, 150)] += 300
    clean[draw.line(155, 5, 130, 30)] -= 100
    clean[draw.circle_perimeter(140, 120, 12)] += 60
    clean[150, 50:80] += 2000
    return clean.astype(np.float32)


@pytest.mark.parametrize("sigma", [None, 5])
def test_remove_outliers_leaves_stars_and_fine_lines(sigma):
    noisy = sky() + 5 * white((160, 160))
    difference = denoise(noisy, sigma, remove_outliers=True) - denoise(noisy, sigma)
    assert np.abs(difference).max() < 5


@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
def test_remove_outliers_replaces_hot_and_dead_pixels_and_cosmic_rays(dtype):
    clean = gaussian_filter(photo(1), 1.5) + 500
    rng, spikes = np.random.default_rng(1), np.zeros(clean.shape)
    spikes[4::9, 4:60:9] = np.geomspace(100, 5e4, 14)[:, None]
    spikes[4::9, 67] = -400
    for top in range(6, 120, 16):
        track = draw.line(top, 85, top + rng.integers(-4, 5), 85 + rng.integers(1, 10))
        spikes[track] = rng.uniform(500, 2000, len(track[0]))
        spikes[top : top + 2, 115:117] = 3000
    image = (clean + 4 * white(clean.shape) + spikes).astype(dtype)
    assert np.abs(denoise(image, remove_outliers=True) - clean).max() < 30
    assert np.abs(denoise(image) - clean)[spikes != 0].min() > 50


@pytest.mark.parametrize(
    "along", [{}, {"z_axis": 0}, {"time_axis": 0}, {"color": "spectral", "channel_axis": 0}]
)
def test_remove_outliers_works_in_every_method(along):
    pytest.importorskip("cv2")
    clean = np.stack([gaussian_filter(photo(1, 48), 2)] * 6)
    noisy = clean + 5 * white(clean.shape) + 900 * scattered(clean.shape, 0.003)
    result = denoise(noisy, remove_outliers=True, **{"channel_axis": None, **along})
    assert np.abs(result - clean).max() < 20


@pytest.mark.parametrize("along", [{}, {"z_axis": 0}, {"time_axis": 0}])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_remove_outliers_alone_changes_nothing_else(dtype, along):
    pytest.importorskip("cv2")
    noisy = (photo(3, 64) + 3 * white((5, 64, 64, 3))).astype(dtype)
    image = np.where(scattered((5, 64, 64, 1), 0.002), 1e4, noisy)
    change = denoise(image, strength=0, remove_outliers=True, channel_axis=-1, **along) - noisy
    assert np.abs(change).max() < 100 and np.mean(change != 0) < 0.005


def bayer_planes():
    return (photo()[..., [0, 1, 1, 2]] * 40 + 100 * white((128, 128, 4))).clip(0).astype("u2")


@pytest.mark.parametrize(
    "image",
    [
        torch.from_numpy(white((2, 4, 32, 32))),
        bayer_planes(),
        (bayer_planes() / 8000).clip(0, 1),
        np.random.default_rng(0).poisson([3, 3, 1, 0.02], (64, 64, 4)).astype("u1"),
    ],
    ids=["latent", "Bayer", "clipped Bayer", "counts"],
)
def test_a_fourth_channel_of_data_is_not_taken_for_alpha(image):
    for function in (denoise, estimate_noise):
        with pytest.raises(ValueError, match="pass channel_axis"):
            function(image)
    if isinstance(image, np.ndarray):
        lazy = denoise(pytest.importorskip("dask.array").from_array(image, 50))
        with pytest.raises(ValueError, match="pass channel_axis"):
            lazy.compute()


def hair():
    matte, rng = np.zeros((128, 128)), np.random.default_rng(0)
    for _ in range(60):
        *at, share = draw.line_aa(40, *rng.integers(0, 127, 1), 127, rng.integers(0, 127))
        matte[*at] = np.maximum(matte[*at], share * rng.uniform(0.3, 1))
    matte[:40] = 1
    return matte


@pytest.mark.parametrize(
    "alpha",
    [
        np.full((128, 128), 0.5),
        np.linspace(0, 0.3, 128) * np.linspace(0.5, 1, 128)[:, None],
        gaussian_filter((photo(1) > 100) * 0.8, 1),
        photo(1) > 100,
        hair(),
    ],
    ids=["even", "gradient", "soft", "mask", "hair"],
)
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_real_alpha_is_copied(alpha, dtype):
    image = np.dstack([noisy_photo().clip(0, 255), 255 * alpha]).astype(dtype)
    np.testing.assert_array_equal(denoise(image, 15, quality="fast")[..., 3], image[..., 3])


@pytest.mark.parametrize(
    "alpha",
    [
        rotate(np.pad(np.ones((80, 80)), 24), 20, reshape=False),
        np.random.default_rng(0).integers(253, 256, (128, 128)) / 255,
        ~scattered((128, 128), 0.01),
    ],
    ids=["ringing", "nearly opaque", "pinholes"],
)
@pytest.mark.parametrize("colours", [noisy_photo, lambda: np.full((128, 128, 3), 90)])
def test_alpha_that_is_mostly_opaque_may_be_rough(alpha, colours):
    image = np.dstack([colours() / 255, alpha])
    np.testing.assert_array_equal(denoise(image, 0.05, quality="fast")[..., 3], image[..., 3])
