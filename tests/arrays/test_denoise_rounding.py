"""Rounding leaves the total of an image as it was."""

from unittest import mock

import numpy as np
import pytest
import torch
from array_cases import noisy_photo, photo, psnr

from patchpca import denoise
from patchpca.arrays import pictures
from patchpca.ops import fused


def counts(photons, side=384):
    """Poisson counts whose mean falls threefold from one side to the other, and that mean."""
    mean = photons * np.linspace(0.5, 1.5, side) * np.ones((side, 1))
    return np.random.default_rng(0).poisson(mean), mean


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "u8"])
@pytest.mark.parametrize("photons", [0.3, 1.3, 10.3])
def test_integer_counts_keep_their_total(photons, dtype):
    image = np.random.default_rng(0).poisson(photons, (384, 384)).astype(dtype)
    result = denoise(image, photons**0.5, quality="fast")
    assert result.sum() / image.sum() == pytest.approx(1, abs=0.005)
    assert result.std() < 0.9 * image.std()


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_a_flat_area_is_rounded_without_bias(dtype, backend):
    levels = torch.tensor([0.02, 0.3, 1.5, 7.9, 40.4, 100.45, 200.4]).view(-1, 1, 1, 1)
    out = torch.empty(len(levels), 1, 128, 128, dtype=dtype)
    fused.write_out(out, torch.zeros_like(out), levels.expand(out.shape), backend=backend)
    bias = out.double().mean((2, 3), keepdim=True) - levels
    assert (bias.abs() < 0.001 + (levels / 256 if dtype == torch.uint8 else 0)).all()


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_picture_that_hardly_changes_comes_back_exactly(dtype):
    image = photo().clip(8).astype(dtype)
    assert 0 < np.abs(denoise(image.astype(np.float32), 0.02) - image).max() < 0.125
    np.testing.assert_array_equal(denoise(image, 0.02), image)


def test_dither_costs_an_8_bit_photo_next_to_nothing():
    clean, noisy = photo(), noisy_photo(sigma=5).clip(0, 255).round()
    nearest = denoise(noisy, 5).clip(0, 255).round()
    assert psnr(denoise(noisy.astype(np.uint8), 5), clean) > psnr(nearest, clean) - 0.02


@pytest.mark.parametrize("photons", [0.02, 1.3])
def test_the_dither_follows_the_pixel_through_tiles_and_chunks(photons):
    da = pytest.importorskip("dask.array")
    image = counts(photons, 600)[0][:, :400].astype(np.uint16)
    whole = denoise(image, photons**0.5, quality="fast")
    with mock.patch.object(pictures, "CPU_TILE", 300**2):
        tiled = denoise(image, photons**0.5, quality="fast")
    chunked = denoise(da.from_array(image, (333, 271)), photons**0.5, quality="fast").compute()
    # A value within float32's rounding of its threshold may still go either way.
    assert np.mean(tiled != whole) < 1e-4 and np.mean(chunked != whole) < 1e-4
