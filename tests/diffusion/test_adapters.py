from types import SimpleNamespace

import pytest
import torch

from patchpca import PatchPCA, diffusion

SHAPE = (3, 16, 16)
LEARNED_TIME = {"time_embedding_type": "learned", "num_train_timesteps": 1000}


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.fixture(scope="module")
def noise():
    return diffusion.noise(range(2), SHAPE)


@pytest.fixture(scope="module")
def solution(small_rgb, noise):
    return diffusion.sample(small_rgb, noise, 64)


def test_k_diffusions_convention_needs_no_adapter(small_rgb, noise):
    together = small_rgb(noise, torch.tensor([0.5, 3.0]), cond=None)
    torch.testing.assert_close(together[1:], small_rgb(noise[1:], 3.0))


def test_edms_convention(small_rgb, noise):
    net = diffusion.as_edm(small_rgb, 16)
    assert (net.img_channels, net.img_resolution, net.label_dim) == (3, 16, 0)
    assert (max(0.002, net.sigma_min), min(80, net.sigma_max)) == (0.002, 80)
    sigma = net.round_sigma(torch.tensor([2.0, 1.0], dtype=torch.float64))[0]
    torch.testing.assert_close(net(noise.double(), sigma, None), small_rgb(noise, 2.0).double())


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_inside_a_ddim_pipeline(diffusers, small_rgb, solution, prediction):
    scheduler = diffusers.DDIMScheduler(clip_sample=False, prediction_type=prediction)
    pipeline = diffusers.DDIMPipeline(diffusion.as_unet(small_rgb, scheduler, 16), scheduler)
    generators = [torch.Generator().manual_seed(seed) for seed in range(2)]
    images = pipeline.to("cpu")(2, generators, num_inference_steps=200, output_type="np").images
    found = torch.from_numpy(images).permute(0, 3, 1, 2) * 2 - 1
    assert relative_error(found, solution.clamp(-1, 1)) < 0.05


def test_inside_a_latent_pipeline_with_euler(diffusers, small_rgb, noise, solution):
    class Unchanged(diffusers.VQModel):
        def decode(self, latents):
            return diffusers.models.autoencoders.vae.DecoderOutput(latents)

    scheduler = diffusers.EulerDiscreteScheduler()
    unet = diffusion.as_unet(small_rgb, scheduler, 16)
    pipeline = diffusers.LDMPipeline(Unchanged(scaling_factor=1.0), unet, scheduler)
    generators = [torch.Generator().manual_seed(seed) for seed in range(2)]
    images = pipeline(2, generators, num_inference_steps=200, output_type="np").images
    assert (scheduler.timesteps % 1).any()
    found = torch.from_numpy(images).permute(0, 3, 1, 2) * 2 - 1
    assert relative_error(found, solution.clamp(-1, 1)) < 0.05


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("FlowMatchEulerDiscreteScheduler", {"shift": 3.0}),
        ("EulerDiscreteScheduler", {"use_karras_sigmas": True}),
        ("DPMSolverMultistepScheduler", {}),
        (
            "DDIMScheduler",
            {
                "rescale_betas_zero_snr": True,
                "prediction_type": "v_prediction",
                "timestep_spacing": "trailing",
                "clip_sample": False,
            },
        ),
    ],
)
def test_other_schedulers_reach_the_same_image(diffusers, small_rgb, noise, solution, name, config):
    scheduler = getattr(diffusers, name)(**config)
    unet = diffusion.as_unet(small_rgb, scheduler)
    scheduler.set_timesteps(200)
    scale = getattr(scheduler, "scale_model_input", lambda x, _: x)
    x = noise * getattr(scheduler, "init_noise_sigma", 1)
    for timestep in scheduler.timesteps:
        prediction = unet(scale(x, timestep), timestep, None, return_dict=False)[0]
        x = scheduler.step(prediction, timestep, x).prev_sample
    assert relative_error(x, solution) < 0.06


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample", "flow"])
def test_from_unet_undoes_as_unet(diffusers, small_rgb, noise, prediction):
    scheduler = (
        diffusers.FlowMatchEulerDiscreteScheduler()
        if prediction == "flow"
        else diffusers.DDPMScheduler(prediction_type=prediction)
    )
    denoiser = diffusion.from_unet(diffusion.as_unet(small_rgb, scheduler), scheduler)
    for sigma in (0.0, 0.05, torch.tensor(20.0), torch.tensor([0.3, 4.0])):
        x = noise * (1 + torch.as_tensor(sigma).view(-1, 1, 1, 1))
        torch.testing.assert_close(denoiser(x, sigma), small_rgb(x, sigma), atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", [{}, {"out_channels": 6}, LEARNED_TIME])
@torch.no_grad()
def test_from_unet_gives_the_schedulers_own_estimate(diffusers, make_unet, noise, config):
    unet, scheduler = make_unet(**config), diffusers.DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(10)
    signal = scheduler.alphas_cumprod[300]
    expected = scheduler.step(unet(noise, 300).sample[:, :3], 300, noise).pred_original_sample
    found = diffusion.from_unet(unet, scheduler)(noise / signal.sqrt(), (1 / signal - 1).sqrt())
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"prediction_type": "sample", "thresholding": True, "sample_max_value": 2.0},
        {"prediction_type": "v_prediction", "set_alpha_to_one": False, "steps_offset": 1},
    ],
)
def test_generate_is_the_ddim_pipeline(diffusers, make_unet, config):
    pipeline = diffusers.DDIMPipeline(make_unet(**LEARNED_TIME), diffusers.DDIMScheduler(**config))
    expected = pipeline(1, torch.manual_seed(5), num_inference_steps=4, output_type="np").images
    found = diffusion.generate(pipeline.unet, pipeline.scheduler, diffusion.noise(5, SHAPE), 4)
    shown = found.clamp(-1, 1).permute(0, 2, 3, 1) / 2 + 0.5
    torch.testing.assert_close(shown, torch.from_numpy(expected))


class WhiteNoiseNetwork:
    """The perfect network for pictures of white noise with a deviation of 0.5."""

    device, dtype, config = "cpu", torch.float32, SimpleNamespace(in_channels=3)

    def __init__(self, scheduler):
        self.scheduler, self.timesteps = scheduler, []

    def __call__(self, x, timestep):
        self.timesteps.append(int(timestep))
        signal = self.scheduler.alphas_cumprod[timestep]
        alpha, beta, variance = signal.sqrt(), (1 - signal).sqrt(), 0.25 * signal + 1 - signal
        image, noise = 0.25 * alpha * x / variance, beta * x / variance
        forms = {"epsilon": noise, "sample": image, "v_prediction": alpha * noise - beta * image}
        return SimpleNamespace(sample=forms[self.scheduler.config.prediction_type])


@pytest.mark.parametrize("spacing", ["leading", "linspace", "trailing"])
@pytest.mark.parametrize(
    ("steps", "config"),
    [
        (334, {}),
        (103, {"prediction_type": "sample"}),  # "trailing" lists 104 timesteps
        (150, {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}),
        (150, {"beta_schedule": "sigmoid", "variance_type": "learned_range"}),
        (200, {"num_train_timesteps": 200, "beta_end": 0.1, "steps_offset": 1}),
    ],
)
def test_generate_keeps_the_datas_deviation(diffusers, noise, spacing, steps, config):
    scheduler = diffusers.DDPMScheduler(timestep_spacing=spacing, clip_sample=False, **config)
    network = WhiteNoiseNetwork(scheduler)
    # DDIM's own error is about 3/steps.
    assert relative_error(diffusion.generate(network, scheduler, noise, steps), noise / 2) < 0.04
    assert len(network.timesteps) == steps and min(network.timesteps) >= 0


@pytest.mark.parametrize("variance", ["learned", "learned_range"])
@pytest.mark.parametrize("spacing", ["leading", "trailing"])
def test_a_prior_gives_a_learned_variance_its_fixed_value(diffusers, small_rgb, variance, spacing):
    def made(variance):
        scheduler = diffusers.DDPMScheduler(
            beta_schedule="sigmoid", variance_type=variance, timestep_spacing=spacing
        )
        pipeline = diffusers.DDPMPipeline(diffusion.as_unet(small_rgb, scheduler, 16), scheduler)
        return pipeline(2, torch.manual_seed(0), num_inference_steps=7, output_type="np").images

    torch.testing.assert_close(made(variance), made("fixed_small"), atol=1e-3, rtol=0)


def test_other_conventions_are_refused(diffusers, small_rgb):
    with pytest.raises(ValueError, match="EDMEulerScheduler"):
        diffusion.as_unet(small_rgb, diffusers.EDMEulerScheduler())
    with pytest.raises(ValueError, match="from −1 to 1"):
        diffusion.as_unet(PatchPCA.load("gray", 3, (0, 1)), diffusers.DDIMScheduler())


def test_edm_refuses_what_it_would_misread():
    with pytest.raises(ValueError, match="EDM works from −1 to 1"):
        diffusion.as_edm(PatchPCA.load("gray", 3, (0, 1)))
    with pytest.raises(TypeError, match="must be a PatchPCA, not str"):
        diffusion.as_edm("rgb")


@pytest.mark.parametrize("name", ["EulerDiscreteScheduler", "PNDMScheduler"])
def test_generate_clips_only_if_the_scheduler_does(diffusers, small_rgb, noise, name):
    unclipped = diffusers.DDIMScheduler(clip_sample=False)
    unet = diffusion.as_unet(small_rgb, unclipped, 16)
    expected = diffusion.generate(unet, unclipped, 3 * noise, 4)
    assert expected.abs().max() > 1.5
    found = diffusion.generate(unet, getattr(diffusers, name)(), 3 * noise, 4)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [("ScoreSdeVeScheduler", "counts neither"), ("FlowMatchEulerDiscreteScheduler", "flow model")],
)
def test_generate_refuses_other_timesteps(diffusers, make_unet, noise, name, message):
    with pytest.raises(ValueError, match=message):
        diffusion.generate(make_unet(), getattr(diffusers, name)(), noise, 2)


@torch.no_grad()
def test_from_unet_takes_dit(diffusers, noise):
    dit = diffusers.DiTTransformer2DModel(2, 4, 3, 6, 1, sample_size=16, norm_num_groups=1).eval()
    scheduler, labels = diffusers.DDIMScheduler(), torch.tensor([1, 2])
    signal = scheduler.alphas_cumprod[300]
    sigma, x = (1 / signal - 1).sqrt(), noise / signal.sqrt()
    expected = x - sigma * dit(noise, torch.tensor([300, 300]), labels).sample[:, :3]
    found = diffusion.from_unet(dit, scheduler, class_labels=labels)(x, sigma)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_transformers_that_count_time_otherwise_are_refused(diffusers, small_rgb, noise):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    with torch.device("meta"):
        aura = diffusers.AuraFlowTransformer2DModel(num_mmdit_layers=1, num_single_dit_layers=1)
    with pytest.raises(ValueError, match="AuraFlowTransformer2DModel is not supported"):
        diffusion.from_unet(aura, scheduler)
    # As AuraFlow's pipeline calls its transformer, with time from 1 to 0.
    with pytest.raises(ValueError, match="SD3 and FLUX only"):
        diffusion.as_unet(small_rgb, scheduler)(noise, encoder_hidden_states=noise, timestep=1.0)
    with pytest.raises(ValueError, match="counts time backwards"):
        diffusion.as_unet(small_rgb, diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True))
