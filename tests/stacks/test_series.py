"""Series of volumes, magnitudes and complex images."""

import numpy as np
import pytest
import torch
from stack_cases import ALONG, cube, gain, rms, volume, with_noise

from benchmarks.quality import phantoms
from benchmarks.quality.phantoms import anisotropy, diffusion_scan, magnitudes
from patchpca import denoise, estimate_noise
from patchpca.stacks import spectra

SERIES = {"color": "spectral", "z_axis": 2}
EACH = {"color": False, "z_axis": 2, "channel_axis": 3}
SHAPE = (30, 30, 15)


@pytest.fixture(scope="module")
def scan():
    return diffusion_scan(SHAPE, 40)


def test_a_diffusion_scan_gains_and_keeps_its_anisotropy(scan):
    noisy, true = magnitudes(scan, 10), anisotropy(scan, scan.truth)
    result, alone = denoise(noisy, **SERIES), denoise(noisy, **EACH)
    assert result.dtype == noisy.dtype
    assert gain(*(one[scan.brain] for one in (result, alone, scan.truth))) > 2
    errors = anisotropy(scan, result) - true
    assert rms(errors) < 0.85 * rms(anisotropy(scan, noisy) - true)
    assert abs(errors[true > 0.3].mean()) < 0.055


def test_what_is_removed_does_not_correlate_between_volumes(scan):
    noisy = magnitudes(scan, 25).astype(np.float32)
    removed = (noisy - denoise(noisy, **SERIES))[scan.brain]
    correlations = np.corrcoef(removed.T)[np.triu_indices(removed.shape[1], 1)]
    assert abs(correlations.mean()) < 0.03 and np.abs(correlations).mean() < 0.1


def test_the_noise_is_followed_across_the_volume_and_can_be_passed_back(scan):
    sigma = np.linspace(5, 15, SHAPE[0])[:, None, None] * np.linspace(1, 2, SHAPE[2])
    noisy = with_noise(scan.truth, sigma[..., None])
    noise = estimate_noise(noisy, **SERIES)
    assert rms(noise.sigma_map(noisy, **SERIES) / sigma[..., None] - 1) < 0.08
    np.testing.assert_array_equal(denoise(noisy, noise, **SERIES), denoise(noisy, **SERIES))


@pytest.mark.parametrize(("volumes", "snr"), [(5, 10), (7, 60), (16, 30)])
def test_a_short_scan_with_one_unweighted_volume_is_not_harmed(scan, volumes, snr):
    short = scan._replace(truth=scan.truth[..., :volumes])
    noisy = magnitudes(short, snr).astype(np.float32)
    result, alone = denoise(noisy, **SERIES), denoise(noisy, **EACH)
    assert gain(*(one[scan.brain] for one in (result, noisy, short.truth))) > 0
    assert gain(*(one[scan.brain] for one in (result, alone, short.truth))) > -0.3


def test_a_mask_is_copied_and_costs_little(scan):
    noisy, inside = magnitudes(scan, 15), scan.brain
    masked, whole = denoise(noisy * inside[..., None], **SERIES), denoise(noisy, **SERIES)
    assert not masked[~inside].any()
    assert gain(masked[inside], whole[inside], scan.truth[inside]) > -0.3


def test_volumes_that_share_nothing_are_no_worse_than_alone():
    noisy = with_noise(clean := np.stack([volume((32, 32, 12), seed) for seed in range(16)], 3))
    assert gain(denoise(noisy, **SERIES), denoise(noisy, **EACH), clean) > -0.2


@pytest.mark.parametrize(("side", "amplitude"), [(1, 4), (2, 2), (5, 1)])
def test_an_activation_stays_and_does_not_spread(side, amplitude):
    rest, course = phantoms.resting_scan((20, 20, 12), 60)
    active = phantoms.activation(rest, course, side, amplitude)
    change = denoise(rest + active, **SERIES) - denoise(rest, **SERIES)
    inside, beside, _ = phantoms.spread(active, change)
    assert inside > 0.6 and abs(beside) < 0.05


def test_a_faint_small_object_among_many_bands_keeps_its_line():
    clean = cube(100, 96)
    clean[40, 50:53, 50:53] += 80
    result = denoise(with_noise(clean, 10), **ALONG["spectra"])
    assert (result - cube(100, 96))[40, 50:53, 50:53].mean() > 50


def test_tiles_chunks_tensors_and_axes_make_no_difference(monkeypatch):
    da = pytest.importorskip("dask.array")
    noisy = magnitudes(diffusion_scan((70, 12, 50), 16), 15).astype(np.float32)
    noisy[30:33, 4, 20, 3], options = np.nan, {"quality": "fast", **SERIES}
    whole = denoise(noisy, **options)
    others = [denoise(torch.from_numpy(noisy), channel_axis=3, **options).numpy()]
    moved = torch.from_numpy(noisy).permute(2, 3, 0, 1)
    others.append(denoise(moved, **options | {"z_axis": 0}).permute(2, 3, 0, 1).numpy())
    monkeypatch.setattr("patchpca.arrays.chunks.LAYERS_PER_OVERLAP", 1)
    others.append(denoise(da.from_array(noisy, (35, 12, 25, 5)), **options).compute())
    monkeypatch.setattr(spectra, "TILE", 1)
    monkeypatch.setattr(spectra, "SERIES_TILE", 2**17)
    others.append(denoise(noisy, **options))
    for other in others:
        np.testing.assert_allclose(other, whole, atol=0.02)


@pytest.mark.parametrize("shape", [(9, 9, 0, 6), (1, 1, 1, 20), (20, 20, 1, 20), (2, 40, 9, 20)])
@pytest.mark.parametrize("sigma", [None, 20])
def test_any_shape(shape, sigma):
    noisy = with_noise(np.full(shape, 100, np.float32))
    result = denoise(noisy, sigma, **SERIES)
    assert result.shape == shape and np.isfinite(result).all()
    assert noisy.size < 100 or result.std() < noisy.std() / 2


def test_a_batch_of_series_with_a_sigma_for_each_volume():
    sigma = np.array([5.0, 10, 15, 20])
    noisy = with_noise(np.stack([volume((2 * 12, 12, 4))] * 4, 3).reshape(2, 12, 12, 4, 4), sigma)
    wanted = [denoise(one, sigma, **SERIES) for one in noisy]
    np.testing.assert_allclose(denoise(noisy, sigma, color="spectral", z_axis=3), wanted, atol=1e-3)


def test_a_line_of_unrelated_spectra():
    shares = np.random.default_rng(0).random((1, 300, 3))
    noisy = with_noise(clean := shares @ cube(200)[:, 20, 20:50:10].T, 1)
    assert gain(denoise(noisy, color="spectral"), noisy, clean) > 10


def test_a_thousand_bands_gain_more_than_a_hundred():
    errors = [
        rms(denoise(with_noise(clean), **ALONG["spectra"]) - clean)
        for clean in (cube(100, 48), cube(1000, 48))
    ]
    assert errors[1] < 0.8 * errors[0]


def test_too_many_bands_and_too_few_axes_are_refused():
    with pytest.raises(ValueError, match="at most 8192 bands"):
        denoise(np.broadcast_to(0, (999, 999, 8193)), color="spectral")
    with pytest.raises(ValueError, match="needs 4 axes"):
        denoise(np.zeros((9, 9, 9)), **SERIES)


@pytest.mark.parametrize("sigma", [None, 20])
@pytest.mark.parametrize("options", [{"channel_axis": None}, {"z_axis": 0}, SERIES])
def test_the_rician_floor_is_removed(options, sigma):
    clean = (volume((20, 48, 48)) - 70).clip(0)
    clean = clean[..., None] * np.linspace(1, 0.4, 20, dtype="f4") if options is SERIES else clean
    noisy = np.hypot(with_noise(clean), with_noise(0 * clean, seed=2))
    plain, result = (denoise(noisy, sigma, rician=on, **options) for on in (False, True))
    assert result.min() >= 0 and gain(result, plain, clean) > 1
    dim = (clean > 20) & (clean < 50)
    assert abs((result - clean)[dim].mean()) < 0.5 * (plain - clean)[dim].mean()


def test_removing_the_floor_keeps_constants_and_holes_in_any_type():
    noisy = np.hypot(with_noise(clean := volume((6, 40, 40)) - 40), with_noise(0 * clean, seed=2))
    noisy[:, :10], noisy[3, 30, 30] = 7, np.nan
    result = denoise(noisy, z_axis=0, rician=True)
    assert (result[:, :10] == 7).all() and np.isnan(result).sum() == 1
    tiny = denoise(noisy.astype(float) * 1e-30, z_axis=0, rician=True) * 1e30
    assert rms(np.nan_to_num(tiny - result)) < 0.2


@pytest.mark.parametrize("options", [{"channel_axis": None}, {"z_axis": 2}, SERIES])
def test_a_complex_image_keeps_its_phase(options):
    turns = np.add.outer(np.arange(24) / 9, np.arange(8))[:, None, None]
    clean = (volume((24, 24, 20))[..., None] * np.exp(1j * turns)).astype(np.complex64)
    clean = clean if options is SERIES else clean[..., 0]
    noisy = clean + with_noise(0 * clean.real) + 1j * with_noise(0 * clean.real, seed=2)
    result = denoise(noisy, **options)
    assert result.dtype == np.complex64
    assert rms(np.angle(result / clean)) < 0.6 * rms(np.angle(noisy / clean))
    assert rms(abs(result - clean)) < 0.6 * rms(abs(noisy - clean))


def test_complex_arrays_of_every_kind_agree():
    da = pytest.importorskip("dask.array")
    noisy = with_noise(cube(6, 32)) + 1j * with_noise(cube(6, 32), seed=2).astype(float)
    noisy[2, 5, 5] = complex(np.inf, 100)
    options = ALONG["spectra"]
    wanted, noise = denoise(noisy, **options), estimate_noise(noisy, **options)
    assert np.isinf(wanted).sum() == 1 and not np.isnan(wanted).any()
    np.testing.assert_allclose(noise.sigma_map(noisy, **options), 20, rtol=0.15)
    np.testing.assert_array_equal(denoise(noisy, noise, **options), wanted)
    for kind in (
        torch.from_numpy(noisy).conj().conj(),
        da.from_array(noisy, (4, 20, 32)),
        noisy.astype(">c16"),
    ):
        result = denoise(kind, **options)
        assert type(result) is type(kind) and result.dtype == kind.dtype
        np.testing.assert_allclose(np.asarray(result), wanted, atol=1e-3)
    each = denoise(noisy, [20] * 6, **options)
    np.testing.assert_array_equal(each, denoise(noisy, 20, **options))
