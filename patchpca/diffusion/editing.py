"""Edits of a noise that change its layout and leave it white."""

import torch
from torch import Tensor

from patchpca.diffusion.equalising import MixedPower, equalise
from patchpca.diffusion.inputs import as_batch, check_fraction, check_prior, cover
from patchpca.diffusion.latents import fitted_reference, is_latent
from patchpca.diffusion.spectrum import (
    DCT,
    layout_variance,
    mean_colour,
    mix,
    power_spectrum,
    response,
)
from patchpca.models.fixed import PatchPCA
from patchpca.ops import checks
from patchpca.support.precision import no_autocast

# Frequencies with less than this share of σ² get next to no weight. Whitening them in full would
# let a sketch's sharp lines leak into the layout at the edge of a mask.
_WHITENING_FLOOR = 0.01
# The first term left out of a rotation by at most π/2 is below 1e-8.
_TAYLOR_TERMS = 14


def align(
    noise: Tensor,
    reference: Tensor,
    prior: PatchPCA,
    strength: float = 0.7,
    mask: Tensor | None = None,
    *,
    sigma: float | None = None,
) -> Tensor:
    """Edit `noise` so that a diffusion model makes the layout of `reference` from it.

    The reference is whitened by the prior into the noise e that would have made it. A frequency of
    power λ becomes cos θ · noise + sin θ · e, so the noise stays white. The angle θ grows with
    the strength and with λ/σ², so the layout is replaced and the fine detail is left to the noise.

    Args:
        noise: unit noise, (N, C, H, W) or (C, H, W).
        reference: 1 or N pictures in the prior's units, cropped and resized to the noise, or the
            result of `encode`.
        strength: from 0, which changes nothing, to 1.
        mask: (H, W), (1, H, W) or (N or 1, 1, H, W) from 0 to 1, cropped and resized likewise.
            Where it is 0 the noise keeps its bits.
        sigma: as for `preview`. Smaller follows finer detail.

    Returns:
        Unit noise for `latents=`, with the shape, dtype and device of `noise`.
    """
    z = as_batch("noise", noise)
    check_prior(prior, "noise", z.shape[1])
    check_fraction("strength", strength)
    size = z.shape[2], z.shape[3]
    target = fitted_reference(reference, prior, size).to(z)
    weights = z.new_ones(1, 1, *size) if mask is None else _fitted_mask(mask, size).to(z)
    for name, part in (("references", target), ("masks", weights)):
        if len(part) not in (1, len(z)):
            raise ValueError(f"there are {len(z)} noises and {len(part)} {name}")

    variance, spectrum = layout_variance(prior, sigma), power_spectrum(prior, size)
    whiten = spectrum.matrices(lambda power: (power + _WHITENING_FLOOR * variance).rsqrt(), z)
    shares = spectrum.matrices(lambda power: _angle(power / variance, 1).sin(), z)
    angles = spectrum._replace(values=_angle(spectrum.values / variance, strength))
    with no_autocast(z):
        dct = DCT(z)
        whitened = dct.filter(whiten, target - mean_colour(prior, spectrum, z))
        is_rgb = prior.channels == 3 and not is_latent(prior)
        plausible = equalise(whitened, MixedPower(weights, shares, dct), is_rgb)
        if (weights == 1).all():  # then each frequency turns by itself
            lost = mix(angles.matrices(lambda angle: angle.cos() - 1, z), dct.forward(z))
            edited = z + dct.inverse(
                lost + mix(angles.matrices(torch.sin, z), dct.forward(plausible))
            )
        else:
            edited = _rotate(
                z, plausible, weights.sqrt(), angles.matrices(lambda angle: angle, z), dct
            )
    return edited.to(noise.dtype).view(noise.shape)


def perturb(
    noise: Tensor,
    prior: PatchPCA,
    components: int | slice,
    amount: float,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Redraw some of the principal components of every patch of `noise`.

    After overlap averaging the components are a soft filter P, not a projection, so the result is
    √(I − amount²·P) noise + amount·√P fresh, which is exactly white.

    Args:
        noise: unit noise, (N, C, H, W) or (C, H, W).
        components: k for the leading k, which hold the layout, or a slice.
        amount: from 0, which changes nothing, to 1, which keeps nothing of those components.

    Returns:
        Unit noise for `latents=`, with the shape, dtype and device of `noise`.
    """
    z = as_batch("noise", noise)
    check_prior(prior, "noise", z.shape[1])
    check_fraction("amount", amount)
    if not isinstance(components, slice):
        checks.whole_number("components", components, 0, len(prior.mean))
        components = slice(components)
    chosen = torch.zeros(len(prior.mean), dtype=torch.float64, device="cpu")
    chosen[components] = amount**2
    redrawn = response(prior, chosen, z.shape[2:])

    # Drawn as coefficients, so it is new even if the generator repeats the noise's own seed.
    device = z.device if generator is None else generator.device
    fresh = torch.randn(z.shape, generator=generator, device=device).to(z)
    with no_autocast(z):
        dct = DCT(z)
        removed = redrawn.matrices(lambda share: 1 - (1 - share.clamp(0, 1)).sqrt(), z)
        added = redrawn.matrices(lambda share: share.clamp(0, 1).sqrt(), z)
        edited = z + dct.inverse(mix(added, fresh) - mix(removed, dct.forward(z)))
    return edited.to(noise.dtype).view(noise.shape)


def _fitted_mask(mask: Tensor, size: tuple[int, int]) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"the mask must be a tensor, not {type(mask).__name__}")
    weights = as_batch("mask", (mask[None] if mask.ndim == 2 else mask).float())
    if weights.shape[1] != 1:
        raise ValueError(f"the mask must have 1 channel, not {weights.shape[1]}")
    if ((weights < -1e-4) | (weights > 1 + 1e-4)).any():
        raise ValueError(
            f"the mask must be from 0 to 1, not from {weights.min():.4g} to {weights.max():.4g}"
        )
    return cover(weights, size).clamp(0, 1)


def _angle(power_ratio: Tensor, strength: float) -> Tensor:
    """How far to turn a frequency whose power is `power_ratio` times σ².

    The strongest frequencies get a sine of about `strength` while that is low, and then close in
    on a right angle, because a network builds objects from whatever is left of the old noise in
    them. The angle falls off fast below about σ²/2, which leaves the fine detail to the seed.
    """
    weight = 3 * power_ratio.square()
    return (strength * weight).atan2((1 - strength**2) ** 1.5 * weight + 1)


def _rotate(z: Tensor, e: Tensor, root_mask: Tensor, angles: Tensor, dct: DCT) -> Tensor:
    """cos(T) z + sin(T) e, for the symmetric operator T = √mask · angles · √mask.

    cos² + sin² = I, so white z and e give white noise under any mask. Blending edited and original
    noise by the mask would lose power wherever the mask is soft.
    """
    derivatives = (z, e, -z, -e)
    out = derivatives[_TAYLOR_TERMS % 4]
    for order in range(_TAYLOR_TERMS, 0, -1):
        turned = root_mask * dct.filter(angles, root_mask * out)
        out = derivatives[(order - 1) % 4] + turned / order
    return out
