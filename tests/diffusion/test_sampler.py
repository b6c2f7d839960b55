import pytest
import torch

from patchpca import AdaptivePatchPCA, PatchPCA, diffusion
from patchpca.diffusion.sampler import schedule


def test_schedule_is_edms():
    sigmas = schedule(18, 0.002, 80)
    assert len(sigmas) == 19
    assert sigmas[:3] == pytest.approx([80, 57.586, 40.786], abs=1e-3)
    assert sigmas[-2:] == pytest.approx([0.002, 0])


def test_second_order_convergence_to_the_gaussian_closed_form():
    mean, variance = 0.3, 0.25
    noise = diffusion.noise(range(2), (1, 4, 4)).double()

    def denoiser(x, sigma):
        return mean + variance / (variance + sigma**2) * (x - mean)

    at_sigma_min = mean + (80 * noise - mean) * ((variance + 0.002**2) / (variance + 80**2)) ** 0.5
    exact = denoiser(at_sigma_min, 0.002)
    errors = torch.stack(
        [(diffusion.sample(denoiser, noise, steps) - exact).norm() for steps in (64, 128, 256)]
    )
    assert (errors[:-1] / errors[1:]).log2().tolist() == pytest.approx([2, 2], abs=0.1)


def test_fused_sampler_matches_unfold_and_fold(small_rgb):
    noise = diffusion.noise(range(2), (3, 12, 17))
    oracle = PatchPCA.load("rgb", patch_size=5, backend="reference").double()
    expected = diffusion.sample(oracle, noise.double()).float()
    torch.testing.assert_close(diffusion.sample(small_rgb, noise), expected, atol=1e-4, rtol=0)


def test_a_priors_range_only_changes_the_units(small_rgb):
    noise = diffusion.noise(0, (3, 16, 16))
    in_bytes = diffusion.sample(PatchPCA.load("rgb", 5, value_range=(0, 255)), noise)
    expected = diffusion.sample(small_rgb, noise)
    torch.testing.assert_close(in_bytes / 127.5 - 1, expected, atol=1e-4, rtol=0)


def test_calls_stay_inside_the_denoisers_own_range():
    seen = []

    def denoiser(x, sigma):
        seen.append(float(sigma))
        return 0 * x

    denoiser.sigma_min, denoiser.sigma_max = 0.03, 14.6
    diffusion.sample(denoiser, torch.ones(1, 1, 2, 2), steps=5)
    assert len(seen) == 9
    assert (min(seen), max(seen)) == pytest.approx((0.03, 14.6))


def test_gradients_are_kept_only_for_a_noise_that_wants_them():
    layer, noise = torch.nn.Conv2d(1, 1, 1), torch.ones(1, 1, 2, 2)
    assert not diffusion.sample(lambda x, _: layer(x), noise, 2).requires_grad
    out = diffusion.sample(lambda x, _: x / 2, noise.requires_grad_(), 2)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), noise)[0], out.detach())


def test_one_half_precision_image_comes_back_as_one(small_rgb):
    noise = diffusion.noise(0, (3, 8, 8))[0].half()
    assert torch.equal(
        diffusion.sample(small_rgb, noise), diffusion.sample(small_rgb, noise.float()).half()
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda model, z: diffusion.sample(model, z),
        lambda model, z: diffusion.preview(z, model),
        lambda model, z: diffusion.as_edm(model),
    ],
)
def test_the_adaptive_model_is_refused_with_the_reason(use):
    with pytest.raises(TypeError, match="leaves patch means alone"):
        use(AdaptivePatchPCA.load("rgb", "fast"), torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("options", "message"), [({"steps": 0}, "steps"), ({"sigma_min": 90}, "sigma_min < sigma_max")]
)
def test_bad_schedules(small_rgb, options, message):
    with pytest.raises(ValueError, match=message):
        diffusion.sample(small_rgb, torch.zeros(1, 3, 8, 8), **options)


@pytest.mark.parametrize("name", ["rgb", "gray", "sd-vae"])
def test_preview_is_the_sample_without_its_grain(name):
    prior = PatchPCA.load(name)
    noise = diffusion.noise(range(2), (prior.channels, 48, 64))
    expected = prior(diffusion.sample(prior, noise), 1.0)
    error = diffusion.preview(noise, prior, sigma=1.0) - expected
    assert error.square().mean() < 0.1 * expected.var()


@pytest.mark.gpu
def test_gpu_matches_cpu():
    prior, noise = PatchPCA.load("rgb"), diffusion.noise(range(4), (3, 32, 40))
    reference, mask = (
        diffusion.preview(noise.flip(0), prior),
        torch.linspace(0, 1, 40).repeat(32, 1),
    )

    def results(z):
        return [
            diffusion.sample(prior, z),
            diffusion.preview(z, prior),
            diffusion.align(z, reference, prior, 0.9, mask),
            diffusion.perturb(z, prior, 8, 0.5, torch.Generator().manual_seed(0)),
        ]

    expected = results(noise)
    prior.cuda()
    with torch.autocast("cuda"):
        found = results(noise.cuda())
    for on_gpu, on_cpu in zip(found, expected, strict=True):
        torch.testing.assert_close(on_gpu, on_cpu.cuda(), atol=1e-3, rtol=0)
    assert diffusion.search(reference[0].cuda(), prior, range(8), (3, 32, 40))[0][0] == 3
