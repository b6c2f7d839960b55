"""Tiles and Dask chunks leave no trace in the result."""

from unittest import mock

import numpy as np
import pytest
from array_cases import assert_same_to_rounding, blotchy, photo, white
from hypothesis import given, settings
from hypothesis import strategies as st

from patchpca import PatchPCA, denoise, estimate_noise
from patchpca.arrays import pictures, progress

quick = settings(max_examples=8, deadline=None, derandomize=True)


def awkward(channels: int, height: int, width: int) -> np.ndarray:
    """Correlated noise that grows with brightness, with holes and a constant region."""
    clean = photo(channels, 380)[:height, :width]
    image = clean + np.sqrt(clean + 5) * blotchy(clean.shape)
    image[30:50, 20:200], image[100:290, 90:170], image[::23, ::17] = 7, np.nan, np.inf
    return image


@quick
@given(
    st.sampled_from([1, 3]),
    st.integers(130, 380),
    st.integers(130, 380),
    st.integers(90, 200),
    st.sampled_from(["fast", "balanced", "best"]),
    st.sampled_from(["f4", "f8"]),
)
def test_tiled_equals_whole(channels, height, width, side, quality, dtype):
    image = awkward(channels, height, width).astype(dtype)
    with mock.patch.object(pictures, "CPU_TILE", side**2):
        tiled = denoise(image, quality=quality)
    assert_same_to_rounding(tiled, denoise(image, quality=quality))


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("border", ["reflect", "circular", "valid"])
def test_tiled_equals_whole_for_a_prior(border, stride):
    prior = PatchPCA.load("gray", 7, (0, 255), stride=stride, border=border)
    image = awkward(1, 122, 111)
    with mock.patch.object(pictures, "CPU_TILE", 40**2):
        tiled = denoise(image, 10, model=prior)
    assert_same_to_rounding(tiled, denoise(image, 10, model=prior))


@pytest.fixture(scope="module")
def da():
    return pytest.importorskip("dask.array")


def cuts(size: int) -> st.SearchStrategy:
    inner = st.sets(st.integers(1, size - 1), max_size=4)
    return inner.map(lambda places: tuple(np.diff([0, *sorted(places), size]).tolist()))


@quick
@given(cuts(760), cuts(600), cuts(3), st.sampled_from([None, 10]))
def test_any_chunking_equals_memory(da, down, across, channels, sigma):
    image = np.tile(awkward(3, 380, 300), (2, 2, 1))
    chunked = da.from_array(image, (down, across, channels))
    result = denoise(chunked, sigma, quality="fast")
    assert result.chunks == chunked.chunks and result.dtype == image.dtype
    assert_same_to_rounding(result.compute(), denoise(image, sigma, quality="fast"))


@pytest.mark.parametrize(("room", "tiles"), [(2**21, 2), (200**2, 3)])
def test_small_chunks_are_merged_as_far_as_a_tile_has_room(da, monkeypatch, room, tiles):
    monkeypatch.setattr(pictures, "CHUNK_SIDE", 600)
    monkeypatch.setattr(pictures, "CPU_TILE", room)
    image, sigma, done = white((1200, 40, 3)), np.ones((1200, 40)), []
    result = denoise(da.from_array(image, (100, 20, 3)), sigma, quality="fast")
    with progress.reporting(done.append):
        found = result.compute(scheduler="synchronous")
    assert result.chunksize == (100, 20, 3) and len(done) == tiles
    assert_same_to_rounding(found, denoise(image, sigma, quality="fast"))


def _grey_but_for_one_chunk():
    image = np.dstack([white((600, 40))] * 3)
    image[590, 3, 0] = 9
    return image


@pytest.mark.parametrize(
    ("image", "chunks", "options"),
    [
        (white((600, 50, 4)), (290, 20, 2), {"color": True}),
        (white((3, 2, 600, 9)), (2, 1, 100, 4), {"channel_axis": 1}),
        (white((3, 40, 600)), (2, 40, 301), {"channel_axis": None, "sigma": [1, 0, 2]}),
        (np.dstack([white((600, 40))] * 3), 300, {"sigma": 1}),
        (_grey_but_for_one_chunk(), 300, {"sigma": 1}),
        (white((600, 40)).astype(">f8"), 300, {"quality": "best"}),
        (white((1, 1)), 1, {}),
    ],
    ids=["alpha", "batch", "sigmas", "grey", "nearly grey", "big-endian", "one pixel"],
)
def test_lazy_arrays_follow_the_same_rules(da, image, chunks, options):
    result = denoise(da.from_array(image, chunks), **options)
    assert result.dtype == image.dtype
    assert_same_to_rounding(result.compute(), denoise(image, **options), np.abs(image).max())


@pytest.mark.parametrize("border", ["reflect", "circular", "valid"])
def test_lazy_arrays_take_a_prior(da, border):
    prior, image = PatchPCA.load("gray", 5, stride=3, border=border), white((600, 30))
    result = denoise(da.from_array(image, 299), 1, model=prior)
    assert_same_to_rounding(result.compute(), denoise(image, 1, model=prior))


def test_the_estimate_does_not_depend_on_the_chunks(da):
    image = awkward(3, 300, 300)
    assert estimate_noise(da.from_array(image, (71, 113, 2))).sigma == estimate_noise(image).sigma


def test_chunks_are_read_late_and_not_held_for_the_estimate(da):
    reads = []

    def read(chunk, block_id):
        reads.append(block_id)
        return chunk

    source = da.from_array(white((600, 600)), 300).map_blocks(read, meta=np.empty((0, 0), "f4"))
    result = denoise(source)
    assert not reads
    result.compute(scheduler="synchronous")
    assert sorted(reads[:4]) == sorted(reads[4:]) == list(np.ndindex(2, 2))


def test_zarr_goes_through_a_real_cluster(da, tmp_path):
    distributed, zarr = pytest.importorskip("distributed"), pytest.importorskip("zarr")
    image = np.random.default_rng(0).poisson(np.tile(photo(1, 300), (2, 2))).astype(np.uint16)
    zarr.create_array(tmp_path / "in.zarr", data=image, chunks=(256, 280))
    cluster = distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster):
        source = da.from_zarr(tmp_path / "in.zarr")
        denoise(source).to_zarr(tmp_path / "out.zarr")
        from_persisted = denoise(source.persist()).compute()
    stored = zarr.open_array(tmp_path / "out.zarr")[:]
    np.testing.assert_array_equal(stored, from_persisted)
    assert np.abs(stored - denoise(image.astype(np.float32)).clip(0)).max() < 1
