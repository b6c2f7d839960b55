import pytest
import torch

from patchpca import PatchPCA, diffusion
from patchpca.diffusion.autocovariance import stationary_moments


@pytest.fixture(scope="module")
def pictures(small_rgb):
    return diffusion.preview(diffusion.noise(range(8), (3, 32, 32)), small_rgb).clamp(-1, 1)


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
    ("kind", "shape"),
    [
        ("VQModel", (3, 16, 24)),
        ("AutoencoderTiny", (4, 2, 3)),
        ("AsymmetricAutoencoderKL", (4, 16, 24)),
    ],
)
def test_other_autoencoders_and_grey_pictures(diffusers, kind, shape):
    vae = getattr(diffusers, kind)()
    latents = diffusion.encode(torch.zeros(1, 50, 33), vae, (16, 24))
    assert latents.shape == (1, *shape)
    assert diffusion.decode(latents, vae).shape == (1, 3, 16, 24)


def test_one_small_picture_gives_a_warning_and_a_prior_that_steers(pictures, make_vae, correlation):
    vae, noise = make_vae(), diffusion.noise(range(4), (4, 16, 16))
    with pytest.warns(UserWarning, match="too few pictures.*there is 1") as caught:
        rough = diffusion.fit_latent_prior(pictures[0], vae, 32)
    assert caught[0].filename == __file__
    judge, reference = (
        diffusion.fit_latent_prior(pictures, vae, 32, 5),
        diffusion.encode(pictures[1], vae, 32),
    )
    edited = diffusion.align(noise, reference, rough, 0.9)
    before, after = (correlation(diffusion.preview(z, judge), reference) for z in (noise, edited))
    assert after.mean() > max(before.mean(), 0) + 0.5


def test_the_prior_is_that_of_the_encoded_pictures(latent_prior, pictures, make_vae):
    latents = diffusion.encode(pictures, make_vae(), 32)
    expected = PatchPCA.fit(stationary_moments(latents, 3), 3)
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


def test_sanas_autoencoder_is_only_scaled(diffusers, pictures):
    blocks = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    sides = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in blocks.items()}
    vae = diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **sides).eval()
    raw, latents = vae.encode(pictures).latent, diffusion.encode(pictures, vae, 32)
    torch.testing.assert_close(latents, 0.4 * raw)
    torch.testing.assert_close(diffusion.decode(latents, vae), vae.decode(raw).sample)


@pytest.mark.parametrize(
    "name", ["AutoencoderKLWan", "AutoencoderKLQwenImage", "AutoencoderKLTemporalDecoder"]
)
def test_video_vaes_are_refused_by_name(diffusers, pictures, name):
    vae = object.__new__(getattr(diffusers, name))
    torch.nn.Module.__init__(vae)
    with pytest.raises(ValueError, match=f"{name} is not supported"):
        diffusion.encode(pictures, vae, 32)
    with pytest.raises(ValueError, match=f"{name} is not supported"):
        diffusion.decode(torch.zeros(16, 4, 4), vae)


@pytest.mark.parametrize(
    "config",
    [
        {"latents_mean": [0.1] * 4},
        {"latents_mean": [0.1] * 4, "latents_std": [2.0] * 4, "shift_factor": 0.1},
        {"latents_mean": [0.1] * 16, "latents_std": [2.0] * 16, "latent_channels": 16},
    ],
)
def test_scalings_that_pipelines_disagree_on_are_refused(make_vae, pictures, config):
    with pytest.raises(ValueError, match="not of SDXL's kind"):
        diffusion.encode(pictures, make_vae(**config), 32)


def test_kandinskys_vq_model_is_refused(diffusers, pictures):
    with pytest.raises(ValueError, match="MoVQ is not supported"):
        diffusion.encode(pictures, diffusers.VQModel(norm_type="spatial"), 32)


def test_a_vae_that_overflows_in_float16_is_upcast_or_named(make_vae, pictures):
    def overflowing(force_upcast):
        vae = make_vae(force_upcast=force_upcast).requires_grad_(False)
        for layer in (vae.encoder.conv_in, vae.decoder.conv_in):
            layer.weight.mul_(6e4 / layer.weight.abs().max())
        return vae.half()

    vae, exact = overflowing(True), overflowing(True).float()
    latents = diffusion.encode(pictures, vae, 32)
    torch.testing.assert_close(latents, diffusion.encode(pictures, exact, 32))
    torch.testing.assert_close(diffusion.decode(latents, vae), diffusion.decode(latents, exact))
    assert vae.dtype == torch.float16
    with pytest.raises(ValueError, match="overflows: load it in float32"):
        diffusion.encode(pictures, overflowing(False), 32)
    with pytest.raises(ValueError, match="overflows: load it in float32"):
        diffusion.decode(100 * latents, overflowing(False))


def test_an_offloaded_vae(make_vae, pictures):
    offloaded = pytest.importorskip("accelerate").cpu_offload(make_vae(), "cpu")
    assert offloaded.device.type == "meta"
    latents = diffusion.encode(pictures, offloaded, 32)
    torch.testing.assert_close(latents, diffusion.encode(pictures, make_vae(), 32))
    torch.testing.assert_close(*(diffusion.decode(latents, v) for v in (offloaded, make_vae())))
