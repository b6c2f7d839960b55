"""The cases of `make bench`: those of `patchpca bench` at several sizes, and harder inputs."""

import pkgutil
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import patchpca
from patchpca.bench import images, workloads
from patchpca.bench.images import SIGMA, Shape
from patchpca.bench.workloads import GIVEN, QUALITIES, WAYS, Call, Entry, Workloads, usable_backends
from patchpca.ops.backends import simd

LARGE = (1, 4000, 6000)
MEGAPIXEL_SHAPES = ((1, 1000, 1000), (1, 1_000_000, 1), (1, 1, 1_000_000))
HARDER = "harder input"


def cases(option: Namespace) -> dict[str, list[Entry]]:
    """The entries that the options of `conftest.py` ask for."""
    usable = ["auto"] if option.brief or option.against else usable_backends(option.device)
    kernel = pkgutil.resolve_name(option.kernel) if option.kernel else None
    grid = Grid(option.device, option.backend or usable, kernel)
    entries = grid.standard(option.brief)
    if option.size or option.patch:
        shapes, patches = option.size or [(1, 1024, 1024)], option.patch or [7]
        entries = (entry for shape in shapes for entry in grid.overview(shape, patches))
    if option.against:  # the tone correction alone has no public name
        entries = (one for one in entries if not one.peer and one.name != workloads.TONE)
    return workloads.by_case(entries)


class Grid(Workloads):
    def standard(self, brief: bool) -> Iterator[Entry]:
        """The cases that matter most come first, in case the run is cut short."""
        photo = (1, 1024, 1024) if self.device == "cpu" else (1, 2160, 3840)
        yield from self.denoise(photo, QUALITIES)
        yield from self.steps(photo)
        yield from self.batch((400, 32, 32))
        yield from self.harder_photos((1, 1024, 1024))
        yield from self.paper(7, (1, 32, 32))
        yield from self.paper(7, (1, 32, 32), workloads.NEW_SIGMA)
        yield from self.paper(7, photo, workloads.SIGMA_MAP)
        yield from self.paper(7, photo, compiled=not brief)
        yield from self.paper_on_each_width(15, photo)
        yield from self.paper_on_each_width(15, (64, 64, 64), workloads.NEW_SIGMA)
        for case, shapes in ("one megapixel", MEGAPIXEL_SHAPES), (images.label(LARGE), [LARGE]):
            for shape in shapes:
                prepare = partial(self.denoise_call, shape, "balanced", GIVEN)
                yield Entry(f"denoise, {case}", f"balanced, {images.label(shape)}", prepare, shape)
        if not brief:
            yield from self.fit((1, 512, 512))
            yield from self.fit((64, 64, 64))
            yield from self.gradients((1, 1024, 1024))
            yield from self.gradients((16, 64, 64))
            for way in WAYS:
                prepare = partial(self.denoise_call, (1, 48, 48), "balanced", way)
                yield Entry("a small image, 48×48", f"balanced{way}", prepare, (1, 48, 48))
            yield from self.stacks((24, 192, 192))
            yield from self.paper(15, (64, 64, 64), workloads.NEW_SIGMA, "valid")

    def _call(
        self, case: str, shape: Shape, name: str, inputs: Callable[[Tensor], tuple], **options: Any
    ) -> Entry:
        """`denoise` on the arguments that `inputs` makes of the noisy images."""

        def prepare() -> Call:
            arguments = inputs(images.noisy(shape, self.device))
            return partial(patchpca.denoise, *arguments, backend=self.backends[0], **options)

        return Entry(f"{case}, {images.label(shape)}", name, prepare, shape, scored=False)

    def paper_on_each_width(self, p: int, shape: Shape, sigma: str = "") -> Iterator[Entry]:
        """The paper's entries, and on a CPU with AVX-512 the first again with AVX2."""
        first, *others = self.paper(p, shape, sigma)

        def narrowed() -> Call:
            call = first.prepare()

            def run() -> Tensor:
                simd.instruction_set = "avx2"
                try:
                    return call()
                finally:
                    simd.instruction_set = None

            return run

        yield first
        on_simd = self.device == "cpu" and first.name in ("auto", "simd") and not simd.unavailable()
        if on_simd and "avx512" in simd.instruction_sets():
            yield replace(first, name=f"{first.name}, AVX2", prepare=narrowed)
        yield from others

    def fit(self, shape: Shape) -> Iterator[Entry]:
        def prepare(p: int) -> Call:
            return partial(patchpca.PatchPCA.fit, images.noisy(shape, self.device), p)

        case = f"fit, {images.label(shape)}"
        yield from (
            Entry(case, f"p={p}", partial(prepare, p), shape, scored=False) for p in (15, 7)
        )

    def gradients(self, shape: Shape) -> Iterator[Entry]:
        """The module alone, and then with the way back to the image and σ."""

        def prepare(backward: bool, mapped: bool) -> Call:
            model = patchpca.AdaptivePatchPCA.load("rgb", backend=self.backends[0]).to(self.device)
            x = images.noisy(shape, self.device)
            sigma = images.sigma_map(shape, self.device) if mapped else x.new_tensor(SIGMA)
            if not backward:
                return partial(model, x, sigma)
            leaves = [one.clone().requires_grad_() for one in (x, sigma)]
            return torch.enable_grad()(lambda: torch.autograd.grad(model(*leaves), leaves, x)[0])

        entry = partial(Entry, f"gradients, {images.label(shape)}", shape=shape, scored=False)
        yield entry("forward", partial(prepare, False, False))
        yield entry("forward and backward", partial(prepare, True, False))
        yield entry("forward and backward, σ map", partial(prepare, True, True))

    def batch(self, shape: Shape) -> Iterator[Entry]:
        call = partial(self._call, HARDER, shape)
        yield call("one σ", lambda x: (x, SIGMA))
        yield call("a σ each", lambda x: (x, SIGMA * torch.linspace(0.8, 1.2, len(x)).to(x)))
        yield call("no σ", lambda x: (x,))

    def harder_photos(self, shape: Shape) -> Iterator[Entry]:
        call, (_, height, width) = partial(self._call, HARDER, shape), shape
        down, across = torch.arange(height)[:, None] - height // 2, torch.arange(width) - width // 2

        def filled(where: Tensor, value: float) -> Callable[[Tensor], tuple]:
            return lambda x: (x.masked_fill(where.to(x.device), value), SIGMA)

        def cut_out(x: Tensor) -> tuple:
            disc = down**2 + across**2 < (0.4 * height) ** 2
            return torch.cat([x, disc.to(x)[None, None]], 1), SIGMA

        yield call("σ given", lambda x: (x, SIGMA))
        yield call("one NaN", filled((down == 0) & (across == 0), torch.nan))
        yield call("a cut-out under alpha", cut_out)
        yield call("a flat white third", filled(down < -height // 6, 1))
        yield call("a σ map", lambda x: (x, images.sigma_map(shape, self.device)))

    def stacks(self, shape: Shape) -> Iterator[Entry]:
        """A drifting scene, and a scene of three spectra, with no σ."""
        call, length = partial(self._call, "stacks", shape), shape[0]
        scene = images.clean((1, *shape[1:]))[0]
        frames = torch.stack([scene.roll(index, 2) for index in range(length)])
        spectra = (torch.linspace(0, 6, length)[:, None] - 2 * torch.arange(3)).cos() / 4 + 0.3
        for name, clean, options in (
            ("grey planes", frames[:, 1], {"channel_axis": None}),
            ("z_axis", frames[:, 1], {"z_axis": 0}),
            ("time_axis", frames, {"time_axis": 0}),
            ("spectral", torch.tensordot(spectra, scene, 1), {"color": "spectral"}),
        ):
            yield call(name, lambda _, x=clean: (images.with_noise(x, self.device),), **options)
