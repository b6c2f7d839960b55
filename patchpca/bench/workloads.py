"""The grid of the microbenchmarks: each case, and who competes on it.

Only public names of patchpca are used, so that another checkout can run the same entries.
"""

import itertools
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from torch import Tensor

import patchpca
from patchpca import AdaptivePatchPCA, PatchPCA
from patchpca.bench import images, peers, work
from patchpca.bench.images import SIGMA, Shape

QUALITIES = ("fast", "balanced", "best")
# The ways to call `denoise`, as endings of an entry's name.
GIVEN, ESTIMATED, UINT8 = "", ", σ estimated", ", uint8 (H, W, 3)"
LARGE = (1, 4000, 6000)
MEGAPIXEL_SHAPES = ((1, 1000, 1000), (1, 1_000_000, 1), (1, 1, 1_000_000))

Call = Callable[[], Any]


@dataclass
class Entry:
    case: str
    name: str
    shape: Shape
    prepare: Callable[[], Call]  # untimed
    peer: bool = False
    count_work: Callable[[], float | None] | None = None  # multiply-adds a pixel
    tensor_cores: bool = False
    scored: bool = False


@dataclass
class Grid:
    device: str
    backends: list[str]
    kernel: str | None = None  # module:function, called as function(x, sigma, model)
    brief: bool = False  # only what the manual shows
    shapes: list[Shape] | None = None
    patches: list[int] | None = None

    def entries(self) -> list[Entry]:
        return list(self._custom() if self.shapes or self.patches else self._standard())

    def _standard(self) -> Iterator[Entry]:
        """The cases that matter most come first, in case the run is cut short."""
        on_cpu = self.device == "cpu"
        photo = (1, 1024, 1024) if on_cpu else (1, 2160, 3840)
        small = (1, 32, 32) if on_cpu else (1, 64, 64)
        yield from self.denoise(photo)
        yield from self.stencil(7, small)
        yield from self.stencil(7, small, new_sigma=True)
        yield from self.shrink(7, photo)
        yield from self.stencil(7, photo, compiled=not self.brief)
        # At 3840×2160 the three patch tensors of p = 15 would need 67 GB.
        yield from self.stencil(15, photo if on_cpu else (1, 1080, 1920), unfold=not self.brief)
        yield from self.stencil(15, (64, 64, 64), new_sigma=True)
        yield from self.default_denoise("denoise, one megapixel", MEGAPIXEL_SHAPES)
        yield from self.default_denoise(f"denoise, {images.label(LARGE)}", (LARGE,))
        if not self.brief:
            yield from self.stencil(15, (64, 64, 64), "valid", new_sigma=True)
            yield from (entry for entry in self.stencil(7, LARGE) if not entry.peer)

    def _custom(self) -> Iterator[Entry]:
        patches = self.patches or [7]
        for shape in self.shapes or [(1, 1024, 1024)]:
            yield from self.denoise(shape)
            for p in patches:
                yield from self.stencil(p, shape, compiled=p == patches[0] and not self.brief)
                yield from self.shrink(p, shape)

    def _prior(self, p: int, border: str = "reflect", backend: str = "auto") -> PatchPCA:
        return PatchPCA.load("rgb", p, (0, 1), border=border, backend=backend).to(self.device)

    def stencil(
        self,
        p: int,
        shape: Shape,
        border: str = "reflect",
        new_sigma: bool = False,
        unfold: bool = True,
        compiled: bool = False,
    ) -> Iterator[Entry]:
        """`PatchPCA` with one σ. `unfold` and `compiled` add the peers that take longest."""
        case = f"stencil, p={p}, {images.label(shape)}"
        case += ", valid" * (border == "valid") + ", new σ" * new_sigma
        entry = partial(Entry, case, shape=shape)

        def denoiser(make: Callable[[PatchPCA], peers.Filter], backend: str = "auto") -> Call:
            run, x = make(self._prior(p, border, backend)), images.noisy(shape, self.device)
            sigmas = itertools.count(SIGMA, 1e-7 * new_sigma)
            return lambda: run(x, next(sigmas))

        def given_taps(make: Callable[[Tensor, Tensor, Tensor], Call]) -> Call:
            taps, bias = self._prior(p).taps(SIGMA)
            return make(taps[0], bias[0], images.noisy(shape, self.device))

        for backend in self.backends:
            count = partial(work.stencil, p, shape, self.device, backend)
            yield entry(
                backend,
                prepare=partial(denoiser, lambda prior: prior, backend),
                count_work=None if border == "valid" else count,
            )
        if self.kernel:
            function = pkgutil.resolve_name(self.kernel)
            yield entry(
                self.kernel,
                prepare=partial(denoiser, lambda prior: lambda x, sigma: function(x, sigma, prior)),
            )
        peer = partial(entry, peer=True)
        if unfold:
            yield peer("unfold/fold", prepare=partial(denoiser, peers.unfold_fold))
        if compiled:
            yield peer(
                "compiled unfold/fold", prepare=partial(denoiser, peers.compiled_unfold_fold)
            )
        if border != "valid":
            yield peer("conv2d", prepare=partial(given_taps, peers.conv2d))
            yield peer("strided conv2d", prepare=partial(given_taps, peers.strided_conv2d))
            yield peer("torch.fft", prepare=partial(given_taps, peers.fft))

    def shrink(self, p: int, shape: Shape) -> Iterator[Entry]:
        """`PatchPCA` with a σ for each pixel, which no single filter can do."""
        entry = partial(Entry, f"shrink, p={p}, {images.label(shape)}, σ map", shape=shape)

        def denoiser(make: Callable[[PatchPCA], Callable], backend: str = "auto") -> Call:
            inputs = images.noisy(shape, self.device), images.sigma_map(shape, self.device)
            return partial(make(self._prior(p, backend=backend)), *inputs)

        for backend in self.backends:
            count = partial(work.fixed_shrink, p, self.device != "cpu")
            yield entry(
                backend,
                prepare=partial(denoiser, lambda prior: prior, backend),
                count_work=None if backend == "torch" else count,
                tensor_cores=True,
            )
        yield entry("unfold/fold", prepare=partial(denoiser, peers.unfold_fold_map), peer=True)

    def _denoise_call(self, shape: Shape, quality: str, way: str) -> Call:
        if way == UINT8:
            image = (images.noisy_array(shape) * 255).round().clip(0, 255).astype(np.uint8)
            return partial(patchpca.denoise, image, 255 * SIGMA, quality=quality)
        sigma = None if way == ESTIMATED else SIGMA
        return partial(patchpca.denoise, images.noisy(shape, self.device), sigma, quality=quality)

    def default_denoise(self, case: str, shapes: tuple[Shape, ...]) -> Iterator[Entry]:
        for shape in shapes:
            prepare = partial(self._denoise_call, shape, "balanced", GIVEN)
            yield Entry(case, f"balanced, {images.label(shape)}", shape, prepare)

    def denoise(self, shape: Shape) -> Iterator[Entry]:
        entry = partial(Entry, f"denoise, {images.label(shape)}", shape=shape, scored=True)
        arrays = self.device == "cpu" and shape[0] == 1

        def counted(name: str, quality: str, prepare: Callable[[], Call]) -> Entry:
            count = partial(work.adaptive_shrink, quality)
            return entry(name, prepare=prepare, count_work=count, tensor_cores=True)

        def module(backend: str) -> Call:
            model = AdaptivePatchPCA.load("rgb", backend=backend).to(self.device)
            return partial(model, images.noisy(shape, self.device), SIGMA)

        for quality in QUALITIES:
            call = partial(self._denoise_call, shape, quality)
            yield counted(quality, quality, partial(call, GIVEN))
            for way in (ESTIMATED, UINT8) if arrays else (ESTIMATED,):
                yield entry(quality + way, prepare=partial(call, way))
        for backend in self.backends:
            if backend != "auto":
                yield counted(f"balanced module, {backend}", "balanced", partial(module, backend))
        peer = partial(entry, peer=True)
        if not self.brief:
            yield peer("eager reference", prepare=partial(module, "reference"))
        yield peer(
            "FFDNet-shaped",
            prepare=lambda: peers.ffdnet_shaped(images.noisy(shape, self.device)),
            scored=False,
        )
        for name, make in _array_peers().items() if arrays else ():
            yield peer(name, prepare=lambda make=make: make(images.noisy_array(shape), SIGMA))


def _array_peers() -> dict[str, Callable[[np.ndarray, float], Call]]:
    """The denoisers of NumPy arrays that are installed."""
    by_package = {
        "skimage": {
            "skimage NL means": partial(peers.skimage_denoiser, "nl_means"),
            "skimage TV": partial(peers.skimage_denoiser, "tv_chambolle"),
        },
        "pywt": {"skimage wavelet": partial(peers.skimage_denoiser, "wavelet")},
        "cv2": {"OpenCV NL means": peers.opencv_nl_means},
        "vapoursynth": {f"BM3DCPU step {n}": partial(peers.bm3dcpu, n) for n in (8, 4)},
        "bm3d": {"bm3d": peers.bm3d},
    }
    return {
        name: make
        for package, named in by_package.items()
        if find_spec(package)
        for name, make in named.items()
    }
