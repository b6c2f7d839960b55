"""Finding out what special pixels there are, so that an image without any pays nothing for them."""

from collections.abc import Iterator
from functools import cached_property, lru_cache, reduce
from operator import iadd, or_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchpca.arrays.planes import Box, Planes, widened
from patchpca.geometry import spans
from patchpca.noise.sampling import BLOCK
from patchpca.ops.fused import SURVEY_BOX, top_prominence
from patchpca.support.array_types import Array, is_lazy
from patchpca.support.precision import as_signed

_top_of_one_box = lru_cache(top_prominence)


class Survey:
    """The findings of `fused.survey` for planes of `size`, which a GPU sends without a wait."""

    def __init__(self, findings: Any, size: tuple[int, ...]) -> None:
        self.size, self._findings, self._arrived = size, findings, None
        self._layers: list[list[int]] | None = None
        if findings.is_cuda:
            self._findings = findings.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(findings.device).record_event()

    def is_under_way(self) -> bool:
        return self._arrived is not None and not self._arrived.query()

    def _by_layer(self) -> list[list[int]]:
        """As Python's numbers, since NumPy would take longer over a small image than a kernel."""
        if self._layers is None:
            if self._arrived is not None and self.is_under_way():
                self._arrived.synchronize()
            self._layers = [reduce(iadd, rows) for rows in self._findings.tolist()]
        return self._layers

    @cached_property
    def _boxes(self) -> np.ndarray:
        return np.array(self._by_layer(), np.int32).reshape(self._findings.shape)

    def layers_with(self, bit: int) -> list[bool]:
        return [reduce(or_, boxes) & bit > 0 for boxes in self._by_layer()]

    def greatest_prominence(self) -> float:
        return float(_top_of_one_box(max(map(max, self._by_layer()))))

    def has(self, bit: int) -> np.ndarray:
        """(N, rows, columns): which boxes have this bit."""
        return (self._boxes & bit).astype(bool)

    def prominence(self) -> np.ndarray:
        """(N, rows, columns): the greatest `prominence` of a pixel in each box."""
        return top_prominence(self._boxes)

    def around(self, boxes: np.ndarray, margin: int = 0) -> Box:
        """The rows and the columns that lie within `margin` of the chosen `boxes`."""
        ends = ((int(one.min()), int(one.max()) + 1) for one in np.nonzero(boxes)[-2:])
        return tuple(
            widened(slice(first * SURVEY_BOX, last * SURVEY_BOX), margin, BLOCK, slice(0, size))
            for (first, last), size in zip(ends, self.size, strict=True)
        )

    def strips(self, boxes: np.ndarray) -> Iterator[Box]:
        """`around` for each row of the chosen `boxes`."""
        rows = np.arange(boxes.shape[1])[:, None]
        return (self.around(boxes & (rows == row)) for row in np.flatnonzero(boxes.any((0, 2))))


def grey_planes(planes: Planes) -> Array:
    """(..., 1, 1, 1): which of `planes` repeat one channel wherever they are visible."""
    if is_lazy(planes.pixels):
        parts = Planes(*planes[:2]).map(
            lambda one: one.rechunk((*planes.pixels.chunks[:-3], -1, *planes.pixels.chunks[-2:]))
        )
        chunks = (*planes.pixels.chunks[:-3], 1, 1, 1)
        each = parts.pixels.map_blocks(
            lambda *own: grey_planes(Planes(*own)),
            parts.visible,
            chunks=chunks,
            meta=np.empty(0, bool),
        )
        return each.all((-2, -1), keepdims=True)
    height, width = planes.pixels.shape[-2:]
    glance = np.s_[..., :: height // 8 + 1, :: width // 8 + 1]
    strips = (np.s_[..., span.write, :] for span in spans(height, 2**20 // width + 1))
    grey = np.ones((*planes.pixels.shape[:-3], 1, 1, 1), bool)
    for part in (glance, *strips):
        if grey.any():
            grey &= ~np.array(_have_colour(planes.at(part)).tolist())
    return grey


def _have_colour(planes: Planes) -> Array:
    x: Array = as_signed(planes.pixels) if isinstance(planes.pixels, Tensor) else planes.pixels
    first, others = x[..., :1, :, :], x[..., 1:, :, :]
    differ = (others != first) & ((others == others) | (first == first))  # two NaNs are alike
    if planes.visible is not None:
        differ &= planes.visible[..., :1, :, :] != 0
    return differ.any((-3, -2, -1), keepdims=True)
