"""What holds for all four methods, every type and every container, on seeded random inputs."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from patchpca import denoise
from patchpca.arrays import chunks, pictures, progress
from patchpca.stacks import spectra, volumes

METHODS = {
    "pictures": {"channel_axis": None},
    "volume": {"z_axis": 0},
    "video": {"time_axis": 0},
    "spectra": {"color": "spectral", "channel_axis": 0},
}
TYPES = ["u1", "u2", "i4", "f4", "f8"]


@pytest.fixture(params=METHODS)
def along(request):
    if request.param == "video":
        pytest.importorskip("cv2")
    return METHODS[request.param] | {"quality": "fast"}


def scene(rng, shape):
    """From 0.5 to 1.5, and changing slowly from layer to layer."""
    field = gaussian_filter(rng.standard_normal(shape), (8, 4, 4), mode="wrap")
    return 1 + np.tanh(2 * field / field.std()) / 2


@pytest.mark.parametrize("dtype", TYPES)
def test_totals_are_kept_untrusted_pixels_are_harmless_and_any_cut_is_alike(
    along, dtype, monkeypatch
):
    da = pytest.importorskip("dask.array")
    rng = np.random.default_rng([TYPES.index(dtype), *map(ord, "".join(along))])
    shape = rng.integers(5, 9), rng.integers(30, 40), rng.integers(560, 640)
    clean = scene(rng, shape) * rng.choice([0.3, 2, 6])
    clean[:, :14, 200 : rng.integers(240, 330)] = 0
    plain, sigma = rng.poisson(clean).astype(dtype), rng.choice([None, float(clean.mean() ** 0.5)])
    untrusted = (rng.random(shape) < 0.002) & (clean > 0)
    marks = [np.nan, np.inf, -9999, 1e20] if dtype[0] == "f" else [np.iinfo(dtype).max]
    image = np.where(untrusted, rng.choice(marks, shape), plain).astype(dtype)

    result, good = denoise(image, sigma, **along), ~untrusted
    np.testing.assert_array_equal(result[untrusted], image[untrusted])
    assert result[good].mean() == pytest.approx(image[good].mean(), rel=0.01)
    errors = [
        np.std((one - clean)[good]) for one in (result, denoise(plain, sigma, **along), plain)
    ]
    assert errors[0] < 1.1 * errors[1] < errors[2]

    others = [denoise(torch.from_numpy(image), sigma, **along).numpy()]
    monkeypatch.setattr(chunks, "LAYERS_PER_OVERLAP", 1)
    cuts = rng.integers(1, 5), rng.integers(5, 40), rng.integers(270, 290)
    others.append(denoise(da.from_array(image, cuts), sigma, **along).compute())
    monkeypatch.setattr(pictures, "CPU_TILE", 8000)
    monkeypatch.setattr(volumes, "TILE", 8000 * shape[0])
    monkeypatch.setattr(spectra, "TILE", 1)
    monkeypatch.setattr(spectra, "SHORTEST_SIDE", 90)
    others.append(denoise(image, sigma, **along))
    for other in others:
        assert other.dtype == dtype
        if dtype[0] == "f":
            np.testing.assert_allclose(other, result, rtol=0, atol=1e-4)
        else:  # a rounding error may tip a pixel over its threshold
            assert (
                np.abs(other - result.astype(float)).max() <= 1 and np.mean(other != result) < 1e-3
            )


def error_of_rounded_sum(function):
    """As a multiple of the noise in the sum of 32 layers of counts."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(scene(rng, (1, 64, 64)), (32, 64, 64))
    return np.std((function(counts.astype("u2")) - function(counts.astype("f4"))).sum(0)) / 32**0.5


def test_rounded_layers_do_not_add_up_their_errors(along):
    assert error_of_rounded_sum(lambda counts: denoise(counts, **along)) < 0.3


def test_frames_that_come_in_separate_calls_do_not_add_up_their_errors():
    """A random dither leaves 0.41, and one that is alike in every frame about 2."""
    assert error_of_rounded_sum(lambda counts: np.array([denoise(one) for one in counts])) < 0.5


def test_progress_counts_every_pixel_once_and_can_end_the_call(along, monkeypatch):
    monkeypatch.setattr(pictures, "CPU_TILE", 2000)
    image, counts = np.random.default_rng(0).normal(size=(5, 40, 70)), []
    with progress.reporting(counts.append):
        denoise(image, 1, **along)
    assert sum(counts) == image.size
    with progress.reporting(lambda pixels: 1 / 0), pytest.raises(ZeroDivisionError):
        denoise(image, 1, **along)


def test_grey_and_colour_pictures_may_share_a_batch():
    batch = np.random.default_rng(0).normal(size=(2, 3, 24, 24, 3)).astype("f4")
    batch[0, 1], batch[1, 1:] = batch[0, 1, ..., :1], batch[1, 1:, ..., :1]
    result = denoise(batch, 1, channel_axis=-1)
    for index in product(range(2), range(3)):
        np.testing.assert_array_equal(result[index], denoise(batch[index], 1))
