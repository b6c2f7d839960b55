"""Noise whose level varies with position."""

import numpy as np
import pytest
import torch
from array_cases import noisy_photo, photo, white
from scipy.ndimage import gaussian_filter, zoom
from skimage import data

from patchpca import Noise, denoise, estimate_noise
from patchpca.arrays import pictures
from patchpca.noise.description import LevelMap, PlaneNoise
from patchpca.stacks import spectra, volumes

FACTORS = np.array([[0.3, 0.4, 1.8], [0.3, 0.8, 1.4]])
METHODS = {
    "pictures": {"channel_axis": None},
    "volume": {"z_axis": 0},
    "video": {"time_axis": 0},
    "spectra": {"color": "spectral", "channel_axis": 0},
}


def uneven(sigma, size):
    return Noise(np.array([PlaneNoise(sigma, level_map=LevelMap(FACTORS, size))]), 1)


def factors_for(size):
    return zoom(FACTORS, np.divide(size, FACTORS.shape), order=1)


@pytest.mark.parametrize("size", [(2, 3), (37, 50), (1, 9)])
def test_a_map_is_bilinear_from_corner_to_corner(size):
    found = LevelMap(FACTORS, size).at(*map(np.arange, size))
    np.testing.assert_allclose(found, factors_for(size))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_follows_the_map_however_it_is_cut(method, monkeypatch):
    da = pytest.importorskip("dask.array")
    if method == "video":
        pytest.importorskip("cv2")
    rng, options, size = np.random.default_rng(0), METHODS[method] | {"quality": "fast"}, (34, 590)
    clean = 300 * gaussian_filter(rng.standard_normal((5, *size)), (3, 2, 2))
    image = (clean + 10 * factors_for(size) * rng.standard_normal(clean.shape)).astype("f4")
    image[2, 20, 300] = np.nan
    result = denoise(image, uneven(10, size), **options)
    errors = [
        np.nanstd(one - clean)
        for one in (denoise(image, sigma, **options) for sigma in (10 * factors_for(size), 10))
    ]
    assert np.nanstd(result - clean) < min(1.02 * errors[0], 0.9 * errors[1])

    lazy = denoise(da.from_array(image, (3, 20, 285)), uneven(10, size), **options).compute()
    monkeypatch.setattr(pictures, "CPU_TILE", 8000)
    monkeypatch.setattr(volumes, "TILE", 40_000)
    monkeypatch.setattr(spectra, "TILE", 1)
    for other in (lazy, denoise(image, uneven(10, size), **options)):
        np.testing.assert_allclose(other, result, rtol=0, atol=1e-3)


def test_an_image_of_another_size_gets_even_noise():
    image = noisy_photo(1, 48)
    np.testing.assert_array_equal(denoise(image, uneven(9, (96, 96))), denoise(image, 9))
    assert "varies with position" in repr(uneven(9, (96, 96)))


def vignetted(channels, side=192):
    """A photo whose corners were brightened, with their noise, and the σ of each value."""
    clean = photo(channels, side)
    sigma = 7 + 7 * np.add.outer(*[np.linspace(-1, 1, side, dtype="f4") ** 2] * 2)
    sigma = np.broadcast_to(sigma.T, clean.shape[::-1]).T
    return clean + sigma * white(clean.shape), sigma


@pytest.mark.parametrize("channels", [1, 3])
def test_the_estimate_finds_the_map(channels, tmp_path):
    image, sigma = vignetted(channels)
    estimate_noise(image).save(tmp_path / "noise.json")
    noise = Noise.load(tmp_path / "noise.json")
    assert np.mean(np.abs(noise.sigma_map(image) / sigma - 1)) < 0.1
    assert noise.sigma == pytest.approx(np.sqrt(np.mean(sigma**2)), rel=0.1)
    np.testing.assert_array_equal(denoise(image, noise), denoise(image))


def test_the_map_is_the_same_in_a_batch_in_chunks_and_in_any_units():
    da = pytest.importorskip("dask.array")
    image = vignetted(1)[0]
    batch = np.stack([noisy_photo(1, 192), image, 0 * image, image[::-1]])
    wanted = estimate_noise(image).planes[0].level_map.factors
    for other in (batch, torch.from_numpy(batch), da.from_array(batch, (3, 70, 50))):
        even, uneven, empty, _ = estimate_noise(other, channel_axis=None).planes.flat
        assert even.level_map is None and empty.level_map is None
        np.testing.assert_array_equal(uneven.level_map.factors, wanted)
    for other in (1e60 * (image.astype(float) + 1e4), np.dstack([image] * 3)):
        found = estimate_noise(other).planes[0].level_map.factors
        np.testing.assert_allclose(found, wanted, rtol=1e-3)


def test_a_map_is_found_around_holes_and_stays_in_bounds_inside_them():
    image, sigma = vignetted(1, 320)
    image[:, :100] = np.nan
    ratios = estimate_noise(image).sigma_map(image) / sigma
    assert np.mean(np.abs(ratios[:, 100:] - 1)) < 0.1 and ratios.max() < 2


def test_a_flat_field_with_uneven_noise_is_not_taken_for_texture():
    noise = white((192, 192)) * np.linspace(1, 3, 192)
    assert denoise(noise).std() < 0.15 * noise.std()


def even_noises():
    camera, ramp = data.camera()[::2, ::2], np.linspace(5, 250, 256) * np.ones((256, 1))
    yield camera + 4 * white(camera.shape)
    yield np.random.default_rng(0).poisson(ramp)
    yield np.random.default_rng(0).poisson(ramp / 500)
    yield (data.coffee()[:256, :256] * 1.5 + 20 * white((256, 256, 3))).clip(0, 255)
    for texture in (data.grass(), data.gravel()):  # beside a sky, and fading into the distance
        for share in (ramp > 120, ramp / 250):
            yield 128 + share * (texture[:256, :256] - 128.0) + 3 * white(ramp.shape)


def test_texture_photons_and_clipping_give_no_map():
    found = [estimate_noise(image).planes[0].level_map for image in even_noises()]
    assert not any(found)


def test_noise_that_is_strongest_on_the_subject_is_found_whatever_its_draw():
    clean = data.camera()
    sigma = 6 + 18 * np.exp(-3 * np.add.outer(*[np.linspace(-1, 1, len(clean)) ** 2] * 2))
    images = np.array([clean + sigma * white(clean.shape, seed) for seed in range(6)])
    assert all(plane.level_map for plane in estimate_noise(images, channel_axis=None).planes.flat)
