"""The blank rectangle of `--noise-from`."""

import re
from typing import NamedTuple, Self

import numpy as np

from patchpca.files import convert


class Region(NamedTuple):
    """In pixels from the top left corner of the picture as it is shown."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(",".join([r"\s*([0-9]{1,9})\s*"] * 4), text)
        if not found or not int(found[3]) * int(found[4]):
            raise ValueError(f"--noise-from takes X,Y,W,H, such as 20,40,96,96, not '{text}'")
        return cls(*map(int, found.groups()))

    def stored(self, size: tuple[int, ...], orientation: int) -> tuple[slice, slice]:
        """Its rows and columns in a plane of this `size`, which is shown in an EXIF orientation."""
        grids = np.broadcast_arrays(*np.indices(size, sparse=True))
        rows, cols = (convert.upright(grid, orientation) for grid in grids)
        right, bottom, (height, width) = self.x + self.width, self.y + self.height, rows.shape
        if right > width or bottom > height:
            raise ValueError(
                f"--noise-from reaches to {right},{bottom}, and it is {width}×{height}"
            )
        corners = [self.y, bottom - 1], [self.x, right - 1]
        (top, low), (left, far) = (sorted(grid[corners].tolist()) for grid in (rows, cols))
        return slice(top, low + 1), slice(left, far + 1)
