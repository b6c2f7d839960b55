"""Pictures that the estimate looks at twice: speckle as a logarithm, and small objects closely."""

import dask.array as da
import numpy as np
import pytest
import torch
from array_cases import assert_same_to_rounding, noisy_photo, photo

from patchpca import Noise, denoise, estimate_noise
from patchpca.arrays import pictures


def speckled(channels=1, side=192, looks=3):
    clean = (photo(channels, side) / 255 + 0.03) ** 2.2
    factor = np.random.default_rng(0).gamma(looks, 1 / looks, clean.shape)
    return (clean * factor).astype(np.float32), clean


def ratio_error(image, clean):
    return np.sqrt(np.nanmean(np.log(image / clean) ** 2))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("dtype", "unit"), [("f4", 1), ("f8", 1), ("f8", 1e-60), ("u2", 8000)])
def test_speckle_stays_positive_and_keeps_its_total(channels, dtype, unit):
    noisy, clean = speckled(channels)
    image = (noisy.astype(float) * unit + (dtype == "u2")).astype(dtype)
    result = denoise(image)
    assert result.min() > 0
    assert result.sum(dtype=float) == pytest.approx(image.sum(dtype=float), rel=1e-3, abs=0)
    assert ratio_error(result / unit, clean) < 0.45 * ratio_error(noisy, clean)


def test_speckle_beside_zeros_and_holes():
    noisy, clean = speckled()
    noisy[:, :30], noisy[100:110, 100:110] = 0, np.nan
    result = denoise(noisy)
    assert not result[:, :30].any() and np.array_equal(np.isnan(result), np.isnan(noisy))
    assert ratio_error(result[:, 30:], clean[:, 30:]) < 0.45 * ratio_error(speckled()[0], clean)


def test_speckle_is_the_same_in_tiles_in_a_batch_as_rgb_and_from_a_file(monkeypatch, tmp_path):
    noisy, other = speckled()[0], noisy_photo(1, 192)
    alone = denoise(noisy)
    batch = denoise(np.stack([other, noisy, 3 * noisy]), channel_axis=None)
    np.testing.assert_array_equal(batch[0], denoise(other))
    assert_same_to_rounding(batch[1], alone)
    assert_same_to_rounding(denoise(np.dstack([noisy] * 3))[..., 1], alone, 10)
    estimate_noise(noisy).save(tmp_path / "noise.json")
    np.testing.assert_array_equal(denoise(noisy, Noise.load(tmp_path / "noise.json")), alone)
    assert_same_to_rounding(denoise(da.from_array(noisy, 100)).compute(), alone)
    monkeypatch.setattr(pictures, "CPU_TILE", 2**14)
    assert_same_to_rounding(denoise(noisy), alone)


def test_speckle_has_a_gradient():
    image = torch.from_numpy(speckled(side=64)[0]).requires_grad_()
    noise = estimate_noise(speckled()[0])
    assert noise.planes[0].logarithm
    denoise(image, noise).sum().backward()
    torch.testing.assert_close(image.grad, torch.ones_like(image), atol=0.01, rtol=0)


@pytest.mark.parametrize(("photons", "offset", "hot"), [(100, 0, 0), (2, 0.1, 0), (5, 0, 0.002)])
def test_photons_and_hot_pixels_are_not_taken_for_speckle(photons, offset, hot):
    rng = np.random.default_rng(0)
    counts = rng.poisson(photons * speckled()[1]) + offset + 1e7 * (rng.random((192, 192)) < hot)
    assert estimate_noise(counts).planes[0].logarithm is None


@pytest.mark.parametrize("is_transparent", [False, True])
@pytest.mark.parametrize(("top", "left", "sigma"), [(30, 1150, 6), (330, 505, 12)])
def test_a_small_object_is_found_in_any_chunks(is_transparent, top, left, sigma):
    image, inside = np.zeros((701, 1203, 4), np.uint8), np.s_[top : top + 40, left : left + 40]
    if is_transparent:
        image[..., :3] = np.random.default_rng(0).integers(256, size=(701, 1203, 3), dtype="u1")
    image[inside] = np.dstack([noisy_photo(3, 40, sigma).clip(0, 255), np.full((40, 40), 255)])
    image = image if is_transparent else image[..., :3]
    found = estimate_noise(image).sigma
    assert found == pytest.approx(sigma, rel=0.25)
    assert estimate_noise(da.from_array(image, (350, 515, 2))).sigma == found
