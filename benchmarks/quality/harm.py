"""Print what the call with no options does to inputs that a noise estimate can get wrong.

    python -m benchmarks.quality.harm

It also prints how much of their flux faint spots keep, and how close `Noise.sigma` comes to the
truth. Every input is generated or comes with scikit-image. The exit status is 1 if a case misses.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from skimage import data, transform

import patchpca
from patchpca.training.random_source import RandomSource
from patchpca.training.scenes import Scenes
from patchpca.training.simulator import KINDS, Simulator

SIDE = 256


class Case(NamedTuple):
    measure: Callable[[], float]
    lowest: float
    highest: float


def _random() -> np.random.Generator:
    return np.random.default_rng(0)


def _noisy(clean: np.ndarray, sigma: Any) -> np.ndarray:
    return (clean + sigma * _random().standard_normal(clean.shape)).astype(np.float32)


def _error_left(image: np.ndarray, clean: np.ndarray, where: Any = ...) -> float:
    before, after = ((x.astype(float) - clean)[where] for x in (image, patchpca.denoise(image)))
    return math.sqrt(np.mean(after**2) / np.mean(before**2))


def _grey() -> np.ndarray:
    return data.chelsea()[20 : 20 + SIDE, 100 : 100 + SIDE, 1].astype(float)


def _turf() -> np.ndarray:
    blades = transform.rescale(data.grass(), 0.5, anti_aliasing=True)
    return (blades[..., None] * [190, 250, 120] + 5).astype(np.uint8)


def _noisy_grass() -> np.ndarray:
    """The grass hides this noise, so nothing is to be removed."""
    return _noisy(data.grass()[100:260, 40:200].T, 1.5)


def _zero_filled() -> float:
    """The size of a complex picture whose spectrum was filled out to twice its side."""
    tissue = 40 + 100 * transform.resize(data.shepp_logan_phantom() ** 0.5, (128, 128))
    spectra = np.fft.fft2([tissue, tissue + _random().normal(0, 8, (128, 128, 2)) @ [1, 1j]])
    filled = np.pad(np.fft.fftshift(spectra, (1, 2)), ((0, 0), (64, 64), (64, 64)))
    clean, noisy = 4 * np.abs(np.fft.ifft2(filled))
    return _error_left(noisy, clean)


def _clean(picture: Callable[[], np.ndarray]) -> float:
    image = picture()
    error = np.mean((patchpca.denoise(image).astype(float) - image) ** 2)
    return 10 * math.log10(255**2 / max(error, 255**2 / 1e6))


def _icon(side: int) -> np.ndarray:
    palette = _random().integers(0, 256, (4, 3), np.uint8)
    return palette[_random().integers(4, size=(side, side))]


def _faint_noise_on(picture: Callable[[], np.ndarray]) -> float:
    return _error_left(_noisy(picture(), 4), picture())


def _mosaic() -> float:
    colours = data.chelsea() * [9.0, 22, 14] + 256
    down, across = np.indices(colours.shape[:2])
    raw = colours[down, across, down % 2 + across % 2]
    return _error_left(_noisy(raw, 90), raw)


def _fringes(period: float) -> float:
    down, across = np.indices((SIDE, SIDE))
    clean = _grey() + 30 * np.cos(math.tau * (0.8 * down + 0.6 * across) / period)
    return _error_left(_noisy(clean, 6), clean)


def _outliers(value: float, scale: float = 1) -> float:
    clean, bad = scale * _grey(), np.random.default_rng(1).random((SIDE, SIDE)) < 0.01
    return _error_left(np.where(bad, np.float32(value), _noisy(clean, 8 * scale)), clean, ~bad)


def _bands(ratio: float) -> float:
    scales = np.array([1, ratio, math.sqrt(ratio)])
    clean = np.dstack([_grey(), data.camera()[:SIDE, :SIDE], data.coins()[:SIDE, :SIDE]]) * scales
    return _error_left(_noisy(clean, 10 * scales), clean, np.s_[..., 0])


def _cut_out() -> float:
    clean = data.coffee()[:SIDE, 150 : 150 + SIDE].astype(np.float32)
    visible = np.hypot(*(np.indices((SIDE, SIDE)) - SIDE / 2)) < 70
    image = np.where(visible[..., None], _noisy(clean, 12), clean)
    return _error_left(np.dstack([image, visible]), np.dstack([clean, visible]), visible)


def _scan_lines() -> float:
    """The streaks alone: the error of each row's mean, in a smooth picture."""
    clean = gaussian_filter(_grey(), 6)
    image = _noisy(clean, 6) + np.random.default_rng(1).normal(0, 5, (SIDE, 1))
    return float((patchpca.denoise(image) - clean).mean(1).std() / (image - clean).mean(1).std())


def _uneven(sigma_at: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float:
    clean = data.coffee()[:384, 100:484, 1].astype(float)
    return _error_left(_noisy(clean, sigma_at(*np.meshgrid(*[np.linspace(-1, 1, 384)] * 2))), clean)


def _lawn() -> float:
    """The grass below the sky must not pass for more noise."""
    return _error_left(_noisy(data.camera(), 5), data.camera(), np.s_[350:, 330:])


def _sampled(make: Callable[[np.ndarray], np.ndarray], smoothing: float) -> float:
    """`make` turns two fields of white noise into another kind, of which 96×96 pixels are given."""
    white = _random().standard_normal((2, SIDE, SIDE + 96))
    noise, sample = np.hsplit(make(white) - make(white).mean(), [SIDE])
    clean = gaussian_filter(_grey(), smoothing)
    result = patchpca.denoise(clean + noise, patchpca.Noise.from_sample(sample[:96]))
    return float(np.sqrt(np.mean((result - clean) ** 2) / np.mean(noise**2)))


def _diagonal_streaks(white: np.ndarray) -> np.ndarray:
    return 3 * sum(np.roll(white[0], (step, -step), (0, 1)) for step in range(11)) + 3 * white[1]


def _ultrasound(white: np.ndarray) -> np.ndarray:
    return 15 * np.log(np.square(gaussian_filter(white, (0, 1.6, 0.9))).sum(0))


def _ct_streaks(white: np.ndarray) -> np.ndarray:
    return 150 * np.gradient(gaussian_filter(white[0], (0.6, 4)), axis=0)


def _coarse_grain(white: np.ndarray) -> np.ndarray:
    return 70 * gaussian_filter(white[0], 1.4)


def _clipped_tone() -> float:
    clean = data.coffee()[:SIDE, :SIDE] * np.float32(0.12)
    image = _noisy(clean, 20).clip(0, 255)
    return abs(float((patchpca.denoise(image) - clean).mean() / (image - clean).mean()))


def _counts(photons: float, channels: int) -> tuple[np.ndarray, np.ndarray]:
    scene = data.astronaut()[..., :channels] + 20.0
    scene *= photons / scene.mean()
    return _random().poisson(scene), scene


def _total_kept(photons: float, dtype: str, channels: int = 1) -> float:
    counts = _counts(photons, channels)[0].astype(dtype)
    return float(patchpca.denoise(counts).sum(dtype=float) / counts.sum(dtype=float))


def _sparse_counts(photons: float) -> float:
    counts, scene = _counts(photons, 1)
    return _error_left(counts.astype(np.float32), scene)


def _speckle(looks: float) -> tuple[np.ndarray, np.ndarray]:
    """Radar over fields whose brightness spans a factor of 300."""
    clean = (300 ** _random().random((7, 7))).repeat(37, 0).repeat(37, 1)
    return clean * _random().gamma(looks, 1 / looks, clean.shape), clean


def _render() -> tuple[np.ndarray, np.ndarray]:
    """Linear light, with the long-tailed noise of a few paths to each pixel."""
    clean = (data.coffee()[:SIDE, 150 : 150 + SIDE] / 255 + 0.05) ** 2.2
    paths = _random().standard_normal((4, SIDE, SIDE, 1))
    factor = np.exp(0.4 * paths[0] + 0.3 * np.dstack(paths[1:]))
    return (clean * factor / factor.mean()).astype(np.float32), clean


def _ratio_left(pair: Callable[[], tuple[np.ndarray, np.ndarray]]) -> float:
    """`_error_left` in decibels, which is NaN if a pixel has turned negative."""
    image, clean = pair()
    before, after = (np.log(x / clean) for x in (image, patchpca.denoise(image)))
    return math.sqrt(np.mean(after**2) / np.mean(before**2))


def _small_object(ground: float) -> float:
    clean, inside = np.full((900, 1200), ground), np.s_[615:651, 77:121]
    image = clean.astype(np.float32)
    clean[inside] = _grey()[100:136, 150:194]
    image[inside] = _noisy(clean[inside], 15)
    return _error_left(image, clean, inside)


def _field(kind: str) -> np.ndarray:
    """Clean signals that are as random as noise, from 0 to 255."""
    points = _random().random((SIDE, SIDE)) < 0.06
    radius = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE)] * 2))
    field = {
        "crowded spots": gaussian_filter(points * 1.0, 1.4),
        "density map": np.fft.ifft2(np.fft.fft2(points) * (radius < 0.22)).real,
        "relief": gaussian_filter(_noisy(0.0 * points, 1), 1.2),
    }[kind]
    return 255 * (field - field.min()) / np.ptp(field)


def _enlarged(channels: int) -> float:
    clean = data.astronaut()[:160, 120:280, :channels].astype(float)
    pair = (transform.resize(x, (400, 400), order=3) for x in (_noisy(clean, 15), clean))
    return _error_left(*pair)


def _film(channels: int, cast: float = 0) -> float:
    """Coarse grain with little colour. A `cast` drives red into its limit over most of the scan."""
    scene = transform.rescale(data.coffee()[60:220, 200:360, :channels], 2.5, 3, channel_axis=2)
    layers = _random().standard_normal((400, 400, 1 + channels))
    grain = gaussian_filter(layers[..., :1] + 0.4 * layers[..., 1:], (1, 1, 0))
    scene = 200 * scene + 25 + cast * (np.arange(channels) == 0)
    image = (scene + 6 * grain / grain.std()).round().clip(0, 255).astype(np.uint8)
    return _error_left(image, scene.clip(0, 255))


def _cases() -> Iterator[tuple[str, Case]]:
    for picture in (data.grass, data.gravel, data.brick, _turf, data.chelsea, data.coffee):
        name = picture.__name__.strip("_")
        yield f"clean {name}, dB", Case(partial(_clean, picture), 38, math.inf)
    for kind in ("crowded spots", "density map", "relief"):
        yield f"clean {kind}, dB", Case(partial(_clean, partial(_field, kind)), 45, math.inf)
    yield "grey grass under faint noise, dB", Case(partial(_clean, _noisy_grass), 52, math.inf)
    for side in (7, 16, 48):
        yield f"{side}×{side} icon, dB", Case(partial(_clean, partial(_icon, side)), 45, math.inf)
    left = {
        "gravel under faint noise": (partial(_faint_noise_on, data.gravel), 0.99),
        "turf under faint noise": (partial(_faint_noise_on, _turf), 0.85),
        "a zero-filled MRI slice": (_zero_filled, 0.55),
        "Bayer mosaic": (_mosaic, 0.85),
        "fringes 3 pixels apart": (partial(_fringes, 3), 0.85),
        "fringes 9 pixels apart": (partial(_fringes, 9), 0.85),
        "beside 1% of hot pixels": (partial(_outliers, 4095), 0.85),
        "reflectances beside 1% of −9999": (partial(_outliers, -9999, 1 / 255), 0.85),
        "the weakest band, at a third of the strongest": (partial(_bands, 3), 0.85),
        "the weakest band, at 1/10,000 of it": (partial(_bands, 1e4), 0.85),
        "a cut-out with a clean picture under alpha 0": (_cut_out, 0.6),
        "streaks of scan lines": (_scan_lines, 0.3),
        "the tone of a dark photo with clipped noise": (_clipped_tone, 0.5),
        "an enlarged grey photo": (partial(_enlarged, 1), 0.7),
        "an enlarged colour photo": (partial(_enlarged, 3), 0.7),
        "grey film": (partial(_film, 1), 0.7),
        "colour film": (partial(_film, 3), 0.7),
        "colour film whose red is clipped": (partial(_film, 3, 90), 0.7),
        "a small object on a large black ground": (partial(_small_object, 0), 0.7),
        "a small object among missing pixels": (partial(_small_object, math.nan), 0.7),
        "radar speckle of 1 look, in decibels": (partial(_ratio_left, partial(_speckle, 1)), 0.3),
        "radar speckle of 9 looks, in decibels": (partial(_ratio_left, partial(_speckle, 9)), 0.3),
        "a linear render, in decibels": (partial(_ratio_left, _render), 0.75),
        "corrected vignetting": (partial(_uneven, lambda x, y: 7 + 7 * (x**2 + y**2)), 0.5),
        "a corrected surface coil": (partial(_uneven, lambda x, y: 12 * 2 ** (x - y / 3)), 0.5),
        "a lawn below a sky": (_lawn, 0.99),
        "0.02 photons a pixel": (partial(_sparse_counts, 0.02), 0.2),
        "0.5 photons a pixel": (partial(_sparse_counts, 0.5), 0.25),
    }
    for kind, smoothing, most in (
        (_diagonal_streaks, 3, 0.45),
        (_ultrasound, 3, 0.4),
        (_ct_streaks, 0, 0.55),
        (_coarse_grain, 0, 0.8),
    ):
        name = kind.__name__.replace("_", " ").strip()
        left[f"{name}, given a sample"] = partial(_sampled, kind, smoothing), most
    for name, (measure, most) in left.items():
        yield f"{name}, error left", Case(measure, 0, most)
    for arguments in ((0.03, "f4"), (0.4, "u2"), (2, "u1"), (0.2, "f4", 3), (3, "u1", 3)):
        name = f"{arguments[0]} photons as {arguments[1]}" + " in colour" * (len(arguments) > 2)
        yield f"{name}, total kept", Case(partial(_total_kept, *arguments), 0.995, 1.005)


CASES = dict(_cases())


def flux_kept(width: float, peak: float) -> float:
    """The share of a Gaussian spot's flux that stays within three widths of it, at unit noise."""
    down, across = np.indices((384, 384)) % 48 - 24
    squares = (down**2 + across**2) / width**2
    spots, aperture = peak * np.exp(-squares / 2), squares <= 9
    # With the same noise in both, their difference holds little but the spots.
    result, empty = (patchpca.denoise(_noisy(clean, 1)) for clean in (spots, 0 * spots))
    return float((result - empty)[aperture].sum() / spots[aperture].sum())


def sigma_errors(kind: str, channels: int, scenes: Scenes, count: int = 60) -> np.ndarray:
    """The relative errors of `Noise.sigma` on simulated noise of more than two levels of 255."""
    simulator, errors = Simulator(scenes, channels, RandomSource(7, channels)), []
    while len(errors) < count:
        noisy, clean, _ = getattr(simulator, kind)(SIDE)
        if (truth := float((noisy - clean).square().mean().sqrt())) > 2 / 255:
            errors.append(abs(patchpca.estimate_noise(noisy).sigma / truth - 1))
    return np.array(errors)


def main() -> None:
    missed = False
    for name, (measure, lowest, highest) in CASES.items():
        holds = lowest <= (figure := measure()) <= highest
        missed |= not holds
        print(f"{'ok  ' if holds else 'MISS'} {name}: {figure:.4g} (from {lowest} to {highest})")

    peaks = (1, 2, 4, 8, 16)
    print("\nFlux kept by spots with a peak of", " / ".join(map(str, peaks)), "σ")
    for width in (1, 2, 4):
        print(f"width {width}:", " / ".join(f"{flux_kept(width, peak):.0%}" for peak in peaks))

    print("\nThe error of Noise.sigma in grey / colour: the median, and the share within 15%")
    photos = (data.astronaut(), data.coffee(), data.chelsea(), data.rocket())
    scenes = Scenes([torch.from_numpy(photo).permute(2, 0, 1) / 255 for photo in photos], seed=1)
    for kind in (
        name
        for name, shares in KINDS.items()
        if all(shares) and name not in ("clean", "icon", "faint")
    ):
        both = [sigma_errors(kind, channels, scenes) for channels in (1, 3)]
        medians = " / ".join(f"{np.median(errors):.0%}" for errors in both)
        print(f"{kind}: {medians},", " / ".join(f"{np.mean(errors < 0.15):.0%}" for errors in both))
    sys.exit(missed)


if __name__ == "__main__":
    main()
