"""Print the dB that `patchpca denoise` and FFmpeg's filters gain on compressed, noisy clips.

    python -m benchmarks.quality.compressed DATA [--peers]

DATA holds video/, whose pictures are clips of 16 frames from top to bottom. Each clip gets grain
and goes through H.264. All three planes are scored. `patchpca` gets no option. --peers needs the
ffmpeg program, and gives each filter the strength that suits each clip best.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import av
import numpy as np
from scipy.ndimage import gaussian_filter

from benchmarks.quality.stacks import clips
from patchpca.cli import app

CASES = ((5, 23), (8, 23), (3, 20))  # σ of the grain, and x264's CRF
FILTERS = {
    "hqdn3d": [f"hqdn3d={s}:{s}:{t}:{t}" for s, t in ((1, 3), (2, 5), (3, 8), (5, 12), (8, 18))],
    "atadenoise": [
        f"atadenoise=0a={a}:1a={a}:2a={a}:0b={2 * a}:1b={2 * a}:2b={2 * a}:s=7"
        for a in (0.01, 0.02, 0.04, 0.07, 0.11)
    ],
    "nlmeans": [f"nlmeans=s={s}:p=5:r=7" for s in (1, 2, 3, 5, 7)],
    "fftdnoiz": [f"fftdnoiz=sigma={s}:prev=1:next=1" for s in (2, 4, 6, 9, 14)],
}


def encode(frames: np.ndarray, crf: int, path: Path) -> None:
    with av.open(path, "w") as file:
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1"}
        height, width = frames.shape[1] * 2 // 3, frames.shape[2]
        stream = file.add_stream("libx264", 25, options, width=width, height=height)
        for frame in frames.round().clip(0, 255).astype(np.uint8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "yuv420p")))
        file.mux(stream.encode())


def error(path: Path, clean: np.ndarray) -> float:
    """In dB."""
    with av.open(path) as file:
        frames = np.array([frame.to_ndarray() for frame in file.decode()], float)
    return 10 * np.log10(np.mean((frames - clean) ** 2))


def gains(clip: np.ndarray, sigma: float, crf: int, folder: Path, peers: bool) -> dict[str, float]:
    frames = (av.VideoFrame.from_ndarray(one.copy(), "rgb24") for one in clip)
    clean = np.stack([frame.to_ndarray(format="yuv420p") for frame in frames])
    grain = gaussian_filter(np.random.default_rng(0).normal(size=clean.shape), (0, 0.55, 0.55))
    source, out = folder / "in.mp4", folder / "out.y4m"
    encode(clean + sigma * grain / grain.std(), crf, source)
    app(["denoise", str(source), "-o", str(out), "--overwrite"], standalone_mode=False)
    errors = {"patchpca": error(out, clean)}

    def filtered(setting: str) -> float:
        words = ["ffmpeg", "-v", "error", "-y", "-i", source, "-vf", setting, out]
        subprocess.run(words, check=True)
        return error(out, clean)

    if peers:
        errors |= {name: min(map(filtered, settings)) for name, settings in FILTERS.items()}
    return {name: error(source, clean) - after for name, after in errors.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--peers", action="store_true")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for sigma, crf in CASES:
            for name, clip in clips(args.data / "video").items():
                found = gains(clip, sigma, crf, Path(folder), args.peers)
                each = "".join(f"  {method} {gain:.2f}" for method, gain in found.items())
                rows.append(f"{name:<10} σ = {sigma}, CRF {crf}:{each}")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
