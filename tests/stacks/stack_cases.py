"""Volumes, clips and cubes that the tests of stacks share. All are float32, from 0 to 255."""

from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter
from skimage import data

ALONG = {
    "volume": {"z_axis": 0},
    "video": {"time_axis": 0},
    "spectra": {"color": "spectral", "channel_axis": 0},
}


@cache
def _photo(name):
    return getattr(data, name)().astype(np.float32)


def crop(top=60, left=150, side=64, name="camera"):
    return _photo(name)[top : top + side, left : left + side]


def volume(shape=(20, 48, 48), seed=0):
    """Folded layers of three brightnesses."""
    field = gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 3)
    field /= field.std()
    return (128 + 50 * np.tanh(4 * field) + 30 * np.tanh(6 * (field - 0.8))).astype(np.float32)


def pan(frames=12, step=2, side=64, name="camera"):
    return np.stack([crop(100, 120 + step * index, side, name) for index in range(frames)])


def cube(bands=16, side=64):
    """Three materials, each with a smooth spectrum."""
    shares = np.stack([crop(60 + 90 * index, side=side) for index in range(3)])
    spectra = 1 + np.sin(np.linspace(0, 3, bands)[:, None] * [1, 2, 3] + [0, 1, 2])
    return np.tensordot(spectra / 6, shares, 1).astype(np.float32)


def spots(layers=16, side=96):
    """Twelve of height 1 on a black ground, the same in each layer."""
    points = np.zeros((side, side), np.float32)
    points[*np.random.default_rng(0).integers(8, side - 8, (2, 12))] = 14
    return np.stack([gaussian_filter(points, 1.5)] * layers)


def unrelated(count=8, side=96):
    return np.stack(
        [crop(40 + 37 * i, 350 - 41 * i, side, "astronaut")[..., 1] for i in range(count)]
    )


def clean_stack(kind):
    return {"volume": volume, "video": pan, "spectra": cube}[kind]()


def with_noise(clean, sigma=20, seed=1):
    noise = np.random.default_rng(seed).standard_normal(clean.shape, np.float32)
    return clean + np.asarray(sigma, np.float32) * noise


def rms(difference):
    return float(np.sqrt(np.mean(np.square(difference, dtype=np.float64))))


def gain(result, other, clean):
    """How many dB `result` is better than `other`."""
    return 20 * np.log10(rms(other - clean) / rms(result - clean))
