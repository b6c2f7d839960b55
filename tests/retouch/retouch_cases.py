"""Inputs for the tests of retouching, and stand-ins for a denoiser."""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter


def planes(image):
    """(N, 1, H, W), from one plane or several."""
    return torch.tensor(image, dtype=torch.float32).reshape(-1, 1, *image.shape[-2:])


def blurred(x, width=6):
    """It keeps the total, and spreads a spot as far as the models do."""
    return torch.from_numpy(gaussian_filter(x.nan_to_num().numpy(), (0, 0, width, width)))


def counts(photons, side=384):
    """Poisson counts whose mean falls threefold from one side to the other, and that mean."""
    mean = photons * np.linspace(0.5, 1.5, side) * np.ones((side, 1))
    return np.random.default_rng(0).poisson(mean), mean


def glowing_spots(peak, shape=(250, 403), seed=0):
    """The mean of 60 round spots on black."""
    points, random = np.zeros(shape), np.random.default_rng(seed)
    points[random.integers(shape[0], size=60), random.integers(shape[1], size=60)] = 14 * peak
    return gaussian_filter(points, 1.5)


def brain(depth=8, side=112, seed=0):
    """A mask that nearly touches the border, with sulci down to one voxel wide, and cavities."""
    z, y, x = np.ogrid[-0.5 : 0.5 : depth * 1j, -1 : 1 : side * 1j, -1 : 1 : side * 1j]
    folds = gaussian_filter(np.random.default_rng(seed).normal(size=(depth, side, side)), (1, 4, 4))
    radius = z**2 + y**2 + 1.1 * x**2
    return (radius < 0.97) & ((np.abs(folds) > 0.13 * folds.std()) | (radius < 0.35))


def medley(height, width, seed):
    """Two channels of noise, under patches of every kind that the rule for regions tells apart."""
    random = np.random.default_rng(seed)
    x = random.normal(3, 1, (2, height, width))
    for channel in x:
        for top, left in random.integers(-40, (height, width), (2 + height * width // 2500, 2)):
            box = channel[max(top, 0) :, max(left, 0) :]
            box = box[: random.integers(5, 130), : random.integers(5, 130)]
            noise, level = random.normal(size=box.shape), random.choice([0, 0, 3, 6])
            kinds = (
                0,
                random.random(box.shape) < 10 ** random.uniform(-3, -1),  # sparse counts
                (noise + np.linspace(-4, 3, box.shape[1])).clip(0),  # clipped noise
                (gaussian_filter(noise, 2) > 0) * (noise + random.uniform(1, 8)),  # a mask
            )
            box[...] = level + kinds[random.integers(4)]
    x[random.random(x.shape) < 3e-4] = np.nan
    return torch.tensor(x[None], dtype=torch.float32)
