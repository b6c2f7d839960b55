"""Finding out what special pixels there are, so that an image without any pays nothing for them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchpca.array_types import Array, as_tensor
from patchpca.geometry import spans
from patchpca.ops import fused
from patchpca.ops.fused import SURVEY_BOX


class Findings(NamedTuple):
    """The survey's bits for each box of some planes."""

    boxes: np.ndarray  # (..., rows, columns)
    origin: tuple[int, int] = (0, 0)  # the pixel at which the first box starts

    def within(self, planes: list[tuple[int, ...]], down: slice, across: slice) -> "Findings":
        """Those of a tile of some of the planes, counted from the tile's first pixel."""
        rows, cols = (
            slice(part.start // SURVEY_BOX, -(-part.stop // SURVEY_BOX)) for part in (down, across)
        )
        boxes = np.stack([self.boxes[index][rows, cols] for index in planes])
        return Findings(boxes, (-(down.start % SURVEY_BOX), -(across.start % SURVEY_BOX)))

    def has(self, bit: int) -> bool:
        return bool((self.boxes & bit).any())

    def around(self, bit: int, margin: int) -> tuple[slice, ...]:
        """The rows and the columns that lie within `margin` of a box with this bit."""
        found = np.nonzero(self.boxes & bit)[-2:]
        return tuple(
            slice(
                max(start + int(boxes.min()) * SURVEY_BOX - margin, 0),
                start + (int(boxes.max()) + 1) * SURVEY_BOX + margin,
            )
            for start, boxes in zip(self.origin, found, strict=True)
        )


class Survey:
    """A survey of `planes` (..., c, H, W), under way. A pixel under alpha 0 counts as a hole.

    A GPU sends the findings to the host without a wait. If the noise estimate waits for the GPU
    in the meantime, `findings` does not have to.
    """

    def __init__(self, planes: Tensor, alpha: Tensor | None, backend: str) -> None:
        parts = [fused.survey(part, backend) for part in _batches(planes.detach())]
        boxes = parts[0] if len(parts) == 1 else torch.cat(parts)
        boxes = boxes.view(*planes.shape[:-3], *boxes.shape[1:])
        if alpha is not None:
            boxes |= fused.HOLE * (alpha == 0).any((-2, -1))[..., None].to(torch.uint8)
        self._boxes = boxes.to("cpu", non_blocking=boxes.is_cuda)
        self._arrived = None
        if boxes.is_cuda:
            self._arrived = torch.cuda.current_stream(boxes.device).record_event()

    def findings(self) -> Findings:
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        return Findings(np.array(self._boxes.tolist(), np.uint8))


def _batches(planes: Tensor) -> Iterator[Tensor]:
    """Views (N, c, H, W) of all the planes in order, as few as their layout allows."""
    try:
        yield planes.view(-1, *planes.shape[-3:])
    except RuntimeError:
        for part in planes:
            yield from _batches(part)


def grey_planes(planes: Array, alpha: Array | None) -> np.ndarray:
    """Which of `planes` (..., c, H, W) repeat one channel wherever `alpha` is not 0."""
    batch, (height, width) = planes.shape[:-3], planes.shape[-2:]
    glance = np.s_[:, :: height // 8 + 1, :: width // 8 + 1]
    parts = [glance, *(np.s_[:, span.write] for span in spans(height, 2**20 // width + 1))]

    def repeats(index: tuple[int, ...], part: tuple[slice, ...]) -> bool:
        x = as_tensor(planes[index][part])
        x = x if x.is_floating_point() else x.long()  # few operators take the wider unsigned types
        same = (x[1:] == x[:1]) | (x[1:].isnan() & x[:1].isnan())
        return bool((same if alpha is None else same | (as_tensor(alpha[index][part]) == 0)).all())

    grey = [all(repeats(index, part) for part in parts) for index in np.ndindex(batch)]
    return np.reshape(grey, batch)
