import pytest
import torch

from patchpca import PatchPCA, diffusion


@pytest.fixture(scope="module")
def pictures(small_rgb):
    return diffusion.preview(diffusion.noise(range(4), (3, 32, 32)), small_rgb).clamp(-1, 1)


@pytest.fixture(scope="module")
def latent_prior(pictures, make_vae, tmp_path_factory):
    path = tmp_path_factory.mktemp("latents") / "prior.safetensors"
    diffusion.fit_latent_prior(pictures, make_vae(), 32, patch_size=3).save(path)
    return PatchPCA.load(path)


@pytest.mark.parametrize(
    ("config", "shift", "scale"),
    [
        ({"scaling_factor": 0.2}, 0, 0.2),
        ({"scaling_factor": 1.5, "shift_factor": 0.06}, 0.06, 1.5),
        ({"scaling_factor": 0.5, "latents_mean": [0.1] * 4, "latents_std": [2.0] * 4}, 0.1, 0.25),
    ],
)
@torch.no_grad()
def test_latents_are_shifted_and_scaled_as_in_pipelines(make_vae, pictures, config, shift, scale):
    vae, pictures = make_vae(**config).double(), pictures.double()
    raw, latents = vae.encode(pictures).latent_dist.mean, diffusion.encode(pictures, vae, 32)
    torch.testing.assert_close(latents, (raw - shift) * scale)
    torch.testing.assert_close(diffusion.decode(latents, vae), vae.decode(raw).sample)


@pytest.mark.parametrize(
    ("kind", "shape"), [("VQModel", (3, 16, 24)), ("AutoencoderTiny", (4, 2, 3))]
)
def test_other_autoencoders_and_grey_pictures(diffusers, kind, shape):
    vae = getattr(diffusers, kind)()
    latents = diffusion.encode(torch.zeros(1, 50, 33), vae, (16, 24))
    assert latents.shape == (1, *shape)
    assert diffusion.decode(latents, vae).shape == (1, 3, 16, 24)


def test_the_prior_is_that_of_the_encoded_pictures(latent_prior, pictures, make_vae):
    expected = PatchPCA.fit(diffusion.encode(pictures, make_vae(), 32), 3)
    torch.testing.assert_close(latent_prior.covariance, expected.covariance)


def test_the_same_encoder_is_accepted_in_any_precision_with_any_decoder(latent_prior, make_vae):
    vae = make_vae()
    vae.decoder = make_vae(1).decoder
    diffusion.check_vae(latent_prior, vae.bfloat16())
    with pytest.raises(ValueError, match="encodes differently"):
        diffusion.check_vae(latent_prior, make_vae(scaling_factor=0.13))


def test_another_vae_is_refused(latent_prior, pictures, make_vae, small_rgb):
    other, noise = make_vae(1), diffusion.noise(0, (4, 16, 16))
    reference = diffusion.encode(pictures[0], other, 32)
    for use in (
        lambda: diffusion.align(noise, reference, latent_prior),
        lambda: diffusion.search(reference, latent_prior, [0], (4, 16, 16)),
        lambda: diffusion.decode(noise, other, latent_prior),
    ):
        with pytest.raises(ValueError, match="encodes differently"):
            use()
    with pytest.raises(ValueError, match="prior has 4 channels and the VAE has 6"):
        diffusion.check_vae(latent_prior, make_vae(latent_channels=6))
    with pytest.raises(ValueError, match="describes pixels"):
        diffusion.check_vae(small_rgb, other)


def test_wrong_sizes_are_named(latent_prior, pictures, make_vae):
    vae = make_vae()
    with pytest.raises(ValueError, match="multiple of 2"):
        diffusion.encode(pictures, vae, 31)
    reference = diffusion.encode(pictures[0], vae, 16)
    with pytest.raises(ValueError, match="latents are 8×8 and the noise is 16×16"):
        diffusion.align(torch.zeros(4, 16, 16), reference, latent_prior)
