"""Putting a denoised tile into the result, in the image's own type."""

import torch
from torch import Tensor

from patchpca.ops import fused
from patchpca.precision import as_signed
from patchpca.torch_private import untraced


def write(
    out: Tensor,
    original: Tensor,
    result: Tensor,
    holes: Tensor | None,
    origin: tuple[int, int],
    backend: str,
) -> None:
    """Fill `out` (N, c, h, w) with `result`, except that `holes` keep their `original` pixels."""
    if not untraced(result):
        if out.dtype == torch.float16:  # an overshoot must not become infinite
            result = result.clamp(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
        out.copy_(result if holes is None else original.where(holes, result.to(out.dtype)))
        return
    near = out if out.device == result.device else torch.empty_like(out, device=result.device)
    fused.write_out(near, original, result, origin, backend)
    if holes is not None:
        torch.where(holes, as_signed(original), as_signed(near), out=as_signed(near))
    if near is not out:
        out.copy_(near)
