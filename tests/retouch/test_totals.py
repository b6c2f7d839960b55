"""Copying regions and clamping leave the total as it was."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from retouch_cases import blurred, counts, glowing_spots, medley, planes
from scipy.ndimage import gaussian_filter, maximum_filter
from skimage import data

from patchpca import denoise
from patchpca.retouch import REACH, RESULT_REACH, constant_regions, constrain


def constrained(result, x, sigma=1, **options):
    constrain(result := result.clone(), x, sigma, **options)
    return result


def square_spots(side):
    """Some lie at the border, in a corner, and close together."""
    points = np.zeros((160, 200))
    points[[0, 1, 70, 80, 90, 159, 30], [0, 90, 60, 72, 199, 120, 150]] = 9, 30, 20, 12, 25, 14, 17
    return maximum_filter(points, side)


@pytest.mark.parametrize(
    ("side", "sigma", "ground", "dtype", "quality"),
    [
        (1, 30, 0, "f4", "fast"),
        (2, 5, 100, "u2", "balanced"),
        (3, 15, 0, "u1", "balanced"),
        (3, 1000, -7.5, "f8", "best"),
        (6, 40, -1000, "i2", "fast"),
        (8, 100, 0, "f4", "balanced"),
    ],
)
@pytest.mark.parametrize("colour", [1, (2, 0, 1)], ids=["grey", "colour"])
def test_spots_keep_their_total_under_a_plain_sigma(colour, side, sigma, ground, dtype, quality):
    spots = np.multiply.outer(square_spots(side), colour)
    result = denoise((ground + spots).astype(dtype), sigma, quality=quality) - float(ground)
    np.testing.assert_allclose(result.sum((0, 1)), spots.sum((0, 1)), rtol=0.01)
    assert not result[maximum_filter(square_spots(side), 17) == 0].any()


@pytest.mark.parametrize("width", [3, 6])
def test_broad_spots_keep_their_total_under_a_sigma_far_above_them(width):
    spots = gaussian_filter(square_spots(1), width).astype("f4")
    assert denoise(spots, 100).sum() / spots.sum() == pytest.approx(1, abs=0.03)


def test_giving_back_does_not_undo_a_shift_in_tone_beside_a_region():
    x = 50 + torch.randn(1, 1, 120, 120)
    x[..., :40, :] = 0
    assert constrained((x != 0) * 52.0, x)[..., 48:, :].min() == 52


def test_dark_spots_on_white_keep_their_total():
    spots = square_spots(3)
    result = denoise((255 - spots).astype("u1"), 30)
    assert (255 - result).sum() / spots.sum() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("peak", [0.7, 3, 20])
@pytest.mark.parametrize("colour", [1, (0.5, 0.3, 0.2)], ids=["grey", "colour"])
def test_photons_on_a_black_ground_keep_their_total(colour, peak):
    mean = np.multiply.outer(glowing_spots(peak), colour)
    image = np.random.default_rng(0).poisson(mean).astype(np.float32)
    result = denoise(image)
    assert result.sum() / image.sum() == pytest.approx(1, abs=0.005)
    assert np.mean(result == 0) > 0.3
    assert (result - mean).std() < (0.8 if peak > 1 else 1.001) * (image - mean).std()


@pytest.mark.parametrize(("photons", "read"), [(0.05, 0), (0.1, 0), (0.1, 1)])
@pytest.mark.parametrize(("offset", "dtype"), [(100, "u2"), (32768, "u2"), (-500, "i4")])
def test_faint_counts_on_an_offset_keep_their_total(photons, read, offset, dtype):
    random = np.random.default_rng(0)
    counts = random.poisson(photons, (256, 256)) + random.normal(0, read, (256, 256)).round()
    result = denoise((counts + offset).astype(dtype))
    assert result.mean() - offset == pytest.approx(counts.mean(), rel=0.03)


@pytest.mark.parametrize("photons", [0.02, 0.05, 0.1])
def test_sparse_counts_are_denoised_and_keep_their_total(photons):
    image, mean = counts(photons)
    result = denoise(image.astype(np.float32), photons**0.5)
    assert result.sum() / image.sum() == pytest.approx(1, abs=0.005)
    assert np.mean(result == image) < 0.01 and (result - mean).std() < 0.9 * (image - mean).std()


@pytest.mark.parametrize("sign", [1, -1])
def test_clamping_the_rings_around_lone_photons_adds_nothing(sign):
    x = planes(sign * counts(0.02)[0])
    result, limits = denoise(x, 0.1), sorted((0, sign * 255))
    assert result.clamp(*limits).sum() / x.sum() > 1.02
    result = constrained(result, x, 0.1, limits=limits)
    assert result.sum() / x.sum() == pytest.approx(1, abs=0.005)
    assert (sign * result).min() == 0


def test_a_masked_object_is_no_worse_for_what_it_gets_back():
    y, x = np.ogrid[:160, :160]
    mask = np.hypot(y - 80, x - 80) < 50
    clean = planes(mask * (data.camera()[100:260, 180:340] + 60.0))
    x = clean + 25 * planes(mask) * torch.randn(clean.shape)
    result = denoise(x + 1e-3 * torch.randn(x.shape), 25)  # with no region to find
    assert (constrained(result, x, 25) - clean).norm() < 1.01 * (result * (x != 0) - clean).norm()


@pytest.mark.parametrize("seed", range(6))
def test_regions_are_exact_and_nothing_is_out_of_range(seed):
    x = medley(150, 170, seed).clamp(0, 6)
    result = constrained(blurred(x) + torch.randn(x.shape), x, limits=(0, 6))
    regions = constant_regions(x, 1)
    assert regions.any() and torch.equal(result[regions], x[regions])
    assert result.min() == 0 and result.max() == 6


def test_untrusted_pixels_take_no_part():
    x = medley(150, 170, 0).nan_to_num()
    untrusted, result = torch.rand(1, 1, 150, 170) < 0.003, blurred(x)
    tame = constrained(result, x, untrusted=untrusted, limits=(-9, 9))
    result, x = result.masked_fill(untrusted, math.nan), x.masked_fill(untrusted, 1e20)
    wild = constrained(result, x, untrusted=untrusted, limits=(-9, 9))
    assert torch.equal(tame.masked_fill(untrusted, 0), wild.masked_fill(untrusted, 0))


@pytest.mark.parametrize("seed", range(8))
def test_a_tile_with_the_stated_halo_gives_the_same(seed):
    x = medley(420, 440, seed)
    result = blurred(x)
    whole = constrained(result, x, limits=(0, 20))
    for top, left in product(range(REACH, 280, 44), repeat=2):

        def tile(image, halo, top=top, left=left):
            return image[..., top - halo : top + 24 + halo, left - halo : left + 24 + halo]

        spoilt = torch.full_like(result, 1e3)
        tile(spoilt, RESULT_REACH).copy_(tile(result, RESULT_REACH))
        constrain(tile(spoilt, REACH), tile(x, REACH), 1, limits=(0, 20))
        assert torch.equal(tile(spoilt, 0), tile(whole, 0))


def test_far_from_any_square_a_result_is_only_clamped():
    x = torch.randn(1, 1, 60, 400).relu()
    x[..., :30, :30] = 0
    result = x + torch.randn(x.shape)
    changed = (constrained(result, x, limits=(0, 9)) != result.clamp(0, 9))[0, 0].numpy()
    assert changed[:, 30:].any() and not changed[:, 30 + REACH :].any()


def test_spots_on_a_black_ground_leave_no_seams():
    da = pytest.importorskip("dask.array")
    image = np.random.default_rng(0).poisson(glowing_spots(3, (60, 900))).astype(np.float32)
    chunked = denoise(da.from_array(image, (60, 301)), quality="fast").compute()
    np.testing.assert_allclose(chunked, denoise(image, quality="fast"), atol=1e-5)


def test_a_gradient_goes_to_the_image_in_regions_and_to_the_result_elsewhere():
    x = medley(70, 90, 1).requires_grad_()
    result, weights = blurred(x.detach()).requires_grad_(), torch.randn(x.shape)
    found, regions = constrained(result, x), constant_regions(x, 1)
    torch.testing.assert_close(found, constrained(result.detach(), x.detach()))
    found.backward(weights)
    assert regions.any() and torch.equal(x.grad, weights * regions)
    assert torch.equal(result.grad, weights * ~regions)
