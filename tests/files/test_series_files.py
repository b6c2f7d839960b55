from pathlib import Path

import numpy as np
import pytest

import patchpca
from benchmarks.quality.phantoms import diffusion_scan, magnitudes

nibabel = pytest.importorskip("nibabel")
SERIES = {"color": "spectral", "channel_axis": 0, "z_axis": 1}


def saved(voxels, slope=None, intercept=None):
    image = nibabel.Nifti1Image(voxels, np.diag([2, 2, 3, 1]))
    image.header.set_slope_inter(slope, intercept)
    nibabel.save(image, "a.nii")
    return voxels.T


def loaded(name="b.nii"):
    return np.asarray(nibabel.load(name, mmap=False).dataobj).T


def series(volumes=8, shape=(24, 24, 10)):
    scan = diffusion_scan((*shape[:2], 11), volumes)
    return magnitudes(scan, 10)[:, :, 5 - shape[2] // 2 :][:, :, : shape[2]].astype(np.float32)


@pytest.mark.parametrize("shape", [(24, 24, 10, 8), (24, 24, 10, 1, 8), (24, 24, 1, 8)])
def test_a_nifti_series_is_denoised_as_one(denoise, shape):
    noisy = saved(series(8, shape[:3]).reshape(shape)).reshape(8, *shape[2::-1])
    assert "8 volumes of" in denoise("a.nii", "b.nii", "--noise-map", "sigma.nii").out
    wanted = patchpca.denoise(noisy, **SERIES)
    np.testing.assert_allclose(loaded().reshape(noisy.shape), wanted, atol=1e-3)
    sigmas = patchpca.estimate_noise(noisy, **SERIES).sigma_map(noisy, **SERIES)
    np.testing.assert_allclose(loaded("sigma.nii"), np.sqrt(np.mean(sigmas**2, 0)), rtol=1e-4)
    assert nibabel.load("sigma.nii").header.get_zooms() == (2, 2, 3)


@pytest.mark.parametrize(("volumes", "options"), [(4, []), (8, ["--along", "Z"])])
def test_volumes_stay_apart_if_they_are_few_or_it_is_asked(denoise, volumes, options):
    noisy = saved(series(volumes))
    denoise("a.nii", "b.nii", *options)
    wanted = patchpca.denoise(noisy, z_axis=1, channel_axis=None)
    np.testing.assert_allclose(loaded(), wanted, atol=1e-3)


def test_a_series_takes_a_saved_noise_and_a_region(denoise):
    noisy = saved(np.random.default_rng(0).normal(100, 10, (40, 40, 4, 8)).astype(np.float32))
    denoise("a.nii", "b.nii", "--save-noise", "noise.json")
    denoise("a.nii", "c.nii", "--noise", "noise.json")
    denoise("a.nii", "d.nii", "--noise-from", "0,0,40,40")
    assert all((loaded(name) - noisy).std() > 5 for name in ("c.nii", "d.nii"))


def test_the_volumes_of_a_series_count_as_samples(denoise, refuse):
    saved(series())
    assert "megapixels" in refuse("a.nii", "b.nii", "--max-megapixels", "0.01")
    denoise("a.nii", "b.nii", "--max-megapixels", "0.02")


def test_the_floor_is_measured_from_the_values_own_zero(denoise):
    noisy = saved((2 * series() - 600).astype(np.int16), 0.5, 300) / 2 + 300
    denoise("a.nii", "b.nii", "--rician")
    wanted = patchpca.denoise(noisy.astype(np.float32), rician=True, **SERIES)
    np.testing.assert_allclose(loaded(), wanted, atol=0.3)


def test_a_complex_nifti_keeps_its_type(denoise, refuse):
    noisy = saved(series() + 1j * series()[::-1, ::-1])
    denoise("a.nii", "b.nii", "--noise-map", "sigma.nii", "--compare", "sheet.png")
    assert loaded().dtype == np.complex64 and loaded("sigma.nii").shape == noisy.shape[1:]
    np.testing.assert_allclose(loaded(), patchpca.denoise(noisy, **SERIES), atol=1e-3)
    denoise("a.nii", "b.npy")
    denoise("b.npy", "c.npy", "--axes", "TZYX")
    assert np.load("c.npy").dtype == np.complex64 and Path("sheet.png").exists()
    assert "no floor" in refuse("a.nii", "c.nii", "--rician")
    for name in ("c.tif", "c.fits", "c.mrc", "c.zarr"):
        assert "complex64" in refuse("a.nii", name)
