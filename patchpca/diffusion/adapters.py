"""Denoisers in the calling conventions of EDM and diffusers, and back."""

import math
from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from patchpca.diffusion.inputs import check_is_prior, class_names
from patchpca.diffusion.tokens import FLUX_1, FLUX_2
from patchpca.models.fixed import PatchPCA
from patchpca.ops import checks
from patchpca.support.precision import working_dtype
from patchpca.support.torch_private import unwrapped

# Flow models and zero-terminal-SNR schedules start with no signal at all. This keeps σ finite.
_LEAST_SIGNAL = 1e-4
_FLUX_TIMESTEPS = 1000  # FLUX's transformers take the timestep divided by this

# Other transformers of diffusers scale or reverse the timestep, or negate their prediction.
_TRANSFORMERS = {
    "DiTTransformer2DModel": None,
    "SD3Transformer2DModel": None,
    "FluxTransformer2DModel": FLUX_1,
    "Flux2Transformer2DModel": FLUX_2,
}


def as_edm(prior: PatchPCA, resolution: int = 64) -> "EDMNetwork":
    """The prior as the `net` of EDM's sampler, which draws noise of side `resolution`."""
    _check_network_prior(prior, "EDM")
    return EDMNetwork(prior, resolution)


def as_unet(
    prior: PatchPCA,
    scheduler: Any,
    sample_size: int | tuple[int, int] = 64,
    *,
    packed: bool = False,
) -> "PriorUNet":
    """The prior as the `unet` or `transformer` of a diffusers pipeline that uses `scheduler`.

    Prompts and other conditions are ignored. For latents, DDIM needs `clip_sample=False`.
    `packed` is for FLUX.1, whose pipeline packs 2×2 latents into each token.
    """
    _check_network_prior(prior, "diffusers")
    return PriorUNet(prior, scheduler, sample_size, packed)


def from_unet(unet: Any, scheduler: Any, **conditions: Any) -> "UNetDenoiser":
    """A diffusers network as a `denoiser(x, sigma)`, for σ a number, 0-d, (N,) or (N, 1, 1, 1).

    It is a UNet, or the transformer of DiT, SD3 or FLUX, and `scheduler` is the one that it came
    with. `conditions`, such as `encoder_hidden_states`, go to every call. x is (N, C, H, W) for
    FLUX too: the tokens and their `img_ids` and `txt_ids` are made here.
    """
    names = class_names(unet)
    known = next((name for name in names if name in _TRANSFORMERS), None)
    # Any other module is called as a UNet, and those of diffusers show whether they are one.
    if known is None and "ModelMixin" in names:
        arguments = list(signature(unwrapped(unet).forward).parameters)
        if arguments[:2] != ["sample", "timestep"]:
            raise ValueError(
                f"{names[0]} is not supported: use a UNet or one of {', '.join(_TRANSFORMERS)}"
            )
    return UNetDenoiser(unet, NoiseLevels(scheduler), conditions, known)


def _check_network_prior(prior: PatchPCA, convention: str) -> None:
    check_is_prior(prior)
    if prior.value_range not in (None, (-1, 1)):
        raise ValueError(
            f"{convention} works from −1 to 1, and the prior in {prior.value_range}: "
            "load it with value_range=(-1, 1)"
        )


class NoiseLevels:
    """A scheduler's convention: at timestep t a network sees α·image + β·noise, and σ = β/α."""

    def __init__(self, scheduler: Any) -> None:
        config, name = scheduler.config, type(scheduler).__name__
        self.steps = config.num_train_timesteps
        self.is_flow = name.startswith("FlowMatch") or config.get("use_flow_sigmas", False)
        self.prediction = "flow" if self.is_flow else config.get("prediction_type", "epsilon")
        checks.choice(
            "prediction_type", self.prediction, ("epsilon", "v_prediction", "sample", "flow")
        )
        if config.get("invert_sigmas"):
            raise ValueError(f"this {name} counts time backwards, which is not supported")
        if self.is_flow:
            self.sigma_min, self.sigma_max = 1 / (self.steps - 1), math.inf
            return
        if not hasattr(scheduler, "alphas_cumprod") or config.get("timestep_type") == "continuous":
            raise ValueError(f"this {name} counts neither DDPM's timesteps nor a flow's")
        signal = scheduler.alphas_cumprod.cpu().double().numpy().clip(_LEAST_SIGNAL**2)
        self.log_sigmas = np.log((1 - signal) / signal) / 2
        self.sigma_min, self.sigma_max = np.exp(self.log_sigmas[[0, -1]]).tolist()

    def sigma(self, timestep: np.ndarray) -> np.ndarray:
        if self.is_flow:
            return timestep / np.maximum(self.steps - timestep, self.steps * _LEAST_SIGNAL)
        return np.exp(np.interp(timestep, np.arange(self.steps), self.log_sigmas))

    def timestep(self, sigma: np.ndarray) -> np.ndarray:
        if self.is_flow:
            return self.steps * sigma / (1 + sigma)
        return np.interp(np.log(sigma.clip(self.sigma_min)), self.log_sigmas, np.arange(self.steps))

    def weights(self, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """α, and the a and b with which the network predicts a·image + b·noise."""
        alpha = 1 / (1 + sigma) if self.is_flow else (1 + sigma**2).rsqrt()
        return alpha, *self.predicted(alpha, alpha * sigma)

    def predicted(self, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        one = torch.ones_like(alpha)
        return {
            "epsilon": (0 * one, one),
            "sample": (one, 0 * one),
            "v_prediction": (-beta, alpha),
            "flow": (-one, one),
        }[self.prediction]


def _per_image(value: float | Tensor) -> np.ndarray:
    return np.array(value.tolist() if isinstance(value, Tensor) else value, float).reshape(-1)


class EDMNetwork(nn.Module):
    sigma_min, sigma_max, label_dim = 0.0, math.inf, 0

    def __init__(self, prior: PatchPCA, resolution: int) -> None:
        super().__init__()
        self.prior, self.img_channels, self.img_resolution = prior, prior.channels, resolution

    def forward(self, x: Tensor, sigma: Tensor, class_labels: Any = None, **ignored: Any) -> Tensor:
        # EDM's sampler works in float64 and its networks in float32, as the fused kernels do.
        return self.prior(x.to(self.prior.mean.dtype), sigma).to(x.dtype)

    @staticmethod
    def round_sigma(sigma: float | Tensor) -> Tensor:
        return torch.as_tensor(sigma)


class UNetOutput(NamedTuple):
    """Serves both `unet(...).sample` and `unet(..., return_dict=False)[0]`."""

    sample: Tensor


class PriorUNet(nn.Module):
    def __init__(
        self, prior: PatchPCA, scheduler: Any, sample_size: int | tuple[int, int], packed: bool
    ) -> None:
        super().__init__()
        self.prior, self.scheduler, self.levels = prior, scheduler, NoiseLevels(scheduler)
        # Not from its config, where a scheduler also keeps the settings that it ignores.
        self.variance_type = vars(scheduler).get("variance_type")
        self.tokens = FLUX_1 if packed else FLUX_2
        channels = prior.channels * self.tokens.side**2
        # From `time_cond_proj_dim` on, these are what pipelines ask a network about its conditions.
        # SDXL's checks that 6 sizes of 256 numbers and a pooled prompt of 1,280 fit `in_features`.
        self.config = SimpleNamespace(
            in_channels=channels,
            out_channels=channels,
            sample_size=sample_size,
            patch_size=1,
            time_cond_proj_dim=None,
            addition_time_embed_dim=256,
            joint_attention_dim=4096,
            guidance_embeds=False,
        )
        self.add_embedding = SimpleNamespace(linear_1=SimpleNamespace(in_features=6 * 256 + 1280))

    @property
    def device(self) -> torch.device:
        return self.prior.mean.device

    @property
    def dtype(self) -> torch.dtype:
        return self.prior.mean.dtype

    def cache_context(self, *names: Any, **state: Any) -> AbstractContextManager[None]:
        """FLUX's pipelines call their transformer inside this. There is nothing to cache."""
        return nullcontext()

    def forward(self, *given: Any, **named: Any) -> UNetOutput:
        """UNets get the sample and the timestep first. Transformers get them by name."""
        sample = given[0] if given else named["sample" if "sample" in named else "hidden_states"]
        timestep = given[1] if len(given) > 1 else named["timestep"]
        if (positions := named.get("img_ids")) is not None:
            if positions.shape[-1] != self.tokens.axes:
                raise ValueError("`as_unet` needs packed=True for FLUX.1, and only for that")
            latents = self.tokens.unpack(sample, positions)
            prediction = self._predict(latents, _FLUX_TIMESTEPS * timestep.float())
            return UNetOutput(self.tokens.pack(prediction))
        is_prompted_transformer = len(given) < 2 and "encoder_hidden_states" in named
        if self.levels.is_flow and is_prompted_transformer and "pooled_projections" not in named:
            raise ValueError(
                "`as_unet` can replace the transformer of SD3 and FLUX only: other flow pipelines "
                "count time in their own ways"
            )
        return UNetOutput(self._predict(sample, timestep))

    def _predict(self, sample: Tensor, timestep: float | Tensor) -> Tensor:
        x = sample.to(working_dtype(sample.dtype))
        sigma = x.new_tensor(self.levels.sigma(_per_image(timestep))).view(-1, 1, 1, 1)
        alpha, a, b = self.levels.weights(sigma)
        x = x / alpha
        image = self.prior(x, sigma)
        noise = (x - image) / sigma.clamp_min(torch.finfo(x.dtype).eps)
        prediction = a * image + b * noise
        if self.variance_type in ("learned", "learned_range"):
            variance = self._step_variance(_per_image(timestep))
            prediction = torch.cat([prediction, x.new_tensor(variance).expand_as(x)], 1)
        return prediction.to(sample.dtype)

    def _step_variance(self, timestep: np.ndarray) -> np.ndarray:
        """What makes a DDPM scheduler with a learned variance add its usual, fixed noise."""
        if self.variance_type == "learned_range":
            return np.array(-1.0)  # the low end of the range
        listed = _per_image(self.scheduler.timesteps)
        following = np.where(listed < timestep[:, None], listed, 0).max(1)
        now, then = self.levels.sigma(timestep) ** 2, self.levels.sigma(following) ** 2
        variance = np.where(timestep > listed.min(), then / (1 + then) * (1 - then / now), 0)
        return variance.reshape(-1, 1, 1, 1)


class UNetDenoiser(nn.Module):
    def __init__(
        self, unet: Any, levels: NoiseLevels, conditions: dict[str, Any], kind: str | None
    ) -> None:
        super().__init__()
        self.kind = kind
        self.unet, self.levels, self.conditions = unet, levels, conditions
        self.sigma_min, self.sigma_max = levels.sigma_min, levels.sigma_max
        # A learned time embedding is a table, with a row for each whole timestep.
        self.whole_timesteps = isinstance(getattr(unwrapped(unet), "time_proj", None), nn.Embedding)

    def forward(self, x: Tensor, sigma: float | Tensor, **conditions: Any) -> Tensor:
        work, sigmas = x.to(working_dtype(x.dtype)), _per_image(sigma)
        sigma = work.new_tensor(sigmas).view(-1, 1, 1, 1)
        alpha, a, b = self.levels.weights(sigma)
        timestep = work.new_tensor(self.levels.timestep(sigmas)).expand(len(x))
        if self.whole_timesteps:
            timestep = timestep.round().long()
        output = self._predict(
            (alpha * work).to(self.unet.dtype), timestep, self.conditions | conditions
        )
        # A network with a learned variance returns it as further channels.
        prediction = output[:, : x.shape[1]]
        # Solve prediction = a·image + b·(x − image)/σ for the image.
        image = (b * work - sigma * prediction) / (b - a * sigma)
        return torch.where(sigma > 0, image, work).to(x.dtype)

    def _predict(self, sample: Tensor, timestep: Tensor, conditions: dict[str, Any]) -> Tensor:
        if self.kind is None:
            return self.unet(sample, timestep, **conditions).sample
        if (tokens := _TRANSFORMERS[self.kind]) is None:
            return self.unet(sample, timestep=timestep, **conditions).sample
        positions = tokens.positions(sample)
        words = positions.new_zeros(conditions["encoder_hidden_states"].shape[1], tokens.axes)
        # FLUX.2 numbers the prompt's tokens along a fourth axis.
        words[:, 3:] = torch.arange(len(words), device=words.device)[:, None]
        conditions = {"txt_ids": words} | conditions | {"img_ids": positions}
        output = self.unet(tokens.pack(sample), timestep=timestep / _FLUX_TIMESTEPS, **conditions)
        return tokens.unpack(output.sample, positions)
