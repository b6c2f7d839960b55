"""Recognising grey pictures that are stored as RGB, whose channels share one noise."""

from torch import Tensor

from patchpca.array_types import Array, as_tensor
from patchpca.geometry import spans


def is_grey(plane: Array) -> bool:
    """Whether the channels of `plane` (c, H, W) are copies of one."""
    _, height, width = plane.shape
    glance = plane[:, :: height // 8 + 1, :: width // 8 + 1]
    bands = (plane[:, span.write] for span in spans(height, 2**20 // width + 1))
    return _repeats(as_tensor(glance)) and all(_repeats(as_tensor(band)) for band in bands)


def _repeats(x: Tensor) -> bool:
    x = x if x.is_floating_point() else x.long()  # few operators take the wider unsigned types
    return bool(((x[1:] == x[:1]) | (x[1:].isnan() & x[:1].isnan())).all())
