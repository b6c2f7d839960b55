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


@pytest.mark.parametrize("side", [16, 40, 150])
@pytest.mark.parametrize("colours", [4, 7, 20])
def test_a_picture_of_a_few_exact_colours_is_copied(side, colours):
    random = np.random.default_rng(side)
    palettes = random.integers(256, size=(8, colours, 3), dtype=np.uint8)
    icons = palettes[:, random.integers(colours, size=(side, side))]
    assert np.array_equal(patchpca.denoise(icons, channel_axis=-1), icons)


@pytest.mark.parametrize("side", [16, 40])
@pytest.mark.parametrize("greys", [8, 20])
def test_a_picture_of_a_few_uneven_greys_is_copied(side, greys):
    random = np.random.default_rng(side)
    palettes = random.integers(256, size=(16, greys), dtype=np.uint8)
    icons = palettes[:, random.integers(greys, size=(side, side))]
    assert np.array_equal(patchpca.denoise(icons, channel_axis=None), icons)


@pytest.mark.parametrize(("photons", "gain"), [(0.5, 1.0), (6, 1.0), (2, 1.5), (40, 3.3)])
def test_counts_in_a_small_grey_picture_are_no_palette(photons, gain):
    counts = (gain * np.random.default_rng(0).poisson(photons, (30, 16, 16))).round()
    assert patchpca.denoise(counts, channel_axis=None).std() < 0.5 * counts.std()


@pytest.mark.parametrize("stains", [np.eye(3), [[0, 1, 0]], [[0, 1, 1]], [[20, 50, 7]]], ids=str)
def test_sparse_counts_in_colour_are_no_palette(stains):
    light = 0.3 * (1 + np.sin(np.indices((len(stains), 96, 96)).sum(0) / 15))
    counts = np.random.default_rng(0).poisson(light)
    image, clean = (x.transpose(1, 2, 0) @ np.array(stains, float) for x in (counts, light))
    assert np.std(patchpca.denoise(image) - clean) < 0.5 * np.std(image - clean)


def test_a_clear_spot_keeps_its_flux():
    assert flux_kept(width=2, peak=8) == pytest.approx(1, abs=0.05)
