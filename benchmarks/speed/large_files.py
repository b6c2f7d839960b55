"""Memory and time of `patchpca denoise` on large files and on a folder of photos.

    python -m benchmarks.speed.large_files [zarr] [volume] [video] [tiff] [folder]

Makes its own inputs in a temporary folder, which needs 4 GB. Each run is a new process.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image
from skimage import data

import patchpca

ZARR_SIDE, ZARR_CHUNK = 32_768, 1024
VOLUME_SHAPE, VOLUME_CHUNKS = (512, 1024, 1024), (64, 256, 256)
VIDEO_SHAPE, VIDEO_LENGTHS = (1080, 1920), (60, 600)
LARGE_TIFF, SMALL_TIFF = (10_000, 10_000), (3162, 3162)
PHOTOS, PHOTO_SHAPE, TIMED_PHOTOS = 200, (960, 1280), 10

# Times the command without imports and loading the model, which would flatter the larger image.
# VmHWM, unlike getrusage, leaves out the parent's memory.
_MEASURED = """
import json, re, sys, time
from pathlib import Path
import numpy, patchpca, patchpca.files.batch, patchpca.files.formats.tiff, rich.progress
from patchpca.cli import app
patchpca.denoise(numpy.random.default_rng(0).random((64, 64, 3)))
start = time.perf_counter()
failed = app(sys.argv[1:], standalone_mode=False)
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
print(json.dumps([seconds, peak]))
sys.exit(failed)
"""


def run(source: Path, target: Path, *options: str) -> tuple[float, float, float]:
    """Seconds with and without start-up, and the peak resident memory in GB."""
    arguments = ["denoise", str(source), "-o", str(target), "--device", "cpu", "--overwrite"]
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", _MEASURED, *arguments, *options], text=True
    )
    seconds, peak = json.loads(output.splitlines()[-1])
    return time.perf_counter() - start, seconds, peak / 1e9


def noisy_photo(shape: tuple[int, int], seed: int = 0) -> np.ndarray:
    """An 8-bit RGB mosaic of a sample photo, with noise of σ = 10."""
    tile = np.tile(data.astronaut(), (2, 2, 1))
    noisy = (tile + np.random.default_rng(seed).normal(0, 10, tile.shape)).clip(0, 255)
    repeats = [-(-size // len(tile)) for size in shape]
    return np.tile(noisy.astype(np.uint8), (*repeats, 1))[: shape[0], : shape[1]]


def report(case: str, figure: str, target: str, met: bool) -> None:
    print(f"{case}: {figure} (target {target}: {'met' if met else 'MISSED'})", flush=True)


def zarr_memory(folder: Path) -> None:
    import zarr

    shape, chunks = (ZARR_SIDE,) * 2, (ZARR_CHUNK,) * 2
    codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    source = zarr.create_array(
        folder / "in.zarr", shape=shape, chunks=chunks, dtype="uint16", compressors=codec
    )
    band = noisy_photo((ZARR_CHUNK, ZARR_SIDE))[..., 1].astype(np.uint16) * 16
    for top in range(0, ZARR_SIDE, ZARR_CHUNK):
        source[top : top + ZARR_CHUNK] = np.roll(band, top // 7, 1)
    seconds, _, peak = run(folder / "in.zarr", folder / "out.zarr")
    case = f"uint16 Zarr, {ZARR_SIDE**2 / 1e9:.2f} gigapixels"
    report(case, f"peak {peak:.2f} GB, {seconds:.0f} s", "under 2 GB", peak < 2)


def volume_memory(folder: Path) -> None:
    import zarr

    source = zarr.create_array(
        folder / "in.zarr", shape=VOLUME_SHAPE, chunks=VOLUME_CHUNKS, dtype="uint16"
    )
    depth = VOLUME_CHUNKS[0]
    scenes = drifting(data.camera(), VOLUME_SHAPE[1:], VOLUME_SHAPE[0])
    for top in range(0, VOLUME_SHAPE[0], depth):
        slices = [next(scenes).astype(np.uint16) * 16 for _ in range(depth)]
        source[top : top + depth] = np.stack(slices)
    seconds, _, peak = run(folder / "in.zarr", folder / "out.zarr", "--along", "Z")
    case = f"uint16 Zarr of {'×'.join(map(str, VOLUME_SHAPE[::-1]))}, jointly along Z"
    report(case, f"peak {peak:.2f} GB, {seconds:.0f} s", "under 2 GB", peak < 2)


def drifting(photo: np.ndarray, shape: tuple[int, ...], count: int) -> Iterator[np.ndarray]:
    """A mosaic of `photo` that moves by a pixel each time, with new noise of σ = 10."""
    scene = photo.take(range(shape[0]), 0, mode="wrap").take(range(shape[1]), 1, mode="wrap")
    random = np.random.default_rng(0)
    for index in range(count):
        noise = 10 * random.standard_normal(scene.shape, np.float32)
        yield (np.roll(scene, index, 1) + noise).clip(0, 255).astype(np.uint8)


def run_video(folder: Path, length: int) -> tuple[float, float]:
    """Seconds a frame, and the peak memory."""
    import av

    with av.open(folder / "in.mp4", "w") as file:
        stream = file.add_stream("libx264", 30, {"crf": "20", "preset": "ultrafast"})
        stream.height, stream.width = VIDEO_SHAPE
        for pixels in drifting(data.astronaut(), VIDEO_SHAPE, length):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    _, seconds, peak = run(folder / "in.mp4", folder / "out.mp4")
    return seconds / length, peak


def video_memory_and_scaling(folder: Path) -> None:
    times, peaks = zip(*(run_video(folder, length) for length in VIDEO_LENGTHS), strict=True)
    case = "{}p H.264, {} and {} frames".format(VIDEO_SHAPE[0], *VIDEO_LENGTHS)
    report(case, "peaks {:.2f} and {:.2f} GB".format(*peaks), "under 2 GB", max(peaks) < 2)
    ratio = max(times) / min(times)
    figure = "{:.2f} and {:.2f} s a frame, {:.2f}×".format(*times, ratio)
    report("the same, decoding and encoding included", figure, "within 1.2×", ratio <= 1.2)


def run_tiff(folder: Path, shape: tuple[int, int]) -> tuple[float, float]:
    """Nanoseconds a pixel, and the peak memory."""
    pixels = noisy_photo(shape).astype(np.uint16) * 257
    tifffile.imwrite(folder / "in.tif", pixels, photometric="rgb")
    _, seconds, peak = run(folder / "in.tif", folder / "out.tif")
    return seconds / np.prod(shape) * 1e9, peak


def tiff_memory_and_scaling(folder: Path) -> None:
    (small, _), (large, peak) = run_tiff(folder, SMALL_TIFF), run_tiff(folder, LARGE_TIFF)
    report("16-bit RGB TIFF, 100 megapixels", f"peak {peak:.2f} GB", "under 4 GB", peak < 4)
    ratio = max(small, large) / min(small, large)
    figure = f"{small:.0f} and {large:.0f} ns a pixel, {ratio:.2f}×"
    report("the same at 10 and 100 megapixels", figure, "within 1.3×", ratio <= 1.3)


def seconds_on_one_core(path: Path, scratch: Path) -> float:
    """Decoding, denoising and encoding one photo, with nothing else done."""
    start = time.process_time()
    with Image.open(path) as image:
        pixels = np.asarray(image)
    Image.fromarray(patchpca.denoise(pixels)).save(scratch, quality=95, subsampling=0)
    return time.process_time() - start


def folder_rate(folder: Path) -> None:
    photos = folder / "in"
    photos.mkdir()
    paths = [photos / f"{index}.jpg" for index in range(PHOTOS)]
    for index, path in enumerate(paths):
        if index < TIMED_PHOTOS:
            Image.fromarray(noisy_photo(PHOTO_SHAPE, index)).save(path, quality=92)
        else:
            shutil.copyfile(paths[index % TIMED_PHOTOS], path)
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    times = [seconds_on_one_core(path, folder / "one.jpg") for path in paths[:TIMED_PHOTOS]]
    torch.set_num_threads(cores)
    allowed, reached = cores / np.median(times), PHOTOS / run(photos, folder / "out")[0]
    case = f"{PHOTOS} JPEGs of {np.prod(PHOTO_SHAPE) / 1e6:.1f} megapixels, start-up included"
    figure = f"{reached:.1f} a second, {reached / allowed:.0%} of {allowed:.1f} on {cores} cores"
    report(case, figure, "at least 70%", reached / allowed >= 0.7)


CASES = {
    "zarr": zarr_memory,
    "volume": volume_memory,
    "video": video_memory_and_scaling,
    "tiff": tiff_memory_and_scaling,
    "folder": folder_rate,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case named {', '.join(sorted(unknown))}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder))


if __name__ == "__main__":
    main()
