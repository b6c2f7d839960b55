"""Adapting a pass that is stored for white noise to noise of another shape."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from patchpca.models.cascade import Pass
from patchpca.noise.bands import BANDS, NoiseShape, colour_axes, column_shares
from patchpca.rules import SeparableRule
from patchpca.rules.separable import ADAPTIVE_PATCH, FEATURES
from patchpca.support.array_types import moved_together

# A component's variance is taken as at least this share of white noise's.
_FAINTEST = 1e-12


def noise_code(relative: Tensor, pool: Tensor) -> Tensor:
    """What the hidden layers are told of the noise's shape: zeros if it is white, at any level.

    `relative` is (..., m): each component's variance, as a multiple of white noise's.
    """
    pooled = (relative @ pool).log()
    return ((pooled - pooled.mean(-1, keepdim=True)) / 2).tanh()


def shares_of(one: Pass, columns: int = BANDS) -> Tensor:
    """(64, columns): how much of each column of a spectrum each of the pass's components sees."""
    atoms = one.rule.basis.T.unflatten(1, (ADAPTIVE_PATCH, ADAPTIVE_PATCH))
    return column_shares(atoms, one.grid.scale, columns)


def for_spectrum(one: Pass, shares: Tensor, shape: NoiseShape) -> Pass:
    rule, axes, gains = one.rule, one.rule.mix, shape.gains
    if isinstance(rule, SeparableRule):
        rule = replace(rule, mix=rule.mix / gains[:, None], unmix=rule.unmix * gains[..., None])
    else:  # its colour axes have to stay orthonormal, so it sees the gains as part of the noise
        axes = axes * gains[:, None]
    along_axes = (axes @ colour_axes(gains.shape[1]).to(axes).T).square()

    def variances(spectrum: Tensor) -> Tensor:
        mixed = along_axes @ spectrum
        return (mixed.flatten(-3, -2) @ shares.mT).unflatten(-2, mixed.shape[-3:-1]).flatten(-2)

    to_remove = None if shape.chroma == 1 else variances(shape.to_remove())
    return with_variances(one._replace(rule=rule), variances(shape.spectrum), to_remove)


def on_host(one: Pass) -> Pass:
    """A copy on the CPU in float64, with no gradient."""
    rule = type(one.rule)(*(tensor.detach().cpu().double() for tensor in one.rule))
    if one.context is None:  # zeros change no bias, as long as the pooled logarithms are finite
        zeros = rule.pool.new_zeros(FEATURES, rule.hidden_bias.numel())
        return Pass(one.grid, replace(rule, pool=rule.pool + 1), context=zeros)
    return Pass(one.grid, rule, context=one.context.detach().cpu().double())


def stacked(passes: list[Pass]) -> Pass:
    """Passes `on_host` along a first axis, so that `for_spectrum` adapts them all at once."""
    *rule, context = map(torch.stack, zip(*((*it.rule, it.context) for it in passes), strict=True))
    return Pass(passes[0].grid, type(passes[0].rule)(*rule), context=context)


def uploaded(adapted: Pass, passes: list[Pass]) -> list[Pass]:
    """`passes` with what `for_spectrum` changed in their `stacked` copy."""
    names, device = adapted.rule.per_image, passes[0].rule.mix.device
    sent = moved_together([getattr(adapted.rule, name).float() for name in names], device)
    return [
        one._replace(rule=replace(one.rule, **dict(zip(names, own, strict=True))))
        for one, *own in zip(passes, *map(Tensor.unbind, sent), strict=True)
    ]


def for_autocovariance(one: Pass, autocovariance: Tensor) -> Pass:
    mix, scale = one.rule.mix.flatten(0, -2), one.grid.scale
    relative = component_variances(autocovariance, mix, one.rule.basis, scale) * scale**2
    return with_variances(one, relative)


def with_variances(one: Pass, relative: Tensor, to_remove: Tensor | None = None) -> Pass:
    """`relative` is each component's true variance, and `to_remove` a larger one to act on.

    The hidden layers are always told the true one. Told of extra colour noise, they blur luma too.
    """
    relative = relative.clamp_min(_FAINTEST)
    to_remove = relative if to_remove is None else to_remove.clamp_min(_FAINTEST)
    changes: dict[str, Any] = {"profile": one.rule.profile * to_remove.sqrt()}
    if one.context is not None:
        bias, shift = one.rule.hidden_bias, noise_code(relative, one.rule.pool) @ one.context
        changes["hidden_bias"] = bias + shift.unflatten(-1, bias.shape[-2:])
    return one._replace(rule=replace(one.rule, **changes))


def component_variances(autocovariance: Tensor, mix: Tensor, basis: Tensor, scale: int) -> Tensor:
    """Each component's noise variance, (B, 64·C), in the means of scale × scale blocks.

    `autocovariance` is (B, C, C, k, k), centred on lag 0 and taken as zero beyond its edge.
    """
    reach = autocovariance.shape[-1] // 2
    p, device = ADAPTIVE_PATCH, basis.device
    lags = torch.arange(-reach, reach + 1, device=device)
    a = torch.arange(p, device=device)
    # [a, a', δ]: the share of pixel pairs from blocks a and a' that lie δ apart.
    pairs = (scale - (lags - scale * (a - a[:, None])[..., None]).abs()).clamp_min(0)
    pairs = (pairs.to(basis.dtype) / scale**2).flatten(0, 1)
    # Not as a matrix product, whose rounding at this shape follows the thread count.
    outer = (mix[:, :, None] * mix[:, None]).flatten(1)[..., None]
    rotated = (outer * autocovariance.flatten(1, 2).flatten(2)[:, None]).sum(2)
    between = pairs @ rotated.unflatten(2, autocovariance.shape[-2:]) @ pairs.T
    covariance = (
        between.reshape(*rotated.shape[:2], p, p, p, p).transpose(3, 4).reshape(-1, p * p, p * p)
    )
    return ((covariance @ basis) * basis).sum(1).view(len(autocovariance), -1)
