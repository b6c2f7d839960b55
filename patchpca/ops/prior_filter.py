"""A prior at stride 1 as one `stencil`: when that is possible, and the taps kept for it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from patchpca.ops.stencil_op import stencil
from patchpca.ops.taps import TapMaker, patch_matrix
from patchpca.ops.valid_border import Rim, rim_pays
from patchpca.support.precision import no_autocast
from patchpca.support.torch_private import edit_count, reuse_key, unobserved

# The taps, the bias, and under the "valid" border a rim for each σ.
Maps = tuple[Tensor, Tensor, Iterable[Rim]]


class PriorFilter:
    """`state` is the prior's mean, eigenvalues and eigenvectors."""

    def __init__(self, state: list[Tensor], patch_size: int) -> None:
        mean, eigenvalues, basis = state
        with torch.inference_mode(False):
            self.maker = TapMaker(mean, eigenvalues, basis, patch_size)
        self._made_from = [(part, edit_count(part)) for part in state]
        self._last: tuple[object, Maps] | None = None
        self.derived: dict[str, Any] = {}  # whatever else follows from the state, for its users

    def is_stale(self, state: list[Tensor]) -> bool:
        """Whether a tensor has been replaced or edited since. Traced code cannot ask."""
        if not torch.compiler.is_compiling():
            for part, (old, edits) in zip(state, self._made_from, strict=True):
                if part is not old or edit_count(part) != edits:
                    return True
        return False

    def serves(self, x: Tensor, sigma: float | Tensor, stride: int, border: str) -> bool:
        """Whether the call is one filter for each image, and faster so than patch by patch."""
        images, p = x.shape[0], self.maker.patch_size
        if stride > 1 or not images:
            return False
        if isinstance(sigma, Tensor):
            if sigma.shape[2:] != (1, 1):
                return False
            images = images if sigma.shape[0] == 1 else 1  # that share their taps
        if border != "valid" or p == 1:
            return True
        return rim_pays(images * (x.shape[2] - p + 1) * (x.shape[3] - p + 1), x.shape, p)

    def __call__(
        self, x: Tensor, sigma: float | Tensor, components: slice | None, border: str, backend: str
    ) -> Tensor:
        has_rim = border == "valid" and self.maker.patch_size > 1
        taps, bias, rims = self._maps(x, sigma, components, has_rim)
        out = stencil(x, taps, bias, "zero" if border == "valid" else border, backend)
        for index, rim in enumerate(rims):
            images = slice(None) if len(taps) == 1 else slice(index, index + 1)
            with no_autocast(x):
                rim.redo(out[images], x[images])
        return out

    def _maps(
        self, x: Tensor, sigma: float | Tensor, components: slice | None, has_rim: bool
    ) -> Maps:
        """They are kept from the last call if σ is the same number."""
        if isinstance(sigma, Tensor) and sigma.is_cpu and sigma.numel() == 1 and unobserved(sigma):
            sigma = abs(sigma.item())
        rims = self._rims(x, sigma, components) if has_rim else ()
        if isinstance(sigma, Tensor) or (context := reuse_key(x)) is None:
            return *self.maker(sigma, components, x.dtype), rims
        # Taps that were made in inference mode cannot serve a call that needs gradients.
        key = sigma, components, has_rim, x.dtype, context, torch.is_inference_mode_enabled()
        last = self._last  # read once, as another thread may replace it
        if last is None or last[0] != key:
            last = self._last = (
                key,
                (*self.maker.for_number(sigma, components, x.dtype), list(rims)),
            )
        return last[1]

    def _rims(self, x: Tensor, sigma: float | Tensor, components: slice | None) -> Iterator[Rim]:
        """One at a time, since they are large."""
        gains = self.maker.gains(sigma, components)
        for own, offsets in zip(gains, self.maker.offsets(gains), strict=True):
            with no_autocast(x):
                matrix = patch_matrix(self.maker.basis, own, self.maker.patch_size)
                rim = Rim(matrix.to(x.dtype), offsets.to(x.dtype))
            yield rim
