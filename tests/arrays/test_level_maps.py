"""Noise whose level varies with position."""

import numpy as np
import pytest
from array_cases import noisy_photo
from scipy.ndimage import gaussian_filter, zoom

from patchpca import Noise, denoise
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
