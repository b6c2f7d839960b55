"""Print the quality and speed of `denoise` on volumes, video and spectra, with σ not given.

    python -m benchmarks.quality.stacks DATA [--parts volumes video still spectra] [--peers]

DATA holds volumes/*.npz, each with a volume from 0 to 255 under the key "clean", and video/, whose
pictures are clips of 16 frames from top to bottom. Indian Pines comes with the tensorly package.
Speed is per CPU second on one thread. --peers runs BM4D, which needs the bm4d package and takes
a minute or more for each volume, and V-BM3D, which needs BM3DCPU (see docs/benchmarks.md).
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from skimage.io import imread

import patchpca
from benchmarks.quality.photos import options, psnr, with_noise
from patchpca.bench.peers import OPPONENT, through_bm3dcpu

FRAMES = 16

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


def ours(qualities: list[str], **axes: object) -> dict[str, Method]:
    return {one: partial(patchpca.denoise, quality=one, **axes) for one in qualities}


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


def vbm3d(clip: np.ndarray, sigma: float) -> np.ndarray:
    """BM3DCPU across five frames of a clip (T, H, W, 3) from 0 to 255."""
    planes = torch.einsum("oc,thwc->tohw", OPPONENT / 255, torch.from_numpy(clip)).contiguous()
    frames = through_bm3dcpu(planes.numpy(), sigma / 255, block_step=4, radius=2)
    out = torch.from_numpy(np.array([[frame[c] for c in range(3)] for frame in frames]))
    return torch.einsum("oc,tohw->thwc", OPPONENT * 255, out).numpy()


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


def main() -> None:
    parts = {part.__name__: part for part in (volumes, video, still, spectra)}
    parser = options(__doc__, list(parts))
    parser.add_argument("--peers", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
