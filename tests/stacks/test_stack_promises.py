"""What `denoise` promises of every image holds for volumes, video and spectra."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from stack_cases import ALONG, clean_stack, gain, pan, rms, unrelated, volume, with_noise

from patchpca import AdaptivePatchPCA, Noise, denoise, estimate_noise


@pytest.fixture(params=ALONG)
def kind(request):
    if request.param == "video":
        pytest.importorskip("cv2")
    return request.param


def test_it_beats_layer_by_layer_with_no_sigma(kind):
    noisy = with_noise(clean := clean_stack(kind))
    assert gain(denoise(noisy, **ALONG[kind]), denoise(noisy, channel_axis=None), clean) > 1.5


@pytest.mark.parametrize("blur", [0, 8])
def test_unrelated_layers_are_no_worse_than_alone(kind, blur):
    noisy = with_noise(clean := gaussian_filter(unrelated(), (0, blur, blur)))
    assert gain(denoise(noisy, **ALONG[kind]), denoise(noisy, channel_axis=None), clean) > -0.1


@pytest.mark.parametrize("kind", ["volume", "video"], indirect=True)
@pytest.mark.parametrize(("blur", "sigma"), [(6, 60), (25, 25), (1000, 8)])
def test_unrelated_layers_with_no_visible_edges_are_no_worse_than_alone(kind, blur, sigma):
    noisy = with_noise(clean := gaussian_filter(unrelated(), (0, blur, blur)), sigma)
    assert gain(denoise(noisy, **ALONG[kind]), denoise(noisy, channel_axis=None), clean) > -0.1


def test_layers_that_repeat_their_noise_are_no_worse_than_alone(kind):
    clean = clean_stack(kind)[:4]
    clean, noisy = (one.repeat(3, 0) for one in (clean, with_noise(clean)))
    assert gain(denoise(noisy, **ALONG[kind]), denoise(noisy, channel_axis=None), clean) > -0.1


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i8", "f2", "f8"])
def test_types_are_kept(kind, dtype):
    noisy = with_noise(clean_stack(kind)[:6, :32, :32]).clip(0, 255).round()
    result = denoise(noisy.astype(dtype), 20, **ALONG[kind])
    assert result.dtype == dtype
    assert rms(result - denoise(noisy, 20, **ALONG[kind]).clip(0, 255)) < 0.6


def test_the_range_does_not_matter(kind):
    noisy = with_noise(clean_stack(kind)[:6]).astype(np.float64)
    moved = denoise(noisy * 1e-30 + 1e-22, **ALONG[kind])
    assert rms((moved - 1e-22) * 1e30 - denoise(noisy, **ALONG[kind])) < 0.2


def test_a_tensor_gives_the_same_and_is_not_changed(kind):
    noisy = with_noise(clean_stack(kind)[:6])
    tensor = torch.tensor(noisy)
    np.testing.assert_allclose(
        denoise(tensor, **ALONG[kind]), denoise(noisy, **ALONG[kind]), atol=1e-3
    )
    np.testing.assert_array_equal(tensor, noisy)


def test_a_caller_s_torch_settings_do_not_matter(kind):
    noisy = with_noise(clean_stack(kind)[:6])
    wanted = denoise(noisy, **ALONG[kind])
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast("cpu"):
            result = denoise(noisy, **ALONG[kind])
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(result, wanted, atol=0.01)


@pytest.mark.parametrize("wild", [1e12, -1e20])
def test_a_wild_value_harms_no_other_pixel(kind, wild):
    noisy = with_noise(clean := clean_stack(kind)[:8], 10)
    plain = denoise(noisy, **ALONG[kind])
    noisy[3, 20, 20] = noisy[5, 30:40, 30:40] = wild
    result, tame = denoise(noisy, **ALONG[kind]), np.abs(noisy) < 1e3
    np.testing.assert_array_equal(result[~tame], noisy[~tame])
    assert gain(result[tame], plain[tame], clean[tame]) > -0.5


def test_an_infinite_sigma_gives_finite_pixels(kind):
    noisy = with_noise(clean_stack(kind)[:6])
    for sigma in (np.inf, np.where(np.eye(noisy.shape[1]), np.inf, 20)):
        assert np.isfinite(denoise(noisy, sigma, **ALONG[kind])).all()


@pytest.mark.parametrize("index", [0, 15, 16])
def test_a_layer_with_a_sigma_of_zero_is_copied(kind, index):
    noisy = with_noise(clean := volume((22, 24, 24)))
    result = denoise(noisy, np.where(np.arange(22) == index, 0, 20), **ALONG[kind])
    np.testing.assert_array_equal(result[index], noisy[index])
    assert gain(result, noisy, clean) > 5


def test_holes_stay_and_harm_nothing(kind):
    noisy = with_noise(clean := clean_stack(kind) + 1000)
    whole = denoise(noisy, **ALONG[kind])
    noisy[2, 10:30, 10:30], noisy[4, 5, 5], noisy[9] = np.nan, np.inf, np.nan
    result, known = denoise(noisy, **ALONG[kind]), np.isfinite(noisy)
    np.testing.assert_array_equal(result[~known], noisy[~known])
    assert gain(result[known], whole[known], clean[known]) > -1


def test_constant_regions_and_layers_are_copied(kind):
    noisy = with_noise(clean_stack(kind))
    noisy[:, :12], noisy[-1] = 7, 0
    result = denoise(noisy, **ALONG[kind])
    assert (result[:-1, :12] == 7).all() and not result[-1].any()
    assert rms((result - noisy)[:-1, 12:]) > 15


def test_the_total_of_counts_is_kept(kind):
    counts = np.random.default_rng(0).poisson(clean_stack(kind) / 100).astype(np.uint16)
    result = denoise(counts, **ALONG[kind])
    assert result.mean() == pytest.approx(counts.mean(), rel=0.005)
    assert result.std() < 0.8 * counts.std()


@pytest.mark.parametrize("photons", [0.003, 0.01, 0.03])
def test_very_sparse_counts_keep_their_light(kind, photons):
    counts = np.random.default_rng(0).poisson(photons, (16, 96, 96)).astype(np.float32)
    assert denoise(counts, **ALONG[kind]).sum() == pytest.approx(counts.sum(), rel=0.03)


@pytest.mark.parametrize(
    "shape", [(0, 9, 9), (1, 20, 20), (2, 1, 1), (3, 30, 17), (5, 3, 70), (9, 5, 1)]
)
def test_any_shape(kind, shape):
    noisy = with_noise(np.full(shape, 100, np.float32))
    result = denoise(noisy, 20, **ALONG[kind])
    assert result.shape == shape and np.isfinite(result).all()
    assert noisy.size < 100 or result.std() < noisy.std() / 2


def test_strength_grain_and_a_map(kind):
    noisy, options = with_noise(clean_stack(kind)[:6]), ALONG[kind]
    plain, levels = denoise(noisy, 20, **options), np.full(noisy.shape[1:], 20.0)
    np.testing.assert_array_equal(denoise(noisy, strength=0, **options), noisy)
    assert rms(denoise(noisy, 20, grain=0.5, **options) - (noisy + plain) / 2) < 1e-3
    assert rms(denoise(noisy, levels, **options) - plain) < 0.01
    levels[:, :32] = 0
    assert rms((denoise(noisy, levels, **options) - noisy)[:, :, :4]) < 0.5


def test_an_estimate_can_be_passed_back(kind):
    noisy = with_noise(clean_stack(kind))
    noise = estimate_noise(noisy, **ALONG[kind])
    assert noise.sigma == pytest.approx(20, rel=0.1)
    np.testing.assert_array_equal(
        denoise(noisy, noise, **ALONG[kind]), denoise(noisy, **ALONG[kind])
    )


def test_a_sensor_s_noise(kind):
    clean = clean_stack(kind)
    noisy = 4 * np.random.default_rng(0).poisson(clean / 4).astype(np.float32)
    noise = Noise.from_sensor(gain=4)
    alone = denoise(noisy, noise, channel_axis=None)
    assert gain(denoise(noisy, noise, **ALONG[kind]), alone, clean) > 1


@pytest.mark.parametrize("name", ["z_axis", "time_axis"])
def test_the_estimate_is_steady_and_follows_a_step(name):
    sigma = np.where(np.arange(40) < 21, 8.0, 24.0)
    noisy = with_noise(pan(40, 1, 96), sigma[:, None, None])
    found = np.array([one.sigma for one in estimate_noise(noisy, **{name: 0}).planes[:, 0]])
    np.testing.assert_allclose(found, sigma, rtol=0.12)
    assert len(set(found)) <= 8


@pytest.mark.parametrize("kind", ["volume", "video"], indirect=True)
def test_noise_that_varies_with_position_is_found_as_in_a_picture(kind):
    y, x = np.ogrid[-1:1:192j, -1:1:192j]
    noisy = with_noise(clean := pan(6, 1, 192), 5 + 15 * np.exp(-3 * (y**2 + x**2)))
    assert gain(denoise(noisy, **ALONG[kind]), denoise(noisy, channel_axis=None), clean) > 0.5


@pytest.mark.parametrize("kind", ["volume", "video"], indirect=True)
def test_axes_may_lie_anywhere(kind):
    (name,) = ALONG[kind]
    noisy = with_noise(np.stack([clean_stack(kind)[:6, :32, :24]] * 2))
    wanted = np.stack([denoise(one, 20, **{name: 0}) for one in noisy])
    for order in ((0, 1, 2, 3), (1, 0, 2, 3), (2, 3, 1, 0), (0, 2, 3, 1)):
        axes = {name: order.index(1), "channel_axis": order.index(0)}
        result = denoise(noisy.transpose(order), 20, **axes)
        np.testing.assert_allclose(result, wanted.transpose(order), atol=1e-3)
    np.testing.assert_allclose(
        denoise(noisy, 20, channel_axis=None, **{name: 1}), wanted, atol=1e-3
    )


@pytest.mark.parametrize("kind", ["volume", "video"], indirect=True)
@pytest.mark.parametrize("sigma", [None, 20])
def test_grey_stored_as_rgba_stays_grey_and_keeps_its_alpha(kind, sigma):
    noisy = with_noise(clean := clean_stack(kind)[:8])
    image = np.stack([noisy, noisy, noisy, np.full_like(noisy, 9)], 3)
    result = denoise(image, sigma, **ALONG[kind])
    assert (result[..., 3] == 9).all() and np.ptp(result[..., :3], axis=3).max() < 0.01
    assert gain(result[..., 0], denoise(noisy, sigma, **ALONG[kind]), clean) > -0.7


def test_chunks_leave_no_seams(kind, monkeypatch):
    da = pytest.importorskip("dask.array")
    monkeypatch.setattr("patchpca.arrays.chunks.LAYERS_PER_OVERLAP", 1)
    shape = {"volume": (58, 16, 350), "video": (27, 32, 40), "spectra": (5, 16, 350)}[kind]
    noisy = with_noise(volume(shape))
    noisy[3, 4:9, 170:180], noisy[-1] = np.nan, 0
    options = {"quality": "fast", **ALONG[kind]}
    lazy = da.from_array(noisy, (9 if kind == "video" else 29, 16, 175))
    result = denoise(lazy, **options)
    assert result.chunks == lazy.chunks
    np.testing.assert_allclose(result.compute(), denoise(noisy, **options), atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z_axis": 0, "time_axis": 1}, "only one"),
        ({"time_axis": 0, "color": "spectral"}, "only one"),
        ({"z_axis": 4}, "z_axis"),
        ({"time_axis": 3, "channel_axis": -1}, "both axis 3"),
        ({"z_axis": 0, "model": AdaptivePatchPCA.load("rgb")}, "omit model"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        denoise(np.zeros((4, 8, 8, 3)), **options)


def test_a_gradient_is_not_dropped_silently():
    with pytest.raises(ValueError, match="no gradient"):
        denoise(torch.zeros(4, 8, 8, requires_grad=True), z_axis=0)
