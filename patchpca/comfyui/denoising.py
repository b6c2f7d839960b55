"""The node that denoises pictures and videos."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import patchpca
from patchpca.arrays.pictures import GPU_TILE
from patchpca.arrays.progress import reporting
from patchpca.comfyui.node import Inputs, Node, field, number, progress
from patchpca.models.adaptive import QUALITIES

# What to ask ComfyUI for, which otherwise keeps a GPU full of models: 16 copies of an RGB tile.
_BYTES_PER_PIXEL = 16 * 3 * 4
# A video's noise is measured as its frames go by. The level that is shown is from this many.
_SHOWN_FRAMES = 8


class Denoise(Node):
    TITLE = "Denoise Image"
    DESCRIPTION = "Measures the noise of photos or video frames, and removes it."
    RETURN_TYPES = ("IMAGE",)
    OUTPUT_TOOLTIPS = ("The denoised pictures. An alpha channel is copied.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        chroma = (
            "How much colour noise is removed. Try 2 to 4 if blotches of colour remain. At 0, only "
            "brightness is denoised."
        )
        required = {
            "image": field("IMAGE", "Pictures at their own size: resizing changes the noise."),
            "strength": number(1.0, 0, 10, 0.05, "Below 1 removes less, and above 1 smooths more."),
            "chroma": number(1.0, 0, 10, 0.05, chroma),
            "grain": number(0.0, 0, 1, 0.05, "The share of the removed noise that is put back."),
            "sigma": number(
                0.0, 0, 255, 0.5, "The noise's deviation, where white is 255. At 0 it is measured."
            ),
            "quality": field(list(QUALITIES), "Better takes longer.", default="balanced"),
            "video": field(
                "BOOLEAN",
                "Take the batch as a video, and denoise its frames together, following motion.",
                default=False,
            ),
        }
        return {"required": required}

    def run(self, image: Tensor, sigma: float, video: bool, **options: Any) -> tuple[Tensor]:
        from comfy import model_management

        device = model_management.get_torch_device()
        pixels = min(image.shape[1] * image.shape[2], GPU_TILE)
        model_management.free_memory(pixels * _BYTES_PER_PIXEL, device)

        # In ComfyUI a fourth channel is alpha, even if it looks like noise.
        options["color"] = True if image.shape[-1] == 4 else "auto"
        denoise = self._as_video if video else self._one_by_one
        out = torch.empty(image.shape, dtype=image.dtype, device=image.device)
        with reporting(progress(image.shape[:3].numel())):
            results = denoise(image, sigma=sigma / 255 or None, device=device, **options)
            for index, result in enumerate(results):
                # Later nodes expect 0 to 1, unless the picture was beyond that, as an HDR one is.
                low, high = image[index].nan_to_num().aminmax()
                out[index] = result.clamp(min(low.item(), 0), max(high.item(), 1))
        return (out,)

    def _one_by_one(self, image: Tensor, sigma: float | None, **options: Any) -> Iterator[Tensor]:
        levels = []
        for picture in image.movedim(-1, 1):
            noise = None if sigma else patchpca.estimate_noise(picture, color=options["color"])
            levels += [noise.sigma] if noise else []
            yield patchpca.denoise(picture, noise or sigma, **options).movedim(0, -1)
        if levels:
            self.say(f"Noise found: {_described(levels)}")

    def _as_video(self, image: Tensor, sigma: float | None, **options: Any) -> Iterator[Tensor]:
        if find_spec("cv2") is None:
            raise ImportError(
                "video needs OpenCV: run `pip install opencv-python-headless` with ComfyUI's Python"
            )
        if sigma is None:
            first = image[:_SHOWN_FRAMES].movedim(-1, 1)
            noise = patchpca.estimate_noise(first, color=options["color"], time_axis=0)
            self.say(f"Noise found in the first frames: {_described([noise.sigma])}")
        frames = (frame.float().cpu().numpy() for frame in image)
        return map(torch.from_numpy, patchpca.stacks.denoise_frames(frames, sigma, **options))


def _described(levels: list[float]) -> str:
    """In the units of the `sigma` widget."""
    low, high = (f"{255 * level:.1f}" for level in (min(levels), max(levels)))
    return f"sigma {low}" if low == high else f"sigma {low} to {high}"
