"""The three ways to denoise a stack, in the one form in which arrays and their chunks run them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from patchpca.arrays.inference import Settings
from patchpca.stacks import samples, spectra, volumes
from patchpca.stacks.stack import Stack, Target

Kind = Literal["volume", "video", "spectra"]


class Reading(NamedTuple):
    """What samples say about a whole stack."""

    noises: np.ndarray  # a `PlaneNoise` for each layer
    follows: np.ndarray | None = None  # whether a slice is denoised together with the one before
    components: spectra.Components | None = None


def read(
    kind: Kind, stack: Stack, given: np.ndarray | None, call: Callable[..., Any] = lambda f: f
) -> Any:
    """The stack's `Reading`, which is a lazy one if `call` is `dask.delayed`."""
    layers, _, *size = stack.pixels.shape
    if kind == "spectra":
        return call(_read_bands)(*spectra.mosaics_of(stack)[:2], size, given)
    groups = []
    for start in range(0, layers, samples.GROUP):
        part = slice(max(start - 1, 0), start + samples.GROUP)
        mosaics = samples.mosaics_of(stack.part(part))[:2]
        own = None if given is None else given[start : part.stop]
        has_map = stack.sigma_map is not None
        groups.append(call(_read_group)(*mosaics, size, own, start > 0, kind, has_map))
    return call(_joined)(*groups)


def _read_bands(
    pixels: Any, alpha: Any, size: tuple[int, ...], given: np.ndarray | None
) -> Reading:
    blocks = samples.blocks_of(Stack(pixels, alpha))
    noises = spectra.noises_of(blocks, size) if given is None else given
    return Reading(noises, components=spectra.components_of(blocks, noises))


def _read_group(
    pixels: Any,
    alpha: Any,
    size: tuple[int, ...],
    given: np.ndarray | None,
    has_leader: bool,
    kind: Kind,
    has_map: bool,
) -> Reading:
    """The mosaics start with the last layer of the group before, if it `has_leader`."""
    blocks = samples.blocks_of(Stack(pixels, alpha))
    noises = samples.noises_of(blocks[int(has_leader) :], size, given)
    if kind == "video":  # which frames belong together depends on their motion
        return Reading(noises)
    each = np.concatenate([noises[: int(has_leader)], noises])
    follows = np.logical_and(*samples.neighbours(blocks, each, has_map))
    return Reading(noises, follows if has_leader else np.append(False, follows))


def _joined(*groups: Reading) -> Reading:
    noises = np.concatenate([group.noises for group in groups])
    follows = [group.follows for group in groups if group.follows is not None]
    return Reading(noises, np.concatenate(follows) if follows else None)


def denoise(stack: Stack, reading: Reading, target: Target, settings: Settings) -> None:
    if reading.components is not None:
        spectra.denoise(stack, reading.noises, reading.components, target, settings)
    elif reading.follows is not None:
        volumes.denoise(stack, reading.noises, reading.follows, target, settings)
    else:
        from patchpca.stacks import video

        noises = reading.noises[target.origin[0] :][: len(stack.pixels)]
        video.denoise(stack, noises, target, settings)
