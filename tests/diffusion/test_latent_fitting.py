"""Fitting a latent prior from few pictures, in a latent space that needs no diffusers."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F

from patchpca import PatchPCA, diffusion
from patchpca.diffusion.autocovariance import stationary_moments


def linear_space(channels, factor=2, seen=None):
    weights = torch.randn(channels, 3, factor, factor, generator=torch.Generator().manual_seed(0))

    def encoder(picture):
        if seen is not None:
            seen.append(picture.shape)
        return F.conv2d(picture, weights, stride=factor)

    return diffusion.LatentSpace("linear", encoder)


def pictures(count):
    return diffusion.noise(range(count), (3, 16, 16)).tanh()


@pytest.mark.parametrize("patch_size", [1, 2, 5])
def test_moments_are_those_of_zero_padded_patches_and_of_the_means(patch_size):
    latents = diffusion.noise(range(4), (3, 5, 7)).double().cumsum(1).cumsum(2).cumsum(3)
    latents[:, 1] += latents[:, 0].roll((1, 2), (1, 2))  # so that a lag's sign matters
    means = latents.mean((2, 3))
    patches = F.unfold(latents - means[:, :, None, None], patch_size, padding=patch_size - 1)
    flat_patches = means.repeat_interleave(patch_size**2, 1)
    expected = (patches @ patches.mT).mean(0) / 35 + flat_patches.T.cov(correction=0)
    moments = stationary_moments(latents, patch_size)
    torch.testing.assert_close(moments.covariance, expected)
    torch.testing.assert_close(moments.mean, flat_patches.mean(0))


def test_few_small_latents_give_the_layouts_of_their_source(correlation):
    source = PatchPCA.load("sd-vae", 9)
    latents = diffusion.sample(source, diffusion.noise(range(8), (4, 32, 32)), 8)[:, :, :12, :12]
    noise = diffusion.noise(range(100, 108), (4, 32, 32))
    by_lag, plain = (
        correlation(*(diffusion.preview(noise, p) for p in (PatchPCA.fit(data, 9), source)), 32)
        for data in (stationary_moments(latents, 9), latents)
    )
    assert by_lag.mean() > 0.9
    assert plain.mean() < 0.7


@pytest.mark.parametrize(("channels", "patch_size"), [(4, 15), (16, 9), (32, 6), (128, 3)])
def test_ten_pictures_are_enough_for_any_channels(channels, patch_size, monkeypatch):
    """With as many latents as a real VAE makes of 512×512 pixels."""
    monkeypatch.setattr(PatchPCA, "fit", lambda moments, *_, **__: moments)
    moments = linear_space(channels).fit(pictures(10), 64 if channels == 128 else 128)
    assert moments.patch_size == patch_size
    assert moments.covariance.numel() * 4 < 7e6


def test_too_few_pictures_are_named_before_any_is_encoded():
    seen = []
    linear_space(4, seen=seen).fit(iter(pictures(5)), 64, 3, warn=seen.append)
    assert seen[0] == (1, 3, 64, 64)  # the picture that identifies the VAE
    assert seen[1].endswith("there are 5, and 8 would do") and len(seen) == 7


@pytest.mark.parametrize(
    ("channels", "size", "patch_size"), [(4, 32, 3), (6, 14, 5), (16, 8, None)]
)
def test_the_number_that_the_warning_names_is_the_least_that_gives_none(channels, size, patch_size):
    space = linear_space(channels)
    with pytest.warns(UserWarning, match="too few pictures") as caught:
        space.fit(pictures(3), size, patch_size)
    assert caught[0].filename == __file__
    enough = int(re.search(r"(\d+) would do", str(caught[0].message))[1])
    with pytest.warns(UserWarning, match="too few pictures"):
        space.fit(pictures(enough - 1), size, patch_size)
    with warnings.catch_warnings(action="error"):
        space.fit(pictures(enough), size, patch_size)


@pytest.mark.filterwarnings("ignore:too few pictures")
@pytest.mark.parametrize(("count", "size", "side"), [(1, 32, 8), (2, 16, 5), (1, 8, 2), (2, 4, 1)])
def test_the_default_patch_shrinks_until_the_prior_is_not_singular(count, size, side):
    prior = linear_space(4).fit(pictures(count), size)
    assert prior.patch_size == side
    assert prior.eigenvalues[-1] > 1e-6 * prior.eigenvalues[0]


@pytest.mark.filterwarnings("ignore:too few pictures")
def test_only_a_prior_that_must_be_singular_is_refused():
    space = linear_space(4)
    assert space.fit(pictures(1), 16, 6).eigenvalues[-1] > 0
    with pytest.raises(ValueError, match=r"there is 1, .* a larger size or a smaller patch$"):
        space.fit(pictures(1), 16, 7)
    with pytest.raises(ValueError, match=r"there is 1, and 32 would do; or choose a larger size$"):
        space.fit(pictures(1), 4)


def test_every_picture_of_a_stream_counts():
    space = linear_space(4)
    prior = space.fit(iter(pictures(12)), 16, 1)
    expected = PatchPCA.fit(space.encode(pictures(12), 16), 1)
    torch.testing.assert_close(prior.covariance, expected.covariance)


def test_sdxls_vae_is_recognised_in_bfloat16():
    """The signature was recorded from stabilityai/sdxl-vae, which is slow in bfloat16 on a CPU."""
    recorded = [
        [-0.40, -0.42, 0.15, -0.65],
        [0.34, -0.57, 0.09, -0.48],
        [-0.30, -0.13, 0.20, -0.38],
        [0.02, -0.83, -0.16, -0.58],
    ]

    def space(scale):
        return diffusion.LatentSpace(
            "sdxl", lambda _: scale * torch.tensor(recorded).view(1, 4, 2, 2)
        )

    space(1).check(PatchPCA.load("sdxl-vae"))
    for name, scale in [("sd-vae", 1), ("sdxl-vae", 0.18215 / 0.13025), ("sdxl-vae", -1)]:
        with pytest.raises(ValueError, match="encodes differently"):
            space(scale).check(PatchPCA.load(name))
