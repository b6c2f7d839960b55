"""Image denoising by PCA shrinkage of overlapping patches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from patchpca import diffusion, ops, stacks
    from patchpca.denoising import denoise, estimate_noise
    from patchpca.models.adaptive import AdaptivePatchPCA
    from patchpca.models.fixed import PatchPCA
    from patchpca.noise.description import Noise
    from patchpca.ops.dispatch import available_backends

__all__ = [
    "AdaptivePatchPCA",
    "Noise",
    "PatchPCA",
    "available_backends",
    "denoise",
    "diffusion",
    "estimate_noise",
    "ops",
    "stacks",
]

# Loaded on first use, so that the command line can answer without importing torch.
_HOMES = {
    "AdaptivePatchPCA": "models.adaptive",
    "Noise": "noise.description",
    "PatchPCA": "models.fixed",
    "available_backends": "ops.dispatch",
    "denoise": "denoising",
    "estimate_noise": "denoising",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'patchpca' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"patchpca.{name}")
    globals()[name] = getattr(import_module(f"patchpca.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
