"""`chroma`, `grain`, maps of σ, alpha and gradients."""

from unittest import mock

import numpy as np
import pytest
import torch
from array_cases import assert_same_to_rounding, blotchy, noisy_photo, photo, psnr, white

from patchpca import AdaptivePatchPCA, Noise, PatchPCA, denoise, estimate_noise
from patchpca.arrays import pictures


def colour(image):
    return image - image.mean(-1, keepdims=True)


@pytest.mark.parametrize("grain", [0.3, 1])
def test_grain_is_a_share_of_what_was_removed(grain):
    noisy = noisy_photo(3, 64)
    smooth = denoise(noisy)
    assert_same_to_rounding(denoise(noisy, grain=grain), smooth + grain * (noisy - smooth))


@pytest.mark.parametrize("quality", ["fast", "balanced", "best"])
def test_more_chroma_removes_colour_blotches_and_leaves_luma(quality):
    clean = photo()
    noisy = clean + 4 * white(clean.shape) + 6 * colour(blotchy(clean.shape, 1))
    plain, strong = (denoise(noisy, 4, chroma=chroma, quality=quality) - clean for chroma in (1, 4))
    assert colour(strong).std() < 0.7 * colour(plain).std()
    assert strong.mean(-1).std() < 1.1 * plain.mean(-1).std()


@pytest.mark.parametrize("chroma", [0, 0.4])
def test_less_chroma_keeps_colour_noise_and_denoises_luma_as_before(chroma):
    noisy = noisy_photo(3, 64)
    plain = denoise(noisy, 15)
    wanted = plain + (1 - chroma) * colour(noisy - plain)
    assert_same_to_rounding(denoise(noisy, 15, chroma=chroma), wanted)


@pytest.mark.parametrize("chroma", [0, 0.5, 3])
def test_chroma_spills_no_noise_between_bands_of_unequal_scale(chroma):
    noisy, clean, scales = noisy_photo(), photo(), np.array([1, 100, 0.01])
    result = denoise(noisy * scales, chroma=chroma) / scales
    assert ((result - clean).std((0, 1)) < (noisy - clean).std((0, 1))).all()


@pytest.mark.parametrize("chroma", [0, 3])
@pytest.mark.parametrize("copies", [1, 3])
def test_chroma_does_nothing_to_grey(copies, chroma):
    noisy = np.dstack([noisy_photo(1, 48)] * copies)
    np.testing.assert_array_equal(denoise(noisy, chroma=chroma), denoise(noisy))


def test_a_prior_refuses_more_chroma():
    with pytest.raises(ValueError, match="needs an adaptive model"):
        denoise(noisy_photo(3, 16), 5, chroma=2, model=PatchPCA.load("rgb", 3))


def uneven(height=128, width=128):
    """A photo, its noisy copy, and the σ of that, which grows from left to right."""
    clean = photo(3, 380)[:height, :width]
    sigma = np.geomspace(3, 50, width, dtype=np.float32) * np.ones((height, 1), np.float32)
    return clean, clean + sigma[..., None] * white(clean.shape), sigma


def test_a_map_beats_any_one_sigma():
    clean, noisy, sigma = uneven()
    best = max(psnr(denoise(noisy, level), clean) for level in (15, 25, 35, 45))
    assert psnr(denoise(noisy, sigma), clean) > best + 0.5


def test_a_map_gives_the_modules_result_in_every_form():
    _, noisy, sigma = uneven(40, 50)
    sigma = sigma.clip(8, 40)  # a steeper map would get a second look, which the module has not
    x, levels = torch.from_numpy(noisy).permute(2, 0, 1), torch.from_numpy(sigma)
    wanted = AdaptivePatchPCA.load("rgb")(x[None], levels[None, None])[0]
    for form in (levels, levels[None], sigma):
        assert torch.equal(denoise(x, form), wanted)
    for form in (levels, torch.stack([levels] * 2), levels.expand(2, 1, -1, -1)):
        assert torch.equal(denoise(torch.stack([x] * 2), form)[1], wanted)
    wanted = wanted.permute(1, 2, 0).numpy()
    for form in (sigma[..., None], sigma.astype(">f8"), sigma.tolist(), levels):
        np.testing.assert_array_equal(denoise(noisy, form), wanted)
    assert_same_to_rounding(denoise(noisy, sigma / 2, strength=2), wanted)
    assert_same_to_rounding(
        denoise(noisy.astype(float) * 1e-99, sigma * np.array([1e-99])) * 1e99, wanted
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_sensors_noise_acts_as_the_map_of_its_cells(dtype):
    image = (100 + 2 * np.random.default_rng(0).poisson(photo(1, 48))).astype(dtype)
    cells = image.reshape(12, 4, 12, 4).mean((1, 3)).repeat(4, 0).repeat(4, 1)
    wanted = denoise(image, np.sqrt(2 * (cells - 100) + 1.5**2))
    assert_same_to_rounding(denoise(image, Noise.from_sensor(2, 100, 1.5)), wanted)


def test_a_shape_that_fits_the_batch_is_one_sigma_for_each_image():
    images, sigma = white((2, 3, 2, 3)), np.array([[0, 1, 0], [0, 0, 0]])
    changed = (denoise(images, sigma, channel_axis=None) != images).any((2, 3))
    np.testing.assert_array_equal(changed, sigma > 0)


def test_a_map_leaves_no_seams():
    da = pytest.importorskip("dask.array")
    _, noisy, sigma = (np.tile(part, (2, 1, 1)[: part.ndim]) for part in uneven(300, 100))
    sigma = sigma * np.linspace(1, 2, len(sigma), dtype=np.float32)[:, None]
    whole = denoise(noisy, sigma)
    with mock.patch.object(pictures, "CPU_TILE", 130**2):
        assert_same_to_rounding(denoise(noisy, sigma), whole)
    chunked = da.from_array(noisy, (290, 60, 2))
    for form in (sigma, da.from_array(sigma, 77)):
        assert_same_to_rounding(denoise(chunked, form).compute(), whole)
    with pytest.raises(ValueError, match="zero or more"):
        denoise(chunked, da.from_array(-sigma)).compute()


@pytest.mark.parametrize("sigma", [None, 10])
@pytest.mark.parametrize("kind", ["array", "grey", "tensor", "lazy"])
def test_what_lies_under_alpha_0_stays_there(kind, sigma):
    visible = np.pad(np.ones((60, 60, 1), bool), ((20, 16), (20, 16), (0, 0)))
    noisy = noisy_photo(1 if kind == "grey" else 3, 96, 10).reshape(96, 96, -1).clip(0, 255)
    results = []
    for hidden in (np.zeros(3), 255 * np.random.default_rng(0).random((96, 96, 3))):
        image = np.dstack([np.where(visible, noisy, hidden), 255 * visible]).astype(np.uint8)
        if kind == "tensor":
            result = denoise(torch.from_numpy(image).permute(2, 0, 1), sigma).permute(1, 2, 0)
        elif kind == "lazy":
            result = denoise(pytest.importorskip("dask.array").from_array(image, 50), sigma)
        else:
            result = denoise(image, sigma)
        result = np.asarray(result)
        np.testing.assert_array_equal(result[~visible[..., 0]], image[~visible[..., 0]])
        results.append(result[visible[..., 0]])
    np.testing.assert_array_equal(*results)
    assert (results[0] != image[visible[..., 0]]).mean() > 0.5


def gradient(function, x):
    leaf = x.clone().requires_grad_()
    weights = torch.from_numpy(white(x.shape, 2)).to(x.dtype)
    return torch.autograd.grad((function(leaf).nan_to_num() * weights).sum(), leaf)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_gradient_is_the_modules_own_through_tiles(dtype):
    x = torch.from_numpy(noisy_photo(3, 160)[:24]).permute(2, 0, 1).to(dtype)
    model = AdaptivePatchPCA.load("rgb", "fast")
    wanted = gradient(lambda leaf: model(leaf[None].float(), 15)[0], x)
    with mock.patch.object(pictures, "CPU_TILE", 24 * 80):
        found = gradient(lambda leaf: denoise(leaf, 15, quality="fast"), x)
    torch.testing.assert_close(found, wanted, rtol=0, atol=max(1e-4, 4 * torch.finfo(dtype).eps))


def test_the_gradient_holds_the_estimate_constant_and_passes_special_pixels():
    x = torch.from_numpy(noisy_photo(3, 48)).permute(2, 0, 1).contiguous()
    x[:, :10], x[:, 30, 30] = 7, torch.nan
    found, noise = gradient(denoise, x), estimate_noise(x)
    assert found.isfinite().all() and torch.equal(found, gradient(lambda y: denoise(y, noise), x))
    assert_same_to_rounding(
        denoise(x.clone().requires_grad_()).detach().numpy(), denoise(x).numpy()
    )


def test_grey_stored_as_rgb_shares_its_gradient_and_sigma_gets_one():
    x = torch.from_numpy(noisy_photo(1, 24)).repeat(3, 1, 1)
    found = gradient(lambda leaf: denoise(leaf, 15), x)
    torch.testing.assert_close(found, found.roll(1, 0))
    # The rule has kinks, so the difference is taken over a step that is short enough to miss them.
    x, sigma = x.double(), torch.tensor(15.0, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad((denoise(x, sigma) - x).square().mean(), sigma)
    low, high = ((denoise(x, level) - x).square().mean() for level in (14.999, 15.001))
    assert slope.item() == pytest.approx((high - low).item() / 0.002, rel=0.02)


def test_zero_strength_passes_the_gradient_unchanged():
    x = torch.from_numpy(white((8, 8)))
    assert torch.equal(gradient(lambda y: denoise(y, strength=0), x), gradient(torch.clone, x))
