"""Compare `denoise` on series of volumes with MRtrix's dwidenoise, which has to be installed.

    python -m benchmarks.quality.series DATA [--parts diffusion functional removed bands memory]

DATA holds dwi/, with truth.nii.gz, mask.nii.gz, truth.bval and truth.bvec, and for "removed" a real
series as real/pcasl.nii.gz. Times are CPU seconds on one thread, from a file to a file and without
start-up. "memory" writes 4 GB of files to the temporary folder and takes minutes.
"""

import argparse
import contextlib
import io
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from scipy.ndimage import zoom

import patchpca
from benchmarks.quality import phantoms
from benchmarks.quality.photos import options
from patchpca import cli

ACTIVATIONS = (1, 4), (2, 2), (3, 1), (5, 1), (5, 0.5)  # a cube's side, and its height in σ
LARGE = 145, 174, 145, 288


def voxels_of(path: Path) -> np.ndarray:
    return nibabel.load(path, mmap=False).get_fdata(dtype="f4")


def cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def ours(source: Path, target: Path, *words: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            cli.main(["denoise", str(source), "-o", str(target), "--device", "cpu", *words])
        except SystemExit as stop:
            if stop.code:
                raise


def dwidenoise(source: Path, target: Path) -> None:
    subprocess.run(["dwidenoise", "-quiet", "-nthreads", "0", source, target], check=True)


def run(tool: Callable, series: np.ndarray, *words: str) -> tuple[np.ndarray, float]:
    """The result and its time."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.nii"), Path(folder, "out.nii")
        nibabel.save(nibabel.Nifti1Image(series, np.eye(4)), source)
        start = cpu_seconds()
        tool(source, target, *words)
        seconds = cpu_seconds() - start
        return voxels_of(target), seconds


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))


def diffusion(args: argparse.Namespace) -> None:
    folder = args.data / "dwi"
    truth, mask = (voxels_of(folder / f"{name}.nii.gz") for name in ("truth", "mask"))
    gradients = (np.loadtxt(folder / f"truth.{name}") for name in ("bval", "bvec"))
    scan = phantoms.Scan(truth, mask > 0, *gradients)
    true = phantoms.anisotropy(scan, truth)
    run(ours, phantoms.magnitudes(scan, 10)[:20, :20, :20])  # loads the models
    for snr in (10, 25):
        print(f"\nSNR {snr}: RMS error, FA's error, FA's bias in white matter, CPU seconds")
        noisy = phantoms.magnitudes(scan, snr)
        methods = {
            "noisy": partial(tuple, (noisy, 0)),
            "dwidenoise": partial(run, dwidenoise, noisy),
            "patchpca": partial(run, ours, noisy),
            "patchpca --rician": partial(run, ours, noisy, "--rician"),
        }
        for name, method in methods.items():
            result, seconds = method()
            errors = phantoms.anisotropy(scan, result) - true
            scores = rms((result - truth)[scan.brain]), rms(errors), errors[true > 0.3].mean()
            print("{:<20}{:6.2f}{:8.3f}{:+8.3f}{:8.2f}".format(name, *scores, seconds), flush=True)


def functional(args: argparse.Namespace) -> None:
    print(f"\nThe share of an activation at 0, 1 and 2 voxels from it, for {ACTIVATIONS}")
    rest, course = phantoms.resting_scan()
    for name, tool in (("dwidenoise", dwidenoise), ("patchpca", ours)):
        before, each = run(tool, rest)[0], []
        for side, height in ACTIVATIONS:
            active = phantoms.activation(rest, course, side, height)
            shares = phantoms.spread(active, run(tool, rest + active)[0] - before)
            each.append(" ".join(f"{share:5.2f}" for share in shares))
        print(f"{name:<12}{' |'.join(each)}", flush=True)


def removed(args: argparse.Namespace) -> None:
    print(
        "\nWhat is removed from a real scan: its RMS; between volumes, its correlation's mean and"
    )
    print("mean size; and the correlation of its mean with the anatomy's fine detail")
    scan = voxels_of(args.data / "real/pcasl.nii.gz")
    head = (scan != 0).all(3)
    detail = sum(np.diff(scan.mean(3), 2, axis, 0, 0) for axis in range(3))[head]
    for name, tool in (("dwidenoise", dwidenoise), ("patchpca", ours)):
        gone = (scan - run(tool, scan)[0])[head]
        pairs = np.corrcoef(gone.T)[np.triu_indices(scan.shape[3], 1)]
        scores = (
            rms(gone),
            pairs.mean(),
            abs(pairs).mean(),
            np.corrcoef(gone.mean(1), -detail)[0, 1],
        )
        print("{:<12}{:6.2f}{:+7.2f}{:7.2f}{:+7.2f}".format(name, *scores), flush=True)


def bands(args: argparse.Namespace) -> None:
    print(
        "\nMixtures of five lines on 64×64 pixels: bands, the share of the noise left, CPU seconds"
    )
    rng = np.random.default_rng(0)
    amounts = zoom(rng.random((16, 16, 5)), (4, 4, 1))
    for count in (20, 200, 2000):
        lines = 100 / (1 + (40 * (np.linspace(0, 1, count) - np.c_[0.1:0.9:5j])) ** 2)
        clean = (amounts @ lines).astype(np.float32)
        noisy = clean + 5 * rng.standard_normal(clean.shape, np.float32)
        patchpca.denoise(noisy[:32, :32, :20], color="spectral")
        start = cpu_seconds()
        result = patchpca.denoise(noisy, color="spectral")
        print(f"{count:<8}{rms(result - clean) / 5:6.2f}{cpu_seconds() - start:8.2f}", flush=True)


def memory(args: argparse.Namespace) -> None:
    *shape, volumes = args.shape
    small = phantoms.diffusion_scan(tuple(-(-size // 2) for size in shape), volumes).truth
    rng, places = np.random.default_rng(0), np.ix_(*(np.arange(size) // 2 for size in shape))
    series = np.empty(args.shape, np.int16, "F")
    for index in range(volumes):
        real, imaginary = 20 * rng.standard_normal((2, *shape), np.float32)
        series[..., index] = np.hypot(small[..., index][places] + real, imaginary)
    with tempfile.TemporaryDirectory() as folder:
        source, target, size = Path(folder, "in.nii"), Path(folder, "out.nii"), 4 * series.size
        nibabel.save(nibabel.Nifti1Image(series, np.eye(4)), source)
        del series, small
        words = ["-m", "patchpca", "denoise", source, "-o", target, "--device", "cpu"]
        child = subprocess.Popen(
            [sys.executable, *words], env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("the command failed")
    peak = usage.ru_maxrss * 1024
    print(
        f"\n{args.shape} in int16: a peak of {peak / 1e9:.1f} GB, which is {peak / size:.2f} times"
    )
    print(f"its size in float32, and {sum(usage[:2]):.0f} CPU seconds with start-up")


def main() -> None:
    parts = {part.__name__: part for part in (diffusion, functional, removed, bands, memory)}
    parser = options(__doc__, list(parts))
    parser.add_argument("--shape", type=int, nargs=4, default=LARGE, help="for the memory")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
