"""The paper's denoiser: one Gaussian prior for every patch."""

import math
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from patchpca.geometry import BORDERS
from patchpca.models import storage
from patchpca.models.base import Denoiser, Sigma, Units, checked_sigma, sigma_tensor
from patchpca.models.moments import PatchMoments
from patchpca.ops import checks, exportable
from patchpca.ops.prior_filter import PriorFilter
from patchpca.rules import FixedRule
from patchpca.support.precision import no_autocast, working_dtype
from patchpca.support.torch_private import example_shape, exporting

LARGEST_PATCH = 31
SHIPPED_PRIORS = storage.SHIPPED_NAMES["PatchPCA"]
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
    allows_retouching = False  # a prior gives the paper's formula and no more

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
        super().__init__(backend)
        checks.whole_number("patch_size", patch_size, 1, LARGEST_PATCH)
        checks.whole_number("stride", stride, 1, patch_size)
        checks.choice("border", border, BORDERS)
        self.patch_size, self.stride, self.border = int(patch_size), int(stride), border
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
        self._filter = PriorFilter(self._tensors(_STATE), self.patch_size)
        self.register_load_state_dict_pre_hook(_allow_tensors_alone)

    def forward(self, x: Tensor, sigma: Sigma, **ignored: Any) -> Tensor:
        """Denoise `x` (N, C, H, W), and return the same shape and dtype.

        `sigma` is the noise's standard deviation in x's units: a number, or a tensor that is 0-d,
        (N,), (N, 1, 1, 1) or a map (N, 1, H, W). Keywords that samplers pass on are ignored.
        """
        return self._denoise(x, sigma, None)

    def project(self, x: Tensor, components: int | slice) -> Tensor:
        """Project each patch on the top `components`, or on a slice of them, and average."""
        if not isinstance(components, slice):
            numbers = self.channels * self.patch_size**2
            checks.whole_number("components", components, 0, numbers)
            components = slice(components)
        return self._denoise(x, 0.0, components)

    def taps(self, sigma: Sigma) -> tuple[Tensor, Tensor]:
        """This denoiser as a filter at stride 1: taps (B, C, C, 2p−1, 2p−1) and bias (B, C).

        `sigma` is a number or (B,). See `patchpca.ops.stencil`.
        """
        if not isinstance(sigma, Tensor):
            sigma = checked_sigma(sigma, self.mean)
        self._refresh()
        return self._filter.maker(sigma, None, self.mean.dtype)

    def _denoise(self, x: Tensor, sigma: Sigma, components: slice | None) -> Tensor:
        if exporting():
            return self._exported(x, sigma, components)
        mean, eigenvalues, basis = state = self._tensors(_STATE)
        work = self._working_copy(x, mean)
        sigma = checked_sigma(sigma, work)
        if self.border == "valid":
            checks.holds_patch(x.shape, self.patch_size)
        trained = mean.requires_grad or eigenvalues.requires_grad or basis.requires_grad
        # The taps carry no gradient to the state.
        patchwise = (trained and torch.is_grad_enabled()) or self._runs_reference()
        if not patchwise and self._filter.serves(work, sigma, self.stride, self.border):
            if self._filter.is_stale(state):
                self._refresh()
            out = self._filter(work, sigma, components, self.border, self.backend)
        else:
            rule = self._rule(components, work.dtype)
            out = self._shrink(work, sigma_tensor(sigma, work), rule, self.stride, self.border)
        return out if work is x else out.to(x.dtype)

    def _exported(self, x: Tensor, sigma: Sigma, components: slice | None) -> Tensor:
        shared = not isinstance(sigma, Tensor) or sigma.ndim == 0
        work, sigma = self._graph_inputs(x, sigma, self.mean)
        if self.border == "valid":
            checks.holds_patch(example_shape(x), self.patch_size)
        rule = self._rule(components, work.dtype)
        with no_autocast(work):
            if self.stride == 1 and example_shape(sigma)[2:] == (1, 1):
                out = exportable.prior_filter(
                    work, sigma, rule, self.patch_size, self.border, shared
                )
            else:
                out = exportable.shrink(work, sigma, rule, self.stride, self.border)
        return out.to(x.dtype)

    def _rule(self, components: slice | None, dtype: torch.dtype) -> FixedRule:
        mean, eigenvalues, basis = self._tensors(_STATE)
        kept = slice(None) if components is None else components
        parts = mean, eigenvalues[kept].clamp_min(0), basis[:, kept]
        return FixedRule(*(part.to(dtype) for part in parts))

    def _refresh(self) -> None:
        if self._filter.is_stale(state := self._tensors(_STATE)):
            self._filter = PriorFilter(state, self.patch_size)

    @property
    def derived(self) -> dict[str, Any]:
        """Room for what is worked out from the prior's tensors. It is emptied when they change."""
        self._refresh()
        return self._filter.derived

    @property
    def halo(self) -> int | None:
        return None if self.border == "circular" else self.patch_size

    @property
    def period(self) -> int:
        return self.stride

    def units(self, pixels: Tensor, sigmas: list[float]) -> Units:
        """Floats are taken as they are, and an integer type's whole range as `value_range`."""
        if pixels.is_floating_point():
            return Units(0, 1, working_dtype(pixels.dtype))
        if self.value_range is None:
            raise ValueError(
                "the prior records no value_range to map integers to: give it one, or pass floats"
            )
        limits, (low, high) = torch.iinfo(pixels.dtype), self.value_range
        scale = (limits.max - limits.min) / (high - low)
        dtype = torch.float32 if pixels.itemsize < 4 else torch.float64
        return Units(limits.min - low * scale, scale, dtype)

    def settings(self) -> dict[str, Any]:
        names = ("patch_size", "stride", "border", "value_range", "metadata")
        return {name: getattr(self, name) for name in names}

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
        tensors = dict(zip(_STATE, self._tensors(_STATE), strict=True))
        storage.write(path, "PatchPCA", FixedRule, tensors, self.settings())

    @classmethod
    def load(
        cls,
        source: storage.Source,
        patch_size: int | None = None,
        value_range: Range | None = None,
        **options: Any,
    ) -> Self:
        """Load "rgb", "gray", "sd-vae", "sdxl-vae" or a file.

        Args:
            patch_size: at most the saved one. A smaller prior is a block of the covariance.
            value_range: describe data in this range, not in the saved one.
            options: `stride`, `border` or `backend`, for the constructor.
        """
        path = storage.SHIPPED / f"{source}.safetensors" if source in SHIPPED_PRIORS else source
        _, tensors, settings = storage.read(path, "PatchPCA", FixedRule)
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


def _allow_tensors_alone(prior: PatchPCA, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The three tensors are a whole prior, so a state without settings keeps this model's."""
    state.setdefault(f"{prefix}_extra_state", prior.get_extra_state())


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
