"""The models that validation runs: seeded random ones, and the shipped adaptive ones."""

import torch

from patchpca.models.adaptive import AdaptivePatchPCA
from patchpca.models.cascade import Grid, Pass
from patchpca.models.fixed import PatchPCA
from patchpca.models.slabs import SLAB, VOLUME_MODEL
from patchpca.models.storage import Source
from patchpca.rules import SeparableRule

Model = PatchPCA | AdaptivePatchPCA


def random_prior(channels: int, patch_size: int, seed: int = 0, offset: float = 0) -> PatchPCA:
    """A prior with no symmetry for a wrong index to hide behind, and one eigenvalue of zero."""
    generator = torch.Generator().manual_seed(seed)
    d = channels * patch_size**2
    basis = torch.linalg.qr(torch.randn(d, d, generator=generator, dtype=torch.float64))[0]
    eigenvalues = (torch.rand(d, generator=generator) ** 6).sort(descending=True)[0]
    eigenvalues[-1] *= d == 1
    mean = torch.rand(d, generator=generator) + offset
    return PatchPCA(mean, eigenvalues, basis.float(), patch_size)


def separable_model(channels: int, stride: int, weights: str) -> AdaptivePatchPCA:
    """The default model's last pass, or the fused run of all its passes if `stride` is 0.

    `weights` is "shipped" or "random". Fitted weights are smooth and many are near zero, so they
    can hide a wrong index that random ones show. Random ones also get every kind of pass.
    """
    if weights == "shipped":
        source: Source = VOLUME_MODEL if channels == SLAB else "rgb" if channels == 3 else "gray"
        passes = list(AdaptivePatchPCA.load(source).passes())
    else:
        generator = torch.Generator().manual_seed(0)
        grids = Grid(4, 4, (1, 0)), Grid(2, 4, (0, 3)), Grid(1, 4, (2, 2)), Grid(1, 4, (3, 1))
        passes = [Pass(grid, SeparableRule.random(channels, 8, generator)) for grid in grids]
        passes[-1] = passes[-1]._replace(feedback=torch.tensor(0.3))
    return AdaptivePatchPCA([passes[-1]._replace(feedback=None)] if stride else passes)
