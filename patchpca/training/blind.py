"""The losses for denoising with no σ given, on a batch of simulated `Examples`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.noise.bands import RINGS, NoiseShape, total_variance
from patchpca.noise.description import CELL
from patchpca.noise.estimator import Prediction, peakedness, ring_energies
from patchpca.resampling import repeated
from patchpca.training.examples import Examples
from patchpca.training.loop import squared_errors

# Variances below these, in pictures from 0 to 1, count as no noise and as no visible change.
_NO_NOISE, _INVISIBLE = (0.3 / 255) ** 2, (2.5 / 255) ** 2
_FAINTEST = 1e-12  # keeps the gradient of 1/variance finite
# Making a channel worse costs this much more than improving it gains. A Wiener filter gets off
# more lightly than the denoiser when it is told of too much noise.
_HARM, _WIENER_HARM = 1.5, 2.0
# Noise is hidden below the first of these shares, and in plain view above the second. They are what
# a Wiener filter could remove of it in the block that lies at this quantile of flatness.
_HIDDEN, _PLAIN, _FLATTEST = 0.15, 0.45, 0.9
_PATTERN = 1.5  # the least `peakedness` of a block that shows one

# What a `TrainableCascade` is: a function of crops, their cells' variance, the shape, and `turn`.
CropDenoiser = Callable[[Tensor, Tensor, NoiseShape, bool], Tensor]


def on_crops(model: Callable[..., Tensor]) -> CropDenoiser:
    """For an `AdaptivePatchPCA`."""

    def denoise(noisy: Tensor, variance: Tensor, shape: NoiseShape, _: bool) -> Tensor:
        sigma = repeated(variance.movedim(-1, 0)[:, None].sqrt(), CELL, *noisy.shape[1:3])
        return model(noisy.movedim(-1, 0), sigma, noise_shape=shape).movedim(0, -1)

    return denoise


def _log_error(found: Tensor, truth: Tensor, floor: Tensor) -> Tensor:
    found, truth = (found + floor).log(), (truth + floor).log()
    return F.smooth_l1_loss(found, truth, beta=0.1)


def _floors(batch: Examples) -> Tensor:
    """(B, C). Faint grain in a clean picture may be called noise, since it may well be."""
    units = batch.scales.square()
    clean = (batch.channel_variance < 1.2 * _NO_NOISE * units).all(1, keepdim=True)
    return units * torch.where(clean, _INVISIBLE / 2, _NO_NOISE)


def measurement_loss(prediction: Prediction, batch: Examples) -> Tensor:
    """For what the estimator reports as fact: the overall level, and whether it was clipped."""
    floor = _floors(batch).mean(1)
    level = _log_error(prediction.log_variance.exp(), batch.channel_variance.mean(1), floor)
    return level + 0.5 * F.binary_cross_entropy_with_logits(prediction.clipped, batch.clipped)


def visibility(batch: Examples) -> Tensor:
    """(B,): from 0 for noise that detail hides in every block, to 1 for noise in plain view.

    Hidden noise may as well be the finest part of a texture, so removing it earns nothing.
    """
    noise, energy = _noise_and_energy(batch)
    shares = _variance(noise * noise / energy) / (_variance(noise) + _FAINTEST)
    # A pattern fills few frequencies, and hides nothing at the others.
    shares = shares.where(peakedness(batch.features) < _PATTERN, 1)
    best = shares.where(~batch.brightness.isnan(), torch.nan).nanquantile(_FLATTEST, 1)
    return ((best - _HIDDEN) / (_PLAIN - _HIDDEN)).clamp(0, 1)


def description_loss(prediction: Prediction, batch: Examples) -> Tensor:
    """For the distance between the noise to remove and the true noise that can be seen."""
    floors, overall = _floors(batch), batch.channel_variance.mean(1)
    seen = visibility(batch)[:, None]
    truth = batch.spectrum * seen[..., None]
    floor = (floors.mean(1) + 0.01 * overall)[:, None]
    spectrum, gains = prediction.log_spectrum.exp(), (2 * prediction.log_gains).exp()
    scaled = spectrum * gains.mean(1)[:, None, None]
    bands, least = len(RINGS), floor[..., None]
    rings = _log_error(scaled[..., :bands], truth[..., :bands], least)
    # Few examples have stripes. Under a floor, a guess of none would get no gradient from them.
    least = torch.where(truth[..., bands:] < least, least / 2, _FAINTEST)
    stripes = _log_error(scaled[..., bands:], truth[..., bands:], least)
    variances = gains * total_variance(spectrum)[:, None]
    channels = _log_error(variances, batch.channel_variance * seen, floors)
    usable = ~batch.brightness.isnan()
    found, floor = _curve_at_blocks(prediction, batch) * overall[:, None], floor.expand_as(usable)
    blocks = _log_error(found[usable], batch.block_variance[usable], floor[usable])
    return rings + 1.5 * stripes + 0.5 * (channels + blocks)


def shrinkage_loss(prediction: Prediction, batch: Examples) -> Tensor:
    """`error_loss` for a Wiener filter on the rings of each block, in place of the denoiser.

    It teaches what a wrong guess costs, and takes a small part of the denoiser's time.
    """
    usable, (noise, energy) = ~batch.brightness.isnan(), _noise_and_energy(batch)

    def mean(powers: Tensor) -> Tensor:
        variance = _variance(powers).where(usable, 0).sum(1) / usable.sum(1)
        return (variance / batch.scales.square().mean(1))[None]

    gain = (2 * prediction.log_gains).exp().mean(1, keepdim=True)
    guess = _in_blocks(prediction.log_spectrum.exp(), gain * _curve_at_blocks(prediction, batch))
    removed = (guess / energy).clamp_max(1)
    left = removed.square() * (energy - noise) + (1 - removed).square() * noise
    return _log_ratio(mean(left), mean(noise), visibility(batch), _WIENER_HARM)


def _noise_and_energy(batch: Examples) -> tuple[Tensor, Tensor]:
    """(B, N, C, rings) twice: the true noise in each block, and all that is there."""
    overall = batch.channel_variance.mean(1, keepdim=True)
    noise = _in_blocks(batch.spectrum, batch.block_variance / (overall + _FAINTEST))
    return noise, ring_energies(batch.features).maximum(noise) + _FAINTEST


def _in_blocks(spectrum: Tensor, levels: Tensor) -> Tensor:
    return spectrum[:, None, :, : len(RINGS)] * levels[..., None, None]


def _variance(powers: Tensor) -> Tensor:
    return total_variance(F.pad(powers, (0, 2)))


def denoised(model: CropDenoiser, prediction: Prediction, batch: Examples, turn: bool) -> Tensor:
    noisy = batch.clean + batch.noise
    brightness = F.avg_pool2d(noisy.mean(0).permute(2, 0, 1), CELL).permute(1, 2, 0)
    variance = _interpolated(brightness, batch.knots.T, prediction.log_curve.exp().T)
    shape = NoiseShape(prediction.log_spectrum.exp() + _FAINTEST, prediction.log_gains.exp())
    return model(noisy, variance, shape, turn)


def error_loss(result: Tensor, batch: Examples) -> Tensor:
    """The log of the error that is left, and more for each channel that is worse than it was."""
    after, before = (
        squared_errors(error) / batch.scales.T**2 for error in (result - batch.clean, batch.noise)
    )
    return _log_ratio(after, before, visibility(batch), _HARM)


def _log_ratio(after: Tensor, before: Tensor, seen: Tensor, harm_weight: float) -> Tensor:
    # A clean picture may change invisibly. Faint noise has to be removed all the same.
    noise = before.mean(0)
    floor = _INVISIBLE * torch.where(noise > 1.2 * _NO_NOISE, 0.02, 1) + 0.02 * noise
    harm = ((after + floor) / (before + floor)).log().relu().mean()
    change = ((after.mean(0) + floor) / (noise + floor)).log()
    return change.where(change > 0, seen * change).mean() + harm_weight * harm


def _curve_at_blocks(prediction: Prediction, batch: Examples) -> Tensor:
    brightness = batch.brightness.nan_to_num().T
    return _interpolated(brightness, batch.knots.T, prediction.log_curve.exp().T).T


def _interpolated(brightness: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Linear between `knots` (K, ...), which ascend, and level outside them."""
    result = values[0].expand_as(brightness)
    for start, width, rise in zip(knots, knots.diff(dim=0), values.diff(dim=0), strict=False):
        along = (brightness - start) / width.clamp_min(torch.finfo(width.dtype).tiny)
        result = torch.addcmul(result, along.clamp(0, 1), rise)
    return result
