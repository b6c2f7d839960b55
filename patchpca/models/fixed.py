"""The paper's denoiser: one Gaussian prior for every patch."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor

from patchpca import ops, reference
from patchpca.geometry import BORDERS, reuse_key
from patchpca.models import storage
from patchpca.models.base import MODEL_BACKENDS, Denoiser, Sigma, checked_sigma, sigma_tensor
from patchpca.models.moments import PatchMoments
from patchpca.ops import checks
from patchpca.ops.taps import TapMaker
from patchpca.ops.valid_border import redo_rim, rim_pays
from patchpca.precision import no_autocast, working_dtype
from patchpca.rules import FixedRule, wiener_gain

LARGEST_PATCH = 31
SHIPPED_PRIORS = ("rgb", "gray", "sd-vae")
_STATE = ("mean", "eigenvalues", "eigenvectors")

Range = tuple[float, float]


class PatchPCA(Denoiser):
    """D(q, σ) = μ + Σ λ/(λ+σ²) ⟨q − μ, u⟩ u on every p×p patch, with the overlaps averaged.

    Args:
        mean: (d,) with d = C·p², ordered by channel, row and column.
        eigenvalues: (d,), descending. Negative ones count as 0.
        eigenvectors: (d, d), one to a column.
        patch_size: p, from 1 to 31.
        stride: from 1 to p. The grid of patches passes through pixel 0.
        border: "reflect" and "circular" extend the image; "valid" uses the patches inside it.
        backend: "auto", or a name from `available_backends()`.
        value_range: the values of black and white in the data that the prior describes.
        metadata: strings that are saved with the prior.

    >>> prior = PatchPCA.load("rgb", patch_size=7, value_range=(0, 1))
    >>> prior(torch.rand(2, 3, 32, 32), 0.1).shape
    torch.Size([2, 3, 32, 32])
    """

    mean: Tensor
    eigenvalues: Tensor
    eigenvectors: Tensor
    _last_stencil: tuple[object, tuple[Tensor, Tensor]] | None

    def __init__(
        self,
        mean: Tensor,
        eigenvalues: Tensor,
        eigenvectors: Tensor,
        patch_size: int,
        stride: int = 1,
        border: str = "reflect",
        backend: str = "auto",
        *,
        value_range: Range | None = None,
        metadata: dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        checks.whole_number("patch_size", patch_size, 1, LARGEST_PATCH)
        checks.whole_number("stride", stride, 1, patch_size)
        checks.choice("border", border, BORDERS)
        checks.choice("backend", backend, MODEL_BACKENDS)
        self.patch_size, self.stride = int(patch_size), int(stride)
        self.border, self.backend = border, backend
        self.value_range = None if value_range is None else _checked_range(value_range)
        self.metadata = dict(metadata or {})

        state = [torch.as_tensor(part).detach() for part in (mean, eigenvalues, eigenvectors)]
        _check_state(self.patch_size, *state)
        self.channels = len(state[0]) // self.patch_size**2
        dtype = working_dtype(state[2].dtype)
        with torch.inference_mode(False):
            for name, part in zip(_STATE, state, strict=True):
                self.register_buffer(name, part.to(dtype).contiguous().clone())
            self.eigenvalues.clamp_(min=0)
        self._derive()
        self.register_load_state_dict_post_hook(_derive_after_loading)

    def forward(self, x: Tensor, sigma: Sigma, **ignored: Any) -> Tensor:
        """Denoise `x` (N, C, H, W), and return the same shape and dtype.

        `sigma` is the noise's standard deviation in x's units: a number, or a tensor that is 0-d,
        (N,), (N, 1, 1, 1) or a map (N, 1, H, W). Keywords that samplers pass on are ignored.
        """
        work = self._working_copy(x, self.mean)
        out = self._denoise(work, checked_sigma(sigma, work), None)
        return out if work is x else out.to(x.dtype)

    def project(self, x: Tensor, components: int | slice) -> Tensor:
        """Project each patch on the top `components`, or on a slice of them, and average."""
        work = self._working_copy(x, self.mean)
        if not isinstance(components, slice):
            checks.whole_number("components", components, 0, len(self.mean))
            components = slice(components)
        return self._denoise(work, 0.0, components).to(x.dtype)

    def taps(self, sigma: Sigma) -> tuple[Tensor, Tensor]:
        """This denoiser as a filter at stride 1: taps (B, C, C, 2p−1, 2p−1) and bias (B, C).

        `sigma` is a number or (B,). See `patchpca.ops.stencil`.
        """
        if not isinstance(sigma, Tensor):
            sigma = checked_sigma(sigma, self.mean)
        self._refresh()
        return self._tap_maker(self._gains(sigma, None), self.mean.dtype)

    def _denoise(self, x: Tensor, sigma: Sigma, components: slice | None) -> Tensor:
        p = self.patch_size
        valid = self.border == "valid" and p > 1
        if valid:
            checks.holds_patch(x, p)
        trained = torch.is_grad_enabled() and any(part.requires_grad for part in self._state())
        by_patch = self.stride > 1 or trained or self._runs_reference()
        images_per_sigma = x.shape[0]
        if isinstance(sigma, Tensor):
            by_patch = by_patch or sigma.shape[2:] != (1, 1)
            images_per_sigma = images_per_sigma if sigma.shape[0] == 1 else 1
        if valid and not by_patch:
            patches = images_per_sigma * (x.shape[2] - p + 1) * (x.shape[3] - p + 1)
            by_patch = not rim_pays(patches, x.shape, p)
        if by_patch or not x.shape[0]:
            return self._by_patch(x, sigma_tensor(sigma, x), components)

        self._refresh()
        taps, bias = self._stencil(x, sigma, components)
        out = ops.stencil(
            x, taps, bias, "zero" if self.border == "valid" else self.border, self.backend
        )
        if valid:
            gains = self._gains(sigma, components)
            offsets = self._tap_maker.offsets(gains).to(x.dtype)
            with no_autocast(x):
                for i in range(len(gains)):
                    images = slice(None) if len(gains) == 1 else slice(i, i + 1)
                    matrix = self._tap_maker.matrix(gains[i]).to(x.dtype)
                    redo_rim(out[images], x[images], matrix, offsets[i])
        return out

    def _by_patch(self, x: Tensor, sigma: Tensor, components: slice | None) -> Tensor:
        kept = slice(None) if components is None else components
        eigenvalues, basis = self.eigenvalues[kept].clamp_min(0), self.eigenvectors[:, kept]
        rule = FixedRule(*(part.to(x.dtype) for part in (self.mean, eigenvalues, basis)))
        if not self._runs_reference():
            return ops.shrink(x, sigma, rule, self.stride, self.border, self.backend)
        with no_autocast(x):
            return reference.denoise(x, sigma, rule, self.stride, self.border)

    def _gains(self, sigma: Sigma, components: slice | None) -> Tensor:
        eigenvalues = self.eigenvalues.detach().to(self._tap_maker.dtype).clamp_min(0)
        if components is not None:
            gains = eigenvalues.new_zeros(1, len(eigenvalues))
            gains[:, components] = 1
            return gains
        return wiener_gain(
            eigenvalues, sigma_tensor(sigma, eigenvalues).to(eigenvalues).view(-1, 1)
        )

    def _stencil(self, x: Tensor, sigma: Sigma, components: slice | None) -> tuple[Tensor, Tensor]:
        """Taps and bias, kept from the last call if σ is the same number."""
        context = None if isinstance(sigma, Tensor) else reuse_key(x)
        if context is None:
            return self._tap_maker(self._gains(sigma, components), x.dtype)
        key, last = (sigma, components, x.dtype, context), self._last_stencil
        if last is None or last[0] != key:
            with torch.inference_mode(False):
                last = key, self._tap_maker(self._gains(sigma, components), x.dtype)
            self._last_stencil = last
        return last[1]

    def _state(self) -> list[Tensor]:
        # The attributes' own lookup would cost a tenth of a small call.
        held: dict[str, Any] = self._buffers
        return [held[name] if name in held else getattr(self, name) for name in _STATE]

    def _derive(self) -> None:
        with torch.inference_mode(False):
            self._tap_maker = TapMaker(
                self.mean.detach(), self.eigenvectors.detach(), self.patch_size
            )
        self._last_stencil = None
        self._derived_from = [(part, _edits(part)) for part in self._state()]

    def _refresh(self) -> None:
        if not torch.compiler.is_compiling() and any(
            part is not old or _edits(part) != edits
            for part, (old, edits) in zip(self._state(), self._derived_from, strict=True)
        ):
            self._derive()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
        self._refresh()
        return self

    def extra_repr(self) -> str:
        names = ("channels", "patch_size", "stride", "border", "backend", "value_range")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    @property
    def covariance(self) -> Tensor:
        """The patches' (d, d) covariance, in float64 on the CPU."""
        basis = self.eigenvectors.cpu().double()
        return (basis * self.eigenvalues.cpu().double()) @ basis.T

    @classmethod
    def fit(
        cls, images: Tensor | Iterable[Tensor] | PatchMoments, patch_size: int, **options: Any
    ) -> Self:
        """The prior of every patch inside `images`, in float64 and in constant memory.

        `images` is a (C, H, W) or (N, C, H, W) tensor, any iterable of them, or `PatchMoments`
        gathered before. `options` go to the constructor.
        """
        checks.whole_number("patch_size", patch_size, 1, LARGEST_PATCH)
        moments = PatchMoments(patch_size)
        moments = (
            moments.merge(images) if isinstance(images, PatchMoments) else moments.update(images)
        )
        state = (moments.mean, *_principal_axes(moments.covariance))
        mean, eigenvalues, eigenvectors = (part.to(moments.dtype) for part in state)
        return cls(mean, eigenvalues, eigenvectors, patch_size, **options)

    def save(self, path: storage.Source) -> None:
        """Write the prior and its settings, but not the backend, as safetensors."""
        names = ("patch_size", "stride", "border", "value_range", "metadata")
        settings = {name: getattr(self, name) for name in names}
        storage.write(path, "PatchPCA", self.state_dict(), settings)

    @classmethod
    def load(
        cls,
        source: storage.Source,
        patch_size: int | None = None,
        value_range: Range | None = None,
        **options: Any,
    ) -> Self:
        """Load "rgb", "gray", "sd-vae" or a file.

        Args:
            patch_size: at most the saved one. A smaller prior is a block of the covariance.
            value_range: describe data in this range, not in the saved one.
            options: `stride`, `border` or `backend`, for the constructor.
        """
        path = storage.SHIPPED / f"{source}.safetensors" if source in SHIPPED_PRIORS else source
        tensors, settings = storage.read(path, "PatchPCA")
        mean, eigenvalues, basis = (tensors[n].double() for n in _STATE)

        saved_size = settings["patch_size"]
        if patch_size is not None and patch_size != saved_size:
            checks.whole_number("patch_size", patch_size, 1, saved_size)
            start = (saved_size - patch_size) // 2
            block = slice(start, start + patch_size)
            kept = (
                torch.arange(len(mean)).view(-1, saved_size, saved_size)[:, block, block].flatten()
            )
            mean = mean[kept]
            eigenvalues, basis = _principal_axes((basis[kept] * eigenvalues) @ basis[kept].T)
            settings |= {"patch_size": patch_size, "stride": min(settings["stride"], patch_size)}

        if value_range is not None:
            if settings["value_range"] is None:
                raise ValueError(f"'{source}' records no value range to convert from")
            (low, high), (old_low, old_high) = _checked_range(value_range), settings["value_range"]
            scale = (high - low) / (old_high - old_low)
            mean, eigenvalues = (mean - old_low) * scale + low, eigenvalues * scale**2
            settings["value_range"] = value_range

        dtype = tensors["mean"].dtype
        return cls(mean.to(dtype), eigenvalues.to(dtype), basis.to(dtype), **(settings | options))


def _edits(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _derive_after_loading(prior: PatchPCA, _incompatible_keys: object) -> None:
    prior._derive()


def _principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Descending eigenvalues, and eigenvectors signed so that their largest entry is positive."""
    eigenvalues, basis = torch.linalg.eigh(covariance)
    signs = basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()
    return eigenvalues.flip(0), (basis * signs).flip(1)


def _checked_range(value_range: Range) -> Range:
    if len(value_range) != 2 or not -math.inf < value_range[0] < value_range[1] < math.inf:
        raise ValueError(
            f"value_range must be finite (low, high) with low < high, not {value_range}"
        )
    return float(value_range[0]), float(value_range[1])


def _check_state(patch_size: int, mean: Tensor, eigenvalues: Tensor, eigenvectors: Tensor) -> None:
    d = mean.numel()
    shapes = tuple(tuple(part.shape) for part in (mean, eigenvalues, eigenvectors))
    if not d or d % patch_size**2 or shapes != ((d,), (d,), (d, d)):
        raise ValueError(
            "mean, eigenvalues and eigenvectors must be (d,), (d,) and (d, d), with d a multiple "
            f"of {patch_size}², not {shapes}"
        )
    if not all(part.isfinite().all() for part in (mean, eigenvalues, eigenvectors)):
        raise ValueError("mean, eigenvalues and eigenvectors must be finite")
    if (eigenvalues.clamp_min(0).diff() > 0).any():
        raise ValueError("eigenvalues must be in descending order")
