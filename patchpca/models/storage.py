"""Model files: safetensors, with the settings as JSON under one metadata key."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from patchpca.rules import Rule
from patchpca.support.atomic import atomic_path

FORMAT_VERSION = 2
SHIPPED = Path(__file__).with_name("weights")
SHIPPED_NAMES = {
    "PatchPCA": ("rgb", "gray", "sd-vae", "sdxl-vae"),
    "AdaptivePatchPCA": ("rgb", "gray"),
}

Source = str | os.PathLike[str]
SomeRule = TypeVar("SomeRule", bound=Rule)

# Format 1 named no rule. These are the ones that its files were made for, and they never change.
_FORMAT_1_RULES = {
    "PatchPCA": {"name": "fixed"},
    "AdaptivePatchPCA": {
        "name": "adaptive",
        "adaptive_patch": 8,
        "features": 32,
        "energy_floor": 0.5,
        "own_share": 1 / 64,
        "smallest_noise": 1e-18,
        "energy_limit": 1e30,
    },
}


def _checksum(tensors: dict[str, Tensor], settings: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _description(rule: type[Rule]) -> dict[str, Any]:
    return {"name": rule.name, **rule.constants}


def write(
    path: Source, kind: str, rule: type[Rule], tensors: dict[str, Tensor], settings: dict[str, Any]
) -> None:
    settings = settings | {"rule": _description(rule)}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"the model was not saved to '{path}', since its {name} is not finite")
    header = {
        "format": FORMAT_VERSION,
        "kind": kind,
        "settings": settings,
        "sha256": _checksum(tensors, settings),
    }
    with atomic_path(Path(path)) as partial:
        partial.write_bytes(save(tensors, {"patchpca": json.dumps(header)}))


def _open(path: Source) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no model file named '{path}'")
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads(file.metadata()["patchpca"])
            if header["format"] > FORMAT_VERSION:
                raise ValueError(
                    f"'{path}' has model format {header['format']}, and this version of patchpca "
                    f"reads up to {FORMAT_VERSION}: upgrade patchpca"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        intact = header["sha256"] == _checksum(tensors, header["settings"]) and "kind" in header
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"'{path}' is damaged or is not a patchpca model file") from error
    if not intact:
        raise ValueError(f"'{path}' is damaged: its checksum does not match")
    return header, tensors


def kind_of(path: Source) -> str:
    """The name of the class that saved this file."""
    return _open(path)[0]["kind"]


def read(
    path: Source, kind: str, *rules: type[SomeRule]
) -> tuple[type[SomeRule], dict[str, Tensor], dict[str, Any]]:
    """Which of `rules` the file was made for, its tensors, and its settings in today's format."""
    if not Path(path).is_file():
        raise FileNotFoundError(
            f"there is no model file or shipped model named '{path}': the shipped ones are "
            f"{', '.join(SHIPPED_NAMES[kind])}"
        )
    header, tensors = _open(path)
    if header["kind"] != kind:
        raise ValueError(f"'{path}' holds a model for {header['kind']}.load, not {kind}.load")
    settings = header["settings"]
    if header["format"] == 1:
        settings.setdefault("rule", _FORMAT_1_RULES[kind])
        if "layouts" in settings:
            settings["grids"] = settings.pop("layouts")
    described = settings.pop("rule", None)
    for rule in rules:
        if described == _description(rule):
            return rule, tensors, settings
    raise ValueError(
        f"'{path}' was made for a rule that this version of patchpca does not have, {described}: "
        "upgrade patchpca"
    )
