"""One module per backend. A backend knows tensors, and nothing of models, borders or gradients."""

from typing import NamedTuple

from torch import Tensor

from patchpca.geometry import Crop
from patchpca.rules import Rule


class Failure(str):
    """A reason to pass over a backend that is a fault, not a limit, and so earns a warning."""


class ShrinkCall(NamedTuple):
    """The operands of `shrink`."""

    x: Tensor
    rows: Tensor  # the source pixel of each row of the extended image, which is a whole patch grid
    cols: Tensor
    sigma: Tensor  # (N or 1, 1, 1), or one for each patch
    rule: Rule
    stride: int
    crop: Crop


class Coarse(NamedTuple):
    """The change that a pass made to the means of scale × scale blocks."""

    change: Tensor  # (N, C, h, w), contiguous
    scale: int  # 2 or 4


class ReadCall(NamedTuple):
    """The operands of `read_in`. Beside the means, it fills those of the first three it gets."""

    planar: Tensor | None
    levels: Tensor | None
    findings: Tensor | None
    pixels: Tensor
    scale: int = 4
    coarse: Coarse | None = None
    curve: Tensor | None = None


class Levels(NamedTuple):
    """A map whose RMS under a patch multiplies that patch's σ."""

    values: Tensor  # (N or 1, 1, h, w), contiguous
    shift: int  # pixel i has entry i >> shift, or the last one if there is no such entry


class Fusion(NamedTuple):
    """What `shrink` does besides, with a `SeparableRule` and a contiguous image."""

    coarse: Coarse | None = None  # enlarged, and added to the image as it is read
    levels: Levels | None = None
    feedback: tuple[Tensor, Tensor] | None = None  # the noisy image, and the share to mix back in
    change_only: bool = False  # write the result minus what was read; excludes `feedback`


UNFUSED = Fusion()


class Rounding(NamedTuple):
    """How a result becomes integers.

    The dither of pixel (y, x) in image n has the phase `phase + n·image_step + y·row_step +
    x·col_step`, in units of 2⁻³² of a turn.
    """

    lowest: int  # float16 too is held within these; wider floats ignore them
    highest: int
    phase: int
    image_step: int
    row_step: int
    col_step: int
    standalone: int  # 1 if the result itself shifts the phase of each box
