"""The files of the small networks that ship with the package."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file
from torch import nn

SHIPPED = Path(__file__).parents[1] / "models" / "weights"

Network = TypeVar("Network", bound=nn.Module)


def load(name: str, make: Callable[[], Network], device: torch.device) -> Network:
    # On the meta device, making the layers leaves the caller's random numbers alone.
    with torch.device("meta"):
        network = make()
    with torch.inference_mode(False):
        network.load_state_dict(load_file(SHIPPED / f"{name}.safetensors"), assign=True)
        return network.requires_grad_(False).to(device)
