"""A VAE's latent space, whichever library runs the VAE, and the priors that belong to it."""

import json
import math
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import chain, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.diffusion.autocovariance import stationary_moments
from patchpca.diffusion.inputs import as_batch, check_prior, check_range, cover
from patchpca.models.fixed import LARGEST_PATCH, PatchPCA
from patchpca.models.moments import each_image
from patchpca.ops import checks

Size = int | tuple[int, int]

_PROBE_SIDE = 64
# bfloat16 leaves SDXL's signature at a cosine of 0.98 and 0.92 of its length. Another encoder's
# points elsewhere, and mixing up the scaling factors of SD and SDXL changes the length 1.4 times.
_LEAST_COSINE = 0.9
_LENGTH_RATIO = 1.25
# A default patch holds at most this many numbers, C·p², which keeps a prior's file under 7 MB.
_PATCH_NUMBERS = 1300
_PATCH_SIDE = 15
# Each latent is the corner of one patch. A steady fit has this many for each number in a patch.
_LATENTS_PER_NUMBER = 8
# With fewer, one photo's colours and streaks show in every layout, however large the photos are.
_STEADY_PICTURES = 8
_warn_caller = partial(warnings.warn, stacklevel=2)


class LatentSpace:
    """The latents that a diffusion model works in.

    Args:
        name: of the VAE, for messages and for a prior's metadata.
        encoder: from one picture (1, C, H, W), from −1 to 1, to its latents (1, C', h, w), shifted
            and scaled as the diffusion model sees them.
        picture_channels: C.
    """

    def __init__(
        self, name: str, encoder: Callable[[Tensor], Tensor], picture_channels: int = 3
    ) -> None:
        self.name, self.picture_channels, self._encoder = name, picture_channels, encoder

    @property
    def channels(self) -> int:
        return self._probe.shape[1]

    @property
    def pixels_per_latent(self) -> int:
        return _PROBE_SIDE // self._probe.shape[-1]

    @property
    def identity(self) -> dict[str, str]:
        """The VAE's name, and what it makes of a fixed picture.

        Names and weights differ between copies, precisions and retrained decoders that all share
        one latent space, so only the second part is compared.
        """
        signature = F.adaptive_avg_pool2d(self._probe.cpu(), 2)[0].flatten(1).tolist()
        rounded = [[float(f"{value:.4g}") for value in row] for row in signature]
        return {"vae": self.name, "vae_signature": json.dumps(rounded)}

    def shape(self, size: Size) -> tuple[int, int, int]:
        """(C', h, w) of the latents of a picture with this side or (height, width) in pixels."""
        factor = self.pixels_per_latent
        height, width = height_and_width(size, factor, "this VAE")
        return self.channels, height // factor, width // factor

    def encode(self, image: Tensor, size: Size) -> Tensor:
        """Pictures cropped and resized to `size`, as latents that remember their VAE."""
        latents = self._encode(self._fitted(image, size))
        vars(latents)["vae_identity"] = self.identity
        return latents

    def fit(
        self,
        images: Tensor | Iterable[Tensor],
        size: Size = 512,
        patch_size: int | None = None,
        *,
        warn: Callable[[str], object] = _warn_caller,
    ) -> PatchPCA:
        """The prior of `images` (from −1 to 1) as `encode` sees them. It records the VAE.

        By default the patch's side is 15 for 4 channels, 9 for 16 and 3 for 128, or less if the
        pictures hold too few latents for that. If they give only a rough prior, `warn` is told so
        before any is encoded.
        """
        channels, height, width = self.shape(size)
        side = _default_side(channels, _PATCH_NUMBERS, height, width)
        side = side if patch_size is None else patch_size
        checks.whole_number("patch_size", side, 1, min(LARGEST_PATCH, height, width))
        wanted = _LATENTS_PER_NUMBER * channels * side**2
        steady = max(math.ceil(wanted / (height * width)), _STEADY_PICTURES)

        pictures = (self._fitted(image, size) for image in each_image(images))
        first = list(islice(pictures, steady))
        if (count := len(first)) < steady:
            if patch_size is None:
                side = min(side, _default_side(channels, count * height * width, height, width))
            found = f"there {'is' if count == 1 else 'are'} {count}, and {steady} would do"
            # With no more zero-padded patches than numbers in one, the covariance is singular.
            if count * (height + side - 1) * (width + side - 1) <= channels * side**2:
                other = "a larger size" + (" or a smaller patch" if side > 1 else "")
                raise ValueError(f"too few pictures for a prior: {found}; or choose {other}")
            warn(f"too few pictures for a steady prior, so its layouts will be rough: {found}")
        latents = (self._encode(picture)[0] for picture in chain(first, pictures))
        return PatchPCA.fit(stationary_moments(latents, side), side, metadata=self.identity)

    def check(self, prior: PatchPCA) -> None:
        """Raise unless `prior` was fitted in this latent space."""
        if not is_latent(prior):
            raise ValueError("the prior describes pixels, not the latents of a VAE")
        _check_identity(prior, self.identity)

    def _fitted(self, image: Tensor, size: Size) -> Tensor:
        images, channels = as_batch("picture", image), self.picture_channels
        check_range("picture", images, (-1, 1))
        if images.shape[1] not in (1, channels):
            raise ValueError(
                f"the VAE takes {channels} channels and the picture has {images.shape[1]}"
            )
        pixels = height_and_width(size, self.pixels_per_latent, "this VAE")
        return cover(images, pixels).expand(-1, channels, -1, -1)

    @cached_property
    def _probe(self) -> Tensor:
        ramp = torch.linspace(-1, 1, _PROBE_SIDE)
        rates = torch.arange(1.0, self.picture_channels + 1).view(1, -1, 1, 1)
        return self._encode(torch.sin(2 * rates * ramp + 5 / rates * ramp[:, None] ** 3 + rates))

    @torch.no_grad()
    def _encode(self, images: Tensor) -> Tensor:
        latents = torch.cat([self._encoder(one) for one in images.split(1)])
        return without_overflow(latents, self.name).to(images)


def _default_side(channels: int, numbers: int, height: int, width: int) -> int:
    """The side of the largest patch that fits the latents and holds at most so many numbers."""
    return max(min(math.isqrt(numbers // channels), _PATCH_SIDE, height, width), 1)


def without_stripes(pictures: Tensor, latents: Tensor) -> Tensor:
    """Pictures (N, C, H, W) decoded from smooth `latents`, without detail finer than half a latent.

    No photo has smooth latents, and SDXL's decoder covers them in stripes a few pixels apart.
    """
    size = pictures.shape[2:]
    coarse = [min(2 * side, full) for side, full in zip(latents.shape[-2:], size, strict=True)]
    return cover(cover(pictures, coarse), size)


def without_overflow(output: Tensor, vae: str) -> Tensor:
    if not output.isfinite().all():
        raise ValueError(f"the VAE '{vae}' overflows: load it in float32")
    return output


def height_and_width(size: Size, multiple: int, model: str) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    for side in (height, width):
        checks.whole_number("size", side, multiple, 1 << 14)
        if side % multiple:
            raise ValueError(f"size must be a multiple of {multiple} for {model}, not {side}")
    return height, width


def is_latent(prior: PatchPCA) -> bool:
    return "vae_signature" in prior.metadata


def fitted_reference(reference: Tensor, prior: PatchPCA, size: tuple[int, int]) -> Tensor:
    """A reference, checked against the prior, as (N, C, *size)."""
    batch = as_batch("reference", reference)
    check_prior(prior, "reference", batch.shape[1])
    if prior.value_range is not None:
        check_range("reference", batch, prior.value_range)
    if not is_latent(prior):
        return cover(batch, size)
    if "vae_identity" in vars(reference):
        _check_identity(prior, vars(reference)["vae_identity"])
    if batch.shape[2:] != size:
        raise ValueError(
            f"the reference's latents are {batch.shape[2]}×{batch.shape[3]} and the noise is "
            f"{size[0]}×{size[1]}: encode the picture at the size, in pixels, to be generated"
        )
    return batch


def _check_identity(prior: PatchPCA, other: dict[str, str]) -> None:
    expected, found = (
        torch.tensor(json.loads(i["vae_signature"])) for i in (prior.metadata, other)
    )
    check_prior(prior, "VAE", len(found))
    cosine = torch.cosine_similarity(found.flatten(), expected.flatten(), 0)
    shorter, longer = sorted((found.norm(), expected.norm()))
    if cosine < _LEAST_COSINE or longer > _LENGTH_RATIO * shorter:
        raise ValueError(
            f"the prior was fitted with the VAE '{prior.metadata['vae']}', and '{other['vae']}' "
            "encodes differently: use that VAE's own prior, which is sd-vae for Stable Diffusion 1 "
            "and 2, sdxl-vae for SDXL, or else one from `patchpca fit --vae`"
        )
