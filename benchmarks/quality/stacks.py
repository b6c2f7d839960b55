"""Print the quality, speed and memory of `denoise` on volumes, video and spectra, with σ not given.

    python -m benchmarks.quality.stacks DATA [--parts volumes video still spectra memory] [--peers]

DATA holds volumes/*.npz, each with a volume from 0 to 255 under the key "clean", and video/, whose
pictures are clips of 16 frames from top to bottom. Indian Pines comes with the tensorly package.
Speed is per CPU second on one thread. --peers runs BM4D, which needs the bm4d package and takes
a minute or more for each volume, and V-BM3D, which needs BM3DCPU (see docs/benchmarks.md).
The memory part needs Linux and 2 GB of disk.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import skimage.data
import torch
from skimage.io import imread

import patchpca
from benchmarks.quality.photos import QUALITIES, psnr, with_noise
from patchpca.bench.machine import with_peak_memory
from patchpca.bench.peers import vbm3d
from patchpca.stacks import denoise_frames

PARTS = ("volumes", "video", "still", "spectra", "memory")
FRAMES = 16
FULL_HD, LENGTHS = (1080, 1920, 3), (60, 600)
STORE, STORE_CHUNK = (512, 1024, 1024), (64, 256, 256)

Method = Callable[[np.ndarray], np.ndarray]


def compare(stacks: dict[str, np.ndarray], sigma: float, methods: dict[str, Method]) -> None:
    print(f"\nσ = {sigma}: dB on {' / '.join(stacks)}, their mean, and megapixels a CPU second")
    clean = list(stacks.values())
    noisy = list(with_noise(clean, sigma))
    pixels = sum(np.prod(stack.shape[:3]) for stack in clean)
    for name, method in methods.items():
        method(noisy[0][:16, :32, :32])  # loads the models
        start = time.process_time()
        results = [method(stack) for stack in noisy]
        speed = pixels / 1e6 / (time.process_time() - start)
        scores = list(map(psnr, results, clean))
        each = " / ".join(f"{score:.2f}" for score in scores)
        print(f"{name:<24}{each}   {np.mean(scores):.2f}   {speed:.3g}", flush=True)


def ours(qualities: list[str], **options: object) -> dict[str, Method]:
    return {one: partial(patchpca.denoise, quality=one, **options) for one in qualities}


def volumes(args: argparse.Namespace) -> None:
    stacks = {path.stem: np.load(path)["clean"] for path in sorted(args.data.glob("volumes/*"))}
    methods = {"slice by slice": partial(patchpca.denoise, channel_axis=None)}
    methods |= ours(args.qualities, z_axis=0)
    if args.peers:
        import bm4d

        methods["BM4D, given σ"] = partial(bm4d.bm4d, sigma_psd=23)
    compare(stacks, 23, methods)


def clips(folder: Path) -> dict[str, np.ndarray]:
    return {
        path.stem: np.stack(np.split(imread(path), FRAMES)) for path in sorted(folder.iterdir())
    }


def video(args: argparse.Namespace) -> None:
    methods = {"frame by frame": partial(patchpca.denoise, channel_axis=-1)}
    methods |= ours(args.qualities, time_axis=0)
    if args.peers:
        methods["V-BM3D, given σ"] = partial(vbm3d, sigma=20)
    compare(clips(args.data / "video"), 20, methods)


def still(args: argparse.Namespace) -> None:
    print("\nA still scene, σ = 20: RMS change between frames, over that of frame by frame")
    for name, clip in clips(args.data / "video").items():
        (noisy,) = with_noise([clip[:1].repeat(FRAMES, 0)], 20)
        joint, alone = (
            np.diff(patchpca.denoise(noisy, channel_axis=-1, time_axis=axis), axis=0).std()
            for axis in (0, None)
        )
        print(f"{name:<24}{joint / alone:.2f}", flush=True)


def spectral_pca(cube: np.ndarray, sigma: float) -> np.ndarray:
    """Keep the components above the Marchenko–Pastur edge, and denoise each as a picture."""
    mean = cube.mean((0, 1))
    spectra = (cube - mean).reshape(-1, cube.shape[2])
    variances, axes = np.linalg.eigh(spectra.T @ spectra / len(spectra))
    axes = axes[:, variances > sigma**2 * (1 + np.sqrt(cube.shape[2] / len(spectra))) ** 2]
    return (
        patchpca.denoise((cube - mean) @ axes, sigma, channel_axis=2, color=False) @ axes.T + mean
    )


def without_own_noise(cube: np.ndarray) -> np.ndarray:
    """Each band as the other bands predict it, by least squares."""
    spectra = (cube - cube.mean((0, 1))).reshape(-1, cube.shape[2]).astype(float)
    precision = np.linalg.inv(spectra.T @ spectra)
    return cube - (spectra @ precision / precision.diagonal()).reshape(cube.shape)


def spectra(args: argparse.Namespace) -> None:
    from tensorly.datasets import load_indian_pines

    cube = np.asarray(load_indian_pines().tensor, np.float32)
    cube = (cube - cube.min((0, 1))) * (255 / np.ptp(cube, axis=(0, 1)))
    methods = {"band by band": partial(patchpca.denoise, channel_axis=2, color=False)}
    methods |= ours(args.qualities, color="spectral")
    methods["balanced, given σ"] = partial(patchpca.denoise, sigma=25, color="spectral")
    methods["spectral PCA, given σ"] = partial(spectral_pca, sigma=25)
    compare({"Indian Pines": cube}, 25, methods)
    print(f"The cube itself, without its own noise: {psnr(without_own_noise(cube), cube):.2f}")


def memory(args: argparse.Namespace) -> None:
    import dask.array as da

    print("\nPeak memory above that of the loaded program, and CPU time")
    scene = np.tile(skimage.data.astronaut(), (3, 5, 1))
    grain = 10 * np.random.default_rng(0).standard_normal((FULL_HD[0] + 600, *FULL_HD[1:]), "f4")

    def frame(index: int) -> np.ndarray:
        seen = scene[: FULL_HD[0], index % 600 :][:, : FULL_HD[1]]
        return (seen + grain[index * 37 % 600 :][: FULL_HD[0]]).clip(0, 255).astype(np.uint8)

    def report(name: str, count: int, call: Callable[[], object]) -> None:
        start = time.process_time()
        peak = with_peak_memory(call, "cpu")[1] or 0
        each = (time.process_time() - start) / count
        print(f"{name:<24}{peak / 1e9:.2f} GB, {each:.3f} s a frame or slice", flush=True)

    def stream(count: int) -> None:
        for _ in denoise_frames(map(frame, range(count))):
            pass

    for count in LENGTHS:
        report(f"1080p, {count} frames", count, partial(stream, count))
    with tempfile.TemporaryDirectory() as folder:
        counts = da.random.default_rng(0).poisson(1000, STORE, chunks=STORE_CHUNK)
        counts.astype(np.uint16).to_zarr(f"{folder}/in.zarr")
        result = patchpca.denoise(da.from_zarr(f"{folder}/in.zarr"), z_axis=0)
        report("1024×1024×512 Zarr", STORE[0], partial(result.to_zarr, f"{folder}/out.zarr"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--qualities", nargs="+", choices=QUALITIES, default=QUALITIES)
    parser.add_argument("--peers", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    for part in (volumes, video, still, spectra, memory):
        if part.__name__ in args.parts:
            part(args)


if __name__ == "__main__":
    main()
