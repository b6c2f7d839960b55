"""`Noise.from_sample`, and `Noise.sigma_map`."""

import numpy as np
import pytest
import torch
from array_cases import blotchy, noisy_photo, photo, white
from scipy.ndimage import gaussian_filter

from patchpca import Noise, denoise, estimate_noise
from patchpca.noise.bands import LAGS

RAMP = np.add.outer(np.linspace(0, 20, 96) ** 2, np.linspace(0, 300, 96))


def streaks(shape, seed=0):
    """Noise that is fine down the columns and coarse along the rows, as beside metal in CT."""
    rough = np.diff(white((*shape[:-2], shape[-2] + 1, shape[-1]), seed), axis=-2)
    return 70 * gaussian_filter(rough, (0.7, 4), axes=(-2, -1))


@pytest.mark.parametrize(
    "layout",
    [
        {"channel_axis": None},
        {"channel_axis": 0},
        {"z_axis": 0, "quality": "best"},
        {"time_axis": 0},
        {"color": "spectral", "channel_axis": 0},
    ],
    ids=str,
)
def test_every_method_uses_the_direction(layout):
    if "time_axis" in layout:
        pytest.importorskip("cv2")
    shape = (3 if layout == {"channel_axis": 0} else 4, 64, 64)
    clean, axes = photo(1, 128)[64:, 64:], {key: layout[key] for key in layout.keys() - {"quality"}}
    image, sample = clean + streaks(shape), streaks(shape, 1)
    right, turned = (
        np.std(denoise(image, Noise.from_sample(one, **axes), **layout) - clean)
        for one in (sample, sample.swapaxes(1, 2))
    )
    assert right < 0.8 * min(turned, np.std(image - clean))


def test_the_level_the_channels_and_the_diagonal_are_kept(tmp_path):
    noise = white((160, 160, 3))
    noise = (noise + np.roll(noise, (1, 1), (0, 1))) * [2, 4, 8] / 2**0.5
    Noise.from_sample(noise + 100).save(tmp_path / "noise.json")
    found = Noise.load(tmp_path / "noise.json")
    np.testing.assert_allclose(found.sigma_map(noise)[0, 0], [2, 4, 8], rtol=0.04)
    near = found.planes[0].autocovariance[:, LAGS // 2 + 1, LAGS // 2 - 1 : LAGS // 2 + 2]
    np.testing.assert_allclose(near, [[0, 0, 0.5]] * 3, atol=0.04)


def with_some(value):
    return np.where(white((96, 96), 5) > 2.3, value, white((96, 96)))


@pytest.mark.parametrize(
    "sample",
    [
        white((96, 96)) + RAMP,
        with_some(4095),
        with_some(np.nan),
        np.random.default_rng(0).poisson(0.04, (200, 200)).astype("u2") * 5,
        white((96, 96)) * np.linspace(0.2, 1.6, 96),
        white((96, 96)) * 0.6 + white((96, 1), 1) * 0.8,
        blotchy((40, 40)),
        np.dstack([white((96, 96))] * 3),
        torch.from_numpy(white((3, 64, 64))).half().requires_grad_(),
    ],
    ids=["sky", "hot", "holes", "counts", "difference", "rows", "small", "grey", "tensor"],
)
def test_what_a_blank_sample_may_hold(sample):
    assert Noise.from_sample(sample).sigma == pytest.approx(1, rel=0.12)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_any_range_and_a_lazy_array_give_the_same(scale):
    sample = blotchy((150, 64)).astype(float)
    lazy = pytest.importorskip("dask.array").from_array(sample * scale, 50)
    assert Noise.from_sample(lazy).sigma / scale == pytest.approx(Noise.from_sample(sample).sigma)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (white((24, 24)), "too small"),
        (white((4, 900)), "too small"),
        (white((0, 64)), "too small"),
        (np.full((64, 64), np.nan), "too small"),
        (np.full((64, 64, 3), 255, np.uint8), "no noise"),
        (RAMP, "no noise"),
        (noisy_photo(3, 96), "not blank"),
        (noisy_photo(1, 380), "not blank"),
        (white((96, 96)) + 6 * (np.arange(96) > 40), "not blank"),
        (white((96, 96)) + 9 * (np.hypot(*np.ogrid[-30:66, -60:36]) < 7), "not blank"),
    ],
    ids=lambda one: one if isinstance(one, str) else str(one.shape),
)
def test_a_sample_that_cannot_be_used_gets_a_message(sample, message):
    with pytest.raises(ValueError, match=message):
        Noise.from_sample(sample)


def test_a_sample_of_frames_suits_any_number_of_them_and_a_picture():
    noise = Noise.from_sample(white((5, 20, 20, 3)), time_axis=0)
    assert noise.planes.shape == (1,) and noise.sigma == pytest.approx(1, rel=0.06)


def test_the_sigma_map_follows_the_brightness_and_the_images_kind():
    clean = gaussian_filter(photo(1), 3) + 5
    counts = np.random.default_rng(0).poisson(clean).astype("i4")
    found = estimate_noise(counts).sigma_map(counts)
    assert found.dtype == np.float32 and np.median(np.abs(found / clean**0.5 - 1)) < 0.1

    image = torch.full((2, 4, 9, 7), 4.0)
    image[1, :3], image[0, 0, 0, 0] = 16, torch.nan
    found = Noise.from_sensor(1).sigma_map(image, color=True)
    assert found.isfinite().all() and not found[:, 3].any()
    assert found[:, :3, -1, -1].tolist() == [[2] * 3, [4] * 3]
