"""Whatever a lossless format holds comes back as the function would return it."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import patchpca
from patchpca.files.batch import Batch
from patchpca.files.denoised import DenoiseOptions
from patchpca.files.document import ReadOptions
from patchpca.files.planning import plan

imagecodecs = pytest.importorskip("imagecodecs")

seeded = settings(max_examples=50, derandomize=True, deadline=None, database=None)
sides = st.integers(1, 40)
DTYPES = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "f2", "f4", "f8"]
LOADERS = {
    "png": lambda path: imagecodecs.png_decode(path.read_bytes()),
    "webp": lambda path: np.asarray(Image.open(path)),
    "tif": tifffile.imread,
    "npy": np.load,
}


def random_array(seed, shape, dtype):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.normal(0, 100, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def convert(source, target, sigma):
    batch = Batch(ReadOptions(), DenoiseOptions(sigma, quality="fast", device="cpu"))
    outcomes = []
    batch.run(plan([source], target).jobs, outcomes.append)
    assert [outcome.trace for outcome in outcomes] == [""]
    return target


@seeded
@given(
    st.data(),
    sides,
    sides,
    st.sampled_from([(), (3,), (4,)]),
    st.sampled_from(DTYPES[:2] * 4 + DTYPES),
)
def test_chain_of_formats(data, height, width, samples, dtype):
    array = random_array(data.draw(st.integers(0, 99)), (height, width, *samples), dtype)
    if samples == (4,):  # a noisy fourth channel would need --axes
        array[..., 3] = array[0, :, 3]
    formats = ["tif", "npy"] + ["png"] * (dtype in ("u1", "u2"))
    formats += ["webp"] * (dtype == "u1" and samples == (3,))
    chain = data.draw(st.lists(st.sampled_from(formats), min_size=2, max_size=4))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "start.npy")
        np.save(path, array)
        for step, extension in enumerate(chain[:-1]):
            path = convert(path, Path(folder, f"{step}.{extension}"), 0)
            np.testing.assert_array_equal(LOADERS[extension](path), array, strict=True)
        result = LOADERS[chain[-1]](convert(path, Path(folder, f"end.{chain[-1]}"), 30))
    np.testing.assert_array_equal(result, patchpca.denoise(array, 30, quality="fast"), strict=True)


@seeded
@given(
    st.tuples(st.integers(1, 3), sides, st.integers(2, 40)),  # tifffile drops a last axis of 1
    st.sampled_from(DTYPES),
    st.sampled_from([None, "contig", "separate"]),
    st.fixed_dictionaries(
        {
            "compression": st.sampled_from([None, "lzw", "zlib", "packbits", "zstd"]),
            "tile": st.sampled_from([None, (16, 16), (32, 16)]),
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
        }
    ),
)
def test_tiff_stacks(shape, dtype, planar, options):
    channel_axis = {None: None, "contig": 3, "separate": 1}[planar]
    shape = shape if planar is None else tuple(np.insert(shape, channel_axis, 3))
    array = random_array(sum(shape), shape, dtype)
    photometric = "rgb" if planar else "minisblack"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "a.tif")
        tifffile.imwrite(source, array, photometric=photometric, planarconfig=planar, **options)
        result = tifffile.imread(convert(source, Path(folder, "b.tif"), 30))
    expected = patchpca.denoise(
        array, 30, quality="fast", channel_axis=channel_axis, color=bool(planar)
    )
    np.testing.assert_array_equal(result, expected, strict=True)
