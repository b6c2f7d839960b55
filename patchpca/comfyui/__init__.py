"""ComfyUI nodes. A file in custom_nodes needs only `from patchpca.comfyui import *`.

ComfyUI's own modules are imported where they are used, so this package also imports without it.
"""

from pathlib import Path

from patchpca.comfyui.denoising import Denoise
from patchpca.comfyui.layouts import AlignNoise, PreviewSeed, SearchSeeds
from patchpca.comfyui.priors import FitPrior, LoadPrior, SavePrior

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]

WEB_DIRECTORY = str(Path(__file__).with_name("web"))

# Saved workflows refer to these keys, to the names of the inputs and to the order of the widgets.
NODE_CLASS_MAPPINGS = {
    "PatchPCADenoise": Denoise,
    "PatchPCALoadPrior": LoadPrior,
    "PatchPCAFitPrior": FitPrior,
    "PatchPCASavePrior": SavePrior,
    "PatchPCAAlignNoise": AlignNoise,
    "PatchPCAPreviewSeed": PreviewSeed,
    "PatchPCASearchSeeds": SearchSeeds,
}

NODE_DISPLAY_NAME_MAPPINGS = {
    key: f"{node.TITLE} (patchpca)" for key, node in NODE_CLASS_MAPPINGS.items()
}
