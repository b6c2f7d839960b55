""".npy and Zarr, on this machine and on a cluster."""

import errno
import gc
import os
import socket
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import noisy, press_ctrl_c

import patchpca
from patchpca.files import cluster
from patchpca.support.atomic import atomic_path

zarr = pytest.importorskip("zarr")
distributed = pytest.importorskip("distributed")


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """Many tasks for a small image."""
    from patchpca.files.formats import zarr_store

    monkeypatch.setattr(zarr_store, "_TASK_PIXELS", 1)
    monkeypatch.setattr(zarr_store, "_SHORTEST_SIDE", 128)


def store(name, data, **options):
    return zarr.create_array(name, data=data, **options)


def stored(name):
    return zarr.open_array(name, mode="r")[...]


def assert_same_to_rounding(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=1e-5 if actual.dtype.kind == "f" else 1
    )


@pytest.mark.parametrize(
    ("axes", "shape", "options"),
    [
        (None, (30, 40), {}),
        (None, (30, 40, 2), {}),
        (None, (30, 40, 3), {}),
        ("YXS", (30, 40, 4), {"color": True}),
        ("zyx", (3, 30, 40), {"channel_axis": None}),
        ("SYX", (3, 30, 40), {"channel_axis": 0}),
        ("YXC", (30, 40, 3), {"color": False}),
        ("YXT", (30, 40, 5), {"channel_axis": -1}),
        ("YZX", (30, 5, 40), {"channel_axis": 1}),
        ("TYXS", (2, 30, 40, 3), {"channel_axis": -1}),
        ("TCZYX", (2, 3, 1, 30, 40), {"channel_axis": None}),
    ],
)
def test_axes(denoise, axes, shape, options):
    array = noisy(*shape, dtype=np.float32)
    flags = ["--axes", axes] if axes else []
    np.save("a.npy", array)
    store("a.zarr", array)
    expected = patchpca.denoise(array, **options)
    for source in ("npy", "zarr"):
        for target, load in (("npy", np.load), ("zarr", stored)):
            denoise(f"a.{source}", f"{source}.{target}", *flags)
            assert_same_to_rounding(load(f"{source}.{target}"), expected)
    denoise("a.npy", "b.tif", *flags)
    order = {"YXT": (2, 0, 1), "YZX": (1, 0, 2)}.get(axes, range(len(shape)))
    np.testing.assert_array_equal(tifffile.imread("b.tif"), expected.transpose(order))


@pytest.mark.parametrize("name", ["a.npy", "a.zarr"])
def test_a_fourth_channel_of_data_is_not_taken_for_alpha(denoise, refuse, name):
    np.save("a.npy", array := noisy(30, 40, 4))
    store("a.zarr", array)
    assert "--axes YXC" in refuse(name, "b.npy")
    denoise(name, "b.npy", "--axes", "YXC")
    assert np.load("b.npy")[..., 3].std() < array.std() / 3


def test_big_endian_fortran_array(denoise):
    array = np.asfortranarray(noisy(30, 40, 4, dtype=np.uint16).astype(">u2"))
    array[..., 3] = np.arange(40) * 1000
    np.save("a.npy", array)
    for name in ("b.npy", "b.png", "b.tif"):
        denoise("a.npy", name)
    denoise("b.png", "c.npy", "--sigma", 0)
    assert np.load("b.npy").dtype == array.dtype
    for result in (np.load("b.npy"), np.load("c.npy"), tifffile.imread("b.tif")):
        np.testing.assert_array_equal(result, patchpca.denoise(array))


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (noisy(5, 20, 20), [], "pass --axes"),
        (noisy(5, 20, 20), ["--axes", "YX"], "do not fit"),
        (noisy(20), [], "not an image"),
        (noisy(0, 20), [], "not an image"),
        (np.zeros((8, 8), bool), [], "bool"),
        (np.full((8, 8), None), [], "not an array of numbers"),
    ],
)
def test_arrays_that_are_refused(refuse, array, options, cause):
    np.save("a.npy", array)
    assert cause in refuse("a.npy", "b.npy", *options)


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (1, 100, 70), "dimension_names": ["time", "y", "x"], "fill_value": 7},
        {"chunks": (1, 50, 50), "shards": (2, 150, 100), "dimension_names": ["c", "y", "x"]},
        {"chunks": (2, 7, 600), "zarr_format": 2, "attributes": {"_ARRAY_DIMENSIONS": [*"zyx"]}},
    ],
    ids=["plain", "sharded", "version 2"],
)
def test_zarr_keeps_its_layout_and_has_no_seams(denoise, options):
    array = noisy(2, 530, 600, dtype=np.uint16)
    source = store("a.zarr", array, **options)
    source.attrs["pixel size"] = 0.1
    denoise("a.zarr", "b.zarr", "--quality", "fast")
    assert zarr.open_array("b.zarr").metadata == source.metadata
    assert_same_to_rounding(
        stored("b.zarr"), patchpca.denoise(array, channel_axis=None, quality="fast")
    )


@pytest.mark.parametrize("version", [2, 3])
def test_a_label_image_is_refused_by_any_of_its_names(refuse, version):
    attributes = {"multiscales": [{"axes": "yx", "datasets": [{"path": "0"}]}], "image-label": {}}
    attributes = {"ome": attributes} if version == 3 else attributes
    root = zarr.create_group("cells.zarr", zarr_format=version, attributes=attributes)
    root.create_array("0", data=noisy(32, 32))
    assert "holds labels" in refuse("cells.zarr", "b.zarr")
    assert "holds labels" in refuse("cells.zarr/0", "b.zarr")


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_pyramid_and_labels(denoise, refuse, version):
    def pyramid(*paths):
        axes, datasets = [{"name": name} for name in "cyx"], [{"path": path} for path in paths]
        multiscales = {"multiscales": [{"axes": axes, "datasets": datasets}]}
        return {"ome": multiscales} if version == 3 else multiscales

    array, labels = noisy(3, 64, 64, dtype=np.uint16), noisy(1, 64, 64, seed=1)
    root = zarr.create_group("a.ome.zarr", zarr_format=version, attributes=pyramid("0", "1"))
    root.create_array("0", data=array)
    root.create_array("1", data=array[:, ::2, ::2])
    root.create_group("labels/cells", attributes=pyramid("0")).create_array("0", data=labels)
    assert "labels left out" in denoise("a.ome.zarr", "b.tif").out
    assert "labels copied" in denoise("a.ome.zarr", "b.ome.zarr", "--sigma", 2000).out
    assert dict(zarr.open_group("b.ome.zarr").attrs) == pyramid("0", "1")
    for level in (0, 1):
        source = array[:, :: level + 1, :: level + 1]
        expected = patchpca.denoise(source, 2000 / (level + 1), channel_axis=None)
        assert_same_to_rounding(stored(f"b.ome.zarr/{level}"), expected)
    np.testing.assert_array_equal(stored("b.ome.zarr/labels/cells/0"), labels)
    assert "has one inside it" in refuse("a.ome.zarr/0", "a.ome.zarr", "--overwrite")
    assert "inside an input" in refuse("a.ome.zarr", "a.ome.zarr/new.zarr")


def test_plain_group_names_its_arrays(denoise, refuse):
    zarr.create_group("a.zarr").create_array("raw", data=noisy(20, 20))
    assert "one array (raw)" in refuse("a.zarr", "b.zarr")
    denoise("a.zarr/raw", "b.zarr")
    assert_same_to_rounding(stored("b.zarr"), patchpca.denoise(noisy(20, 20)))


def test_only_a_store_is_replaced_and_only_when_asked(denoise, refuse):
    store("a.zarr", noisy(20, 20))
    store("b.zarr", noisy(40, 40), chunks=(10, 10))
    Path("c.zarr").mkdir()
    Path("c.zarr/thesis.txt").write_text("precious")
    assert "--overwrite" in refuse("a.zarr", "b.zarr")
    assert "never replaced" in refuse("a.zarr", "c.zarr", "--overwrite")
    Path("file.zarr").write_text("text")
    assert "not a Zarr store" in refuse("file.zarr", "d.zarr")
    for target in ("b.zarr", "a.zarr"):
        denoise("a.zarr", target, "--overwrite")
        assert_same_to_rounding(stored(target), patchpca.denoise(noisy(20, 20)))
    assert not Path("b.zarr/c/3").exists()


@pytest.mark.parametrize("version", [2, 3])
def test_group_is_replaced_only_by_a_group_with_all_its_members(denoise, refuse, version):
    np.save("a.npy", noisy(20, 20))
    store("array.zarr", noisy(20, 20))
    pyramid = {"multiscales": [{"axes": ["y", "x"], "datasets": [{"path": "0"}]}]}
    group = zarr.create_group("a.zarr", zarr_format=version, attributes=pyramid)
    group.create_array("0", data=noisy(20, 20))
    group.create_group("labels")
    for _ in range(2):
        denoise("a.zarr", "project.zarr", "--overwrite")
    zarr.open_group("project.zarr/labels").create_array("cells", data=noisy(20, 20))
    for source in ("a.npy", "array.zarr"):
        assert "one array never replaces" in refuse(source, "project.zarr", "--overwrite")
    assert f"labels{os.sep}cells" in refuse("a.zarr", "project.zarr", "--overwrite")
    denoise("a.npy", "project.zarr/denoised.zarr")


@pytest.mark.parametrize("source", ["a.npy", "a.zarr"])
def test_no_chunk_is_written_after_one_has_failed(refuse, monkeypatch, source):
    np.save("a.npy", noisy(3, 20, 20))
    store("a.zarr", noisy(3, 20, 20), chunks=(1, 10, 10))
    put, pending = zarr.storage._local._put, []

    def slow_or_full(path, *arguments, **options):
        if path.parts[-4:] == ("c", "0", "0", "0"):
            raise OSError(errno.ENOSPC, "No space left on device")
        pending.append(path)
        time.sleep(0.2 * ("c" in path.parts))
        put(path, *arguments, **options)
        pending.remove(path)

    monkeypatch.setattr(zarr.storage._local, "_put", slow_or_full)
    assert "No space left" in refuse(source, "b.zarr", "--axes", "ZYX")
    assert not pending


def test_interrupt_waits_for_the_clusters_writes(run, monkeypatch, tmp_path, caplog):
    store("a.zarr", noisy(600, 600), chunks=(128, 128))
    write, first, late = zarr.Array.__setitem__, threading.Lock(), threading.Event()

    def interrupted(array, place, values):
        if is_first := first.acquire(blocking=False):
            press_ctrl_c()
            time.sleep(0.5)
        write(array, place, values)
        if is_first:
            late.set()

    monkeypatch.setattr(zarr.Array, "__setitem__", interrupted)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as running:
        result = run("denoise", "a.zarr", "-o", "b.zarr", "--cluster", running.scheduler_address)
        assert late.is_set()
    gc.collect()  # asyncio logs a task's unread error when the task is freed
    assert result.code == 130 and "never retrieved" not in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]


def test_no_npy_file_is_still_mapped_when_one_is_replaced(denoise, monkeypatch):
    """Windows would refuse."""
    np.save("a.npy", noisy(32, 40))
    open_memmap, replace, maps, left = np.lib.format.open_memmap, Path.replace, [], []

    def tracked(*arguments, **options):
        maps.append(weakref.ref(array := open_memmap(*arguments, **options)))
        return array

    def watched(path, target):
        left.extend(one for one in maps if one() is not None)
        return replace(path, target)

    monkeypatch.setattr(np.lib.format, "open_memmap", tracked)
    monkeypatch.setattr(Path, "replace", watched)
    denoise("a.npy", "a.npy", "--overwrite", "--compare", "sheet.png")
    assert maps and not left


def test_damaged_chunk_is_an_error(refuse):
    store("a.zarr", noisy(300, 300), chunks=(100, 100))
    chunk = Path("a.zarr/c/2/1")
    chunk.write_bytes(chunk.read_bytes()[:100])
    assert "a.zarr" in refuse("a.zarr", "b.zarr", "--sigma", 5)


def test_interrupt_leaves_the_old_store(run, monkeypatch):
    store("a.zarr", noisy(600, 600), chunks=(128, 128))
    store("b.zarr", noisy(8, 8))
    write, written = zarr.Array.__setitem__, []

    def interrupted(array, place, values):
        write(array, place, values)
        written.append(place)
        if len(written) == 2:
            press_ctrl_c()

    monkeypatch.setattr(zarr.Array, "__setitem__", interrupted)
    assert run("denoise", "a.zarr", "-o", "b.zarr", "--overwrite").code == 130
    assert sorted(path.name for path in Path().iterdir()) == ["a.zarr", "b.zarr"]
    np.testing.assert_array_equal(stored("b.zarr"), noisy(8, 8))


def test_old_folder_returns_if_the_swap_fails(tmp_path, monkeypatch):
    target, rename = tmp_path / "a.zarr", Path.rename
    (target / "old").mkdir(parents=True)
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as partial:
        partial.mkdir()

        def interrupted(path, to):
            if path == partial:
                raise KeyboardInterrupt
            return rename(path, to)

        monkeypatch.setattr(Path, "rename", interrupted)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.zarr", "old"]


def test_cluster_does_the_work(denoise, tmp_path):
    array = noisy(600, 600, 3)
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        local_directory=tmp_path,
    ) as running:
        Path("elsewhere").mkdir()
        os.chdir("elsewhere")  # the workers stay where they started
        store("a.zarr", array, chunks=(300, 300, 3))
        denoise("a.zarr", "b.zarr", "--cluster", running.scheduler_address, "--quality", "fast")
        with distributed.Client(running, set_as_default=False) as client:
            counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(counts) == 2 and all(counts.values())
    assert_same_to_rounding(stored("b.zarr"), patchpca.denoise(array, quality="fast"))


def test_cluster_that_cannot_serve(refuse, monkeypatch, tmp_path):
    store("a.zarr", noisy(20, 20))
    monkeypatch.setattr(cluster, "WAIT_SECONDS", 1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert "no Dask scheduler" in refuse("a.zarr", "b.zarr", "--cluster", address)
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as idle:
        assert "no workers" in refuse("a.zarr", "b.zarr", "--cluster", idle.scheduler_address)


def test_workers_must_see_the_files(tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with (
        distributed.LocalCluster(n_workers=1, processes=False, **options) as running,
        cluster.connected(running.scheduler_address, [tmp_path]) as check_shared,
        pytest.raises(FileNotFoundError, match="not every worker"),
    ):
        check_shared(tmp_path / "on another disk")


@pytest.mark.parametrize(
    ("dtype", "version", "attributes"),
    [
        ("i2", 3, {"_FillValue": -9}),
        ("f4", 3, {"_FillValue": "AAAAAAAAIsA="}),
        ("f4", 2, {"_ARRAY_DIMENSIONS": ["y", "x"]}),
    ],
)
def test_missing_pixels_of_a_zarr_keep_their_mark(denoise, dtype, version, attributes):
    random = np.random.default_rng(0)
    pixels, missing = random.normal(100, 20, (96, 96)).astype(dtype), random.random((96, 96)) < 0.05
    pixels[missing] = -9
    options = {"zarr_format": version, "attributes": attributes, "chunks": (48, 48)}
    zarr.create_array("in.zarr", data=pixels, fill_value=-9 if version == 2 else 0, **options)
    denoise("in.zarr", "out.zarr")
    result = zarr.open("out.zarr")[:]
    assert result.dtype == dtype and np.array_equal(result == -9, missing)
    assert result[~missing].std() < 5
