"""A batch is estimated at once, and each of its planes gets what it would get alone."""

from dataclasses import astuple
from unittest import mock

import numpy as np
import pytest
import torch
from array_cases import photo

from patchpca.noise import estimation, steps
from patchpca.noise.estimation import estimate_mosaics, estimate_planes
from patchpca.noise.sampling import mosaic_of
from patchpca.ops.backends import simd

needs_simd = pytest.mark.skipif(bool(simd.unavailable()), reason="torch's sums vary with the batch")


def mixed_planes(channels, dtype, height=40, width=56):
    """(24, channels, height, width): ordinary planes among all that need a second look."""
    rng = np.random.default_rng(0)
    picture = np.resize(np.moveaxis(photo(3, 128), 2, 0), (channels, 128, 128))
    corners = rng.integers(0, 64, (24, 2))
    planes = np.stack([picture[:, y : y + height, x : x + width] for y, x in corners]).astype(float)
    planes += rng.uniform(2, 20, (24, 1, 1, 1)) * rng.standard_normal(planes.shape)
    chance = rng.random(planes.shape)
    planes[1], planes[2] = 7, np.nan
    planes[[3, 4, 5]] = planes[[3, 4, 5], :1]
    planes[6, ..., 20:], planes[7, :, 3, 3], planes[8] = 0, 1e25, planes[8].clip(90, 160)
    for plane in (9, 10, 11):
        planes[plane, chance[plane] < 0.03] = 6e4
    for plane in (5, 11, 12):
        planes[plane, chance[plane] > 0.95] = np.nan
    if dtype == "f8":
        planes[13] *= 1e200
        planes[14] *= 1e-200
        planes[15, :, :9] = np.finfo("f4").min
    return rng.permutation(planes).astype(dtype)


def assert_same(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_equal(*([astuple(it) for it in np.ravel(all_)] for all_ in (found, expected)))


@needs_simd
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("channels", [1, 2, 3])
def test_the_batch_and_the_threads_change_no_bit(channels, dtype):
    planes, before = mixed_planes(channels, dtype), torch.get_num_threads()
    alone = [estimate_planes(plane).item() for plane in planes]
    assert sum(noise.sigma > 0 for noise in alone) == len(planes) - 2
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_same(estimate_planes(planes), alone)
    finally:
        torch.set_num_threads(before)


@needs_simd
@pytest.mark.parametrize("container", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("size", [(40, 56), (9, 56)], ids=str)
def test_parts_mosaics_and_a_shared_alpha_change_no_bit(monkeypatch, container, size):
    planes = mixed_planes(1, "f4", *size).reshape(4, 2, 3, 1, *size).swapaxes(0, 2)
    alpha = np.arange(size[1]) >= np.arange(0, 24, 4).reshape(3, 2, 1, 1, 1) + np.zeros(
        (size[0], 1)
    )
    untouched = planes.copy()
    expected = estimate_planes(np.where(alpha[:, :, None], planes, np.nan))
    planes, alpha = container(planes), container(alpha.astype("u1"))
    assert_same(estimate_planes(planes, alpha), expected)
    monkeypatch.setattr(estimation, "_SAMPLES_ON_CPU", 4000)
    assert_same(estimate_planes(planes, alpha), expected)
    assert_same(estimate_mosaics(mosaic_of(planes), size, mosaic_of(alpha)), expected)
    np.testing.assert_array_equal(planes, untouched)


def blocks_in_each_run(planes):
    with mock.patch.object(steps, "block_features", wraps=steps.block_features) as run:
        estimate_planes(planes)
    return [call.args[0].numel() for call in run.call_args_list]


def test_the_runs_of_the_kernels_do_not_grow_with_the_batch():
    planes = mixed_planes(3, "f4")
    assert len(blocks_in_each_run(planes.repeat(3, 0))) == len(blocks_in_each_run(planes))
    assert len(blocks_in_each_run(np.random.default_rng(0).random((50, 3, 32, 32)))) == 1


def test_a_huge_batch_is_sampled_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(estimation, "_SAMPLES_ON_CPU", 20_000)
    samples = blocks_in_each_run(np.random.default_rng(0).random((2, 25, 1, 32, 32)))
    assert max(samples) <= 20_000 and sum(samples) == 50 * 9 * 256


def test_an_empty_batch_has_no_estimates():
    assert estimate_planes(np.zeros((2, 0, 3, 32, 32))).shape == (2, 0)
