"""The models that validation runs: seeded random ones, and the shipped adaptive ones."""

import torch

from patchpca.models.adaptive import AdaptivePatchPCA
from patchpca.models.cascade import Grid
from patchpca.models.fixed import PatchPCA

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


def adaptive_model(channels: int, stride: int, weights: str) -> AdaptivePatchPCA:
    """The default model's last pass at `stride`, or all of its passes if `stride` is 0.

    `weights` is "shipped" or "random". Fitted weights are smooth and many are near zero, so they
    can hide a wrong index that random ones show.
    """
    passes = list(AdaptivePatchPCA.load("rgb" if channels == 3 else "gray").passes())
    if stride:
        passes = [passes[-1]._replace(grid=Grid(1, stride))]
    if weights == "random":
        generator = torch.Generator().manual_seed(0)
        passes = [one._replace(rule=one.rule.random(channels, 8, generator)) for one in passes]
    return AdaptivePatchPCA(passes)
