"""Clean volumes to fit on: generated tissue, grains, fibres and beads, and extruded photos."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.training.random_source import RandomSource

SIDE = 48


class Solid:
    """Draws one volume, whose slices are further apart than its pixels half of the time."""

    def __init__(self, rng: RandomSource, photos: Sequence[Tensor]) -> None:
        """`photos` are (1, H, W), from 0 to 1."""
        self.rng, self.photos = rng, photos
        spacing = 1.0 if rng.happens(0.55) else rng.log_uniform(0.7, 5)
        self.spacing = torch.tensor([spacing, 1, 1])
        whole, half = torch.fft.fftfreq(SIDE), torch.fft.rfftfreq(SIDE)
        self.frequencies = torch.stack(torch.meshgrid(whole, whole, half, indexing="ij"), 3)

    def drawn(self) -> Tensor:
        """(48, 48, 48), with a standard deviation of about 0.2."""
        rng = self.rng
        kinds = {self._tissue: 5.0, self._extruded: 3, self._grains: 1, self._fibres: 1}
        kinds[self._beads] = 0.8
        volume = _standardised(rng.pick(kinds)())
        for _ in range(rng.below(3)):
            other = _standardised(rng.pick(kinds)()) * rng.log_uniform(0.05, 1)
            if rng.happens(0.4):
                volume = volume + other / 2
            else:
                region = self._step(self._field(rng.uniform(15, 40)), rng.uniform(0, 1))
                volume = volume.lerp(other + rng.uniform(-2, 2), region)
        texture = self._field(rng.log_uniform(3, 20), rng.uniform(1, 2.2))
        volume = volume + rng.log_uniform(0.02, 0.35) * texture * (1 + volume.tanh() / 2)
        if rng.happens(0.75):  # the instrument's blur
            blur = (self.frequencies * rng.uniform(0.3, 1.1)).square().sum(3)
            spectrum = torch.fft.rfftn(volume) * (-2 * math.pi**2 * blur).exp()
            volume = torch.fft.irfftn(spectrum)
        return 0.2 * _standardised(volume)

    def _rotation(self) -> Tensor:
        return torch.linalg.qr(self.rng.randn(3, 3))[0]

    def _field(self, wavelength: float, slope: float | None = None) -> Tensor:
        """Smooth random values of unit variance, whose amplitude falls beyond `wavelength`."""
        rng = self.rng
        stretch = (rng.uniform(0, 0.7) * rng.randn(3)).exp()
        axes = self._rotation() * stretch * wavelength / self.spacing[:, None]
        slope = slope or rng.uniform(2.8, 7)
        amplitude = (1 + (self.frequencies @ axes).square().sum(3) * 2 / slope) ** (-slope / 2)
        phases = torch.view_as_complex(rng.randn(*amplitude.shape, 2))
        return _standardised(torch.fft.irfftn(amplitude * phases))

    def _step(self, field: Tensor, level: float) -> Tensor:
        """From 0 to 1 where `field` passes `level`, within a voxel or a few."""
        slope = field.diff().std() * self.rng.log_uniform(0.2, 1)
        return ((field - level) / slope).sigmoid()

    def _tissue(self) -> Tensor:
        """Folded layers, each of its own brightness."""
        rng = self.rng
        field = self._field(rng.log_uniform(12, 60))
        if rng.happens(0.5):
            field = 1.5 * field.abs() - 1 + rng.uniform(0, 0.8) * self._field(40)
        volume = rng.uniform(0, 0.2) * field
        for _ in range(1 + rng.below(4)):
            volume = volume + rng.uniform(-0.6, 1) * self._step(field, rng.uniform(-1.2, 1.2))
        return volume

    def _grains(self) -> Tensor:
        """Cells that fill the space, with or without walls."""
        rng = self.rng
        wavelength = rng.log_uniform(15, 60)
        fields = torch.stack([self._field(wavelength, 7) for _ in range(4)], 3)
        shares = (fields * wavelength / rng.uniform(1.5, 5)).softmax(3)
        return shares @ rng.randn(4) + rng.uniform(-4, 4) * shares.square().sum(3)

    def _fibres(self) -> Tensor:
        """Two fields are both zero along curves, and one is along membranes."""
        wavelength = self.rng.log_uniform(20, 70)
        fields = [self._field(wavelength, 7) for _ in range(1 + self.rng.happens(0.7))]
        distances = torch.stack([field / field.diff().std() for field in fields]).square().sum(0)
        return (self._field(30) / 2 - distances / self.rng.log_uniform(0.7, 6)).exp()

    def _beads(self) -> Tensor:
        rng = self.rng
        points = (rng.randn(SIDE, SIDE, SIDE) - rng.uniform(2.5, 3.5)).relu()
        radius = rng.log_uniform(0.6, 2.5)
        spread = (self.frequencies * radius / self.spacing).square().sum(3)
        beads = torch.fft.irfftn(torch.fft.rfftn(points) * (-2 * math.pi**2 * spread).exp())
        return (beads / beads.std() / rng.log_uniform(1, 20)).tanh()

    def _extruded(self) -> Tensor:
        """A photo, drawn out along a bent direction."""
        rng = self.rng
        photo = self.photos[rng.below(len(self.photos))]
        line = torch.arange(SIDE) - SIDE / 2
        places = torch.cartesian_prod(line, line, line).view(SIDE, SIDE, SIDE, 3) * self.spacing
        bends = torch.stack([self._field(50, 7) for _ in range(2)], 3) * rng.uniform(0, 4)
        places = (places @ self._rotation()[:, :2] + bends) * rng.log_uniform(0.4, 1.1)
        grid = 2 * places / torch.tensor(photo.shape[:0:-1]) + 0.3 * rng.randn(2)
        seen = F.grid_sample(
            photo[None], grid.flatten(0, 1)[None], padding_mode="reflection", align_corners=False
        )
        return seen.view(SIDE, SIDE, SIDE)


def _standardised(volume: Tensor) -> Tensor:
    return (volume - volume.mean()) / (volume.std() + 1e-9)
