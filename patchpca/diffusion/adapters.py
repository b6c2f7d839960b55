"""Denoisers in the calling conventions of EDM and diffusers, and back."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from patchpca.diffusion.inputs import check_is_prior
from patchpca.models.fixed import PatchPCA
from patchpca.ops import checks
from patchpca.precision import working_dtype

# Flow models and zero-terminal-SNR schedules start with no signal at all. This keeps σ finite.
_LEAST_SIGNAL = 1e-4


def as_edm(prior: PatchPCA, resolution: int = 64) -> "EDMNetwork":
    """The prior as the `net` of EDM's sampler, which draws noise of side `resolution`."""
    _check_network_prior(prior, "EDM")
    return EDMNetwork(prior, resolution)


def as_unet(
    prior: PatchPCA, scheduler: Any, sample_size: int | tuple[int, int] = 64
) -> "PriorUNet":
    """The prior as the `unet` of a diffusers pipeline that uses `scheduler`.

    Prompts and other conditions are ignored. For latents, DDIM needs `clip_sample=False`.
    """
    _check_network_prior(prior, "diffusers")
    return PriorUNet(prior, NoiseLevels(scheduler), sample_size)


def from_unet(unet: Any, scheduler: Any, **conditions: Any) -> "UNetDenoiser":
    """A diffusers UNet as a `denoiser(x, sigma)`, for σ a number, 0-d, (N,) or (N, 1, 1, 1).

    `scheduler` is the one that it came with. `conditions`, such as `encoder_hidden_states`, go to
    every call.
    """
    return UNetDenoiser(unet, NoiseLevels(scheduler), conditions)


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
        one = torch.ones_like(sigma)
        predicted = {
            "epsilon": (0 * one, one),
            "sample": (one, 0 * one),
            "v_prediction": (-alpha * sigma, alpha),
            "flow": (-one, one),
        }
        return alpha, *predicted[self.prediction]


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
        self, prior: PatchPCA, levels: NoiseLevels, sample_size: int | tuple[int, int]
    ) -> None:
        super().__init__()
        self.prior, self.levels = prior, levels
        self.config = SimpleNamespace(
            in_channels=prior.channels,
            out_channels=prior.channels,
            sample_size=sample_size,
            time_cond_proj_dim=None,
        )

    @property
    def device(self) -> torch.device:
        return self.prior.mean.device

    @property
    def dtype(self) -> torch.dtype:
        return self.prior.mean.dtype

    def forward(
        self, sample: Tensor, timestep: float | Tensor, *conditions: Any, **ignored: Any
    ) -> UNetOutput:
        x = sample.to(working_dtype(sample.dtype))
        sigma = x.new_tensor(self.levels.sigma(_per_image(timestep))).view(-1, 1, 1, 1)
        alpha, a, b = self.levels.weights(sigma)
        x = x / alpha
        image = self.prior(x, sigma)
        noise = (x - image) / sigma.clamp_min(torch.finfo(x.dtype).eps)
        return UNetOutput((a * image + b * noise).to(sample.dtype))


class UNetDenoiser(nn.Module):
    def __init__(self, unet: Any, levels: NoiseLevels, conditions: dict[str, Any]) -> None:
        super().__init__()
        self.unet, self.levels, self.conditions = unet, levels, conditions
        self.sigma_min, self.sigma_max = levels.sigma_min, levels.sigma_max

    def forward(self, x: Tensor, sigma: float | Tensor, **conditions: Any) -> Tensor:
        work, sigmas = x.to(working_dtype(x.dtype)), _per_image(sigma)
        sigma = work.new_tensor(sigmas).view(-1, 1, 1, 1)
        alpha, a, b = self.levels.weights(sigma)
        timestep = work.new_tensor(self.levels.timestep(sigmas)).expand(len(x))
        output = self.unet(
            (alpha * work).to(self.unet.dtype), timestep, **self.conditions | conditions
        )
        # A network with a learned variance returns it as further channels.
        prediction = output.sample[:, : x.shape[1]]
        # Solve prediction = a·image + b·(x − image)/σ for the image.
        image = (b * work - sigma * prediction) / (b - a * sigma)
        return torch.where(sigma > 0, image, work).to(x.dtype)
