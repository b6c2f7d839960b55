"""Small checks on real models. Without a connection or a cached copy they skip."""

import pytest
import skimage.data
import torch
from skimage.metrics import structural_similarity

from patchpca import PatchPCA, diffusion
from patchpca.diffusion.inputs import cover
from patchpca.diffusion.networks import load_pipeline, load_vae


def downloaded(load, name):
    try:
        return load(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {str(error).splitlines()[0]}")


@pytest.fixture(scope="module")
def photo():
    return torch.from_numpy(skimage.data.coffee()).permute(2, 0, 1)[None] / 127.5 - 1


def test_cifar_network_follows_the_prior_and_the_edit(diffusers, rgb, photo, correlation):
    pipeline = downloaded(load_pipeline, "google/ddpm-cifar10-32")
    noise = diffusion.noise(range(2), (3, 32, 32))
    both = torch.cat([noise, diffusion.align(noise[:1], photo, rgb, 0.9)])
    made = diffusion.generate(pipeline.unet, pipeline.scheduler, both, 20)

    def ssim(first, second):
        pair = (x.clamp(-1, 1).numpy() / 2 + 0.5 for x in (first, second))
        return structural_similarity(*pair, data_range=1, channel_axis=0)

    ours = diffusion.sample(rgb, noise)
    assert (ssim(ours[0], made[0]) + ssim(ours[1], made[1])) / 2 > 0.6
    assert ssim(ours[0], made[1]) < 0.2
    assert correlation(made[2:], cover(photo, (32, 32))) > 0.75


@pytest.mark.parametrize(("name", "other"), [("sd-vae", "sdxl-vae"), ("sdxl-vae", "sd-vae")])
def test_a_shipped_latent_prior_suits_its_vae_alone(diffusers, photo, correlation, name, other):
    prior = PatchPCA.load(name)
    vae = downloaded(load_vae, prior.metadata["vae"])
    reference = diffusion.encode(photo, vae, 128)
    edited = diffusion.align(diffusion.noise(0, (4, 16, 16)), reference, prior, 0.9)
    layout = diffusion.decode(diffusion.preview(edited, prior), vae, prior, smooth=True)
    assert correlation(layout, cover(photo, (128, 128))) > 0.6
    assert layout.diff(2, dim=2).abs().mean() < 0.01  # no stripes
    with pytest.raises(ValueError, match="encodes differently"):
        diffusion.check_vae(PatchPCA.load(other), vae)
    diffusion.check_vae(prior, vae.half())
