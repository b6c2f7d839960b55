"""Generated MRI series whose truth is known, and the anisotropy that is fitted to them."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_cdt, gaussian_filter

FMRI_SIGMA = 10


class Scan(NamedTuple):
    truth: np.ndarray  # (X, Y, Z, volumes)
    brain: np.ndarray  # (X, Y, Z)
    b_values: np.ndarray  # (volumes,), in s/mm²
    directions: np.ndarray  # (3, volumes)


def _radius(shape: tuple[int, ...]) -> np.ndarray:
    return np.sqrt(sum(along**2 for along in np.ix_(*(np.linspace(-1, 1, n) for n in shape))))


def diffusion_scan(
    shape: tuple[int, ...] = (56, 64, 32), volumes: int = 64, b_value: float = 1500, seed: int = 0
) -> Scan:
    """Two crossing sets of winding fibres, grey matter and fluid. Every 16th volume has b = 0."""
    rng = np.random.default_rng(seed)

    def field(blur: float) -> np.ndarray:
        values = gaussian_filter(rng.standard_normal(shape, np.float32), blur)
        return (values / values.std())[..., None]

    directions = rng.standard_normal((3, volumes))
    directions /= np.linalg.norm(directions, axis=0)
    b_values = np.where(np.arange(volumes) % 16, b_value, 0)
    b, folds = b_values / 1000, field(1.8) + field(0.7) / 3
    white, fluid = 1 / (1 + np.exp(-3 * folds)), 1 / (1 + np.exp(4 * (folds + 1.3)))
    share, fibres = 1 / (1 + np.exp(-2 * field(1.5))), []
    for _ in range(2):
        along = np.concatenate([field(3) + field(0.8) / 5 for _ in range(3)], 3)
        cosine = along @ directions / np.linalg.norm(along, axis=3, keepdims=True)
        fibres.append(np.exp(-b * (0.3 + 1.4 * cosine**2)))
    tissue = white * (share * fibres[0] + (1 - share) * fibres[1])
    tissue += 1.3 * (1 - white) * np.exp(-0.8 * b)
    signal = (1 - fluid) * tissue + 2.5 * fluid * np.exp(-3 * b)
    brain = _radius(shape) < 0.95
    truth = 250 * signal * (1 + field(0.6) / 20) * brain[..., None]
    return Scan(truth.astype(np.float32), brain, b_values, directions)


def magnitudes(scan: Scan, snr: float, seed: int = 0) -> np.ndarray:
    """int16 with Rician noise, which is twice as strong in the middle as in the corners."""
    gain = 1 + np.exp(-2 * _radius(scan.brain.shape) ** 2)
    sigma = gain / gain[scan.brain].mean() * np.median(scan.truth[scan.brain, 0]) / snr
    noise = np.random.default_rng(seed).standard_normal((2, *scan.truth.shape), np.float32)
    noise *= sigma[..., None]
    return np.hypot(scan.truth + noise[0], noise[1]).round().astype(np.int16)


def anisotropy(scan: Scan, series: np.ndarray) -> np.ndarray:
    """The FA of each voxel of the brain, from a tensor that is fitted by weighted least squares."""
    products = np.einsum("in,jn->nij", scan.directions, scan.directions)
    rows, columns = np.triu_indices(3)
    terms = products[:, rows, columns] * np.where(rows == columns, 1, 2)
    design = np.column_stack([-scan.b_values[:, None] / 1000 * terms, np.ones(len(terms))])
    logs = np.log(np.maximum(series[scan.brain], 1, dtype=float))
    weights = np.exp(2 * logs @ design @ np.linalg.pinv(design))
    normal = weights @ np.einsum("ni,nj->nij", design, design).reshape(len(design), -1)
    fit = np.linalg.solve(normal.reshape(-1, 7, 7), ((weights * logs) @ design)[..., None])
    tensors = np.zeros((len(fit), 3, 3))
    tensors[:, rows, columns] = fit[:, :6, 0]
    values = np.linalg.eigvalsh(tensors, "U")
    return np.sqrt(4.5 * values.var(1) / (np.square(values).sum(1) + 1e-12)).clip(0, 1)


def resting_scan(
    shape: tuple[int, ...] = (24, 24, 16), volumes: int = 80
) -> tuple[np.ndarray, np.ndarray]:
    """Noisy fMRI with a drift and four slow networks, and the course of a task."""
    rng, time = np.random.default_rng(0), np.arange(volumes)
    anatomy = 2 * diffusion_scan(shape, 1).truth + 100
    networks = gaussian_filter(rng.standard_normal((*shape, 4)), (3, 3, 3, 0))
    courses = gaussian_filter(rng.standard_normal((4, volumes)), (0, 3))
    rest = anatomy * (1 + time / volumes / 100)
    rest += 2 * networks / networks.std() @ courses / courses.std()
    rest += FMRI_SIGMA * rng.standard_normal(rest.shape)
    return rest.astype(np.float32), time // 10 % 2


def activation(rest: np.ndarray, course: np.ndarray, side: int, height: float) -> np.ndarray:
    """To add to `rest`: a cube in the middle that rises by `height` times σ during the task."""
    active = np.zeros_like(rest)
    cube = (slice((size - side) // 2, (size + side) // 2) for size in rest.shape[:3])
    active[*cube] = FMRI_SIGMA * height * course
    return active


def spread(active: np.ndarray, change: np.ndarray) -> list[float]:
    """The share of an `activation` that a result's `change` has 0, 1 and 2 voxels from it."""
    course = active.max((0, 1, 2)) - active.max((0, 1, 2)).mean()
    shares, distance = change @ course / (course @ course), distance_transform_cdt(~active.any(3))
    return [float(shares[distance == voxels].mean()) for voxels in range(3)]
