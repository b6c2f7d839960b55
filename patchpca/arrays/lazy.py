"""Dask arrays: the same samples, halo and patch grid as in memory, whatever the chunks."""

from dataclasses import replace
from itertools import accumulate

import dask.array as da
import numpy as np
import torch
from dask.array.overlap import ensure_minimum_chunksize, overlap

from patchpca import array_types
from patchpca.array_types import Array
from patchpca.arrays import inference, tiling
from patchpca.arrays.inference import Reach, Settings
from patchpca.arrays.planes import Axes
from patchpca.arrays.rereading import read_again
from patchpca.arrays.sigma_map import check_values
from patchpca.arrays.survey import grey_planes
from patchpca.geometry import Span
from patchpca.noise.estimation import estimate
from patchpca.noise.sampling import mosaic_of

# Thinner chunks are merged, or the halo would be most of the work.
SHORTEST_CHUNK = 256
_PLANE_AXES = (-3, -2, -1)


def estimate_planes(planes: da.Array, alpha: da.Array | None) -> da.Array:
    """A `PlaneNoise` for each of `planes` (..., c, H, W), with `alpha` (..., 1, H, W) if any."""
    whole = dict.fromkeys(_PLANE_AXES, -1)
    mosaics = mosaic_of(planes).rechunk(whole)
    if alpha is not None:
        alpha = mosaic_of(alpha)[..., None, :, :, :].rechunk((*mosaics.chunks[:-4], 1, 1, -1, -1))
    return mosaics.map_blocks(
        _estimate_mosaics, alpha, planes.shape[-2:], drop_axis=_PLANE_AXES, meta=np.empty(0, object)
    )


def _estimate_mosaics(
    mosaics: np.ndarray, alpha: np.ndarray | None, size: tuple[int, int]
) -> np.ndarray:
    noises = np.empty(mosaics.shape[:-3], object)
    for index in np.ndindex(noises.shape):
        own_alpha = None if alpha is None else alpha[index[:-1]][0]
        noises[index] = estimate(mosaics[index], size, own_alpha)
    return noises


def denoise(
    image: da.Array,
    axes: Axes,
    noises: np.ndarray | None,
    sigma_map: Array | None,
    settings: Settings,
) -> da.Array:
    """`noises` has an entry for each plane, or is None to estimate them. A map multiplies them."""
    planes, alpha = _planes(image, axes)
    per_plane = planes.chunks[:-3]
    surveys = []
    if noises is None:
        surveys.append(lazy_noises := estimate_planes(planes, axes.visibility(image)))
    else:
        lazy_noises = da.from_array(noises, per_plane, name=False)
    if tiling.may_be_grey(planes, settings):
        surveys.append(grey := _grey_planes(planes, alpha))
    else:
        grey = da.zeros(planes.shape[:-3], dtype=bool, chunks=per_plane)
    if surveys:
        # Read the image again afterwards. Sharing the first reading would hold all of it in memory.
        image = read_again(image, surveys)
        planes, alpha = _planes(image, axes)

    result = _denoise_chunks(planes, alpha, lazy_map(sigma_map), lazy_noises, grey, settings)
    return axes.assemble(result, image).astype(image.dtype).rechunk(image.chunks)


def lazy_map(sigma_map: Array | None) -> Array | None:
    if isinstance(sigma_map, torch.Tensor):
        sigma_map = sigma_map.detach().cpu().double().numpy()
    if sigma_map is None or array_types.is_lazy(sigma_map):
        return sigma_map
    return da.from_array(sigma_map, name=False)


def _planes(image: da.Array, axes: Axes) -> tuple[da.Array, da.Array | None]:
    planes, alpha = axes.planes(image).rechunk({-3: -1}), axes.visibility(image)
    return planes, None if alpha is None else _like(planes, alpha[..., None, :, :, :])


def _like(planes: da.Array, channel: da.Array) -> da.Array:
    """`channel` with an entry for each of `planes`, in the same chunks."""
    shape = (*planes.shape[:-3], 1, *planes.shape[-2:])
    return da.broadcast_to(channel, shape).rechunk((*planes.chunks[:-3], 1, *planes.chunks[-2:]))


def _grey_planes(planes: da.Array, alpha: da.Array | None) -> da.Array:
    chunks = (*planes.chunks[:-3], 1, 1, 1)
    grey = planes.map_blocks(_grey_chunk, alpha, chunks=chunks, meta=np.empty(0, bool))
    return grey.all(_PLANE_AXES)


def _grey_chunk(chunk: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    return grey_planes(chunk, alpha)[..., None, None, None]


def _denoise_chunks(
    planes: da.Array,
    alpha: da.Array | None,
    sigma_map: Array | None,
    noises: da.Array,
    grey: da.Array,
    settings: Settings,
) -> da.Array:
    reach = widest_reach(planes.shape[-3], settings)
    depths, cuts = {}, []
    for axis in (planes.ndim - 2, planes.ndim - 1):
        size = planes.shape[axis]
        # One halo for the model, one for filling holes, and room to reach back to the grid.
        depth = size if reach is None else 2 * reach.halo + reach.period
        shortest = min(max(depth, SHORTEST_CHUNK), size)
        chunks = ensure_minimum_chunksize(shortest, planes.chunks[axis])
        planes = planes.rechunk({axis: chunks})
        depths[axis] = depth if len(chunks) > 1 else 0
        cuts.append(chunk_cuts(chunks, depths[axis], 1 if reach is None else reach.period))
    channels = (None if one is None else _like(planes, one) for one in (alpha, sigma_map))
    overlapping = (
        None if one is None else overlap(one, depths, "none", allow_rechunk=False)
        for one in (planes, *channels)
    )
    return da.map_blocks(
        _denoise_chunk,
        *overlapping,
        noises[..., None, None, None],
        grey[..., None, None, None],
        cuts=cuts,
        settings=settings,
        chunks=planes.chunks,
        meta=np.empty(0, array_types.native_dtype(planes)),
    )


def widest_reach(channels: int, settings: Settings) -> Reach | None:
    """A reach that serves the colour and the grey model, since the data decides between them."""
    if settings.model is not None:
        return inference.reach_of(settings.model)
    on_cpu = replace(settings, device=torch.device("cpu"), backend="auto")
    reaches = [reach for c in {1, channels} if (reach := inference.reach_of(on_cpu.model_for(c)))]
    halos, periods = zip(*reaches, strict=True)
    return Reach(max(halos), int(np.lcm.reduce(periods)))


def chunk_cuts(chunks: tuple[int, ...], depth: int, period: int) -> list[tuple[Span, int]]:
    """Within each chunk and its overlap: its own pixels, and all from the patch grid's start.

    Each comes with the position of that start in the whole image.
    """
    result = []
    for stop, size in zip(accumulate(chunks), chunks, strict=True):
        origin = max(stop - size - depth, 0)
        skipped = -origin % period
        span = Span(slice(stop - size - origin, stop - origin), slice(skipped, None))
        result.append((span, origin + skipped))
    return result


@torch.no_grad()
def _denoise_chunk(
    chunk: np.ndarray,
    alpha: np.ndarray | None,
    sigma_map: np.ndarray | None,
    noises: np.ndarray,
    grey: np.ndarray,
    cuts: list[list[tuple[Span, int]]],
    settings: Settings,
    block_id: tuple[int, ...],
) -> np.ndarray:
    (down, top), (across, left) = cuts[0][block_id[-2]], cuts[1][block_id[-1]]
    if sigma_map is not None:
        check_values(sigma_map)
    pixels, alpha, sigma_map = (
        None if one is None else one[..., down.read, across.read]
        for one in (chunk, alpha, sigma_map)
    )
    out = array_types.empty_like(pixels)
    planes = tiling.Planes(pixels, alpha, sigma_map, noises[..., 0, 0, 0], grey[..., 0, 0, 0])
    for tile in tiling.denoised_tiles(planes, settings):
        tile.write(out, settings.backend, (top, left))
    return out[..., down.keep, across.keep]
