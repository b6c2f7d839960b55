"""The cases that are timed, and who competes on each.

Calls go through patchpca's public names, so that another checkout can run the same entries.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import patchpca
from patchpca import AdaptivePatchPCA, PatchPCA
from patchpca.bench import images, peers, work
from patchpca.bench.images import SIGMA, Shape

QUALITIES = ("fast", "balanced", "best")
# The ways to call `denoise`, as endings of an entry's name.
GIVEN, ESTIMATED, UINT8 = "", ", σ estimated", ", uint8 (H, W, 3)"
WAYS = (GIVEN, ESTIMATED, UINT8, UINT8 + ESTIMATED)
# Likewise for `PatchPCA`. A diffusion sampler gives it a new σ on every call.
NEW_SIGMA, SIGMA_MAP = ", new σ", ", σ map"
TONE = "tone correction"
# unfold/fold holds up to three tensors of all patches, and sits out where one has more bytes.
LARGEST_UNFOLDED = {"cpu": 1.5e9, "cuda": 6e9}

Call = Callable[[], Any]


@dataclass
class Entry:
    case: str
    name: str
    prepare: Callable[[], Call]  # untimed
    shape: Shape
    peer: bool = False
    count_work: Callable[[], float | None] | None = None  # multiply-adds a pixel
    tensor_cores: bool = False
    scored: bool = True


def by_case(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    return {case: list(group) for case, group in itertools.groupby(entries, lambda one: one.case)}


def usable_backends(device: str) -> list[str]:
    reasons = patchpca.available_backends()
    native = ("simd",) if device == "cpu" else ("cuda", "triton")
    return ["auto", *(name for name in native if not reasons[name]), "torch"]


@dataclass
class Workloads:
    device: str
    backends: list[str]  # the first serves the entries that name none
    kernel: Callable[..., Tensor] | None = None  # called as kernel(x, sigma, model)

    def overview(self, shape: Shape, patch_sizes: Sequence[int] = (7,)) -> Iterator[Entry]:
        yield from self.denoise(shape)
        yield from self.steps(shape)
        for p in patch_sizes:
            yield from self.paper(p, shape)
            yield from self.paper(p, shape, SIGMA_MAP)

    def denoise_call(self, shape: Shape, quality: str, way: str, backend: str = "") -> Call:
        x: Any = images.noisy(shape, self.device)
        sigma = None if ESTIMATED in way else SIGMA * (255 if UINT8 in way else 1)
        if UINT8 in way:
            x = images.as_uint8(x)
            x = images.as_array(x) if x.is_cpu and len(x) == 1 else x
        backend = backend or self.backends[0]
        return partial(patchpca.denoise, x, sigma, quality=quality, backend=backend)

    def denoise(self, shape: Shape, in_every_way: Sequence[str] = ("balanced",)) -> Iterator[Entry]:
        """Whole calls and the module that they run, beside other denoisers."""
        entry = partial(Entry, f"denoise, {images.label(shape)}", shape=shape, tensor_cores=True)
        noisy = partial(images.noisy, shape, self.device)

        def module(backend: str, kernel: Callable[..., Tensor] | None = None) -> Call:
            model = AdaptivePatchPCA.load("rgb", backend=backend).to(self.device)
            x = noisy()
            return partial(kernel, x, SIGMA, model) if kernel else partial(model, x, SIGMA)

        def counter(quality: str, backend: str) -> Callable[[], float]:
            return partial(
                work.adaptive_shrink, quality, self.device == "cpu" and backend != "torch"
            )

        def on_array(make: Callable[..., Call]) -> Call:
            return make(images.as_array(noisy()), SIGMA)

        for quality in ("balanced", "fast", "best"):
            for way in WAYS if quality in in_every_way else (GIVEN,):
                count = None if ESTIMATED in way else counter(quality, self.backends[0])
                prepare = partial(self.denoise_call, shape, quality, way)
                yield entry(quality + way, prepare, count_work=count)
        for backend in self.backends[1:]:
            prepare = partial(self.denoise_call, shape, "balanced", GIVEN, backend)
            yield entry(f"balanced, {backend}", prepare, count_work=counter("balanced", backend))
        for backend in self.backends[1:] or self.backends:
            count = counter("balanced", backend)
            yield entry(f"balanced module, {backend}", partial(module, backend), count_work=count)
        if self.kernel:
            yield entry("your kernel", partial(module, "auto", self.kernel))
        yield entry("FFDNet-shaped", lambda: peers.ffdnet_shaped(noisy()), peer=True, scored=False)
        if self.device == "cpu" and shape[0] == 1:
            for name, make in peers.installed().items():
                yield entry(name, partial(on_array, make), peer=True)

    def steps(self, shape: Shape) -> Iterator[Entry]:
        """What `denoise` does before and after the model for a photo whose noise is clipped."""
        entry = partial(Entry, f"steps, {images.label(shape)}", shape=shape, scored=False)

        def clipped() -> Tensor:
            return images.noisy(shape, self.device).clamp_(0, 1)

        def tone() -> Call:
            from patchpca.retouch import restore_tone

            limits = (x := clipped()).new_tensor([[0, 1]] * len(x))
            return partial(restore_tone, patchpca.denoise(x, SIGMA), x, limits)

        yield entry("noise estimate", lambda: partial(patchpca.estimate_noise, clipped()))
        yield entry(TONE, tone)

    def paper(
        self, p: int, shape: Shape, sigma: str = "", border: str = "reflect", compiled: bool = False
    ) -> Iterator[Entry]:
        """`PatchPCA`, which is a single filter under one σ, and goes patch by patch under a map."""
        mapped, valid = sigma == SIGMA_MAP, border == "valid"
        case = f"{'shrink' if mapped else 'stencil'}, p={p}, {images.label(shape)}"
        entry = partial(Entry, case + ", valid" * valid + sigma, shape=shape, tensor_cores=mapped)
        prior = partial(PatchPCA.load, "rgb", p, (0, 1), border=border)

        def prepare(make: Callable[[PatchPCA], peers.Filter], backend: str = "auto") -> Call:
            run, x = make(prior(backend=backend).to(self.device)), images.noisy(shape, self.device)
            if mapped:
                return partial(run, x, images.sigma_map(shape, self.device))
            sigmas = itertools.count(SIGMA, 1e-7 * (sigma == NEW_SIGMA))
            return lambda: run(x, next(sigmas))

        def given_taps(make: Callable[[Tensor, Tensor, Tensor], Call]) -> Call:
            taps, bias = prior().to(self.device).taps(SIGMA)
            return make(taps[0], bias[0], images.noisy(shape, self.device))

        def counted(backend: str) -> float | None:
            if mapped and backend != "torch":
                return work.fixed_shrink(p, self.device != "cpu")
            return None if valid or mapped else work.stencil(p, shape, self.device, backend)

        for name in self.backends:
            ours = partial(prepare, lambda model: model, name)
            yield entry(name, ours, count_work=partial(counted, name))
        if kernel := self.kernel:
            yield entry("your kernel", partial(prepare, lambda m: lambda x, s: kernel(x, s, m)))
        for name, make in () if mapped or valid else peers.FILTERS.items():
            yield entry(name, partial(given_taps, make), peer=True)
        if 12 * p * p * shape[0] * (shape[1] + p) * (shape[2] + p) < LARGEST_UNFOLDED[self.device]:
            unfold = peers.unfold_fold_map if mapped else peers.unfold_fold
            yield entry("unfold/fold", partial(prepare, unfold), peer=True)
            if compiled:
                traced = partial(prepare, lambda model: torch.compile(unfold(model)))
                yield entry("compiled unfold/fold", traced, peer=True)
