"""The "torch" backend: any device, dtype and size, in bounded memory and with no compiler."""

from patchpca.ops.backends.torch_eager.fft import stencil as stencil
from patchpca.ops.backends.torch_eager.fused import read_in as read_in
from patchpca.ops.backends.torch_eager.fused import shrink as shrink
from patchpca.ops.backends.torch_eager.fused import write_out as write_out
from patchpca.rules import RULES as RULES


def _no_reason(*_: object) -> None:
    return None


unavailable = refuses_stencil = refuses_pixels = refuses_shrink = loses_to_fft = _no_reason
