"""The "torch" backend: any device, dtype and size, in bounded memory and with no compiler."""

from torch import Tensor

from patchpca.ops.backends.torch_eager.fft import stencil as stencil
from patchpca.ops.backends.torch_eager.fused import read_in as read_in
from patchpca.ops.backends.torch_eager.fused import shrink as shrink
from patchpca.ops.backends.torch_eager.fused import write_out as write_out
from patchpca.rules import RULES as RULES
from patchpca.rules import Rule


def unavailable() -> None:
    return None


def refuses_stencil(x: Tensor, side: int) -> None:
    return None


def refuses_pixels(x: Tensor) -> None:
    return None


def refuses_shrink(x: Tensor, rule: Rule) -> None:
    return None


def loses_to_fft(x: Tensor, side: int) -> bool:
    return False
