"""The parts of fitting: the native gradients, the trainable model and the simulator."""

import pytest
import skimage.data
import torch

from patchpca import AdaptivePatchPCA
from patchpca.noise.bands import BANDS, LAGS, NoiseShape, colour_axes, total_variance
from patchpca.noise.estimator import Prediction
from patchpca.ops.backends import simd
from patchpca.training import scenes
from patchpca.training.blind import description_loss, shrinkage_loss
from patchpca.training.examples import Examples, _spectrum
from patchpca.training.loop import _streaked, grids_for
from patchpca.training.random_source import RandomSource
from patchpca.training.simulator import KINDS, Simulator
from patchpca.training.trainable import TrainableCascade


def shaken(channels, grids):
    model = TrainableCascade(grids, colour_axes(channels), torch.Generator().manual_seed(0))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.measure_bands()
    return model


@pytest.mark.parametrize(("channels", "groups"), [(1, 64), (3, 47)])
def test_tied_weights_get_the_gradients_that_plain_torch_finds(channels, groups, monkeypatch):
    if reason := simd.unavailable():
        pytest.skip(reason)
    model = shaken(channels, grids_for(3, "balanced"))
    for one in model.passes():
        assert len(torch.cat([one.rule.pool, one.rule.head.T], 1).unique(dim=0)) == groups
    x, variance = torch.rand(channels, 16, 20, 3), 0.01 + 0.1 * torch.rand(4, 5, 3)
    shape = NoiseShape(torch.rand(3, channels, BANDS), torch.rand(3, channels) + 0.5)

    def results(dtype):
        inputs = [one.to(dtype).requires_grad_() for one in (x, variance, *shape[:2])]
        result = model.to(dtype)(*inputs[:2], NoiseShape(*inputs[2:]))
        leaves = [*inputs, *model.parameters()]
        return result, *torch.autograd.grad(result, leaves, x.flip(1).to(dtype) - 0.5)

    expected = results(torch.float64)
    for instruction_set in simd.instruction_sets():
        monkeypatch.setattr(simd, "instruction_set", instruction_set)
        for found, wanted in zip(results(torch.float32), expected, strict=True):
            assert (found - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize("channels", [1, 3])
def test_the_model_that_is_saved_is_the_one_that_was_fitted(channels):
    fitted = shaken(channels, grids_for(channels, "balanced"))
    x, variance = torch.rand(channels, 32, 40, 16), 0.1 * torch.rand(8, 10, 16)
    shape = NoiseShape(torch.rand(16, channels, BANDS), torch.rand(16, channels) + 0.5)
    sigma = (
        variance.sqrt().permute(2, 0, 1)[:, None].repeat_interleave(4, 2).repeat_interleave(4, 3)
    )
    saved = AdaptivePatchPCA(fitted.passes())(x.permute(3, 0, 1, 2), sigma, noise_shape=shape)
    assert (saved - x.permute(3, 0, 1, 2)).std() > 0.05
    torch.testing.assert_close(saved, fitted(x, variance, shape).permute(3, 0, 1, 2))


def test_a_longer_cascade_starts_with_the_passes_of_a_shorter_one():
    shorter, longer = (shaken(1, grids_for(1, quality)) for quality in ("balanced", "best"))
    longer.start_from(shorter)
    sources = shorter.passes()
    for own, source in zip(
        longer.passes(), [*sources[:4], *[sources[4]] * 9, sources[5]], strict=True
    ):
        torch.testing.assert_close(tuple(own.rule), tuple(source.rule))


@pytest.fixture(scope="module")
def few_scenes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scenes, "_DRAWN_STOCK", 1)
        yield scenes.Scenes([torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1) / 255])


@pytest.mark.parametrize(
    ("kind", "channels"),
    [(kind, c) for kind, shares in KINDS.items() for c in (1, 3) if shares[c > 1]],
)
def test_every_kind_of_noise_is_seeded_and_finite(few_scenes, kind, channels):
    def pairs():
        source = Simulator(few_scenes, channels, RandomSource(1))
        return [source.draw(48, kind) for _ in range(12)]

    drawn = pairs()
    for pair, again in zip(drawn, pairs(), strict=True):
        assert len(pair.noisy) == channels and pair.noisy.shape == pair.clean.shape
        assert (pair.noisy - pair.clean).isfinite().all() and torch.equal(pair.noisy, again.noisy)
    assert all(torch.equal(*pair[:2]) for pair in drawn) == (kind in ("clean", "icon"))


def test_the_examples_of_a_kind_do_not_depend_on_the_other_kinds(few_scenes):
    alone = Examples.simulate(few_scenes, 1, {"white": 2})
    beside = Examples.simulate(few_scenes, 1, {"photon": 3, "white": 2})
    assert torch.equal(alone.noise, beside.noise[3:]) and not torch.equal(*alone.noise)


def test_the_wiener_filters_loss_is_least_at_the_true_noise(few_scenes):
    stock = Examples.simulate(few_scenes, 1, {"white": 8})
    batch = stock.draw(16, torch.Generator().manual_seed(0), crops=False)

    def loss(factor):
        spectrum, zeros = (factor * batch.spectrum + 1e-12).log(), torch.zeros_like(batch.knots)
        return shrinkage_loss(Prediction(None, spectrum, zeros[:, :1], zeros, None), batch)

    assert loss(1) < min(loss(0.4), loss(4)) and loss(0) == pytest.approx(0, abs=1e-3)


def test_a_guess_of_no_stripes_still_learns_from_stripes(few_scenes):
    stock = Examples.simulate(few_scenes, 1, {"scan_lines": 8})
    batch = stock.draw(16, torch.Generator().manual_seed(0), crops=False)
    guess, zeros = torch.full_like(batch.spectrum, -25, requires_grad=True), 0 * batch.knots
    description_loss(Prediction(None, guess, zeros[:, :1], zeros, None), batch).backward()
    assert guess.grad[..., -2:].sum() < -0.05


def test_a_measured_spectrum_adds_up_to_the_variance():
    noise = torch.nn.functional.avg_pool2d(torch.randn(3, 129, 129), 2, 1) + torch.randn(128, 1) / 4
    assert total_variance(_spectrum(noise)) == pytest.approx(noise.var().item(), rel=0.1)


def test_streaks_have_the_autocovariance_that_the_model_is_told_of():
    noise, shape = _streaked(torch.randn(6, 1, 256, 256), torch.Generator().manual_seed(0))
    told = shape.spectrum[:, 0, BANDS:].view(-1, LAGS, LAGS).roll((-(LAGS // 2),) * 2, (1, 2))
    for lag in ((0, 0), (0, 1), (1, 0), (1, 1), (1, -1), (2, -3)):
        found = (noise * noise.roll(lag, (2, 3))).mean((1, 2, 3))
        torch.testing.assert_close(found, told[:, *lag], atol=0.06, rtol=0)
    assert (told[:, 1, 1] - told[:, 1, -1]).abs().max() > 0.3
