"""Which pixels are constant regions: masks to their last sliver, and nothing that is noise."""

import numpy as np
import pytest
from retouch_cases import brain, counts, planes
from scipy.ndimage import binary_opening, gaussian_filter
from skimage import data

from patchpca import denoise
from patchpca.retouch import constant_regions


def regions(image, sigma):
    return constant_regions(planes(image), sigma).numpy().reshape(image.shape)


@pytest.mark.parametrize("sigma", [None, 15])
def test_constant_regions_stay_constant_to_their_edge(sigma):
    image = np.random.default_rng(0).normal(data.astronaut()[100:228, 180:308], 15).astype("f4")
    image[:20], image[50:59, 70:79], image[90:, 40:80, 0] = 0, 100, 255
    result = denoise(image, sigma)
    constant = np.isin(image, (0, 100, 255))
    np.testing.assert_array_equal(result[constant], image[constant])
    assert np.mean(result[~constant] == image[~constant]) < 1e-3


@pytest.mark.parametrize(("side", "found"), [(8, False), (9, True)])
@pytest.mark.parametrize("corner", range(4))
def test_a_region_starts_with_a_square_that_is_wider_than_a_jpeg_block(side, found, corner):
    image = np.random.default_rng(0).normal(size=(30, 30))
    image[corner : corner + side, 5 + corner : 5 + corner + side] = 7
    np.testing.assert_array_equal(regions(image, 1), (image == 7) & found)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("ground", "inside"), [(0, 100), (0, 5), (-1024, -900), (255, 245)])
@pytest.mark.parametrize("rounded", [False, True])
def test_a_mask_is_found_in_its_slivers_and_cavities(rounded, ground, inside, seed):
    mask = brain(seed=seed)
    image = 20 * np.where(mask, np.random.default_rng(seed).normal(inside, 1, mask.shape), ground)
    np.testing.assert_array_equal(regions(image.round() if rounded else image, 20), ~mask)


def test_a_few_stray_voxels_leave_a_mask_whole():
    mask = brain()
    mask[:, [3, 3, 10, 107], [3, 10, 3, 5]] = True
    image = mask * np.random.default_rng(0).normal(200, 20, mask.shape)
    np.testing.assert_array_equal(regions(image, 20), ~mask)


@pytest.mark.parametrize("dtype", ["f4", "i2", "u1"])
@pytest.mark.parametrize("how", [{"z_axis": 0}, {"channel_axis": None}], ids=str)
def test_nothing_changes_outside_a_masked_brain(how, dtype):
    mask = brain()
    image = (mask * np.random.default_rng(0).normal(120, 15, mask.shape)).astype(dtype)
    result = denoise(image, **how)
    assert not result[~mask].any()
    assert np.std(result[mask] - 120.0) < 0.6 * np.std(image[mask] - 120.0)


@pytest.mark.parametrize("sign", [1, -1], ids=["black", "white"])
@pytest.mark.parametrize("grain", [0, 0.7, 1.5])
def test_noise_that_is_clipped_beside_a_saturated_area_is_no_region(sign, grain):
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(96, 400)), grain)
    image = (noise / noise.std() + np.linspace(-0.3, 2.5, 400)).clip(0)
    image[:24] = 0
    found, squares = regions(sign * image, 1), binary_opening(image == 0, np.ones((9, 9)))
    assert found[squares].all() and found[(image == 0) & ~squares].mean() < 0.03


def test_noise_that_seldom_reaches_black_leaves_no_dots_beside_a_border():
    image = np.random.default_rng(0).normal(2.8, 1, (56, 3000)).clip(0)
    image[:12] = 0
    assert (image[13:] == 0).sum() > 200 and regions(image, 1)[13:].sum() < 10


def test_rounded_noise_beside_a_border_of_its_own_level_is_no_region():
    image = np.random.default_rng(0).normal(16, 2, (96, 200)).round()
    image[:12] = 16
    found = regions(image, 2)
    assert found[:12].all() and not found[14:].any()


@pytest.mark.parametrize("photons", [0.007, 0.02, 0.06, 0.15])
def test_the_zeros_of_sparse_counts_are_no_region(photons):
    assert regions(counts(photons)[0], photons**0.5).mean() < 0.03


@pytest.mark.parametrize("photons", [0.03, 0.3, 3])
def test_a_border_and_a_mask_stay_exact_beside_sparse_counts(photons):
    image = counts(photons, 256)[0].astype(np.float32)
    image[:20], image[100:140, 150:190] = 0, 0
    result = denoise(image, photons**0.5)
    assert not result[:20].any() and not result[100:140, 150:190].any()
    assert np.mean(result[200:] == image[200:]) < 0.01
