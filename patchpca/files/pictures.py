"""Files as the pictures that they show, for commands that need no metadata."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from patchpca.atomic import atomic_path


def read_picture(path: str | os.PathLike[str], channels: int = 3) -> Tensor:
    """The file's first image as float32 (channels, H, W) in [0, 1]: upright, alpha over white."""
    import pyvips

    try:
        image = pyvips.Image.new_from_buffer(Path(path).read_bytes(), "", fail_on="truncated")
        image = image.autorot().colourspace("rgb16" if channels == 3 else "grey16")
        pixels = (image.flatten(background=65535) if image.hasalpha() else image).numpy()
    except pyvips.Error as error:
        raise ValueError(f"'{path}' is damaged or is not an image") from error
    return torch.from_numpy(np.atleast_3d(pixels) / np.float32(65535)).permute(2, 0, 1).contiguous()


def write_picture(path: str | os.PathLike[str], tensor: Tensor, overwrite: bool = False) -> None:
    """Write (C, H, W) in [0, 1] with 8 bits, in the format that the extension names."""
    import pyvips

    path = Path(path)
    if path.exists() and not overwrite:
        raise FileExistsError(f"'{path}' exists already; pass --overwrite to replace it")
    pixels = tensor.detach().float().clamp(0, 1).mul(255).round().byte().permute(1, 2, 0)
    image = pyvips.Image.new_from_array(pixels.cpu().numpy())
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        partial.write_bytes(image.write_to_buffer(path.suffix.lower()))
