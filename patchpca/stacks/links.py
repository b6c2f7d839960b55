"""How each slice or frame stands to the one before: whether the two may be denoised together."""

import math

import numpy as np
from torch import Tensor

from patchpca.noise.bands import RINGS
from patchpca.noise.description import PlaneNoise
from patchpca.noise.sampling import BLOCK
from patchpca.stacks.change import SURELY
from patchpca.stacks.samples import band_energies, known_mean, standardised

LINK_FIELDS = [
    ("like_noise", bool),  # their noise is of about the same level
    ("related", bool),  # their pictures are
    ("repeated", np.float32),  # the share of their noise's variance that is the same in both
]
_OTHER_NOISE = math.log(1.8)  # a ratio of the energy of fine detail in flat parts
# Neighbours whose noise seems to have less than this share in common count as independent.
_REPEATED = 0.65
# Neighbours are unrelated if they surely have less than this share of their detail in common.
_RELATED, _STANDARD_ERRORS = 0.55, 3.5
_COEFFICIENTS = np.array([1, 2.5, 8, 18])  # in a block's mean, and in effect in its broadest rings
_FINEST, _FEWEST_BLOCKS = len(RINGS) - 1, 4


class Layers:
    """The energies (layers, blocks, BANDS) of sampled blocks, and of the steps between layers."""

    def __init__(self, blocks: Tensor) -> None:
        scaled, self.unit = standardised(blocks)
        self.means = BLOCK * scaled.mean((3, 4)).flatten(1).double().numpy()
        self.own = band_energies(scaled).mean(2, float)
        self.steps = band_energies(scaled.diff(dim=0)).mean(2, float) / 2
        self.levels = _log_levels(self.own[..., _FINEST], self.own[..., _FINEST] > 0)

    def alike(self) -> np.ndarray:
        """(layers, layers). A codec's kinds of frame differ too much for a stricter test."""
        return ~(abs(self.levels - self.levels[:, None]) > 2 * _OTHER_NOISE)

    def expected(self, noises: np.ndarray) -> np.ndarray:
        """(layers, rings): the energies that these noises give."""
        rings = {noise: _rings(noise) * np.square(noise.sigma / self.unit) for noise in set(noises)}
        return np.array([rings[noise] for noise in noises])

    def show(self, noises: np.ndarray, most: float = SURELY) -> bool:
        """Whether the smaller steps between layers hold these noises, up to `most` times over."""
        ratios = (self.steps[..., : len(RINGS)] / self.expected(noises)[1:, None])[..., 2:]
        typical = np.exp(np.log(np.sort(ratios, 1)[:, ratios.shape[1] // 3]).mean(0))
        return bool(((typical > 1 / SURELY) & (typical < most)).all())

    def links(self, noises: np.ndarray, has_map: bool) -> np.ndarray:
        """The `LINK_FIELDS` of each layer but the first."""
        links, expected = (
            np.zeros(len(self.steps), LINK_FIELDS),
            self.expected(noises) * (not has_map),
        )
        changes = np.diff(np.log([noise.sigma for noise in noises]))
        most = _OTHER_NOISE * (1 + (abs(changes) < _OTHER_NOISE / 4))  # looser under one estimate
        noisy = np.array([noise.sigma > 0 for noise in noises])
        links["like_noise"] = ~(abs(np.diff(self.levels)) > most) & noisy[1:] & noisy[:-1]
        links["related"] = self.related((expected[1:] + expected[:-1]) / 2)
        varies = (self.own[1:] + self.own[:-1])[..., _FINEST] > 0
        whole = np.minimum(self.levels, np.log(expected[:, _FINEST]))[1:]
        repeated = 1 - np.exp(_log_levels(self.steps[..., _FINEST], varies) - whole)
        links["repeated"] = np.where(repeated > _REPEATED, repeated, 0)
        return links

    def related(self, noise: np.ndarray) -> np.ndarray:
        """At each scale, from the blocks' means down. `noise` is (layers − 1, rings)."""
        spread = (self.means - known_mean(self.means)[:, None]) ** 2
        own = np.column_stack([known_mean(spread), known_mean(self.own[..., :3])])
        jumps, steps = np.diff(self.means, axis=0) ** 2 / 2, known_mean(self.steps)
        apart = np.column_stack([known_mean(jumps), steps[:, :3]])
        noise = np.maximum(noise[:, [0, 0, 1, 2]], steps[:, _FINEST, None])
        excess = apart - noise - (1 - _RELATED) * ((own[1:] + own[:-1]) / 2 - noise).clip(0)
        counts = np.isfinite(self.steps[..., :1]).sum(1) * _COEFFICIENTS
        return ~(excess > _STANDARD_ERRORS * np.sqrt(2 * noise * apart / counts)).any(1)


@np.errstate(all="ignore")
def are_related(blocks: Tensor) -> np.ndarray:
    """For layers that have no noise, or white noise."""
    return Layers(blocks).related(np.zeros((1, len(RINGS))))


def _rings(noise: PlaneNoise) -> np.ndarray:
    rings = np.ones(len(RINGS)) if noise.spectrum is None else noise.spectrum.mean(0)[: len(RINGS)]
    return rings * (1 if noise.gains is None else np.mean(noise.gains**2))


def _log_levels(energies: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Of the flatter half of each layer's `usable` blocks: −∞ if it has none, NaN if too few."""
    logs, counts = np.sort(np.log(np.where(usable, energies, np.nan)).clip(-1e4)), usable.sum(1)
    levels = known_mean(np.where(2 * np.arange(logs.shape[1]) < counts[:, None], logs, np.nan))
    levels[counts < min(_FEWEST_BLOCKS, logs.shape[1])] = np.nan
    return np.where(counts, levels, -np.inf)
