"""The call with no options on each kind of input that a noise estimate can get wrong."""

import pytest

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


def test_a_clear_spot_keeps_its_flux():
    assert flux_kept(width=2, peak=8) == pytest.approx(1, abs=0.05)
