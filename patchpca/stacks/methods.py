"""The three ways to denoise a stack, in the one form in which arrays and their chunks run them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from patchpca.array_types import is_lazy
from patchpca.arrays.inference import Settings
from patchpca.noise.estimation import estimate
from patchpca.noise.sampling import mosaic_of
from patchpca.stacks import components, persistence, samples, spectra, volumes
from patchpca.stacks.stack import Stack, Target, plain_torch

Kind = Literal["volume", "video", "spectra"]

_LINK_SAMPLE = 256  # blocks of one channel, from which half as many are enough


class Reading(NamedTuple):
    """What samples say about a whole stack."""

    kind: Kind
    noises: np.ndarray  # a `PlaneNoise` for each layer
    links: Any  # the `Components` of bands, or else each layer's `LINK` to the one before


def read(
    kind: Kind, stack: Stack, given: np.ndarray | None, call: Callable[..., Any] = lambda f: f
) -> Any:
    """The stack's `Reading`, which is a lazy one if `call` is `dask.delayed`."""
    layers, _, *size = stack.pixels.shape
    if kind == "spectra":
        return call(_read_bands)(*components.mosaics_of(stack)[:2], size, given)
    groups = []
    for start in range(0, layers, samples.GROUP):
        stop, crops = start + samples.GROUP, None
        mosaics = samples.mosaics_of(stack.part(slice(max(start - 1, 0), stop)))[:2]
        if kind == "video" and given is None:
            recent = stack.part(slice(max(start - persistence.LAG, 0), stop))
            crops = persistence.crops_of(recent)[:2]
        own = None if given is None else given[start:stop]
        has_map = stack.sigma_map is not None
        group = call(read_group)(mosaics, crops, size, own, start > 0, has_map)
        if kind == "volume" and given is None:
            slices: tuple[Any, ...] = stack.part(slice(start, stop))[:2]
            if is_sampled := is_lazy(stack.pixels):  # a graph cannot wait to see which are needed
                slices = tuple(None if one is None else mosaic_of(one) for one in slices)
            group = call(_with_lone_slices)(group, slices, is_sampled, size)
        groups.append(group)
    return call(_joined)(kind, *groups)


@plain_torch()
def _read_bands(
    pixels: Any, alpha: Any, size: tuple[int, ...], given: np.ndarray | None
) -> Reading:
    blocks = samples.blocks_of(Stack(pixels, alpha))
    noises = components.noises_of(blocks, size) if given is None else given
    return Reading("spectra", noises, components.components_of(blocks, noises, size))


@plain_torch()
def read_group(
    mosaics: tuple[Any, ...],
    crops: tuple[Any, ...] | None,
    size: tuple[int, ...],
    given: np.ndarray | None,
    has_leader: bool,
    has_map: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The noises and links of a group of slices or frames. The samples are pixels and alpha.

    If it `has_leader`, the mosaics start one layer earlier, and the crops `LAG` layers earlier.
    """
    blocks, lead = samples.blocks_of(Stack(*mosaics)), int(has_leader)
    known, is_sparse = samples.without_mask(blocks)
    if given is None:
        noises = samples.noises_of(known[lead:], None if known is blocks else blocks[lead:], size)
    else:
        noises = samples.suited(given, blocks[lead:])
    if crops is not None:
        noises = persistence.corrected(noises, Stack(*crops))
    if known.shape[1] * known.shape[2] > _LINK_SAMPLE:  # colour says as much in fewer blocks
        known = known[:, ::2]
    links = samples.links_of(known, np.concatenate([noises[:lead], noises]), has_map)[lead:]
    links["sparse"] = is_sparse
    return noises, links


@plain_torch()
def _with_lone_slices(
    group: tuple[np.ndarray, np.ndarray],
    slices: tuple[Any, ...],
    is_sampled: bool,
    size: tuple[int, ...],
) -> tuple[np.ndarray, np.ndarray]:
    """A slice that is related to neither neighbour gets the estimate that a picture would."""
    noises, links = group[0].copy(), group[1]
    for index in np.flatnonzero(~links["related"] & ~np.append(links["related"][1:], False)):
        pixels, alpha = (
            None if one is None else one[index] if is_sampled else mosaic_of(one[index])
            for one in slices
        )
        noises[index] = estimate(pixels, size, alpha)
    return noises, links


def _joined(kind: Kind, *groups: tuple[np.ndarray, np.ndarray]) -> Reading:
    return Reading(kind, *map(np.concatenate, zip(*groups, strict=True)))


def denoise(stack: Stack, reading: Reading, target: Target, settings: Settings) -> None:
    with plain_torch(settings.device):
        if reading.kind == "video":
            from patchpca.stacks import video  # which needs OpenCV

            video.denoise(stack, reading.noises, reading.links, target, settings)
        elif reading.kind == "volume":
            volumes.denoise(stack, reading.noises, reading.links, target, settings)
        else:
            spectra.denoise(stack, reading.noises, reading.links, target, settings)
