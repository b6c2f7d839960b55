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
