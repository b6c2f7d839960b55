"""The call with no options on each kind of input that a noise estimate can get wrong."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import patchpca
from benchmarks.quality.harm import CASES, flux_kept


@pytest.mark.parametrize("name", CASES)
def test_each_kind_stays_within_its_bounds(name):
    measure, lowest, highest = CASES[name]
    assert lowest <= measure() <= highest


def test_an_unchanged_input_passes_only_the_bounds_on_what_must_be_kept(monkeypatch):
    monkeypatch.setattr(patchpca, "denoise", lambda image, *_, **__: image.copy())
    passed = {name for name, (measure, low, high) in CASES.items() if low <= measure() <= high}
    assert passed == {name for name in CASES if name.endswith(("dB", "total kept"))}


@pytest.mark.parametrize("side", [48, 96])
@pytest.mark.parametrize("width", [0.7, 0.85])
def test_a_small_picture_of_fine_grey_texture_keeps_it(side, width):
    white = np.random.default_rng(0).normal(size=(2, 16, side, side))
    blades, light = map(gaussian_filter, white, [(0, width, width), (0, 8, 8)])
    lawns = 100 + 8 * blades / blades.std() + 3 * light / light.std()
    lost = (patchpca.denoise(lawns, channel_axis=None) - lawns).std((1, 2)) / lawns.std((1, 2))
    assert lost.max() < 1 / 3


def test_a_clear_spot_keeps_its_flux():
    assert flux_kept(width=2, peak=8) == pytest.approx(1, abs=0.05)
