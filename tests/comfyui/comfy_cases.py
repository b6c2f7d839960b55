"""Running a node as ComfyUI does, and stand-ins for what flows between nodes."""

import json
from functools import cache

import skimage.data
import torch
import torch.nn.functional as F
from comfy import latent_formats, sample

from patchpca import PatchPCA
from patchpca.comfyui import NODE_CLASS_MAPPINGS
from patchpca.comfyui.priors import BoundPrior
from patchpca.comfyui.scaling import Scaling
from patchpca.comfyui.spaces import VAESpace, as_pictures


def declared_inputs(node):
    groups = node.INPUT_TYPES()
    return groups["required"] | groups.get("optional", {})


@cache
def node_named(name):
    """ComfyUI keeps a node's object from one run to the next."""
    return NODE_CLASS_MAPPINGS[f"PatchPCA{name}"]()


@torch.inference_mode()
def execute(name, **inputs):
    """What the node gives ComfyUI, with each widget at its default unless it is given."""
    node = node_named(name)
    declared = declared_inputs(node)
    assert inputs.keys() <= declared.keys()
    for key, (kind, options) in declared.items():
        if "default" in options or isinstance(kind, list):
            inputs.setdefault(key, options.get("default", kind[0]))
    if getattr(node, "INPUT_IS_LIST", False):
        inputs = {key: one if isinstance(one, list) else [one] for key, one in inputs.items()}
    answer = getattr(node, node.FUNCTION)(**inputs)
    assert isinstance(answer["result"], tuple) and len(answer["result"]) == len(node.RETURN_TYPES)
    return answer


def run(name, **inputs):
    outputs = execute(name, **inputs)["result"]
    return outputs[0] if len(outputs) == 1 else outputs


def said(name, **inputs):
    """The text that the browser shows on the node."""
    return "\n".join(execute(name, **inputs)["ui"]["text"])


class Model:
    def __init__(self, family):
        self.objects = {"latent_format": getattr(latent_formats, family)()}

    def get_model_object(self, name):
        return self.objects[name]


class VAE:
    """A linear VAE for a latent format. Like ComfyUI's, it gives latents before they are scaled,
    and a video VAE takes a batch of pictures as the frames of one video."""

    def __init__(self, family, seed=0):
        self.format = getattr(latent_formats, family)()
        self.latent_channels = self.format.latent_channels
        self.latent_dim = self.format.latent_dimensions
        generator = torch.Generator().manual_seed(seed)
        # Colour shows in all channels, and what lies within a latent's pixels in some.
        self.mix = torch.randn(self.latent_channels, 3, 1, generator=generator).expand(-1, -1, 16)
        self.mix = self.mix + torch.randn(self.mix.shape, generator=generator)
        self.mix = self.mix.reshape(-1, 3, 4, 4)

    def encode(self, pixels):
        step = self.format.spacial_downscale_ratio // 4
        latents = F.conv2d(F.avg_pool2d(pixels.movedim(-1, 1) * 2 - 1, step), self.mix, stride=4)
        return latents.movedim(0, 1)[None] if self.format.latent_dimensions == 3 else latents

    def decode(self, latents):
        assert latents.ndim == 2 + self.format.latent_dimensions
        colours = latents.movedim(1, -1) @ self.mix.sum((2, 3)).pinverse().T
        for axis in (-2, -3):
            colours = colours.repeat_interleave(self.format.spacial_downscale_ratio, axis)
        return (colours / 2 + 0.5).clamp(0, 1)


class ShippedVAE(VAE):
    """It answers the small picture by which a VAE is recognised as the real one does."""

    def __init__(self, family):
        super().__init__(family)
        prior = PatchPCA.load({"SD15": "sd-vae", "SDXL": "sdxl-vae"}[family])
        signature = torch.tensor(json.loads(prior.metadata["vae_signature"])).view(1, 4, 2, 2)
        self.answer = self.format.process_out(F.interpolate(signature, (8, 8)))

    def encode(self, pixels):
        return self.answer if pixels.shape[1:3] == (64, 64) else super().encode(pixels)


def empty_latent(width, height, count=1):
    """What Empty Latent Image gives, whatever the model."""
    return {"samples": torch.zeros(count, 4, height // 8, width // 8), "downscale_ratio_spacial": 8}


def as_sampled(latent, family):
    ratio = latent.get("downscale_ratio_spacial")
    samples = sample.fix_empty_latent_channels(Model(family), latent["samples"], ratio)
    return latent | {"samples": samples}


def random_noise(latent, seed):
    return sample.prepare_noise(latent["samples"], seed, latent.get("batch_index"))


def photo(width, height, name="astronaut"):
    picture = torch.from_numpy(getattr(skimage.data, name)()).movedim(-1, 0)[None] / 255
    return F.interpolate(picture, (height, width), mode="area").movedim(1, -1)


def scenes(count, side):
    """Random pictures with structure at every scale, as a list of IMAGEs."""
    generator = torch.Generator().manual_seed(0)
    layers = (torch.randn(count, 3, n, n, generator=generator) / n**0.3 for n in (2, 6, 18, 54))
    total = sum(F.interpolate(layer, (side, side), mode="bilinear") for layer in layers)
    return list((0.5 + 0.2 * total).clamp(0, 1).movedim(1, -1).split(1))


def space_of(family):
    vae = VAE(family)
    return VAESpace(vae, Scaling.of_format(vae.format))


@cache
def fitted(family):
    """What Fit Prior gives, but with small patches, which are far quicker."""
    space = space_of(family)
    return BoundPrior(space.fit(map(as_pictures, scenes(64, 128)), 128, 5), space)


def correlation(first, second):
    """Of two IMAGEs on an 8×8 grid, without each channel's mean."""
    cells = (F.adaptive_avg_pool2d(image.movedim(-1, 1), 8) for image in (first, second))
    return torch.cosine_similarity(*((x - x.mean((2, 3), True)).flatten(1) for x in cells))
