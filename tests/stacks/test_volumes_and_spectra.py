import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from stack_cases import ALONG, cube, gain, rms, spots, unrelated, volume, with_noise

from patchpca import Noise, denoise, estimate_noise
from patchpca.stacks import spectra, volumes
from patchpca.training.stacks import fit_volume_model


@pytest.mark.parametrize("quality", ["fast", "balanced", "best"])
@pytest.mark.parametrize("shape", [(90, 8, 9), (6, 101, 9), (6, 9, 131)])
def test_tiles_of_a_volume_leave_no_seams(quality, shape, monkeypatch):
    noisy = with_noise(volume(shape))
    whole = denoise(noisy, 20, z_axis=0, quality=quality)
    monkeypatch.setattr(volumes, "TILE_DEPTH", 45)
    monkeypatch.setattr(volumes, "TILE", 6 * 45**2)
    np.testing.assert_allclose(denoise(noisy, 20, z_axis=0, quality=quality), whole, atol=2e-4)


@pytest.mark.parametrize("depth", [1, 2, 3, 4, 5, 7])
def test_a_thin_volume_is_no_worse_than_its_slices(depth):
    noisy = with_noise(clean := volume((12, 64, 64))[:depth])
    assert gain(denoise(noisy, 20, z_axis=0), denoise(noisy, 20, channel_axis=None), clean) > -0.1


@pytest.mark.parametrize("is_lazy", [False, True])
def test_unrelated_slices_get_the_estimates_of_pictures(is_lazy):
    noisy = with_noise(unrelated(), 3)
    wanted = denoise(noisy, channel_axis=None)
    if is_lazy:
        noisy = pytest.importorskip("dask.array").from_array(noisy, (3, 50, 50))
    np.testing.assert_allclose(denoise(noisy, z_axis=0), wanted, atol=1e-3)


@pytest.mark.parametrize("sigma", [None, 25])
def test_unrelated_slices_far_fainter_than_the_noise_are_not_mixed(sigma):
    shading = gaussian_filter(unrelated(8, 128), (0, 12, 12))
    noisy = with_noise(clean := (shading - shading.mean((1, 2), keepdims=True)) / 10, 25)
    alone = denoise(noisy, sigma, channel_axis=None)
    assert gain(denoise(noisy, sigma, z_axis=0), alone, clean) > -0.1


def test_noise_that_is_correlated_within_the_slices():
    noise = gaussian_filter(with_noise(0 * (clean := volume((16, 64, 64)))), 0.8, axes=(1, 2))
    noisy = clean + 2 * noise
    assert gain(denoise(noisy, z_axis=0), denoise(noisy, channel_axis=None), clean) > 1


def test_a_mask_of_zeros_costs_little():
    noisy = with_noise(clean := volume((16, 96, 96)), 25)
    z, y, x = np.ogrid[-1:1:16j, -1:1:96j, -1:1:96j]
    inside = (z / 1.2) ** 2 + (y / 0.75) ** 2 + (x / 0.7) ** 2 < 1
    assert estimate_noise(noisy * inside, z_axis=0).sigma == pytest.approx(25, rel=0.1)
    masked, whole = denoise(noisy * inside, z_axis=0), denoise(noisy, z_axis=0)
    assert not masked[~inside].any()
    assert gain(masked[inside], whole[inside], clean[inside]) > -1


def test_the_reference_backend_agrees():
    noisy = with_noise(volume((6, 14, 17)))
    wanted = denoise(noisy, 20, z_axis=0, backend="reference")
    np.testing.assert_allclose(denoise(noisy, 20, z_axis=0), wanted, atol=2e-3)


def test_a_short_fit_of_the_volume_model_denoises():
    photo = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0))
    slab = torch.from_numpy(with_noise(np.zeros((1, 4, 32, 32), np.float32), 1))
    assert fit_volume_model([photo], steps=2)(slab, 1.0).std() < 0.6


def test_each_band_has_its_own_noise():
    sigma = np.geomspace(3, 40, 16)[np.random.default_rng(0).permutation(16)]
    noisy = with_noise(clean := cube(), sigma[:, None, None])
    found = [one.sigma for one in estimate_noise(noisy, **ALONG["spectra"]).planes]
    np.testing.assert_allclose(found, sigma, rtol=0.25)
    result, alone = denoise(noisy, **ALONG["spectra"]), denoise(noisy, channel_axis=None)
    assert min(map(gain, result, alone, clean)) > -0.1 and gain(result, alone, clean) > 4


def test_each_band_may_be_given_its_sigma():
    sigma = np.geomspace(3, 40, 6)
    noisy = with_noise(clean := cube(6), sigma[:, None, None])
    result, alone = (
        denoise(noisy, sigma, **ALONG["spectra"]),
        denoise(noisy, sigma, channel_axis=None),
    )
    assert gain(result, alone, clean) > 2


@pytest.mark.parametrize(("bands", "side", "least"), [(300, 12, -0.1), (400, 24, 5), (200, 64, 9)])
def test_few_pixels_for_each_band(bands, side, least):
    noisy = with_noise(clean := cube(bands, side), 15)
    result, alone = denoise(noisy, 15, **ALONG["spectra"]), denoise(noisy, 15, channel_axis=None)
    assert gain(result, alone, clean) > least


@pytest.mark.parametrize("sigma", [None, 20])
def test_a_repeated_band_costs_the_others_nothing(sigma):
    noisy, twice = with_noise(clean := cube()), [0, 1, 1, *range(1, 16)]
    result, plain = (denoise(one, sigma, **ALONG["spectra"]) for one in (noisy[twice], noisy))
    assert gain(result, plain[twice], clean[twice]) > -0.1


def test_noise_that_resampling_has_spread_across_bands():
    noisy = (clean := cube(24)) + gaussian_filter(with_noise(0 * clean, 30), (1, 0, 0))
    assert gain(denoise(noisy, **ALONG["spectra"]), denoise(noisy, channel_axis=None), clean) > 0


@pytest.mark.parametrize("seed", range(4))
def test_counts_on_a_black_ground_are_denoised_across_bands(seed):
    noisy = np.random.default_rng(seed).poisson(clean := 20 * spots()).astype(np.float32)
    result, told = (denoise(noisy, it, **ALONG["spectra"]) for it in (None, Noise.from_sensor(1)))
    assert gain(result, denoise(noisy, channel_axis=None), clean) > 0
    assert gain(told, result, clean) < 3


def test_a_picture_that_no_other_band_predicts_is_not_taken_for_noise():
    noisy = with_noise(volume((16 * 12, 64, 64))[::12], 100)
    assert estimate_noise(noisy, **ALONG["spectra"]).sigma == pytest.approx(100, rel=0.06)


def test_a_small_object_keeps_a_spectrum_of_its_own():
    clean = cube(24)
    odd = 80 * (-1) ** np.arange(24)
    clean[:, 30:32, 30:32] += odd[:, None, None]
    result = denoise(with_noise(clean, 10), **ALONG["spectra"])
    assert rms((result - clean)[:, 30:32, 30:32]) < 10


def test_texture_that_bands_share_is_not_taken_for_noise():
    cloth = with_noise(np.full((64, 64), 128, np.float32), 25, seed=7)
    noisy = with_noise(clean := np.multiply.outer(np.linspace(0.5, 1, 6, dtype="f4"), cloth), 2)
    assert gain(denoise(noisy, **ALONG["spectra"]), noisy, clean) > 3


def test_bands_are_last_in_numpy_and_first_in_torch():
    noisy = with_noise(cube(6, 32))
    wanted = denoise(torch.from_numpy(noisy), 20, color="spectral")
    result = denoise(noisy.transpose(1, 2, 0), 20, color="spectral")
    np.testing.assert_allclose(result.transpose(2, 0, 1), wanted, atol=1e-3)


def test_tiles_of_a_cube_leave_no_seams(monkeypatch):
    noisy = with_noise(volume((5, 16, 330)))
    whole = denoise(noisy, 20, quality="fast", **ALONG["spectra"])
    monkeypatch.setattr(spectra, "TILE", 1)
    monkeypatch.setattr(spectra, "SHORTEST_SIDE", 120)
    tiled = denoise(noisy, 20, quality="fast", **ALONG["spectra"])
    np.testing.assert_allclose(tiled, whole, atol=2e-3)


@pytest.mark.parametrize("case", ["mask", "holes", "counts", "faint"])
def test_tiles_of_a_volume_with_flat_parts_leave_no_seams(case, monkeypatch):
    clean = np.tile(spots(5), (1, 1, 5))[:, :48]
    noisy = with_noise(volume(clean.shape))
    if case in ("mask", "holes"):
        noisy[:, 10:40, 150:260] = 0 if case == "mask" else np.nan
    else:
        counts = np.random.default_rng(0).poisson(3 * clean + 0.02 * (case == "faint"))
        noisy = counts.astype(np.float32)
    whole = denoise(noisy, z_axis=0, quality="fast")
    monkeypatch.setattr(volumes, "TILE", 5 * 60**2)
    np.testing.assert_allclose(denoise(noisy, z_axis=0, quality="fast"), whole, atol=2e-4)


def test_stripes_that_differ_between_bands_are_removed():
    noisy = with_noise(clean := cube(20, 48), 10) + with_noise(np.zeros((20, 1, 48), "f4"), 8, 2)
    assert gain(denoise(noisy, **ALONG["spectra"]), denoise(noisy, channel_axis=None), clean) > 3
