"""The nodes that steer, show and choose the layout in a sampler's noise."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patchpca import diffusion
from patchpca.comfyui.node import LARGEST_SEED, Inputs, Node, field, number, tracked
from patchpca.comfyui.priors import PRIOR, BoundPrior
from patchpca.comfyui.spaces import Latent, as_pictures
from patchpca.diffusion.inputs import cover
from patchpca.diffusion.seeds import warn_if_featureless
from patchpca.diffusion.sheets import search_sheet

# What Load Image gives as the mask of a picture that has none: zeros of this size.
_ABSENT_MASK = (64, 64)
# In pixels. The sheet shows a layout no larger, so decoding more would only cost time.
_TILE_SIDE = 256

_PRIOR = field(PRIOR, "From Load Prior or Fit Prior.")
_REFERENCE = field(
    "LATENT,IMAGE",
    "The picture or sketch to follow: an image, or its latent from the prior's VAE. It is cropped "
    "at its centre and resized to what is sampled.",
)
_LATENT = field(
    "LATENT", "The latent that the sampler gets. A seed has another layout at another size."
)
_SEED = number(0, 0, LARGEST_SEED, 1, "As in RandomNoise or KSampler.", control_after_generate=True)


@dataclass
class AlignedNoise:
    """A NOISE: samplers read its `seed`, and call `generate_noise` with the latent to sample."""

    seed: int
    bound: BoundPrior
    reference: Latent | Tensor
    strength: float
    mask: Tensor | None

    def generate_noise(self, input_latent: Latent) -> Tensor:
        drawn = _noise_of(input_latent, self.seed)
        noise = self.bound.space.planes(drawn, "sampled latent")
        target = self.bound.space.reference(self.reference, noise.shape[2:])
        aligned = diffusion.align(noise, target, self.bound.prior, self.strength, self.mask)
        return aligned.to(drawn).reshape(drawn.shape)


class AlignNoise(Node):
    TITLE = "Align Noise"
    DESCRIPTION = (
        "Takes the place of RandomNoise, and edits the seed's noise so that the generated image "
        "follows the light and colour of a reference. Use a sampler that adds no noise of its own."
    )
    RETURN_TYPES = ("NOISE",)
    OUTPUT_TOOLTIPS = ("For SamplerCustomAdvanced, or for AddNoise before KSampler (Advanced).",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        strength = number(0.7, 0, 1, 0.01, "0 gives RandomNoise's noise, and 1 steers the most.")
        mask = field("MASK", "Steers only where it is white. It is cropped like the reference.")
        required = {"prior": _PRIOR, "reference": _REFERENCE, "noise_seed": _SEED}
        required |= {"strength": strength}
        return {"required": required, "optional": {"mask": mask}}

    def run(
        self,
        prior: BoundPrior,
        reference: Latent | Tensor,
        noise_seed: int,
        strength: float,
        mask: Tensor | None = None,
    ) -> tuple[AlignedNoise]:
        if not isinstance(reference, Tensor):
            prior.space.planes(reference["samples"], "reference")  # to fail here, not in a sampler
        weights = _weights(mask)
        if weights is not None and not weights.any():
            self.warn("the mask is black all over, so Align Noise steers nothing")
        return (AlignedNoise(noise_seed, prior, reference, strength, weights),)


class PreviewSeed(Node):
    TITLE = "Preview Seed"
    DESCRIPTION = (
        "Shows the light and dark regions that a seed is likely to give, without running the model."
    )
    RETURN_TYPES = ("IMAGE",)
    OUTPUT_TOOLTIPS = ("A smooth layout for each picture of the latent's batch.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        required = {"prior": _PRIOR, "latent": _LATENT, "noise_seed": _SEED}
        noise = field("NOISE", "Shown in place of the seed's, to see what Align Noise does.")
        return {"required": required, "optional": {"noise": noise}}

    def run(
        self, prior: BoundPrior, latent: Latent, noise_seed: int, noise: Any = None
    ) -> tuple[Tensor]:
        sampled = prior.space.as_sampled(latent)
        drawn = _noise_of(sampled, noise_seed) if noise is None else noise.generate_noise(sampled)
        layouts = diffusion.preview(prior.space.planes(drawn, "latent"), prior.prior)
        return (prior.space.decode_layouts(layouts),)


class SearchSeeds(Node):
    TITLE = "Search Seeds"
    DESCRIPTION = (
        "Finds the seeds whose layout is most like a reference, without running the model. It "
        "matches light and dark regions, not objects."
    )
    RETURN_TYPES = ("INT", "FLOAT", "IMAGE")
    RETURN_NAMES = ("seed", "score", "sheet")
    OUTPUT_TOOLTIPS = (
        "The best seed, for KSampler, RandomNoise or Align Noise. It holds for a batch's first "
        "picture.",
        "The correlation of its layout with the reference, from −1 to 1.",
        "The reference beside the best layouts, with their seeds and scores.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        required = {
            "prior": _PRIOR,
            "reference": _REFERENCE,
            "latent": _LATENT,
            "first_seed": number(0, 0, LARGEST_SEED, 1, "The seed to start from."),
            "count": number(10_000, 1, 10**8, 1, "How many seeds to try."),
            "top": number(5, 1, 64, 1, "How many of the best to show on the sheet."),
        }
        return {"required": required}

    def run(
        self,
        prior: BoundPrior,
        reference: Latent | Tensor,
        latent: Latent,
        first_seed: int,
        count: int,
        top: int,
    ) -> tuple[int, float, Tensor]:
        space = prior.space
        if latent.get("batch_index", [0])[0] != 0:
            raise ValueError(
                "seeds are ranked for a batch's first picture, and this latent is a later one"
            )
        shape = space.planes(space.as_sampled(latent)["samples"], "latent").shape[1:]
        target = space.reference(reference, shape[1:])
        seeds = range(first_seed, min(first_seed + count, LARGEST_SEED + 1))
        best = diffusion.search(target, prior.prior, tracked(seeds, len(seeds)), shape, top)

        layouts = diffusion.preview(diffusion.noise([seed for seed, _ in best], shape), prior.prior)
        if not isinstance(reference, Tensor):
            layouts = torch.cat([target, layouts])
        shrink = min(_TILE_SIDE / space.pixels_per_latent / max(shape[1:]), 1)
        small = cover(layouts, [max(round(side * shrink), 1) for side in shape[1:]])
        tiles = space.decode_layouts(small).movedim(-1, 1)
        shown = as_pictures(reference) / 2 + 0.5 if isinstance(reference, Tensor) else tiles[:1]
        shown = cover(shown, tiles.shape[2:])[0]
        self.say("Best seed: {}, with a score of {:.2f}".format(*best[0]))
        warn_if_featureless(shown, self.warn)
        sheet = search_sheet(shown, best, tiles[-len(best) :])
        return *best[0], sheet.movedim(0, -1)[None]


def _noise_of(latent: Latent, seed: int) -> Any:
    """Drawn by ComfyUI itself, so that a seed means what it does in RandomNoise."""
    from comfy.sample import prepare_noise

    return prepare_noise(latent["samples"], seed, latent.get("batch_index"))


def _weights(mask: Tensor | None) -> Tensor | None:
    """A MASK as `align` takes it."""
    if mask is None or (mask.shape[-2:] == _ABSENT_MASK and not mask.any()):
        return None
    return mask.reshape(-1, 1, *mask.shape[-2:]).to("cpu", torch.float32).clamp(0, 1)
