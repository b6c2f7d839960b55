"""`AdaptivePatchPCA` as a module, and its fitting."""

import math

import pytest
import skimage.data
import torch
import torch.nn.functional as F

from patchpca import AdaptivePatchPCA, PatchPCA
from patchpca.models.adaptive import QUALITIES
from patchpca.models.cascade import Grid, Pass
from patchpca.models.conditioning import component_variances
from patchpca.noise.bands import RINGS, NoiseShape, band_shares, ring_weights, white_spectrum
from patchpca.rules import DenseRule

SHIPPED = [(name, quality) for name in ("rgb", "gray") for quality in QUALITIES]


def photo(channels):
    pixels = (
        torch.from_numpy(skimage.data.astronaut()[20:212, 130:322]).permute(2, 0, 1)[None] / 255
    )
    return pixels if channels == 3 else pixels.mean(1, keepdim=True)


def psnr(x, clean):
    return -10 * (x - clean).square().mean().log10().item()


@pytest.mark.parametrize("name", ["rgb", "gray"])
def test_each_quality_beats_the_one_before(name):
    clean = photo(3 if name == "rgb" else 1)
    noisy = clean + 0.1 * torch.randn_like(clean)
    fast, balanced, best = (
        psnr(AdaptivePatchPCA.load(name, q)(noisy, 0.1), clean) for q in QUALITIES
    )
    fixed_gain = psnr(PatchPCA.load(name, 8, (0, 1))(noisy, 0.1), clean)
    assert fixed_gain + 1.5 < fast < balanced < best


@pytest.mark.parametrize(
    ("name", "quality", "floors"),
    [
        ("rgb", None, (32.92, 28.46, 25.63)),
        ("rgb", "fast", (35.89, 31.41, 28.09)),
        ("rgb", "balanced", (36.00, 31.62, 28.36)),
        ("rgb", "best", (36.22, 31.96, 28.78)),
        ("gray", None, (31.44, 27.20, 24.55)),
        ("gray", "fast", (34.06, 29.34, 26.09)),
        ("gray", "balanced", (34.34, 29.80, 26.64)),
        ("gray", "best", (34.55, 30.08, 26.93)),
    ],
)
def test_each_shipped_model_reaches_its_floor_in_decibels(name, quality, floors):
    model = AdaptivePatchPCA.load(name, quality) if quality else PatchPCA.load(name, 8, (0, 1))
    clean = photo(model.channels)
    noise = torch.randn_like(clean)
    for sigma, floor in zip((0.04, 0.1, 0.2), floors, strict=True):
        assert psnr(model(clean + sigma * noise, sigma), clean) > floor


@pytest.mark.parametrize(("name", "quality"), SHIPPED)
def test_noise_far_below_the_fitted_range_does_no_real_harm(name, quality):
    model = AdaptivePatchPCA.load(name, quality)
    clean = photo(model.channels)
    for sigma in (1e-5, 1e-3, 1e-2):
        noisy = clean + sigma * torch.randn_like(clean)
        assert psnr(model(noisy, sigma), clean) > psnr(noisy, clean) - 0.2


@pytest.mark.parametrize(("name", "quality"), SHIPPED)
def test_invariants(name, quality):
    model = AdaptivePatchPCA.load(name, quality)
    x = torch.rand(1, model.channels, 21, 30)
    torch.testing.assert_close(model(x, 0), x, atol=1e-20, rtol=0)
    torch.testing.assert_close(
        model(torch.full_like(x, 0.7), 0.1), torch.full_like(x, 0.7), atol=0, rtol=0
    )
    for scale in (1e-6, 1e6):
        torch.testing.assert_close(model((x + 2) * scale, 0.1 * scale) / scale - 2, model(x, 0.1))


@pytest.mark.parametrize(("name", "quality"), SHIPPED)
def test_the_total_is_kept_away_from_the_borders(name, quality):
    model = AdaptivePatchPCA.load(name, quality)
    x = F.pad(torch.rand(1, model.channels, 24, 24) ** 8, (80,) * 4)
    result = model(x, 0.2)
    assert (result - x).abs().max() > 0.1
    torch.testing.assert_close(result.sum((2, 3)), x.sum((2, 3)), rtol=1e-4, atol=0)


def test_under_the_rule_of_format_1_infinite_sigma_leaves_only_the_patch_means():
    last = Pass(Grid(1, 4), DenseRule.random(3, 8, torch.Generator().manual_seed(0)))
    x = torch.rand(1, 3, 24, 24)
    means = F.avg_pool2d(x, 8, 4)  # at stride 4, each 4×4 cell lies under 2×2 patches
    expected = F.avg_pool2d(means, 2, 1).repeat_interleave(4, 2).repeat_interleave(4, 3)
    torch.testing.assert_close(AdaptivePatchPCA([last])(x, math.inf)[..., 4:-4, 4:-4], expected)


@pytest.mark.parametrize(("name", "quality"), SHIPPED)
def test_halo_and_period_are_enough_for_tiling(name, quality):
    model = AdaptivePatchPCA.load(name, quality)
    x = torch.rand(1, model.channels, 9, 2 * model.halo + 4 * model.period, dtype=torch.float64)
    tile = model(x[..., model.period : -model.period - 1], 0.2)[..., model.halo : -model.halo]
    start = model.period + model.halo
    torch.testing.assert_close(
        tile, model(x, 0.2)[..., start : start + tile.shape[3]], atol=1e-12, rtol=0
    )


@pytest.mark.parametrize("scale", [1, 3])
def test_the_noise_profile_matches_measured_coefficients(scale):
    rule = next(AdaptivePatchPCA.load("rgb").passes()).rule
    kernel = torch.randn(3, 3, 3, 3)
    autocovariance = F.conv2d(kernel, kernel, padding=2).transpose(0, 1)[None]
    noise = F.avg_pool2d(
        F.conv2d(torch.randn(4000, 3, 8 * scale + 2, 8 * scale + 2), kernel), scale
    )
    measured = (rule.mix @ noise.flatten(2) @ rule.basis).flatten(1).std(0)
    profile = component_variances(autocovariance, rule.mix[0], rule.basis, scale)[0].sqrt()
    torch.testing.assert_close(profile, measured, rtol=0.05, atol=1e-6)


@pytest.mark.parametrize("scale", [1, 2])
def test_the_shares_of_the_bands_match_measured_coefficients(scale):
    basis = next(AdaptivePatchPCA.load("gray").passes()).rule.basis[:, 1:]
    spectrum, frequency = torch.rand(len(RINGS) + 2), torch.fft.fftfreq(128)
    radius = torch.hypot(frequency[:, None], frequency).numpy()
    power = torch.from_numpy(ring_weights(radius)).float() @ spectrum[:-2]
    noise = torch.fft.ifft2(torch.fft.fft2(torch.randn(200, 1, 128, 128)) * power.sqrt()).real
    noise += spectrum[-2].sqrt() * torch.randn(200, 1, 128, 1)
    noise += spectrum[-1].sqrt() * torch.randn(200, 1, 1, 128)
    patches = F.unfold(F.avg_pool2d(noise, scale) * scale, 8, stride=8).mT
    expected = band_shares(basis.T.unflatten(1, (8, 8)), scale) @ spectrum
    torch.testing.assert_close((patches @ basis).var((0, 1)), expected, rtol=0.12, atol=0)


def test_a_white_spectrum_changes_nothing_and_gains_are_units():
    model, x = AdaptivePatchPCA.load("rgb"), torch.rand(2, 3, 30, 30)
    gains = torch.tensor([[1, 30, 0.01]])
    shape, units = (
        NoiseShape(torch.from_numpy(4 * white_spectrum(3)[None]), gains),
        gains[..., None, None],
    )
    torch.testing.assert_close(model(x * units, 0.05, noise_shape=shape) / units, model(x, 0.1))


def test_a_white_autocovariance_changes_nothing():
    model, x = AdaptivePatchPCA.load("rgb"), torch.rand(2, 3, 30, 30)
    white = 4 * torch.eye(3)[None, :, :, None, None]
    torch.testing.assert_close(model(x, 0.05, autocovariance=white), model(x, 0.1))
    with pytest.raises(ValueError, match="autocovariance must be"):
        model(x, 0.1, autocovariance=white[:, :2])


def test_half_precision_leaves_the_state_alone():
    model, x = AdaptivePatchPCA.load("rgb", backend="torch"), torch.rand(1, 3, 20, 20)
    expected = model(x, 0.002)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model.half()(x, 0.002), expected)


def test_fit_learns_from_images_of_any_range_and_channel_count():
    clean = photo(3)[:, :2]
    images = [3000 * clean[..., :96] + 500, 3000 * clean[0, :, :96, :96] + 500]
    with torch.no_grad():
        barely, fitted = (
            AdaptivePatchPCA.fit(images, "fast", steps=n, batch_size=2) for n in (1, 120)
        )
    held_out = clean[..., 96:]
    noisy = held_out + 0.1 * torch.randn_like(held_out)
    assert psnr(fitted(noisy, 0.1), held_out) > psnr(barely(noisy, 0.1), held_out) + 0.5


@pytest.mark.parametrize(
    ("images", "message"),
    [(torch.rand(1, 30, 90), "at least 40 pixels"), (torch.ones(1, 50, 50), "all flat")],
)
def test_fit_refuses_what_it_cannot_learn_from(images, message):
    with pytest.raises(ValueError, match=message):
        AdaptivePatchPCA.fit(images)
