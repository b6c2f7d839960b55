"""Cutting planes into tiles, so that memory on the CPU or a GPU does not grow with them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from patchpca import retouch
from patchpca.arrays.method import Method, Reach
from patchpca.arrays.planes import Box, cut, extent_of, overlap, widened
from patchpca.arrays.survey import Survey, grey_planes
from patchpca.arrays.tile import Job, Tile
from patchpca.noise import multiplicative
from patchpca.ops import fused
from patchpca.retouch.tone import TONE_REACH

# A result is corrected either for clipped noise or for having been denoised as a logarithm.
_CORRECTION_REACH = max(TONE_REACH, multiplicative.REACH)


def denoise_tiles(job: Job, method: Method, layers: np.ndarray) -> None:
    """Fill `job.out`. `layers` is what `method` found out about the whole array."""
    for batch in _batches(job, method):
        for run, own in method.runs(layers[batch] if batch else layers):
            for keep, box in _boxes(job, own, layers, batch, run):
                own.fill(Tile(job, keep, box, layers[box[:-2]]))
                if job.wants_second_look:
                    again = replace(job, is_second_look=True, may_replace_out=False)
                    own.fill(Tile(again, keep, box, layers[box[:-2]]))
                    job.wants_second_look = False


def start_survey(job: Job, method: Method) -> None:
    """If all of `job` is one tile on a GPU. Its findings then arrive in the estimate's wait."""
    pixels = job.planes.pixels
    if getattr(pixels, "is_cuda", False) and not method.joins_bands:
        shape = (math.prod(pixels.shape[:-3]), *pixels.shape[-3:])
        if _fits(shape, *method.largest_tile(pixels.shape, job.settings)):
            layers = pixels.detach().reshape(shape)
            read = fused.read_in(layers, backend=job.settings.backend, survey=True)
            job.survey = Survey(read.findings, shape[2:])


def _fits(shape: tuple[int, ...], layers: int, pixels: int) -> bool:
    return shape[0] <= layers and shape[2] * shape[3] <= pixels


def _batches(job: Job, method: Method) -> Iterable[Box]:
    """Along the axes before the layers. Pictures there share a tile for as long as it has room."""
    *outer, wanted, _, _ = job.wanted
    sizes = extent_of((*outer, wanted))
    if math.prod(sizes[:-1]) == 1:
        return [tuple(outer)]
    shape = job.planes.pixels.shape
    most = 0 if method.joins_layers else method.largest_tile(shape, job.settings)[0]
    batches = [
        cut(part, max(most // math.prod(sizes[axis:]), 1)) for axis, part in enumerate(outer, 1)
    ]
    if method.joins_bands:
        batches[-1] = outer[-1:]
    return product(*batches)


def widest_halo(reach: Reach) -> int:
    """That of a tile with clipped noise and constant regions."""
    return max(reach.halo + _CORRECTION_REACH + retouch.RESULT_REACH, retouch.REACH)


def _boxes(
    job: Job, method: Method, layers: np.ndarray, batch: Box, run: slice
) -> Iterator[tuple[Box, Box]]:
    """The box that each tile of a `run` of layers gives, and the one that goes through `method`."""
    wanted, plane = overlap(job.wanted[-3], run), job.wanted[-2:]
    if wanted.start == wanted.stop:
        return
    shape = (run.stop - run.start, *tuple(job.planes.pixels.shape)[-3:])
    most, pixels = method.largest_tile(shape, job.settings)
    if wanted == run and plane == job.plane and _fits(shape, most, pixels):
        yield ((*batch, run, *plane),) * 2
        return
    grey = layers["grey"][*batch, wanted]
    is_cut = math.prod(shape[2:]) > pixels
    if is_cut and job.is_whole and shape[1] > 1 and job.settings.model is None:
        grey &= grey_planes(job.planes.at((*batch, wanted)))[..., 0, 0, 0]  # no tile sees it alone
    along, sides = method.reach(1 if grey.any() else shape[1], job.settings)
    height, width = extent_of(plane)
    cuts = [
        [part]
        if sides is None
        else cut(part, max(math.isqrt(pixels), pixels // other), sides.period)
        for part, other in zip(plane, (width, height), strict=True)
    ]
    for some, *part in product([wanted] if along is None else cut(wanted, most), *cuts):
        near = (*batch, run if along is None else widened(some, *along, run))
        box = (*near, *part)
        if sides is not None and tuple(part) != job.plane:
            box = job.widened(box, _halo(job, box, layers[near].ravel(), sides), sides.period)
        yield (*batch, some, *part), box


def _halo(job: Job, box: Box, layers: np.ndarray, reach: Reach) -> int:
    """Most tiles have nothing to retouch, and need only the method's own halo."""
    if job.settings.retouches and not layers["masked"].all():
        if job.settings.device.type != "cpu":  # looking would keep the GPU waiting
            return widest_halo(reach)
        near, backend = job.widened(box, retouch.REACH, reach.period), job.settings.backend
        pixels = job.read(near, job.settings.device).pixels.detach()
        pixels = pixels if fused.reads_in_place(pixels, backend) else pixels.float()
        if Survey(fused.survey(pixels, backend), ()).has(fused.FLAT)[~layers["masked"]].any():
            return widest_halo(reach)
    return reach.halo + _CORRECTION_REACH * any(
        noise.limits or noise.logarithm for noise in layers["noise"]
    )
