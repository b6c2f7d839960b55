"""Pictures, noises and measures that the tests of `denoise` share."""

import numpy as np
from scipy.ndimage import gaussian_filter
from skimage import data


def photo(channels: int = 3, side: int = 128) -> np.ndarray:
    """A float32 crop in [0, 255]: (side, side, 3), or (side, side) for one channel."""
    whole = data.astronaut() if channels == 3 else data.camera()
    return whole[30 : 30 + side, 120 : 120 + side].astype(np.float32)


def white(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def blotchy(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Unit noise that is correlated over a pixel or two, as a camera's is."""
    noise = gaussian_filter(white(shape, seed), 0.9, axes=(0, 1))
    return noise / noise.std()


def noisy_photo(channels: int = 3, side: int = 128, sigma: float = 15) -> np.ndarray:
    clean = photo(channels, side)
    return clean + sigma * white(clean.shape)


def psnr(result: np.ndarray, clean: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.mean((result.astype(np.float64) - clean) ** 2)))


def assert_same_to_rounding(found: np.ndarray, wanted: np.ndarray, scale: float = 0) -> None:
    """Equal but for float32 rounding of the largest value, or `scale`, in sums over patches."""
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=scale)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=8 * np.finfo(np.float32).eps * largest)
