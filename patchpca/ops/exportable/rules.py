"""Each rule as a convolutional network, with a plane for each coefficient of a patch.

A strided convolution projects the patches, and a transposed one adds them up again. Each function
takes the extended image and σ as (N or 1, 1, 1 or rows of patches, 1 or columns of them), and
returns the extended result. `patchpca.rules` explains the arithmetic.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.rules import DenseRule, FixedRule, SeparableRule
from patchpca.rules.fixed import wiener_gain
from patchpca.rules.separable import (
    ENERGY_FLOOR,
    HIDDEN_LAYERS,
    OWN_SHARE,
    SCORE_LIMIT,
    SMALLEST_NOISE,
    multiplied_out,
)
from patchpca.support.torch_private import example_shape


def _fixed(image: Tensor, sigma: Tensor, rule: FixedRule, p: int, stride: int) -> Tensor:
    mean, eigenvalues, basis = rule
    shape = (-1, example_shape(image)[1], p, p)
    # The mean comes first, as one more component whose coefficient and gain are always 1.
    analysis = torch.cat([torch.zeros_like(mean)[None], basis.T]).reshape(shape)
    synthesis = torch.cat([mean[None], basis.T]).reshape(shape)
    c = F.conv2d(image, analysis, torch.cat([mean.new_ones(1), -(mean @ basis)]), stride)
    gains = torch.cat([torch.ones_like(sigma), wiener_gain(_planes(eigenvalues), sigma)], 1)
    return F.conv_transpose2d(c * gains, synthesis, None, stride) / _cover(c[:, :1], p, stride)


def _dense(image: Tensor, sigma: Tensor, rule: DenseRule, p: int, stride: int) -> Tensor:
    c = _coefficients(_mixed(rule.mix[None], image), rule.basis, p, stride)
    energy, f = _energy_and_features(c, sigma, rule)
    h = f + _linear(f, rule.hidden, rule.hidden_bias).relu()
    total = _variance_over_noise(energy, h, sigma, rule)
    weight = 1 / total[:, :1]
    removed = _added_up(c / total * weight, rule.basis.T, p, stride) / _cover(weight, p, stride)
    return image - _mixed(rule.mix.T[None], removed)


def _separable(image: Tensor, sigma: Tensor, rule: SeparableRule, p: int, stride: int) -> Tensor:
    c = _coefficients(_mixed(rule.mix, image), rule.basis, p, stride)
    energy, h = _energy_and_features(c, sigma, rule)
    for layer in range(HIDDEN_LAYERS):
        h = h + (_linear(h, rule.hidden[layer]) + _planes(rule.hidden_bias[:, layer])).relu()
    noise = c / _variance_over_noise(energy, h, sigma, rule)
    return image - _mixed(rule.unmix, _added_up(noise, multiplied_out(rule.synthesis), p, stride))


NETWORKS: dict[str, Callable[..., Tensor]] = {
    FixedRule.name: _fixed,
    DenseRule.name: _dense,
    SeparableRule.name: _separable,
}


def _energy_and_features(
    c: Tensor, sigma: Tensor, rule: DenseRule | SeparableRule
) -> tuple[Tensor, Tensor]:
    scale = 1 / sigma.clamp_min(SMALLEST_NOISE) / _planes(rule.profile.clamp_min(SMALLEST_NOISE))
    z = (c * scale).clamp(-SCORE_LIMIT, SCORE_LIMIT)
    energy = z * z
    return energy, torch.log(ENERGY_FLOOR + _linear(energy, rule.pool))


def _variance_over_noise(
    energy: Tensor, features: Tensor, sigma: Tensor, rule: DenseRule | SeparableRule
) -> Tensor:
    """(λ + σ²) / σ² for each coefficient."""
    t = _linear(features, rule.head, rule.head_bias) * (~sigma.isinf()).to(sigma.dtype)
    return energy * OWN_SHARE + 1 + t * t


def _coefficients(image: Tensor, basis: Tensor, p: int, stride: int) -> Tensor:
    """The patches of each channel in turn, projected on the columns of `basis`."""
    channels = example_shape(image)[1]
    filters = _for_each_channel((basis - basis.mean(0)).T, channels, p)
    return F.conv2d(image, filters, None, stride, groups=channels)


def _added_up(c: Tensor, atoms: Tensor, p: int, stride: int) -> Tensor:
    """The sum of the patches that have these coefficients on the rows of `atoms`."""
    channels = example_shape(c)[1] // p**2
    filters = _for_each_channel(atoms, channels, p)
    return F.conv_transpose2d(c, filters, None, stride, groups=channels)


def _for_each_channel(atoms: Tensor, channels: int, p: int) -> Tensor:
    # With a size of -1, the TorchScript exporter would not know the filters' shape.
    return torch.cat([atoms] * channels).reshape(channels * p**2, 1, p, p)


def _cover(weight: Tensor, p: int, stride: int) -> Tensor:
    """The total weight of the patches over each pixel."""
    return F.conv_transpose2d(weight, weight.new_ones(1, 1, p, p), None, stride)


def _mixed(matrices: Tensor, image: Tensor) -> Tensor:
    """`matrices` (N or 1, C, C) times the channels of each pixel."""
    count, channels, _ = example_shape(matrices)
    if count == 1:
        return F.conv2d(image, matrices.reshape(channels, channels, 1, 1))
    return (_planes(matrices) * image[:, None]).sum(2)


def _linear(planes: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(planes, _planes(matrix.T), bias)


def _planes(values: Tensor) -> Tensor:
    return values[..., None, None]
