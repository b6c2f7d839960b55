"""Tiny pipelines of diffusers' real classes, with random weights and embeddings for prompts."""

from functools import cache
from inspect import signature

import pytest
import torch

from patchpca import PatchPCA, diffusion

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("transformers")

SIZE = (32, 48)  # not square, so that height and width cannot be confused
SD, SDXL, SD3 = "StableDiffusion", "StableDiffusionXL", "StableDiffusion3"
FAMILIES = [SD, SDXL, SD3, "Flux", "Flux2", "Flux2Klein"]
VARIANTS = [
    *((family, "ControlNet") for family in (SD, SDXL, SD3, "Flux")),
    *((family, "PAG") for family in (SD, SDXL, SD3)),
    *((family, "ControlNetPAG") for family in (SD, SDXL)),
]
POSTERIOR = pytest.importorskip("diffusers.models.autoencoders.vae").DiagonalGaussianDistribution
POOLED = 1280  # as wide as SDXL's pooled prompt
BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}


def vae_of(family):
    blocks = BLOCKS | {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
        "mid_block_add_attention": False,
    }
    if family.startswith("Flux2"):
        vae = diffusers.AutoencoderKLFlux2(latent_channels=2, **blocks)
        vae.bn.running_mean.normal_(std=0.1)
        vae.bn.running_var.uniform_(0.01, 0.1)
        return vae
    if family.startswith(SDXL):
        blocks |= {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [0.5, 1.0, 2.0, 1.5]}
    if family in (SD3, "Flux"):
        blocks |= {"latent_channels": 6, "shift_factor": 0.1}
    return diffusers.AutoencoderKL(scaling_factor=3.0, **blocks)


def transformer_of(family):
    sizes = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    sizes |= {"joint_attention_dim": 8}
    if family == SD3:
        return diffusers.SD3Transformer2DModel(
            in_channels=6,
            out_channels=6,
            caption_projection_dim=16,
            pooled_projection_dim=POOLED,
            **sizes,
        )
    sizes |= {"num_single_layers": 1, "guidance_embeds": family != "Flux2Klein"}
    if family == "Flux":
        return diffusers.FluxTransformer2DModel(
            in_channels=24, pooled_projection_dim=POOLED, axes_dims_rope=(2, 2, 4), **sizes
        )
    return diffusers.Flux2Transformer2DModel(in_channels=8, axes_dims_rope=(2, 2, 2, 2), **sizes)


def unet_of(family):
    sizes = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 2,
        "projection_class_embeddings_input_dim": 12 + POOLED,
    }
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        down_block_types=["DownBlock2D"] * 2,
        up_block_types=["UpBlock2D"] * 2,
        cross_attention_dim=8,
        attention_head_dim=2,
        **BLOCKS | (sizes if family.startswith(SDXL) else {}),
    )


def assembled(name, parts):
    kind = getattr(diffusers, f"{name}Pipeline")
    parts = parts | {"requires_safety_checker": False}
    needed = signature(kind.__init__).parameters.values()
    names = [p.name for p in needed if p.name in parts or p.default is p.empty][1:]
    pipeline = kind(**{name: parts.get(name) for name in names})
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def controlnet_of(family, network):
    if family == SD3:
        return diffusers.SD3ControlNetModel.from_config(network.config)
    if family == "Flux":
        return diffusers.FluxControlNetModel.from_config(network.config)
    return diffusers.ControlNetModel.from_unet(network, conditioning_embedding_out_channels=(4, 4))


def build(family, variant=""):
    torch.manual_seed(0)
    parts = {"vae": vae_of(family).eval()}
    if family == SD3 or family.startswith("Flux"):
        parts["transformer"] = transformer_of(family).eval()
        parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    else:
        parts["unet"] = unet_of(family).eval()
        parts["scheduler"] = diffusers.EulerDiscreteScheduler(
            steps_offset=1, timestep_spacing="trailing"
        )
    if "ControlNet" in variant:
        parts["controlnet"] = controlnet_of(family, parts.get("unet") or parts["transformer"])
    if "PAG" in variant:
        parts["pag_applied_layers"] = "blocks.0" if family == SD3 else "mid"
    return assembled(family + variant, parts)


def network_name(pipeline):
    return "unet" if "unet" in pipeline.components else "transformer"


def run(pipeline, output_type="latent", steps=2, prompts=1, **options):
    network, generator = getattr(pipeline, network_name(pipeline)), torch.manual_seed(1)
    prompt = {
        "prompt_embeds": torch.randn(1, 3, 8, generator=generator).to(network.dtype),
        "pooled_prompt_embeds": torch.randn(1, POOLED, generator=generator).to(network.dtype),
    }
    prompt = {name: value.repeat_interleave(prompts, 0) for name, value in prompt.items()}
    if "controlnet" in pipeline.components:
        prompt["image"] = prompt["control_image"] = torch.zeros(1, 3, *SIZE)
    prompt |= {f"negative_{name}": -value for name, value in prompt.items() if "embeds" in name}
    taken = signature(pipeline.__call__).parameters
    options |= {name: value for name, value in prompt.items() if name in taken}
    options = {"guidance_scale": 1.0} | options
    return pipeline(num_inference_steps=steps, output_type=output_type, **options).images


def unpacked(pipeline, latents):
    """Latents as (N, C, H, W), by the pipeline's own means."""
    if latents.ndim == 4:
        return latents
    if isinstance(pipeline, diffusers.FluxPipeline):
        return pipeline._unpack_latents(latents, *SIZE, pipeline.vae_scale_factor)
    grid = torch.empty(1, *diffusion.noise_shape(pipeline, SIZE))
    return pipeline._unpack_latents_with_ids(latents, pipeline._prepare_latent_ids(grid))


def last_latents(pipeline, output_type="latent", **options):
    """What the last step made, and what the pipeline returned."""
    steps = []

    def record(pipeline, index, timestep, tensors):
        steps.append(tensors["latents"])
        return {}

    images = run(pipeline, output_type, callback_on_step_end=record, **options)
    return unpacked(pipeline, steps[-1]), images


def first_call(pipeline, **options):
    """The network's first positional arguments, named arguments and output."""
    calls = []
    network = getattr(pipeline, network_name(pipeline))
    with network.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        run(pipeline, **options)
    return calls[0]


def start(pipeline, seed):
    return diffusion.noise(seed, diffusion.noise_shape(pipeline, SIZE))


@pytest.fixture(scope="module")
def pipelines():
    return cache(build)


@pytest.fixture(scope="module")
def pictures(small_rgb):
    return diffusion.preview(diffusion.noise(range(8), (3, 64, 64)), small_rgb).clamp(-1, 1)


@pytest.fixture(scope="module")
def priors(pipelines, pictures):
    return cache(lambda family: diffusion.fit_latent_prior(pictures, pipelines(family).vae, 64, 3))


@pytest.mark.parametrize(("family", "variant"), [*((one, "") for one in FAMILIES), *VARIANTS])
def test_a_seeds_noise_gives_the_image_of_that_seed(family, variant, monkeypatch):
    # FLUX's ControlNet pipeline would first spend the generator on encoding its control image.
    monkeypatch.setattr(POSTERIOR, "sample", lambda self, generator=None: self.mean)
    pipeline = build(family, variant)
    generator = torch.Generator().manual_seed(7)
    expected = run(pipeline, generator=generator, height=SIZE[0], width=SIZE[1])
    same, other = (
        run(pipeline, **diffusion.pipeline_kwargs(pipeline, start(pipeline, seed)))
        for seed in (7, 8)
    )
    torch.testing.assert_close(same, expected)
    assert not torch.allclose(other, expected, atol=0.1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("network", ["own", "prior"])
def test_each_noise_of_a_guided_batch_gives_its_own_image(pipelines, priors, family, network):
    pipeline = pipelines(family) if network == "own" else with_prior(family, priors(family))
    noise = start(pipeline, range(3))
    # SD3's pipeline repeats a prompt's words for each image, but not embeddings that it is given.
    three = {"prompts" if family == SD3 else "num_images_per_prompt": 3}
    together = run(
        pipeline, guidance_scale=3.0, **three, **diffusion.pipeline_kwargs(pipeline, noise)
    )
    alone = run(pipeline, guidance_scale=3.0, **diffusion.pipeline_kwargs(pipeline, noise[2]))
    assert (together[2:] - alone).norm() < 1e-3 * (together[1] - alone).norm()


@pytest.mark.parametrize("family", [SDXL, SD3, "Flux"])
def test_a_subclass_with_compiled_parts_takes_noise_as_its_parent_does(pipelines, family):
    parent, pipeline = pipelines(family), build(family)
    pipeline.__class__ = type("Mine", (type(parent),), {})
    for part in ("vae", network_name(parent)):
        setattr(pipeline, part, torch.compile(getattr(pipeline, part), backend="eager"))
    found, expected = (diffusion.pipeline_kwargs(p, start(p, 0)) for p in (pipeline, parent))
    torch.testing.assert_close(found, expected)
    type(pipeline).prepare_latents = lambda *_: None
    with pytest.raises(ValueError, match="Mine is not supported"):
        diffusion.noise_shape(pipeline, SIZE)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_network_starts_from_the_edited_noise(pipelines, priors, pictures, family, correlation):
    pipeline, prior = pipelines(family), priors(family)
    reference, noise = diffusion.encode(pictures[0], pipeline.vae, SIZE), start(pipeline, 0)
    edited = diffusion.align(noise, reference, prior, 0.9)
    given, named, _ = first_call(pipeline, **diffusion.pipeline_kwargs(pipeline, edited))
    seen = unpacked(pipeline, given[0] if given else named["hidden_states"])
    torch.testing.assert_close(seen, edited, atol=1e-3, rtol=0)
    before, after = (correlation(diffusion.preview(z, prior), reference) for z in (noise, seen))
    assert after > max(before, 0) + 0.3


@pytest.mark.parametrize("family", FAMILIES)
def test_search_finds_the_seed_of_a_pipelines_image(priors, family):
    """The prior stands in for the network, so that the image has its seed's layout."""
    pipeline, prior = with_prior(family, priors(family)), priors(family)
    generator = torch.Generator().manual_seed(37)
    made, _ = last_latents(pipeline, steps=8, generator=generator, height=SIZE[0], width=SIZE[1])
    shape = diffusion.noise_shape(pipeline, SIZE)
    best, second = diffusion.search(made, prior, range(100), shape, top=2)
    assert best[0] == 37
    assert best[1] > second[1] + 0.2


@pytest.mark.parametrize("family", FAMILIES)
def test_decode_is_the_pipelines_decoding(pipelines, family):
    pipeline = pipelines(family)
    options = diffusion.pipeline_kwargs(pipeline, start(pipeline, 0))
    latents, expected = last_latents(pipeline, "pt", **options)
    found = (diffusion.decode(latents, pipeline.vae) / 2 + 0.5).clamp(0, 1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_encode_is_the_pipelines_encoding(pipelines, pictures, family, monkeypatch):
    pipeline, picture = pipelines(family), pictures[:1, :, : SIZE[0], : SIZE[1]]
    # Image-to-image pipelines draw from the VAE's posterior and add noise. Here they do neither.
    monkeypatch.setattr(POSTERIOR, "sample", lambda self, generator: self.mean)
    for method in ("add_noise", "scale_noise"):
        monkeypatch.setattr(pipeline.scheduler, method, lambda clean, *_: clean, raising=False)
    if family.startswith("Flux2"):
        expected = pipeline._encode_vae_image(picture, None)
    elif family == "Flux":
        expected = assembled("FluxImg2Img", pipeline.components)._encode_vae_image(picture, None)
    else:
        img2img = assembled(f"{family}Img2Img", pipeline.components)
        expected = img2img.prepare_latents(picture, None, 1, 1, torch.float32, "cpu")
    found = diffusion.encode(picture, pipeline.vae, SIZE)
    assert found.shape[1:] == diffusion.noise_shape(pipeline, SIZE)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("family", [SD, SDXL, SD3, "Flux"])
def test_a_16_bit_pipeline_gets_its_own_dtype(family):
    pipeline = build(family).to(torch.bfloat16)
    noise = start(pipeline, 0)
    given, named, _ = first_call(pipeline, **diffusion.pipeline_kwargs(pipeline, noise[0]))
    seen = unpacked(pipeline, given[0] if given else named["hidden_states"])
    torch.testing.assert_close(seen, noise.bfloat16(), atol=0, rtol=0.02)


def with_prior(family, prior):
    pipeline = build(family)
    stand_in = diffusion.as_unet(prior, pipeline.scheduler, packed=family == "Flux")
    return assembled(family, pipeline.components | {network_name(pipeline): stand_in})


@pytest.mark.parametrize("family", FAMILIES)
def test_as_unet_makes_the_priors_sample(priors, family):
    prior = priors(family)
    pipeline = with_prior(family, prior)
    # Fine steps near σ = 0, since the latents of a random VAE vary little.
    if "unet" in pipeline.components:
        pipeline.scheduler.register_to_config(use_karras_sigmas=True)
    noise = start(pipeline, 0)
    found, _ = last_latents(pipeline, steps=100, **diffusion.pipeline_kwargs(pipeline, noise))
    expected = diffusion.sample(prior, noise, 32)
    assert (found - expected).norm() < 0.1 * (expected - expected.mean((2, 3), True)).norm()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_from_unet_calls_the_network_as_its_pipeline_does(pipelines, family):
    pipeline, noise = pipelines(family), start(pipelines(family), 0)
    is_unet = "unet" in pipeline.components
    schedule = {"timesteps": [600, 300]} if is_unet else {"sigmas": [0.6, 0.3]}
    options = diffusion.pipeline_kwargs(pipeline, noise) | schedule
    given, named, (output,) = first_call(pipeline, **options)
    seen = unpacked(pipeline, given[0] if given else named["hidden_states"])
    output, level = unpacked(pipeline, output), pipeline.scheduler.sigmas[0]
    if is_unet:
        sigma, x = level, seen * (1 + level**2).sqrt()
        expected = x - sigma * output
    else:
        sigma, x, expected = level / (1 - level), seen / (1 - level), seen - level * output
    own = {"hidden_states", "timestep", "img_ids", "txt_ids", "return_dict"}
    conditions = {name: value for name, value in named.items() if name not in own}
    network = getattr(pipeline, network_name(pipeline))
    found = diffusion.from_unet(network, pipeline.scheduler, **conditions)(x, sigma)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["StableDiffusionImg2Img", "FluxKontext", "Sana", "QwenImage"])
def test_other_pipelines_are_refused_by_name(name):
    pipeline = object.__new__(getattr(diffusers, f"{name}Pipeline"))
    with pytest.raises(ValueError, match=f"{name}Pipeline is not supported.*FluxPipeline"):
        diffusion.noise_shape(pipeline, 64)
    with pytest.raises(ValueError, match=f"{name}Pipeline is not supported"):
        diffusion.pipeline_kwargs(pipeline, torch.zeros(4, 8, 8))


@pytest.mark.parametrize(
    ("family", "owner", "ignored"),
    [(SD, SDXL, "latents_mean"), (SDXL, SD3, "shift_factor"), ("Flux", "Flux2", "batch norm")],
)
def test_a_vae_that_the_pipeline_scales_otherwise_is_refused(pipelines, family, owner, ignored):
    pipeline = assembled(family, pipelines(family).components | {"vae": vae_of(owner)})
    with pytest.raises(ValueError, match=f"does not apply its VAE's {ignored}"):
        diffusion.noise_shape(pipeline, SIZE)


@pytest.mark.parametrize("family", [SD3, "Flux", "Flux2"])
def test_wrong_sizes_and_channels_are_named(pipelines, family):
    pipeline = pipelines(family)
    with pytest.raises(ValueError, match=f"multiple of 4 for {family}Pipeline, not 34"):
        diffusion.noise_shape(pipeline, (32, 34))
    with pytest.raises(ValueError, match="channels and the noise has 4"):
        diffusion.pipeline_kwargs(pipeline, torch.zeros(4, 8, 8))


@torch.no_grad()
def test_from_unet_takes_any_unet_of_diffusers():
    plain = diffusers.UNet2DConditionModel.from_config(unet_of(SD).config, layers_per_block=2)
    plain, scheduler = plain.eval(), diffusers.DDPMScheduler()
    # Its ControlNet starts at zero, so it predicts what the plain one does.
    other = diffusers.UNetControlNetXSModel.from_unet(
        plain, size_ratio=1.0, ctrl_optional_kwargs={}
    )
    x, prompt = torch.randn(1, 4, 8, 8), {"encoder_hidden_states": torch.randn(1, 3, 8)}
    control = {"controlnet_cond": torch.zeros(1, 3, 64, 64)}
    found = diffusion.from_unet(other.eval(), scheduler, **prompt, **control)(x, 0.5)
    expected = diffusion.from_unet(plain, scheduler, **prompt)(x, 0.5)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_as_unet_in_flux_1_asks_to_be_packed(pipelines):
    stand_in = diffusion.as_unet(PatchPCA.load("sd-vae", 3), pipelines("Flux").scheduler)
    pipeline = assembled("Flux", pipelines("Flux").components | {"transformer": stand_in})
    with pytest.raises(ValueError, match="packed=True"):
        run(pipeline, height=32, width=32)
