"""NumPy arrays and torch tensors, which are denoised at once."""

import numpy as np
from torch import Tensor

from patchpca.arrays.cutting import denoise_tiles, start_survey
from patchpca.arrays.method import Group, Method
from patchpca.arrays.planes import Planes, whole_box
from patchpca.arrays.settings import Settings
from patchpca.arrays.source import Source
from patchpca.arrays.tile import Job
from patchpca.support import array_types
from patchpca.support.array_types import Array
from patchpca.support.precision import plain_torch


def analyse_in_memory(source: Source, method: Method, planes: Planes | None = None) -> np.ndarray:
    """The `fields` of each layer."""
    planes, given = planes or source.planes(), source.given
    *batch, count, height, width = planes.extent
    size, has_map = (height, width), planes.sigma_map is not None
    if not method.joins_layers:
        return method.analyse(Group(method.samples(planes, given is None), 0, given, size, has_map))
    layers, step = np.empty((*batch, count), method.fields), method.group_size or count
    for index in np.ndindex(*batch[: len(batch) - method.joins_bands]):
        for start in range(0, count, step):
            leaders, own = min(start, method.leaders), (*index, ..., slice(start, start + step))
            part = (*index, ..., slice(start - leaders, start + step), *(slice(None),) * 3)
            samples = method.samples(planes.at(part), given is None)
            noises = None if given is None else given[own]
            group = Group(samples, leaders, noises, size, has_map, shape=layers[own].shape)
            layers[own] = method.analyse(group)
    return layers


def denoise_in_memory(source: Source, method: Method, settings: Settings) -> Array:
    image, axes = source.image, source.axes
    with plain_torch(settings.device, source.wants_gradient):
        planes, out = source.planes(), array_types.empty_like(image)
        extent, target = planes.extent, axes.planes(out)
        box = whole_box(extent)
        job = Job(planes, box, target, box, settings, extent, source.numbering(extent))
        job.may_replace_out, job.is_whole = not axes.has_alpha, True
        if source.given is None:
            start_survey(job, method)
        denoise_tiles(job, method, analyse_in_memory(source, method, planes))
        if job.out is not target:
            result = job.out.view(out.shape)
            out = result if isinstance(out, Tensor) else result.numpy()
        if axes.has_alpha:
            axes.alpha(axes.arranged(out))[...] = axes.alpha(axes.arranged(image))
    return array_types.in_byte_order_of(image, out)
