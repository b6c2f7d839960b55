"""The layout that a noise holds."""

from torch import Tensor

from patchpca.diffusion.inputs import as_batch, check_prior
from patchpca.diffusion.spectrum import DCT, layout_variance, mean_colour, power_spectrum
from patchpca.models.fixed import PatchPCA
from patchpca.support.precision import no_autocast


def layout_filter(prior: PatchPCA, like: Tensor, sigma: float | None) -> tuple[Tensor, Tensor]:
    """From noise to layout: the sampler's amplitudes times a Wiener gain, and the mean colour."""
    variance, spectrum = layout_variance(prior, sigma), power_spectrum(prior, like.shape[2:])
    amplitudes = spectrum.matrices(lambda power: power * power.sqrt() / (power + variance), like)
    return amplitudes, mean_colour(prior, spectrum, like)


def preview(noise: Tensor, prior: PatchPCA, *, sigma: float | None = None) -> Tensor:
    """The smooth layout that a diffusion model is likely to make of `noise`.

    It approximates `prior(sample(prior, noise), sigma)`, the prior's sample without its grain, in
    one filter. Borders are mirrored, whatever the prior's `border` and `stride`.

    Args:
        noise: unit noise, (N, C, H, W) or (C, H, W).
        sigma: in the prior's units; larger is smoother. By default 1.25 pixel deviations.

    Returns:
        Unclipped images or latents in the prior's units, with the noise's shape and dtype.
    """
    z = as_batch("noise", noise)
    check_prior(prior, "noise", z.shape[1])
    amplitudes, colour = layout_filter(prior, z, sigma)
    with no_autocast(z):
        layout = DCT(z).filter(amplitudes, z) + colour
    return layout.to(noise.dtype).view(noise.shape)
