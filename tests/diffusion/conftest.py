import pytest
import torch

from patchpca import PatchPCA


@pytest.fixture(scope="session")
def rgb():
    return PatchPCA.load("rgb")


@pytest.fixture(scope="session")
def small_rgb():
    return PatchPCA.load("rgb", patch_size=5)


@pytest.fixture(scope="session")
def sd_prior():
    return PatchPCA.load("sd-vae")


@pytest.fixture(scope="session")
def diffusers():
    return pytest.importorskip("diffusers")


@pytest.fixture(scope="session")
def make_vae(diffusers):
    """Small untrained VAEs with 4 latent channels and 2 pixels to a latent."""

    def make(seed=0, **config):
        torch.manual_seed(seed)
        return diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=(8, 8),
            norm_num_groups=4,
            mid_block_add_attention=False,
            **config,
        ).eval()

    return make


@pytest.fixture(scope="session")
def make_unet(diffusers):
    """Small untrained UNets for 16×16 images."""

    def make(in_channels=3, out_channels=3, **config):
        torch.manual_seed(0)
        return diffusers.UNet2DModel(
            16,
            in_channels,
            out_channels,
            down_block_types=["DownBlock2D"] * 2,
            up_block_types=["UpBlock2D"] * 2,
            block_out_channels=(8, 8),
            layers_per_block=1,
            norm_num_groups=4,
            **config,
        ).eval()

    return make


@pytest.fixture(scope="session")
def correlation():
    """Pearson's, for each image, on a grid of block means without each channel's own mean."""

    def correlate(first, second, cells=8):
        pooled = (torch.nn.functional.adaptive_avg_pool2d(x, cells) for x in (first, second))
        centred = ((x - x.mean((2, 3), keepdim=True)).flatten(1) for x in pooled)
        return torch.cosine_similarity(*centred)

    return correlate
