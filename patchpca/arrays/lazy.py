"""Dask arrays: the same samples, halo and patch grid as in memory, whatever the chunks."""

from itertools import accumulate

import dask.array as da
import numpy as np
import torch
from dask.array.overlap import ensure_minimum_chunksize, overlap
from dask.graph_manipulation import bind

from patchpca import array_types
from patchpca.arrays import inference, tiling
from patchpca.arrays.inference import Reach, Settings
from patchpca.arrays.planes import Axes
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


def denoise(image: da.Array, axes: Axes, noises: np.ndarray | None, settings: Settings) -> da.Array:
    """`noises` has an entry for each plane, or is None to estimate them."""
    planes = axes.planes(image).rechunk({-3: -1})
    per_plane = planes.chunks[:-3]
    surveys = []
    if noises is None:
        surveys.append(lazy_noises := estimate_planes(planes, axes.visibility(image)))
    else:
        lazy_noises = da.from_array(noises, per_plane, name=False)
    if tiling.may_be_grey(planes, settings):
        surveys.append(grey := _grey_planes(planes))
    else:
        grey = da.zeros(planes.shape[:-3], dtype=bool, chunks=per_plane)
    if surveys:
        # Read the image again afterwards. Sharing the first reading would hold all of it in memory.
        image = bind(image, surveys)
        planes = axes.planes(image).rechunk({-3: -1})

    result = _denoise_chunks(planes, lazy_noises, grey, settings)
    return axes.assemble(result, image).astype(image.dtype).rechunk(image.chunks)


def _grey_planes(planes: da.Array) -> da.Array:
    chunks = (*planes.chunks[:-3], 1, 1, 1)
    return planes.map_blocks(_grey_chunk, chunks=chunks, meta=np.empty(0, bool)).all(_PLANE_AXES)


def _grey_chunk(chunk: np.ndarray) -> np.ndarray:
    return tiling.grey_planes(chunk)[..., None, None, None]


def _denoise_chunks(
    planes: da.Array, noises: da.Array, grey: da.Array, settings: Settings
) -> da.Array:
    reach = _widest_reach(planes.shape[-3], settings)
    depths, chunk_spans = {}, []
    for axis in (planes.ndim - 2, planes.ndim - 1):
        size = planes.shape[axis]
        # One halo for the model, one for filling holes, and room to reach back to the grid.
        depth = size if reach is None else 2 * reach.halo + reach.period
        shortest = min(max(depth, SHORTEST_CHUNK), size)
        chunks = ensure_minimum_chunksize(shortest, planes.chunks[axis])
        planes = planes.rechunk({axis: chunks})
        depths[axis] = depth if len(chunks) > 1 else 0
        chunk_spans.append(_chunk_spans(chunks, depths[axis], 1 if reach is None else reach.period))
    return da.map_blocks(
        _denoise_chunk,
        overlap(planes, depths, "none", allow_rechunk=False),
        noises[..., None, None, None],
        grey[..., None, None, None],
        chunk_spans=chunk_spans,
        settings=settings,
        chunks=planes.chunks,
        meta=np.empty(0, array_types.native_dtype(planes)),
    )


def _widest_reach(channels: int, settings: Settings) -> Reach | None:
    """A reach that serves the colour and the grey model, since the data decides between them."""
    if settings.model is not None:
        return inference.reach_of(settings.model)
    on_cpu = Settings(1, settings.quality, None, torch.device("cpu"), "auto")
    reaches = [reach for c in {1, channels} if (reach := inference.reach_of(on_cpu.model_for(c)))]
    halos, periods = zip(*reaches, strict=True)
    return Reach(max(halos), int(np.lcm.reduce(periods)))


def _chunk_spans(chunks: tuple[int, ...], depth: int, period: int) -> list[Span]:
    """Within each chunk and its overlap: its own pixels, and all from the patch grid's start."""
    result = []
    for stop, size in zip(accumulate(chunks), chunks, strict=True):
        origin = max(stop - size - depth, 0)
        result.append(
            Span(slice(stop - size - origin, stop - origin), slice(-origin % period, None))
        )
    return result


@torch.no_grad()
def _denoise_chunk(
    chunk: np.ndarray,
    noises: np.ndarray,
    grey: np.ndarray,
    chunk_spans: list[list[Span]],
    settings: Settings,
    block_id: tuple[int, ...],
) -> np.ndarray:
    down, across = chunk_spans[0][block_id[-2]], chunk_spans[1][block_id[-1]]
    planes = chunk[..., down.read, across.read]
    out = array_types.empty_like(planes)
    tiles = tiling.denoised_tiles(planes, noises[..., 0, 0, 0], grey[..., 0, 0, 0], settings)
    for place, values in tiles:
        tiling.write(out[place], values)
    return out[..., down.keep, across.keep]
