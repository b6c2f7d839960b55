"""NumPy arrays and torch tensors, which are denoised at once."""

import math

import numpy as np
from torch import Tensor

from patchpca.arrays.cutting import denoise_tiles
from patchpca.arrays.method import Group, Method
from patchpca.arrays.planes import Planes, whole_box
from patchpca.arrays.settings import Settings
from patchpca.arrays.source import Source
from patchpca.arrays.survey import Survey, grey_planes
from patchpca.arrays.tile import Job
from patchpca.ops import fused
from patchpca.support import array_types
from patchpca.support.array_types import Array
from patchpca.support.precision import plain_torch


def analyse_in_memory(source: Source, method: Method, planes: Planes | None = None) -> np.ndarray:
    """The `fields` of each layer."""
    planes, given = planes or source.planes(), source.given
    *batch, count, height, width = planes.extent
    layers, step = np.empty((*batch, count), method.fields), method.group_size or count
    has_map = planes.sigma_map is not None
    for index in (
        np.ndindex(*batch[: len(batch) - method.joins_bands]) if method.joins_layers else [()]
    ):
        for start in range(0, count, step):
            leaders, own = min(start, method.leaders), (*index, ..., slice(start, start + step))
            part = (*index, ..., slice(start - leaders, start + step), *(slice(None),) * 3)
            samples = method.samples(planes.at(part), given is None)
            noises = None if given is None else given[own]
            group = Group(samples, leaders, noises, (height, width), has_map)
            layers[own] = method.analyse(group._replace(shape=layers[own].shape))
    return layers


def denoise_in_memory(source: Source, method: Method, settings: Settings) -> Array:
    image, axes = source.image, source.axes
    with plain_torch(settings.device, source.wants_gradient):
        planes, out = source.planes(), array_types.empty_like(image)
        pixels, box = planes.pixels, whole_box(planes.extent)
        target = axes.layered(axes.grouped(axes.arranged(out)))
        job = Job(
            planes, box, target, box, settings, planes.extent, source.numbering(planes.extent)
        )
        job.may_replace_out = not axes.has_alpha
        most, largest = (
            (0, 0) if method.joins_bands else method.largest_tile(pixels.shape, settings)
        )
        is_cut = math.prod(pixels.shape[-2:]) > largest
        is_one_tile = not is_cut and math.prod(pixels.shape[:-3]) <= most
        if source.given is None and is_one_tile and getattr(pixels, "is_cuda", False):
            read = fused.read_in(
                pixels.detach().flatten(0, -4), backend=settings.backend, survey=True
            )
            job.survey = Survey(
                read.findings, pixels.shape[-2:]
            )  # first, to share the estimate's wait
        layers = analyse_in_memory(source, method, planes)
        if is_cut and pixels.shape[-3] > 1 and settings.model is None:
            layers["grey"] &= grey_planes(planes)[..., 0, 0, 0]  # which no tile can see alone
        denoise_tiles(job, method, layers)
        if job.out is not target:
            out = (
                job.out.view(out.shape)
                if isinstance(out, Tensor)
                else job.out.view(out.shape).numpy()
            )
        if axes.has_alpha:
            axes.alpha(axes.arranged(out))[...] = axes.alpha(axes.arranged(image))
    return array_types.in_byte_order_of(image, out)
