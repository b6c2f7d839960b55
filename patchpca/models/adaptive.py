"""The denoiser that estimates each patch's own eigenvalues with a small fitted rule."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from math import inf, lcm, nan
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from patchpca.models import conditioning, storage
from patchpca.models.base import AS_THEY_ARE, Denoiser, Sigma, Units, checked_sigma, sigma_tensor
from patchpca.models.cascade import Grid, Pass, can_fuse, run_fused, run_passes
from patchpca.noise.bands import NoiseShape
from patchpca.ops import checks, exportable, fused
from patchpca.ops.fused import ReadIn
from patchpca.rules import DenseRule, SeparableRule
from patchpca.support.precision import LARGEST_VALUE, no_autocast
from patchpca.support.torch_private import exporting, outside_torch_func, untraced

if TYPE_CHECKING:
    from patchpca.training.tunable import TunableModel

QUALITIES = ("fast", "balanced", "best")
SHIPPED_MODELS = storage.SHIPPED_NAMES["AdaptivePatchPCA"]
# Within these, σ and its square are far from the ends of float32.
_PLAIN_SIGMAS = (1e-9, 1e9)


class AdaptivePatchPCA(Denoiser):
    """Patch PCA on 8×8 patches with eigenvalues estimated patch by patch: what `denoise` runs.

    This goes beyond the paper. The basis starts as the patches' principal axes and is tuned along
    with a rule of about 5,500 numbers a pass (see `patchpca.rules.SeparableRule`). The rule sees
    only coefficients divided by σ, so data may have any range. Patch means pass unchanged, so it
    cannot make an image out of pure noise. Borders are reflected. Get one from `load` or `fit`.

    >>> AdaptivePatchPCA.load("rgb")(torch.rand(2, 3, 32, 32), 0.1).shape
    torch.Size([2, 3, 32, 32])
    """

    allows_retouching = True
    adapts_to_noise = True

    def __init__(self, passes: Sequence[Pass], backend: str = "auto") -> None:
        super().__init__(backend)
        self.rule_type = type(passes[0].rule)
        self.grids = [one.grid for one in passes]
        self.channels, self._can_fuse = passes[0].rule.mix.shape[-1], can_fuse(passes)
        for index, (_, rule, feedback, context) in enumerate(passes):
            for name, tensor in (*vars(rule).items(), ("feedback", feedback), ("context", context)):
                if tensor is None:  # torch.export miscounts the buffers if some are None
                    setattr(self, f"{name}_{index}", None)
                    continue
                with torch.inference_mode(False):
                    kept = tensor.detach().contiguous().clone()
                self.register_buffer(f"{name}_{index}", kept)
        self.register_load_state_dict_pre_hook(_refuse_other_tensors)
        self._refresh()

    def _refresh(self) -> None:
        # The passes on the CPU, with their bands' shares. They are found when first needed.
        self._on_host: dict[int, tuple[Pass, Tensor]] = {}  # by the columns of a spectrum
        self._kept: tuple[list[Tensor], list[Pass]] | None = None

    @property
    def halo(self) -> int:
        return sum(grid.halo for grid in self.grids)

    @property
    def period(self) -> int:
        return lcm(*(grid.scale * grid.stride for grid in self.grids))

    def units(self, pixels: Tensor, sigmas: list[float]) -> Units:
        exact = pixels.dtype == torch.float32 or pixels.itemsize < 4
        least = min(filter(None, sigmas), default=1)
        if exact and least > _PLAIN_SIGMAS[0] and max(sigmas) < _PLAIN_SIGMAS[1]:
            return AS_THEY_ARE
        # The kernels are float32, and the rule sees only differences over σ, which survive that.
        sigma = np.array(sigmas)
        scale = np.where((sigma > 0) & (sigma < inf), sigma, 1)
        glance = pixels[..., :: pixels.shape[2] // 32 + 1, :: pixels.shape[3] // 32 + 1]
        glance = glance.detach().double().reshape(len(sigma), -1).cpu()
        known = glance.abs() / LARGEST_VALUE < torch.from_numpy(scale)[:, None]
        middle = glance.where(known, nan).nanmedian(1)[0].nan_to_num()
        return Units(np.array(middle.tolist()), scale, torch.float32)

    def settings(self) -> dict[str, Any]:
        return {"rule": self.rule_type.name, "grids": self.grids}

    def passes(self, dtype: torch.dtype = torch.float32) -> Iterator[Pass]:
        """The passes for white noise, with tensors of `dtype`."""
        for index, grid in enumerate(self.grids):
            names = (*self.rule_type.fields(), "feedback", "context")
            stored = self._tensors(tuple(f"{name}_{index}" for name in names))
            *rule, feedback, context = (
                one if one is None or one.dtype == dtype else one.to(dtype) for one in stored
            )
            yield Pass(grid, self.rule_type(*rule), feedback, context)

    def _own_passes(self) -> list[Pass]:
        """`passes`, kept while the buffers stay the same, since a small call would notice."""
        if torch.compiler.is_compiling():
            return list(self.passes())
        buffers = self._held_tensors()
        if self._kept is None or not all(map(operator.is_, buffers, self._kept[0])):
            passes = list(self.passes())
            if any(tensor.dtype != torch.float32 for tensor in buffers):
                return passes
            self._kept = buffers, passes
        return self._kept[1]

    def passes_for(self, shape: NoiseShape | None, dtype: torch.dtype) -> list[Pass]:
        """The passes for noise of this shape, which is white if it is None."""
        passes = self._own_passes() if dtype == torch.float32 else list(self.passes(dtype))
        if shape is None:
            return passes
        like = passes[0].rule.mix
        if (columns := shape.spectrum.shape[-1]) not in self._on_host:
            host = [conditioning.on_host(one) for one in self.passes()]
            each = torch.stack([conditioning.shares_of(one, columns) for one in host])
            self._on_host[columns] = conditioning.stacked(host), each.double()
        stack, shares = self._on_host[columns]
        if shape.spectrum.is_cpu and dtype == torch.float32 and self._fuses(passes):
            # On a GPU these small products would take more launches than the denoising does. In
            # float64, their rounding does not show how many images there are.
            shape = NoiseShape(shape.spectrum.double(), shape.gains.double(), shape.chroma)
            return conditioning.uploaded(conditioning.for_spectrum(stack, shares, shape), passes)
        spectrum, gains, shares = (one.to(dtype).to(like.device) for one in (*shape[:2], shares))
        shape = NoiseShape(spectrum, gains, shape.chroma)
        return [conditioning.for_spectrum(*own, shape) for own in zip(passes, shares, strict=True)]

    def on_read(self, read: ReadIn, sigma: Sigma, shape: NoiseShape | None) -> Tensor:
        x, passes = read.planar, self.passes_for(shape, torch.float32)
        inputs = (x, sigma) if isinstance(sigma, Tensor) else (x,)
        if x.device == passes[0].rule.mix.device and self._fuses(passes, *inputs):
            return run_fused(read, sigma, passes, self.backend)
        return super().on_read(read, sigma, shape)

    def forward(
        self,
        x: Tensor,
        sigma: Sigma,
        # Not keyword-only, because the TorchScript exporter passes their defaults by position.
        autocovariance: Tensor | None = None,
        noise_shape: NoiseShape | None = None,
        **ignored: Any,
    ) -> Tensor:
        """Denoise `x` (N, C, H, W), and return the same shape and dtype.

        Args:
            sigma: the noise's standard deviation in x's units: a number, or a tensor that is 0-d,
                (N,), (N, 1, 1, 1) or a map (N, 1, H, W).
            autocovariance: for noise that is not white, (N or 1, C, C, k, k) with k odd.
                σ² · autocovariance[n, c, c', δ] is E[noise[c, i] · noise[c', i + δ]], with δ
                centred on 0.
            noise_shape: the same in the form that `estimate_noise` finds.
            ignored: keywords that solvers pass on.
        """
        if exporting():
            return self._exported(x, sigma, autocovariance, noise_shape)
        work = self._working_copy(x, self.get_buffer("mix_0"))
        sigma = sigma_tensor(checked_sigma(sigma, work), work)
        with no_autocast(work):
            passes = self.passes_for(noise_shape, work.dtype)
            if autocovariance is not None:
                autocovariance = torch.as_tensor(autocovariance).to(work)
                side = autocovariance.shape[-1] // 2 * 2 + 1
                shape = (self.channels, self.channels, side, side)
                checks.operand("autocovariance", autocovariance, work, shape, batched=True)
                passes = [conditioning.for_autocovariance(one, autocovariance) for one in passes]
            if work.dtype == torch.float32 and self._fuses(passes, work, sigma):
                read = fused.read_in(work, backend=self.backend)
                return run_fused(read, sigma, passes, self.backend).to(x.dtype)
            return run_passes(work, sigma, passes, self._shrink).to(x.dtype)

    def _exported(
        self, x: Tensor, sigma: Sigma, autocovariance: Tensor | None, shape: NoiseShape | None
    ) -> Tensor:
        if autocovariance is not None or shape is not None:
            raise NotImplementedError(
                "a traced or exported model takes white noise, so no autocovariance or noise_shape"
            )
        work, sigma = self._graph_inputs(x, sigma, self.get_buffer("mix_0"))
        with no_autocast(work):
            return run_passes(work, sigma, self.passes(work.dtype), exportable.shrink).to(x.dtype)

    def _fuses(self, passes: list[Pass], *inputs: Tensor) -> bool:
        if not untraced(*inputs):  # first, since torch 2.11 cannot compile what follows
            return False
        mix = passes[0].rule.mix
        if not self._can_fuse or self.backend == "reference" or mix.is_meta:
            return False
        if not torch.is_grad_enabled():
            return type(mix) is Tensor
        return untraced(*self._held_tensors(), *(one.rule.profile for one in passes))

    def extra_repr(self) -> str:
        return f"channels={self.channels}, passes={self.grids}, backend={self.backend!r}"

    @classmethod
    def fit(
        cls, images: Tensor | Iterable[Tensor], quality: str = "balanced", **options: Any
    ) -> Self:
        """Fit a model to clean `images`: a (C, H, W) or (N, C, H, W) tensor, or any iterable.

        Images may have any range and at least 40×40 pixels. For `options` (`steps`, `batch_size`,
        `seed`, `device`, `progress`) see `patchpca.training.loop.train`.
        """
        from patchpca.training.loop import train

        checks.choice("quality", quality, QUALITIES)
        return cls(train(images, quality, **options))

    def trainable(self) -> "TunableModel":
        """A copy with parameters for an optimiser. Its `fitted()` is a plain model again."""
        from patchpca.training.tunable import TunableModel

        return TunableModel(list(self.passes(self.get_buffer("mix_0").dtype)), self.backend)

    def save(self, path: storage.Source) -> None:
        """Write the model, but not the backend, as safetensors."""
        tensors = dict(self.named_buffers())
        storage.write(path, "AdaptivePatchPCA", self.rule_type, tensors, {"grids": self.grids})

    @classmethod
    def load(cls, source: storage.Source, quality: str = "balanced", backend: str = "auto") -> Self:
        """Load "rgb" or "gray" at `quality` ("fast", "balanced" or "best"), or a file."""
        checks.choice("quality", quality, QUALITIES)
        if source in SHIPPED_MODELS:
            source = storage.SHIPPED / f"{source}-{quality}.safetensors"
        rule, tensors, settings = storage.read(source, "AdaptivePatchPCA", SeparableRule, DenseRule)
        passes = [
            Pass(
                Grid(scale, stride, *map(tuple, offset)),
                rule(*(tensors[f"{name}_{index}"] for name in rule.fields())),  # type: ignore[arg-type]
                tensors.get(f"feedback_{index}"),
                tensors.get(f"context_{index}"),
            )
            for index, (scale, stride, *offset) in enumerate(settings["grids"])
        ]
        return cls(passes, backend)


def _refuse_other_tensors(
    model: AdaptivePatchPCA, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Without this, the tensors whose shapes happen to fit would be copied before the error."""
    names = {key.removeprefix(prefix) for key in state if key.startswith(prefix)}
    if foreign := names - model.state_dict().keys():
        raise RuntimeError(
            f"the state holds {min(foreign)}, so it is that of a model with another rule or other "
            "passes: write that model with save, and open the file with load"
        )


@cache
def shipped_model(channels: int, quality: str, backend: str, device: torch.device) -> Denoiser:
    """The model that `denoise` runs by default. Callers share it, so they must not change it."""
    name = "gray" if channels == 1 else "rgb"
    with outside_torch_func():
        return AdaptivePatchPCA.load(name, quality, backend).to(device)
