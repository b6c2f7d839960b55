"""What differs between slices bounds the noise that is removed from a volume."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, zoom
from scipy.signal import resample
from stack_cases import gain, rms, volume, with_noise

from patchpca import denoise


def head(shape, blur=3):
    """Folds inside an ellipsoid, on a black ground."""
    z, y, x = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in shape)]
    folds = gaussian_filter(with_noise(np.zeros(shape, np.float32), seed=3), blur) > 0
    return gaussian_filter((300 + 150.0 * folds) * (z**2 / 2 + y**2 + x**2 < 0.7), 0.6)


@pytest.mark.parametrize("width", [1.2, 2])
def test_a_clean_density_map_is_left_alone(width):
    atoms = np.random.default_rng(0).random((16, 64, 64)) < 0.02
    density = gaussian_filter(atoms.astype(np.float32), width)
    assert rms(denoise(density, z_axis=0) - density) < 0.06 * density.std()


def test_the_noise_of_a_zero_filled_scan_is_removed():
    clean = head((16, 64, 64))
    noisy = with_noise(clean, 30) + 1j * with_noise(0 * clean, 30, seed=2)
    clean, noisy = (
        abs(resample(resample(one, 128, axis=1), 128, axis=2)) for one in (clean, noisy)
    )
    inside = clean > 200
    assert gain(denoise(noisy, z_axis=0)[inside], noisy[inside], clean[inside]) > 4


def test_the_folds_of_thick_slices_stay():
    noisy = with_noise(clean := head((100, 64, 64), 1.2)[::5], 4)
    errors = map(rms, denoise(noisy, z_axis=0) - clean)
    assert max(errors) < 1.3 * rms(noisy - clean)


def test_noise_that_was_interpolated_between_slices_is_still_removed():
    clean = volume((8, 96, 96))
    clean, noisy = (zoom(one, (2.5, 1, 1), order=1) for one in (clean, with_noise(clean)))
    assert gain(denoise(noisy, z_axis=0), denoise(noisy, channel_axis=None), clean) > -0.5
