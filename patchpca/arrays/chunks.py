"""Dask arrays: the same samples, halos and grids as in memory, whatever the chunks."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.overlap import ensure_minimum_chunksize, overlap

from patchpca.arrays import alpha, pictures, untrusted
from patchpca.arrays.cutting import denoise_tiles, widest_halo
from patchpca.arrays.method import Group, Method
from patchpca.arrays.planes import Planes, whole_box, widened, with_channels, within
from patchpca.arrays.settings import Settings
from patchpca.arrays.source import Source, check_sigma
from patchpca.arrays.survey import grey_planes
from patchpca.arrays.tile import Job
from patchpca.support import array_types
from patchpca.support.dask_private import read_again
from patchpca.support.precision import CPU, plain_torch

# Chunks are merged until they have this many layers for each one of their overlap.
LAYERS_PER_OVERLAP = 4
_DEEP_ENOUGH = 64  # layers, beyond which merging would cost too much memory


def _planes(source: Source, method: Method) -> Planes:
    """Small chunks of pictures are merged. Those of a stack have enough layers to be large."""
    planes = source.planes()
    *leading, _, rows, cols = planes.pixels.chunks
    if method.joins_layers:
        return planes
    room = pictures.CPU_TILE // math.prod(map(max, leading))

    def merged(own: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
        side = min(pictures.CHUNK_SIDE, math.isqrt(room), room // max(other), sum(own))
        return ensure_minimum_chunksize(side, own) if 2 * max(own) <= side else own

    return planes.map(lambda one: one.rechunk({-2: merged(rows, cols), -1: merged(cols, rows)}))


def analyse_chunks(source: Source, method: Method) -> da.Array:
    """The `fields` of each layer, as a lazy array (..., layers, 1, 1, 1) of one chunk."""
    planes = _planes(source, method)
    *batch, count = planes.extent[:-2]
    chunks = spans = planes.pixels.chunks[:-3]
    taken = np.arange(count)
    if method.joins_layers:  # each group gets a chunk, which begins with a copy of its leaders
        step = method.group_size or count
        groups = [taken[max(at - method.leaders, 0) : at + step] for at in range(0, count, step)]
        steps = (*[1] * (len(batch) - method.joins_bands), *[-1] * method.joins_bands, step)
        chunks = da.core.normalize_chunks(steps, (*batch, count))
        lengths = tuple(map(len, groups)) if len(groups) > 1 else -1  # which may be sampled too
        taken, spans = np.concatenate(groups), (*chunks[:-1], lengths)

    def grouped(sample: da.Array) -> da.Array:
        sample = sample if len(taken) == count else sample[..., taken, :, :, :]
        return sample.rechunk((*spans, -1, -1, -1))

    samples = [one.map(grouped) for one in method.samples(planes, source.given is None)]
    given = source.given
    layers = da.map_blocks(
        partial(_analyse_group, method, planes.extent[-2:], planes.sigma_map is not None),
        None if given is None else da.from_array(given, chunks, name=False)[..., None, None, None],
        *(part for sample in samples for part in sample),
        chunks=(*chunks, 1, 1, 1),
        meta=np.empty(0, method.fields),
    )
    layers = layers.rechunk(-1)
    if source.axes.guessed_alpha:
        layers = layers.map_blocks(
            _with_alpha_checked, source.alpha_sample().rechunk(-1), meta=np.empty(0, method.fields)
        )
    return layers


def _with_alpha_checked(layers: np.ndarray, sample: np.ndarray) -> np.ndarray:
    alpha.check(sample)
    return layers


def _analyse_group(
    method: Method, size: tuple[int, ...], has_map: bool, given: Any, *parts: Any, block_info: Any
) -> np.ndarray:
    block_id, shape = block_info[None]["chunk-location"], block_info[None]["chunk-shape"]
    batch = (0,) * (len(block_id) - 4 - method.joins_bands) * method.joins_layers
    samples = [Planes(*parts[at : at + 3]).at(batch) for at in range(0, len(parts), 3)]
    given = None if given is None else given[(*batch, ..., 0, 0, 0)]
    leaders = method.leaders if block_id[-4] else 0
    with plain_torch(CPU):
        group = Group(samples, leaders, given, size, has_map, True, shape[len(batch) : -3])
        layers = method.analyse(group)
    return layers[(*[None] * len(batch), ..., None, None, None)]


def denoise_chunks(source: Source, method: Method, settings: Settings) -> da.Array:
    image, layers, planes = source.image, analyse_chunks(source, method), _planes(source, method)
    depths = _depths(method, planes, settings)
    may_be_grey = planes.pixels.shape[-3] > 1 and settings.model is None
    layers = layers.map_blocks(
        _with_grey,
        grey_planes(planes).rechunk(-1) if may_be_grey else False,
        meta=np.empty(0, method.fields),
    )
    # Sharing the first reading would hold all of the image in memory until it has been analysed.
    again = read_again([image, source.visible], layers)
    source = source._replace(image=again[0], visible=again[1])

    planes, chunks = _planes(source, method), []
    for axis, (depth, size) in enumerate(zip(depths, planes.extent, strict=True), -len(depths)):
        own = planes.pixels.chunks[axis - (axis < -2)]
        shortest = max(depth, min(depth * LAYERS_PER_OVERLAP, _DEEP_ENOUGH) if axis == -3 else 0)
        chunks.append(ensure_minimum_chunksize(min(shortest, size), own) if depth else own)
    depths = [depth * (len(own) > 1) for depth, own in zip(depths, chunks, strict=True)]
    planes = planes.map(lambda one: da.asarray(one).rechunk((*chunks[:-2], -1, *chunks[-2:])))
    margins = (*depths[:-2], 0, *depths[-2:])
    whole = Job(
        Planes(None), (), None, (), settings, planes.extent, source.numbering(planes.extent)
    )
    result = da.map_blocks(
        partial(_denoise_chunk, method, whole, depths),
        layers,
        *planes.map(lambda one: overlap(one, margins, "none", allow_rechunk=False)),
        chunks=planes.pixels.chunks,
        meta=np.empty(0, array_types.native_dtype(image)),
    )
    result = source.axes.assembled(result, source.axes.arranged(source.image))
    return result.astype(image.dtype).rechunk(image.chunks)


def _with_grey(layers: np.ndarray, grey: Any) -> np.ndarray:
    layers = layers.copy()
    layers["grey"] &= grey
    return layers


def _depths(method: Method, planes: Planes, settings: Settings) -> list[int]:
    """How far a chunk has to see into its neighbours along each axis of a box."""
    extent = planes.extent
    along, sides = method.reach(1, settings)  # the grey model looks furthest
    depths = [0] * (len(extent) - 3) + [extent[-3] if along is None else sum(along) - 1]
    if method.joins_bands:
        depths[-2] = extent[-4]
    if sides is None:
        return [*depths, *extent[-2:]]
    reaches = sides, pictures.Pictures().reach(1, settings)[1] or sides  # a lone slice is a picture
    halo = max(widest_halo(reach) + 2 * reach.period for reach in reaches)
    guessing = untrusted.reach(method.joins_layers, planes.sigma_map is not None)
    return [*depths, *[halo + guessing + untrusted.SQUARE] * 2]


def _denoise_chunk(
    method: Method,
    whole: Job,
    depths: list[int],
    layers: np.ndarray,
    *parts: Any,
    block_info: Any,
) -> np.ndarray:
    planes, places = Planes(*parts), block_info[None]["array-location"]
    own = tuple(slice(*ends) for ends in (*places[:-3], *places[-2:]))
    held = tuple(map(widened, own, depths, [1] * len(own), whole_box(whole.extent)))
    if planes.sigma_map is not None:
        check_sigma(planes.sigma_map)
    period = (method.reach(1, whole.settings)[1] or (0, 1))[1]  # tiles start on the grid
    wanted = (*own[:-2], *(slice(part.start // period * period, part.stop) for part in own[-2:]))
    out = array_types.empty_like(planes.part(within(wanted, held)).pixels)
    with plain_torch(whole.settings.device):
        job = replace(whole, planes=planes, held=held, out=out, wanted=wanted)
        denoise_tiles(job, method, layers[..., 0, 0, 0])
    return out[with_channels(within(own, wanted))]
