"""The grid of the microbenchmarks: each case, and who competes on it."""

import itertools
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import skimage.data
import torch
from torch import Tensor

import patchpca
from benchmarks import peers
from patchpca import AdaptivePatchPCA, PatchPCA, ops
from patchpca.rules import FixedRule
from patchpca.rules.adaptive import ADAPTIVE_PATCH, FEATURES

SIGMA = 25 / 255
Shape = tuple[int, int, int]  # images, height, width
Call = Callable[[], Any]


@dataclass
class Entry:
    case: str
    name: str
    shape: Shape
    prepare: Callable[[], Call]  # untimed
    peer: bool = False
    multiply_adds: float | None = None  # a pixel, by the operator's definition
    tensor_cores: bool = False
    score: Callable[[Any], float] | None = field(default=None, repr=False)


@cache
def _photo() -> Tensor:
    photos = (
        skimage.data.astronaut(),
        skimage.data.coffee(),
        skimage.data.chelsea(),
        skimage.data.rocket(),
    )
    rows = [np.hstack([photo[:300, :448] for photo in pair]) for pair in (photos[:2], photos[2:])]
    return torch.from_numpy(np.vstack(rows)).permute(2, 0, 1) / 255


def clean_images(shape: Shape) -> Tensor:
    n, height, width = shape
    photo = _photo()
    tiled = photo.repeat(1, height // photo.shape[1] + 1, width // photo.shape[2] + 1)
    return tiled[:, :height, :width].expand(n, -1, -1, -1).contiguous()


def noisy_images(shape: Shape, device: str) -> Tensor:
    clean = clean_images(shape)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    return clean.add_(noise, alpha=SIGMA).to(device)


def _psnr(shape: Shape, result: Any) -> float:
    if isinstance(result, np.ndarray):
        result = torch.from_numpy(result.copy()).permute(2, 0, 1)
    result = result.cpu() / (255 if result.dtype == torch.uint8 else 1)
    return -10 * (result.clamp(0, 1) - clean_images(shape)).square().mean().log10().item()


def _label(shape: Shape) -> str:
    return f"{shape[0]} of " * (shape[0] > 1) + f"{shape[2]}×{shape[1]}"


@dataclass
class Grid:
    device: str
    backends: list[str]
    kernel: str | None  # module:function, called as function(x, sigma, model)

    def stencil(
        self,
        p: int,
        shape: Shape,
        border: str = "reflect",
        new_sigma: bool = False,
        rivals: str = "some",
    ) -> Iterator[Entry]:
        """`rivals` is "none", "some" or "all", which adds the slow to compile and `shrink`."""
        case = (
            f"stencil, p={p}, {_label(shape)}"
            + ", valid" * (border == "valid")
            + ", new σ" * new_sigma
        )
        entry = partial(Entry, case, shape=shape, multiply_adds=9 * (2 * p - 1) ** 2)

        def setup(backend: str = "auto") -> tuple[PatchPCA, Tensor]:
            prior = PatchPCA.load("rgb", p, (0, 1), border=border, backend=backend)
            return prior.to(self.device), noisy_images(shape, self.device)

        def denoiser(make: Callable[[PatchPCA], peers.Filter], backend: str = "auto") -> Call:
            prior, x = setup(backend)
            run, sigmas = make(prior), itertools.count(SIGMA, 1e-7 * new_sigma)
            return lambda: run(x, next(sigmas))

        def given_taps(make: Callable[[Tensor, Tensor, Tensor], Call]) -> Call:
            prior, x = setup()
            taps, bias = prior.taps(SIGMA)
            return make(taps[0], bias[0], x)

        def as_shrink(backend: str) -> Call:
            prior, x = setup()
            rule = FixedRule(prior.mean, prior.eigenvalues, prior.eigenvectors)
            return partial(ops.shrink, x, x.new_full((1, 1, 1, 1), SIGMA), rule, backend=backend)

        for backend in self.backends:
            yield entry(backend, prepare=partial(denoiser, lambda prior: prior, backend))
            if rivals == "all" and backend != "auto":
                yield entry(
                    f"{backend}, as shrink",
                    prepare=partial(as_shrink, backend),
                    multiply_adds=2 * (3 * p * p) ** 2,
                )
        if self.kernel:
            function = pkgutil.resolve_name(self.kernel)
            yield entry(
                self.kernel,
                prepare=partial(denoiser, lambda prior: lambda x, sigma: function(x, sigma, prior)),
            )
        if rivals == "none":
            return
        peer = partial(entry, peer=True, multiply_adds=None)
        yield peer("unfold/fold", prepare=partial(denoiser, peers.unfold_fold))
        if rivals == "all":
            yield peer(
                "compiled unfold/fold",
                prepare=partial(denoiser, lambda prior: torch.compile(peers.unfold_fold(prior))),
            )
        if border != "valid":
            yield peer("conv2d", prepare=partial(given_taps, peers.conv2d))
            yield peer("strided conv2d", prepare=partial(given_taps, peers.strided_conv2d))
            yield peer("torch.fft", prepare=partial(given_taps, peers.fft))

    def denoise(self, shape: Shape, rivals: bool = True) -> Iterator[Entry]:
        entry = partial(
            Entry, f"denoise, {_label(shape)}", shape=shape, score=partial(_psnr, shape)
        )

        def ours(quality: str, backend: str = "auto", sigma: float | None = SIGMA) -> Call:
            x = noisy_images(shape, self.device)
            return partial(patchpca.denoise, x, sigma, quality=quality, backend=backend)

        def interleaved() -> np.ndarray:
            return noisy_images(shape, "cpu")[0].permute(1, 2, 0).contiguous().numpy()

        def from_uint8() -> Call:
            image = (interleaved() * 255).round().clip(0, 255).astype(np.uint8)
            return partial(patchpca.denoise, image, 255 * SIGMA)

        def module(backend: str) -> Call:
            model = AdaptivePatchPCA.load("rgb", backend=backend).to(self.device)
            return partial(model, noisy_images(shape, self.device), SIGMA)

        def counted(name: str, quality: str, prepare: Callable[[], Call]) -> Entry:
            n = ADAPTIVE_PATCH**2
            per_patch = 3 * n * 2 * (n + FEATURES) + FEATURES**2
            grids = AdaptivePatchPCA.load("rgb", quality).grids
            work = sum(per_patch / (scale * stride) ** 2 for scale, stride in grids)
            return entry(name, prepare=prepare, multiply_adds=work, tensor_cores=True)

        for quality in ("fast", "balanced", "best") if rivals else ("balanced",):
            yield counted(quality, quality, partial(ours, quality))
        yield entry("balanced, σ estimated", prepare=partial(ours, "balanced", sigma=None))
        if not rivals:
            return
        for backend in self.backends:
            if backend != "auto":
                yield counted(f"balanced module, {backend}", "balanced", partial(module, backend))
        peer = partial(entry, peer=True)
        yield peer("eager reference", prepare=partial(module, "reference"))
        yield peer(
            "FFDNet-shaped",
            prepare=lambda: peers.ffdnet_shaped(noisy_images(shape, self.device)),
            score=None,
        )
        if self.device != "cpu" or shape[0] > 1:
            return
        yield entry("balanced, uint8 (H, W, 3)", prepare=from_uint8)
        for name, method in (
            ("NL means", "nl_means"),
            ("wavelet", "wavelet"),
            ("TV", "tv_chambolle"),
        ):
            yield peer(
                f"skimage {name}",
                prepare=lambda m=method: peers.skimage_denoiser(m, interleaved(), SIGMA),
            )
        yield peer("OpenCV NL means", prepare=lambda: peers.opencv_nl_means(interleaved(), SIGMA))
        if find_spec("bm3d"):
            yield peer("bm3d", prepare=lambda: peers.bm3d(interleaved(), SIGMA))

    def standard(self) -> Iterator[Entry]:
        on_cpu = self.device == "cpu"
        photo = (1, 1024, 1024) if on_cpu else (1, 2160, 3840)
        yield from self.stencil(7, photo, rivals="all")
        # At 3840×2160 the three patch tensors of p = 15 would need 67 GB.
        yield from self.stencil(15, (1, 1024, 1024) if on_cpu else (1, 1080, 1920))
        yield from self.stencil(15, (64, 64, 64), new_sigma=True)
        yield from self.stencil(15, (64, 64, 64), "valid", new_sigma=True)
        yield from self.stencil(7, (1, 32, 32) if on_cpu else (1, 64, 64))
        yield from self.stencil(7, (1, 32, 32) if on_cpu else (1, 64, 64), new_sigma=True)
        yield from self.stencil(7, (1, 4000, 6000), rivals="none")
        yield from self.denoise(photo)
        yield from self.denoise((1, 4000, 6000), rivals=False)
        if on_cpu:
            yield from self.stencil(7, (1, 1264, 1896), rivals="none")

    def custom(self, shapes: list[Shape], patches: list[int]) -> Iterator[Entry]:
        for shape in shapes:
            for p in patches:
                yield from self.stencil(p, shape, rivals="all" if p == patches[0] else "some")
            yield from self.denoise(shape)
