"""Stacks in Dask arrays: the same samples, slabs and windows as in memory, whatever the chunks."""

import dask
import dask.array as da
import numpy as np
from dask.array.overlap import ensure_minimum_chunksize, overlap

from patchpca import array_types
from patchpca.array_types import Array
from patchpca.arrays.inference import Settings
from patchpca.arrays.lazy import chunk_cuts, lazy_map, widest_reach
from patchpca.arrays.rereading import read_again
from patchpca.arrays.sigma_map import check_values
from patchpca.geometry import Span
from patchpca.models.slabs import SLAB, halo_of
from patchpca.stacks import methods
from patchpca.stacks.methods import Kind, Reading
from patchpca.stacks.stack import Stack, Target
from patchpca.stacks.stack_axes import StackAxes

# Shorter chunks are merged, or the halo would be most of the work.
FEWEST_SLICES, FEWEST_FRAMES, SHORTEST_SIDE = 64, 32, 512


def denoise(
    image: da.Array,
    layout: StackAxes,
    given: np.ndarray | None,
    sigma_map: Array | None,
    settings: Settings,
) -> da.Array:
    sigma_map = lazy_map(sigma_map)
    readings = {
        index: methods.read(
            layout.kind, stack, None if given is None else given[index], dask.delayed
        )
        for index, stack in layout.stacks(image, sigma_map)
    }
    # All that a chunk needs must be ready first, or Dask reads every chunk while it waits.
    readings = {
        index: da.from_delayed(dask.delayed(_boxed)(reading), (1,), object)
        for index, reading in readings.items()
    }
    # Read the image again afterwards. Sharing the first reading would hold all of it in memory.
    image = read_again(image, list(readings.values()))
    results = [
        _denoise_chunks(layout.kind, stack, readings[index], settings)
        for index, stack in layout.stacks(image, sigma_map)
    ]
    for size in reversed(layout.by_stack(layout.axes.planes(image)).shape[:-4]):
        results = [
            da.stack(results[start : start + size]) for start in range(0, len(results), size)
        ]
    return layout.axes.assemble(da.moveaxis(results[0], -4, layout.along), image)


def _margins(
    kind: Kind, shape: tuple[int, ...], settings: Settings
) -> dict[int, tuple[int, int, int]]:
    """For each axis that may be cut: its shortest chunk, its overlap and its grid's period."""
    if kind == "video":
        from patchpca.stacks.video import WINDOW

        return {0: (FEWEST_FRAMES, WINDOW, 1)}
    reach = widest_reach(shape[1], settings)
    assert reach is not None
    sides = dict.fromkeys((2, 3), (SHORTEST_SIDE, 2 * reach.halo + reach.period, reach.period))
    if kind == "spectra":
        return sides
    return {0: (FEWEST_SLICES, halo_of(settings.quality, 0) + 2 * SLAB, 1), **sides}


def _denoise_chunks(kind: Kind, stack: Stack, reading: da.Array, settings: Settings) -> da.Array:
    shape, margins = stack.pixels.shape, _margins(kind, stack.pixels.shape, settings)
    chunks, depths, cuts = {1: -1}, {}, []
    for axis in (0, 2, 3):
        shortest, depth, period = margins.get(axis, (shape[axis], 0, 1))
        shortest = min(max(shortest, depth), shape[axis])
        chunks[axis] = own = ensure_minimum_chunksize(shortest, stack.pixels.chunks[axis])
        depths[axis] = depth if len(own) > 1 else 0
        cuts.append(chunk_cuts(own, depths[axis], period))
    pixels, *others = (None if one is None else one.rechunk(chunks) for one in stack)
    assert pixels is not None
    overlapping = (
        None if one is None else overlap(one, depths, "none", allow_rechunk=False)
        for one in (pixels, *others)
    )
    return da.map_blocks(
        _denoise_chunk,
        *overlapping,
        reading,
        cuts=cuts,
        settings=settings,
        chunks=pixels.chunks,
        meta=np.empty(0, array_types.native_dtype(pixels)),
    )


def _boxed(reading: Reading) -> np.ndarray:
    box = np.empty(1, object)
    box[0] = reading
    return box


def _denoise_chunk(
    pixels: np.ndarray,
    alpha: np.ndarray | None,
    sigma_map: np.ndarray | None,
    reading: np.ndarray,
    cuts: list[list[tuple[Span, int]]],
    settings: Settings,
    block_id: tuple[int, ...],
) -> np.ndarray:
    spans, origin = zip(
        *(own[block_id[axis]] for own, axis in zip(cuts, (0, 2, 3), strict=True)), strict=True
    )
    if sigma_map is not None:
        check_values(sigma_map)
    stack = Stack(pixels, alpha, sigma_map).part(*(span.read for span in spans))
    keep = tuple(span.keep for span in spans)
    out = array_types.empty_like(stack.part(*keep).pixels)
    methods.denoise(stack, reading[0], Target(out, keep, origin), settings)
    return out
