"""What people use now, each at its best honest settings."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchpca import PatchPCA

Filter = Callable[[Tensor, Any], Tensor]


def unfold_fold(prior: PatchPCA) -> Filter:
    """The paper's denoiser as a careful user would write it, with one product for all patches."""
    p, mean, basis = prior.patch_size, prior.mean[:, None], prior.eigenvectors
    pad = 0 if prior.border == "valid" else p - 1

    def run(x: Tensor, sigma: float) -> Tensor:
        extended = F.pad(x, (pad,) * 4, mode="reflect")
        matrix = basis * (prior.eigenvalues / (prior.eigenvalues + sigma**2)) @ basis.T
        patches = (matrix @ F.unfold(extended, p)).add_(mean - matrix @ mean)
        total = F.fold(patches, extended.shape[2:], p)
        if pad:
            return total[..., pad:-pad, pad:-pad] / p**2
        return total / F.fold(x.new_ones(1, p * p, patches.shape[2]), x.shape[2:], p)

    return run


def unfold_fold_map(prior: PatchPCA) -> Filter:
    """The same with a σ map. Each patch has its own gains, so it takes two products."""
    p, basis, eigenvalues = prior.patch_size, prior.eigenvectors, prior.eigenvalues[:, None]
    mean, pad = prior.mean[:, None], (p - 1,) * 4

    def run(x: Tensor, sigma: Tensor) -> Tensor:
        extended = F.pad(x, pad, mode="reflect")
        variance = F.avg_pool2d(F.pad(sigma.square(), pad, mode="reflect"), p, 1).flatten(2)
        coefficients = (basis.T @ F.unfold(extended, p).sub_(mean)).div_(eigenvalues + variance)
        patches = ((basis * eigenvalues.T) @ coefficients).add_(mean)
        return F.pad(F.fold(patches, extended.shape[2:], p), (1 - p,) * 4) / p**2

    return run


# The filters below get their taps, and their spectra, ready-made and for nothing.


def conv2d(taps: Tensor, bias: Tensor, x: Tensor) -> Callable[[], Tensor]:
    pad = (taps.shape[-1] // 2,) * 4
    return lambda: F.conv2d(F.pad(x, pad, mode="reflect"), taps, bias)


def strided_conv2d(taps: Tensor, bias: Tensor, x: Tensor) -> Callable[[], Tensor]:
    """4×4 results at once as 16 times the channels, which fills the vector units."""
    shifted = [F.pad(taps, (dx, 3 - dx, dy, 3 - dy)) for dy in range(4) for dx in range(4)]
    weight, wide_bias = torch.stack(shifted, 1).flatten(0, 1), bias.repeat_interleave(16)
    pad = (taps.shape[-1] // 2,) * 4
    return lambda: F.pixel_shuffle(F.conv2d(F.pad(x, pad, mode="reflect"), weight, wide_bias, 4), 4)


def fft(taps: Tensor, bias: Tensor, x: Tensor) -> Callable[[], Tensor]:
    from scipy.fft import next_fast_len

    reach, (height, width) = taps.shape[-1] // 2, x.shape[2:]
    size = [next_fast_len(side + 2 * reach, real=True) for side in (height, width)]
    response = torch.fft.rfft2(taps, s=size).conj_physical()

    def run() -> Tensor:
        spectrum = torch.fft.rfft2(F.pad(x, (reach,) * 4, mode="reflect"), s=size)
        mixed = response[:, 0] * spectrum[:, :1]
        for c in range(1, x.shape[1]):
            mixed.addcmul_(response[:, c], spectrum[:, c : c + 1])
        return torch.fft.irfft2(mixed, s=size)[..., :height, :width] + bias[:, None, None]

    return run


FILTERS = {"conv2d": conv2d, "strided conv2d": strided_conv2d, "torch.fft": fft}


def ffdnet_shaped(x: Tensor) -> Callable[[], Tensor]:
    """FFDNet's 12 layers of 96 channels, untrained: its time, not its pictures."""
    widths = [13, *[96] * 11, 12]
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.ReLU(inplace=True)]
    dtype = torch.float16 if x.is_cuda else torch.float32
    network = nn.Sequential(*layers[:-1]).to(x.device, dtype).to(memory_format=torch.channels_last)

    def run() -> Tensor:
        inputs = F.pad(F.pixel_unshuffle(x.to(dtype), 2), (0, 0, 0, 0, 0, 1), value=0.1)
        return F.pixel_shuffle(network(inputs.contiguous(memory_format=torch.channels_last)), 2)

    return run


def skimage_denoiser(method: str, image: np.ndarray, sigma: float) -> Callable[[], np.ndarray]:
    from skimage import restoration

    settings = {
        "nl_means": {"patch_size": 5, "patch_distance": 6, "h": 0.6 * sigma, "sigma": sigma},
        "wavelet": {"sigma": sigma, "convert2ycbcr": True},
        "tv_chambolle": {"weight": 0.8 * sigma},
    }[method]
    return partial(getattr(restoration, f"denoise_{method}"), image, channel_axis=-1, **settings)


def opencv_nl_means(image: np.ndarray, sigma: float) -> Callable[[], np.ndarray]:
    """With scikit-image's windows, which is faster than OpenCV's default ones."""
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    bgr = (image[..., ::-1] * 255).round().clip(0, 255).astype(np.uint8)
    h = 0.8 * 255 * sigma
    return lambda: cv2.fastNlMeansDenoisingColored(bgr, None, h, h, 5, 13)[..., ::-1]


def bm3d(image: np.ndarray, sigma: float) -> Callable[[], np.ndarray]:
    from bm3d import bm3d_rgb  # non-commercial, so never a dependency

    return partial(bm3d_rgb, image, sigma)


OPPONENT = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))


def through_bm3dcpu(pictures: Sequence[np.ndarray], sigma: float, **settings: int) -> list[Any]:
    """Both stages of VapourSynth's BM3DCPU on pictures (3, H, W) in `OPPONENT` colours.

    σ is in the pictures' units, which run from 0 to 1. The results are VapourSynth's frames.
    """
    import vapoursynth as vs

    def filled(n: int, f: vs.VideoFrame) -> vs.VideoFrame:
        frame = f.copy()
        for c in range(3):
            np.asarray(frame[c])[:] = pictures[n][c]
        return frame

    core, (_, height, width) = vs.core, pictures[0].shape
    core.num_threads = torch.get_num_threads()
    blank = core.std.BlankClip(width=width, height=height, format=vs.YUV444PS, length=len(pictures))
    noisy = core.std.ModifyFrame(blank, blank, filled)
    # The plugin's σ is on a scale of 255, and it scores best at 1.55 times the true one.
    stage = partial(core.bm3dcpu.BM3Dv2, sigma=[1.55 * 255 * sigma] * 3, chroma=True, **settings)
    final = stage(noisy, stage(noisy))
    # Not `final.frames()`, which has a large fixed cost on each call.
    return [future.result() for future in list(map(final.get_frame_async, range(len(pictures))))]


def bm3dcpu(block_step: int, image: np.ndarray, sigma: float) -> Callable[[], np.ndarray]:
    """VapourSynth gives a frame one thread, so the image is cut into a strip for each thread."""
    height, width, _ = image.shape
    edges = np.linspace(0, height, torch.get_num_threads() + 1).astype(int)
    overlap = 16  # a block and about its search range
    rows = min(int(np.diff(edges).max()) + 2 * overlap, height)
    tops = (edges[:-1] - overlap).clip(0, height - rows)

    def run() -> np.ndarray:
        planes = (OPPONENT @ torch.from_numpy(image).view(-1, 3).T).view(3, height, width).numpy()
        strips = [planes[:, top : top + rows] for top in tops]
        frames, out = through_bm3dcpu(strips, sigma, block_step=block_step), np.empty_like(planes)
        for frame, top, (start, end) in zip(frames, tops, pairwise(edges), strict=True):
            for c in range(3):
                out[c, start:end] = np.asarray(frame[c])[start - top : end - top]
        return (torch.from_numpy(out).view(3, -1).T @ OPPONENT).view(image.shape).numpy()

    return run


def installed() -> dict[str, Callable[[np.ndarray, float], Callable[[], np.ndarray]]]:
    """The denoisers of NumPy arrays that can be imported, with the slowest last."""
    known: list[tuple[str, str, Any]] = [
        ("pywt", "skimage wavelet", partial(skimage_denoiser, "wavelet")),
        *(("vapoursynth", f"BM3DCPU step {n}", partial(bm3dcpu, n)) for n in (8, 4)),
        ("cv2", "OpenCV NL means", opencv_nl_means),
        ("skimage", "skimage TV", partial(skimage_denoiser, "tv_chambolle")),
        ("skimage", "skimage NL means", partial(skimage_denoiser, "nl_means")),
        ("bm3d", "bm3d", bm3d),
    ]
    return {name: make for package, name, make in known if find_spec(package)}
