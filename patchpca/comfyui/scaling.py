"""How a diffusion model shifts and scales its VAE's latents.

ComfyUI's VAE, and so every LATENT, holds latents before they are shifted and scaled. Only a MODEL
knows the numbers, so a prior that is fitted here records them. Noise is never scaled.
"""

import json
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from patchpca.models.fixed import PatchPCA
from patchpca.models.moments import PatchMoments

_KEY = "comfyui_scaling"


class Scaling(NamedTuple):
    """The model sees latents · `scale` + `offset`. Both are (C, 1, 1)."""

    scale: Tensor
    offset: Tensor
    family: str | None = None  # the name of ComfyUI's latent format, unless this is an estimate

    @classmethod
    def none(cls, channels: int) -> Self:
        return cls(torch.ones(channels, 1, 1), torch.zeros(channels, 1, 1))

    @classmethod
    def of_format(cls, latent_format: Any) -> Self:
        shape = (1, latent_format.latent_channels, *[1] * latent_format.latent_dimensions)
        zero = torch.zeros(shape, dtype=torch.float64)
        at_0, at_1 = (latent_format.process_in(x).reshape(-1, 1, 1) for x in (zero, zero + 1))
        return cls((at_1 - at_0).float(), at_0.float(), type(latent_format).__name__)

    @classmethod
    def estimated(cls, unscaled: PatchPCA, each_channel: bool) -> Self:
        """What gives a prior's latents a mean of 0 and a variance of 1, as models are trained."""
        groups = unscaled.channels if each_channel else 1
        means, variances = (
            x.reshape(groups, -1) for x in (unscaled.mean, unscaled.covariance.diag())
        )
        scale = (variances.mean(1) + means.var(1, correction=0)).rsqrt().float()
        scale = scale.expand(unscaled.channels)
        return cls(scale.reshape(-1, 1, 1), (-means.mean(1) * scale).reshape(-1, 1, 1))

    @classmethod
    def recorded_in(cls, prior: PatchPCA) -> Self | None:
        if _KEY not in prior.metadata:
            return None
        scale, offset, family = json.loads(prior.metadata[_KEY])
        return cls(torch.tensor(scale), torch.tensor(offset), family)

    @property
    def record(self) -> dict[str, str]:
        return {_KEY: json.dumps([self.scale.tolist(), self.offset.tolist(), self.family])}


def rescaled(prior: PatchPCA, old: Scaling, new: Scaling, metadata: dict[str, str]) -> PatchPCA:
    """The prior that the same pictures would have given under another scaling."""
    ratio = new.scale / old.scale
    ratio, offset = (
        part.double().repeat_interleave(prior.patch_size**2)
        for part in (ratio, new.offset - ratio * old.offset)
    )
    moments = PatchMoments(prior.patch_size)
    moments.mean, moments.count = prior.mean * ratio + offset, 1
    moments.scatter = prior.covariance * ratio.outer(ratio)
    return PatchPCA.fit(moments, prior.patch_size, metadata=metadata)
