"""The nodes that load, fit and save priors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from patchpca.comfyui.node import Inputs, Node, field, number, progress
from patchpca.comfyui.spaces import ModelSpace, as_pictures
from patchpca.diffusion.latents import LatentSpace, is_latent
from patchpca.models.fixed import PatchPCA

PRIOR = "PATCHPCA_PRIOR"

_FOLDER, _SUFFIX = "patchpca", ".safetensors"
# The shipped prior of each of ComfyUI's latent formats that has one.
_SHIPPED = {"SD15": "sd-vae", "SDXL": "sdxl-vae"}
_MODEL = field("MODEL", "The model that you will sample with. It says how latents are scaled.")
_VAE = field("VAE", "That model's VAE.")


@dataclass(frozen=True)
class BoundPrior:
    """A prior with the model and VAE that it suits, so that later nodes cannot get others."""

    prior: PatchPCA
    space: ModelSpace


class LoadPrior(Node):
    TITLE = "Load Prior"
    DESCRIPTION = (
        "Loads the statistics of a model's latents, which the layout nodes need. Those for Stable "
        "Diffusion 1, 2 and XL are built in. For other models, use Fit Prior."
    )
    RETURN_TYPES = (PRIOR,)
    RETURN_NAMES = ("prior",)
    OUTPUT_TOOLTIPS = ("The prior, checked against the model and the VAE.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        name = field(
            ["auto", *_sources()],
            '"auto" takes the first in this list that suits the model and the VAE. Files are '
            "listed from models/patchpca and output/patchpca.",
        )
        return {"required": {"model": _MODEL, "vae": _VAE, "prior_name": name}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        """ComfyUI runs the node again when this differs: a file was added or replaced."""
        files = [source for source in _sources().values() if isinstance(source, Path)]
        return str([(str(file), file.stat().st_mtime_ns) for file in files])

    def run(self, model: Any, vae: Any, prior_name: str) -> tuple[BoundPrior]:
        space, sources = _checked_space(model, vae), _sources()
        if prior_name == "auto":
            for source in sources.values():
                if space.suits(prior := PatchPCA.load(source)):
                    return (BoundPrior(prior, space),)
            raise ValueError(
                f"no prior suits this {space.family} model with this VAE: if the VAE is the "
                "model's own, make one with the node Fit Prior"
            )
        if prior_name not in sources:
            raise FileNotFoundError(f"there is no prior named {prior_name!r} in models/{_FOLDER}")
        prior = PatchPCA.load(sources[prior_name])
        if not space.suits(prior):
            made_for = f"the VAE {prior.metadata['vae']!r}" if is_latent(prior) else "pixels"
            raise ValueError(
                f"the prior {prior_name!r} was fitted for {made_for}, and this {space.family} "
                'model with this VAE has other latents: choose "auto", or use the node Fit Prior'
            )
        return (BoundPrior(prior, space),)


class FitPrior(Node):
    TITLE = "Fit Prior"
    DESCRIPTION = (
        "Measures the statistics of a model's latents on your photos, for a model such as FLUX or "
        "SD3 that has no built-in prior. Keep the result with Save Prior."
    )
    # A folder of photos arrives as a list. Without this, each would be fitted alone.
    INPUT_IS_LIST = True
    RETURN_TYPES = (PRIOR,)
    RETURN_NAMES = ("prior",)
    OUTPUT_TOOLTIPS = ("The prior of this model and VAE.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        images = field("IMAGE", "Ten or more varied photos, as a batch or a list, of any sizes.")
        size = number(512, 64, 4096, 64, "The side in pixels that each photo is resized to.")
        return {"required": {"model": _MODEL, "vae": _VAE, "images": images, "size": size}}

    def run(
        self, model: list[Any], vae: list[Any], images: list[Tensor], size: list[int]
    ) -> tuple[BoundPrior]:
        if not len(model) == len(vae) == len(size) == 1:
            raise ValueError("a prior is fitted for one model, one VAE and one size, not a list")
        space = _checked_space(model[0], vae[0])
        photos = [photo for batch in images for photo in batch.split(1)]
        advance = progress(len(photos) + 1)  # and the picture by which the VAE is recognised

        def encoder(picture: Tensor) -> Tensor:
            latents = space.encode_one(picture)
            advance()
            return latents

        prior = LatentSpace(space.name, encoder).fit(map(as_pictures, photos), size[0])
        return (BoundPrior(prior, space),)


class SavePrior(Node):
    TITLE = "Save Prior"
    DESCRIPTION = "Saves a prior in output/patchpca, where Load Prior finds it."
    OUTPUT_NODE = True
    RETURN_TYPES = ()

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        prefix = field(
            "STRING", "The start of the file's name. A counter is added to it.", default="prior"
        )
        return {"required": {"prior": field(PRIOR, "From Fit Prior."), "filename_prefix": prefix}}

    def run(self, prior: BoundPrior, filename_prefix: str) -> tuple[()]:
        import folder_paths

        # This refuses a prefix that leads out of the folder, and counts past the files there.
        folder, stem, counter, *_ = folder_paths.get_save_image_path(
            filename_prefix, str(Path(folder_paths.get_output_directory(), _FOLDER))
        )
        prior.prior.save(Path(folder, f"{stem}_{counter:05}_{_SUFFIX}"))
        return ()


def _checked_space(model: Any, vae: Any) -> ModelSpace:
    """The VAEs of SD 1.5 and SDXL have the same shapes, so ComfyUI lets a user mix them up."""
    from comfy import latent_formats

    space = ModelSpace(model, vae)
    others = _SHIPPED.keys() - {space.family} if space.family in _SHIPPED else ()
    for other in others:
        as_other = ModelSpace(model, vae, getattr(latent_formats, other)())
        if as_other.suits(PatchPCA.load(_SHIPPED[other])):
            raise ValueError(
                f"the VAE is not this model's: it is for {other}, and the model is {space.family}"
            )
    return space


def _sources() -> dict[str, str | Path]:
    """What `PatchPCA.load` takes for each name that a user can choose."""
    import folder_paths

    for parent in (folder_paths.models_dir, folder_paths.get_output_directory()):
        folder_paths.add_model_folder_path(_FOLDER, str(Path(parent, _FOLDER)))
    sources: dict[str, str | Path] = {name: name for name in _SHIPPED.values()}
    for name in folder_paths.get_filename_list(_FOLDER):
        if name.endswith(_SUFFIX) and (path := folder_paths.get_full_path(_FOLDER, name)):
            sources[name] = Path(path)
    return sources
