"""The nodes that load, fit and save priors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from patchpca.comfyui.node import Inputs, Node, field, number, progress
from patchpca.comfyui.scaling import Scaling, rescaled
from patchpca.comfyui.spaces import VAESpace, as_pictures
from patchpca.diffusion.latents import LatentSpace, is_latent
from patchpca.models.fixed import PatchPCA

PRIOR = "PATCHPCA_PRIOR"

_FOLDER, _SUFFIX = "patchpca", ".safetensors"
# The shipped prior of each of ComfyUI's latent formats that has one.
_SHIPPED = {"SD15": "sd-vae", "SDXL": "sdxl-vae"}
# Tried for a prior that records no scaling. SDXL comes first because in bfloat16 its VAE is a
# little weaker, and so nearly passes under SD 1.5's larger scale.
_USUAL_FORMATS = ("SDXL", "SD15", "SD3", "Flux")
_VAE = field("VAE", "The VAE of the model that you will sample with.")
_MODEL = field("MODEL", "Optional. It is checked against the VAE, and says how latents are scaled.")


@dataclass(frozen=True)
class BoundPrior:
    """A prior with the VAE that it suits, so that later nodes cannot get another."""

    prior: PatchPCA
    space: VAESpace

    def moved_to(self, space: VAESpace) -> "BoundPrior":
        prior = rescaled(self.prior, self.space.scaling, space.scaling, space.identity)
        return BoundPrior(prior, space)


class LoadPrior(Node):
    TITLE = "Load Prior"
    DESCRIPTION = (
        "Loads the statistics of a model's latents, which the layout nodes need. Those for Stable "
        "Diffusion 1, 2 and XL are built in. For other models, use Fit Prior."
    )
    RETURN_TYPES = (PRIOR,)
    RETURN_NAMES = ("prior",)
    OUTPUT_TOOLTIPS = ("The prior, checked against the VAE.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        name = field(
            ["auto", *_sources()],
            '"auto" takes the built-in prior that suits the VAE, or else the newest file that '
            "does. Files are listed from models/patchpca and output/patchpca.",
        )
        return {"required": {"vae": _VAE, "prior_name": name}, "optional": {"model": _MODEL}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        """ComfyUI runs the node again when this differs: a file was added or replaced."""
        return str([(str(file), file.stat().st_mtime_ns) for _, file in _files()])

    def run(self, vae: Any, prior_name: str, model: Any = None) -> tuple[BoundPrior]:
        space, sources = _model_space(model, vae), _sources()
        given = f"this {space.scaling.family} model with this VAE" if space else "this VAE"
        shipped = space and _SHIPPED.get(str(space.scaling.family))
        if prior_name == "auto":
            for description, prior in self._candidates():
                if bound := _bound(prior, vae, space):
                    self.say(f"Using {description}")
                    return (bound,)
            advice = f", or choose {shipped!r} if the VAE imitates that one" if shipped else ""
            problem = f"no prior suits {given}: make one with the node Fit Prior{advice}"
            raise ValueError("\n".join([problem, *self.messages]))
        if prior_name not in sources:
            raise FileNotFoundError(f"there is no prior named {prior_name!r} in models/{_FOLDER}")
        prior = PatchPCA.load(sources[prior_name])
        if bound := _bound(prior, vae, space):
            return (bound,)
        # An imitation, such as TAESD, may answer the fixed picture too differently to be known.
        if space and prior_name == shipped:
            self.warn(
                f"the VAE is not the usual one for {prior_name!r}, and is taken to imitate it"
            )
            prior.metadata |= space.identity
            return (BoundPrior(prior, space),)
        made_for = f"the VAE {prior.metadata['vae']!r}" if is_latent(prior) else "pixels"
        raise ValueError(
            f"the prior {prior_name!r} was fitted for {made_for}, and {given} has other latents: "
            'choose "auto", or use the node Fit Prior'
        )

    def _candidates(self) -> Iterator[tuple[str, PatchPCA]]:
        """The priors that "auto" tries, in order, each with a description."""
        for name in _SHIPPED.values():
            yield f"the built-in prior {name}", PatchPCA.load(name)
        files = [file for _, file in _files()]
        # Files that were copied together can have one time, and then the higher counter is newer.
        for file in sorted(files, key=lambda one: (one.stat().st_mtime_ns, one), reverse=True):
            try:
                yield str(file), PatchPCA.load(file)
            except (OSError, ValueError) as error:
                self.warn(f"passed over a file: {error}")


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
    OUTPUT_TOOLTIPS = ("The prior of this VAE's latents.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        images = field("IMAGE", "Ten or more varied photos, as a batch or a list, of any sizes.")
        size = number(512, 64, 4096, 64, "The side in pixels that each photo is resized to.")
        required = {"vae": _VAE, "images": images, "size": size}
        return {"required": required, "optional": {"model": _MODEL}}

    def run(
        self,
        vae: Sequence[Any],
        images: Sequence[Tensor],
        size: Sequence[int],
        model: Sequence[Any] = (None,),
    ) -> tuple[BoundPrior]:
        if not len(model) == len(vae) == len(size) == 1:
            raise ValueError("a prior is fitted for one model, one VAE and one size, not a list")
        known = _model_space(model[0], vae[0])
        space = known or VAESpace(vae[0], Scaling.none(vae[0].latent_channels))
        photos = [photo for batch in images for photo in batch.split(1)]
        advance = progress(len(photos) + 1)  # and the picture by which the VAE is recognised

        def encoder(picture: Tensor) -> Tensor:
            latents = space.encode_one(picture)
            advance(1)
            return latents

        prior = LatentSpace(space.name, encoder).fit(
            map(as_pictures, photos), size[0], warn=self.warn
        )
        prior.metadata |= space.scaling.record
        if known:
            return (BoundPrior(prior, space),)
        # Wan and Qwen-Image scale each channel by itself, and SD and FLUX all channels alike.
        scaling = Scaling.estimated(prior, each_channel=vae[0].latent_dim == 3)
        return (BoundPrior(prior, space).moved_to(VAESpace(vae[0], scaling)),)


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
        prior.prior.save(file := Path(folder, f"{stem}_{counter:05}_{_SUFFIX}"))
        self.say(f"Saved as {file}")
        return ()


def _model_space(model: Any, vae: Any) -> VAESpace | None:
    """Check the VAE, and return the latents that the model sees of it, if there is a model."""
    if vae is None:
        raise ValueError("the checkpoint holds no VAE: connect one from Load VAE")
    if vae.latent_dim not in (2, 3):
        raise ValueError("the VAE is not for pictures")
    if model is None:
        return None
    latent_format = model.get_model_object("latent_format")
    family = type(latent_format).__name__
    if latent_format.latent_dimensions not in (2, 3):
        raise ValueError(f"the model makes {family} latents, which are not pictures")
    if vae.latent_channels != latent_format.latent_channels:
        raise ValueError(
            f"the VAE is not this model's: it makes {vae.latent_channels} channels, and the "
            f"model's {family} latents have {latent_format.latent_channels}"
        )
    # The VAEs of SD 1.5 and SDXL have the same shapes, so ComfyUI lets a user mix them up.
    for other in _SHIPPED.keys() - {family} if family in _SHIPPED else ():
        if VAESpace(vae, _scaling_of(other)).suits(PatchPCA.load(_SHIPPED[other])):
            raise ValueError(
                f"the VAE is not this model's: it is for {other}, and the model is {family}"
            )
    return VAESpace(vae, Scaling.of_format(latent_format))


def _bound(prior: PatchPCA, vae: Any, model_space: VAESpace | None) -> BoundPrior | None:
    """The prior with its space, or None if it was fitted for other latents."""
    recorded = Scaling.recorded_in(prior)
    is_estimate = recorded is not None and recorded.family is None
    if model_space and not is_estimate:
        return BoundPrior(prior, model_space) if model_space.suits(prior) else None
    usual = [*map(_scaling_of, _USUAL_FORMATS), Scaling.none(prior.channels)]
    for scaling in [recorded] if recorded else usual:
        if (space := VAESpace(vae, scaling)).suits(prior):
            bound = BoundPrior(prior, space)
            return bound.moved_to(model_space) if model_space else bound
    return None


def _scaling_of(family: str) -> Scaling:
    from comfy import latent_formats

    return Scaling.of_format(getattr(latent_formats, family)())


def _sources() -> dict[str, str | Path]:
    """What `PatchPCA.load` takes for each name that a user can choose."""
    sources: dict[str, str | Path] = {name: name for name in _SHIPPED.values()}
    for name, file in _files():
        sources.setdefault(name, file)
    return sources


def _files() -> list[tuple[str, Path]]:
    """Each prior's name in ComfyUI's list, and its file. Two folders can hold the same name."""
    import folder_paths

    for parent in (folder_paths.models_dir, folder_paths.get_output_directory()):
        folder_paths.add_model_folder_path(_FOLDER, str(Path(parent, _FOLDER)))
    return [
        (name, file)
        for name in folder_paths.get_filename_list(_FOLDER)
        for folder in folder_paths.get_folder_paths(_FOLDER)
        if name.endswith(_SUFFIX) and (file := Path(folder, name)).is_file()
    ]
