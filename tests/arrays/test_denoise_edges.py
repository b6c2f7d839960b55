"""Small images, rims and pixels that are not finite."""

import numpy as np
import pytest
from array_cases import noisy_photo, photo, psnr, white
from hypothesis import given, settings
from hypothesis import strategies as st

from patchpca import denoise
from patchpca.noise.sampling import BLOCK

QUALITIES = ["fast", "balanced", "best"]
SIDES = st.sampled_from([1, 2, 3, 7, 8, 9, 13, 41, 67])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SIDES, SIDES, st.sampled_from([1, 3]), st.sampled_from([None, 1]))
def test_any_size_gets_no_noisier(height, width, channels, sigma):
    image = white((height, width, channels))
    result = denoise(image, sigma)
    assert result.shape == image.shape
    measurable = sigma is not None or height * width >= BLOCK**2
    assert result.std() <= image.std() * (
        0.6 if min(height, width) > 6 and measurable else 1 + 1e-6
    )


@pytest.mark.parametrize("sigma", [None, 3])
@pytest.mark.parametrize("shape", [(1, 1), (5, 40), (60, 50, 3)])
@pytest.mark.parametrize("value", [np.uint8(255), np.float32(-0.3), np.float64(1e9 + 0.1)])
def test_a_constant_image_is_unchanged(value, shape, sigma):
    image = np.full(shape, value)
    np.testing.assert_array_equal(denoise(image, sigma), image)


@pytest.mark.parametrize("quality", QUALITIES)
@pytest.mark.parametrize("channels", [1, 3])
def test_the_rim_loses_little_by_being_at_the_border(channels, quality):
    """A pixel at the border has half the neighbours, which can double its error, or add 3 dB."""
    clean, noisy = photo(channels, 320), noisy_photo(channels, 320, 25)
    rim = np.pad(np.zeros((61, 60), bool), 2, constant_values=True)

    def parts(image):
        return np.stack([image[y : y + 65, x : x + 64] for y in (20, 120, 220) for x in (20, 220)])

    alone = np.stack([denoise(part, 25, quality=quality) for part in parts(noisy)])
    inside, truth = parts(denoise(noisy, 25, quality=quality)), parts(clean)
    assert psnr(alone[:, rim], truth[:, rim]) > psnr(inside[:, rim], truth[:, rim]) - 2.5
    flat = denoise(white((8, 97, 96, channels)), 1, channel_axis=-1, quality=quality)
    assert (
        max(edge.std() for edge in (flat[:, 0], flat[:, -1], flat[:, :, 0], flat[:, :, -1])) < 0.12
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("sigma", [None, 15])
@pytest.mark.parametrize("channels", [1, 3])
def test_holes_stay_and_spoil_no_neighbour(channels, sigma, dtype):
    clean, whole = photo(channels), noisy_photo(channels).astype(dtype)
    image = whole + 5000
    image[white(image.shape, 1) > 2] = np.nan
    image[40:100, 70:], image[5, 5], image[20, :] = np.nan, np.inf, -np.inf
    image[9, 30] = np.finfo(dtype).min
    known = np.abs(image) < 1e4
    result = denoise(image, sigma)
    np.testing.assert_array_equal(result[~known], image[~known])
    wanted = psnr(denoise(whole, sigma)[known], clean[known])
    assert psnr(result[known] - 5000, clean[known]) > wanted - 0.5


@pytest.mark.parametrize("sigma", [None, 1])
def test_an_image_of_holes_is_unchanged(sigma):
    assert np.isnan(denoise(np.full((50, 50, 3), np.nan), sigma)).all()
