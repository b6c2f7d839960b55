"""Files as the pictures that they show, for commands that need no metadata."""

import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from patchpca.files import convert, formats, saving
from patchpca.files.document import COLOR_SAMPLES, Raster, ReadOptions

if TYPE_CHECKING:
    from torch import Tensor

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


def read_picture(path: str | os.PathLike[str], channels: int = 3) -> "Tensor":
    """The first of `read_pictures`."""
    with closing(read_pictures(path, channels)) as pictures:
        return next(pictures)


def read_pictures(
    path: str | os.PathLike[str], channels: int = 3
) -> Generator["Tensor", None, None]:
    """Each page or frame as float32 (channels, H, W) in [0, 1]: upright, with alpha over white.

    `channels` is 1 or 3. Integers are scaled by their type's range. Floats are taken as they are
    if they lie in [0, 1], and are otherwise squeezed into it.
    """
    import torch

    if channels not in (1, 3):
        raise ValueError(f"a picture has 1 or 3 channels, not {channels}")
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"there is no file named '{path}'")
    try:
        with formats.opened(path, ReadOptions()) as document:
            for raster in document.for_format(None).full_size:
                for plane in convert.planes(raster):
                    shown = _shown(convert.displayed(plane, raster), raster, channels)
                    shown = convert.upright(shown, document.metadata.orientation)
                    yield torch.from_numpy(shown.transpose(2, 0, 1).copy())
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        raise ValueError(f"cannot read '{path}': {error}") from error


def _shown(plane: np.ndarray, raster: Raster, channels: int) -> np.ndarray:
    if raster.color == "separate":
        raise ValueError(f"it has {plane.shape[2]} channels that are not grey, RGB or CMYK")
    light = _unit_range(plane[..., : COLOR_SAMPLES[raster.color]])
    if raster.color == "cmyk":
        light = (1 - light[..., :3]) * (1 - light[..., 3:])
    if raster.alpha:
        alpha = _unit_range(plane[..., raster.alpha[0], None])
        light = (light if raster.premultiplied else light * alpha) + (1 - alpha)
    if light.shape[2] > channels:
        light = light @ _LUMA
    return np.broadcast_to(light.clip(0, 1), (*light.shape[:2], channels))


def _unit_range(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        if not np.isfinite(samples).all():
            raise ValueError("it has pixels that are NaN or infinite")
        low, high = min(float(samples.min()), 0), max(float(samples.max()), 1)
    else:
        low, high = np.iinfo(samples.dtype).min, np.iinfo(samples.dtype).max
    return (samples.astype(np.float32) - np.float32(low)) / np.float32(high - low)


def write_picture(path: str | os.PathLike[str], tensor: "Tensor", overwrite: bool = False) -> None:
    """Write (1 or 3, H, W) in [0, 1] with 8 bits, in the format that the extension names."""
    if tensor.ndim != 3 or len(tensor) not in (1, 3):
        raise ValueError(f"a picture is (1, H, W) or (3, H, W), not {tuple(tensor.shape)}")
    levels = tensor.detach().float().clamp(0, 1).mul(255).round().byte()
    saving.save_pixels(Path(path), levels.permute(1, 2, 0).cpu().numpy(), overwrite)
