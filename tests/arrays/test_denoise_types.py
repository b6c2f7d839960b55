"""Types, ranges and memory layouts come back as they went in."""

import numpy as np
import pytest
import torch
from array_cases import assert_same_to_rounding, noisy_photo, photo, psnr, white
from hypothesis import given, settings
from hypothesis import strategies as st

from patchpca import AdaptivePatchPCA, denoise

INTEGERS = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]


@pytest.mark.parametrize("channels", [1, 3])
def test_each_quality_improves_on_the_last(channels):
    clean, noisy = photo(channels), noisy_photo(channels, sigma=25)
    scores = [psnr(denoise(noisy, 25, quality=q), clean) for q in ("fast", "balanced", "best")]
    assert psnr(noisy, clean) + 7 < scores[0] < scores[1] < scores[2]


def test_the_answer_is_the_modules_own():
    x = torch.from_numpy(noisy_photo()).permute(2, 0, 1)[None].contiguous()
    assert torch.equal(denoise(x, 15), AdaptivePatchPCA.load("rgb")(x, 15.0))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_rounded_to_a_neighbour_without_bias(dtype, wrap):
    noisy = (noisy_photo(1, 48).clip(0, 254) / 2).round()
    image = wrap(noisy.astype(dtype))
    result = denoise(image)
    assert type(result) is type(image) and result.dtype == image.dtype
    error = np.asarray(result) - denoise(noisy).clip(0 if dtype[0] == "u" else -128)
    assert np.abs(error).max() < 1 and abs(error.mean()) < 0.03 and error.std() < 0.43


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_saturate_where_floats_overshoot(dtype):
    limits = np.iinfo(dtype)
    stripes = np.indices((40, 40)).sum(0) // 3 % 2 == 1
    image = np.full(stripes.shape, limits.min, dtype)
    image[stripes] = limits.max
    span = float(limits.max) - limits.min
    unclipped = denoise(image.astype(float), span / 10)
    assert unclipped.max() > limits.max and unclipped.min() < limits.min
    error = denoise(image, span / 10) - unclipped.clip(limits.min, float(limits.max))
    assert np.abs(error).max() < 1 + 1e-6 * span


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_float_tensors_keep_their_type(dtype):
    x = torch.from_numpy(noisy_photo(1, 48)).to(dtype)
    torch.testing.assert_close(denoise(x, 15), denoise(x.double(), 15).to(dtype))


def test_half_floats_saturate_short_of_infinity():
    image = np.where(np.indices((40, 40)).sum(0) // 3 % 2, 65504, 0).astype(np.float16)
    assert np.isfinite(denoise(image, 6000)).all()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.floats(-6, 6), st.floats(-1e4, 1e4), st.sampled_from(["f4", "f8"]), st.booleans())
def test_scale_and_offset_commute(exponent, shift, dtype, blind):
    a, x = 10**exponent, noisy_photo(3, 64).astype(np.float64)
    moved = (a * (x + shift)).astype(dtype)
    wanted = a * (denoise(x, None if blind else 15) + shift)
    assert_same_to_rounding(denoise(moved, None if blind else a * 15), wanted)


@pytest.mark.parametrize(("a", "b"), [(1e-200, 0), (1e200, 0), (1e-6, 1e3), (1, 1e11)])
@pytest.mark.parametrize("blind", [False, True])
def test_float64_keeps_detail_that_float32_cannot_hold(a, b, blind):
    x = noisy_photo(1, 64).astype(np.float64)
    found = denoise(a * x + b, None if blind else a * 15)
    assert_same_to_rounding((found - b) / a, denoise(x, None if blind else 15))


def _read_only(image):
    image = image.copy()
    image.flags.writeable = False
    return image


def _field_of_records(image):
    records = np.zeros(image.shape, [("flag", "u1"), ("value", image.dtype)])
    records["value"] = image
    return records["value"]


LAYOUTS = {
    "read-only": _read_only,
    "flipped": lambda image: image[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "big-endian": lambda image: image.astype(image.dtype.newbyteorder(">")),
    "strided": lambda image: image.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "column-major": np.asfortranarray,
    "planar": lambda image: image.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "unaligned": _field_of_records,
}


@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_result_and_are_left_alone(layout, dtype):
    plain = noisy_photo(3, 56).clip(0).astype(dtype)
    image = LAYOUTS[layout](plain.copy())
    result = denoise(image)
    assert result.dtype == image.dtype and result.flags.c_contiguous and result.flags.writeable
    np.testing.assert_array_equal(result, denoise(plain))
    np.testing.assert_array_equal(image, plain)


@pytest.mark.parametrize("options", [{"sigma": 0}, {"strength": 0}])
@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_no_noise_gives_an_exact_copy(options, dtype):
    image = (2**60 + np.arange(400).reshape(20, 20) ** 3).astype(dtype)
    result = denoise(image, **options)
    np.testing.assert_array_equal(result, image)
    assert not np.shares_memory(result, image)


def test_strength_scales_the_noise():
    noisy = noisy_photo(1, 64)
    np.testing.assert_array_equal(denoise(noisy, 10, strength=1.5), denoise(noisy, 15))
    removed = [np.std(denoise(noisy, strength=strength) - noisy) for strength in (0.5, 1, 2)]
    assert removed[0] < removed[1] < removed[2]


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_infinite_sigma_smooths_all_it_can(dtype):
    result = denoise((100 + 10 * white((32, 32))).astype(dtype), np.inf)
    assert result.std() < 1


def test_autocast_is_left_out_and_no_grad_is_heeded():
    x = torch.from_numpy(noisy_photo(1, 64))
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        result = denoise(x.clone().requires_grad_())
    assert not result.requires_grad and torch.equal(result, denoise(x))


FLAT = np.zeros((8, 8), np.float32)


@pytest.mark.parametrize(
    ("image", "options", "error", "message"),
    [
        (FLAT.astype(complex), {"rician": True}, ValueError, "no floor"),
        (FLAT > 0, {}, TypeError, "bool"),
        (FLAT.tolist(), {}, TypeError, "not list"),
        (np.ma.array(FLAT), {}, TypeError, "masked"),
        (FLAT[0], {}, ValueError, "at least 2 axes"),
        (FLAT, {"sigma": -1}, ValueError, "sigma must be zero or more"),
        (FLAT, {"sigma": np.nan}, ValueError, "sigma must be zero or more"),
        (FLAT, {"sigma": "auto"}, TypeError, "sigma must be a real number"),
        (FLAT, {"sigma": [1, 2]}, ValueError, "one for each image"),
        (FLAT, {"strength": -1}, ValueError, "strength"),
        (FLAT, {"sigma": FLAT[1:]}, ValueError, r"shaped like one channel: \(8, 8\)"),
        (FLAT, {"sigma": FLAT - 1}, ValueError, "sigma must be zero or more"),
        (FLAT, {"sigma": FLAT + np.nan}, ValueError, "it holds nan"),
        (FLAT, {"sigma": FLAT > 0}, TypeError, "sigma must hold"),
        (FLAT, {"chroma": -1}, ValueError, "chroma"),
        (FLAT, {"grain": 1.5}, ValueError, "grain must be a number from 0 to 1"),
        (FLAT, {"quality": "good"}, ValueError, "quality must be one of"),
        (FLAT, {"backend": "gpu"}, ValueError, "backend must be one of"),
        (FLAT, {"model": "rgb"}, TypeError, "model must be"),
        (FLAT, {"color": True}, ValueError, "needs 3 channels"),
        (FLAT, {"color": "rgb"}, ValueError, "color must be"),
        (FLAT, {"channel_axis": 0}, ValueError, "no room for channel_axis"),
        (FLAT[None], {"channel_axis": 3}, ValueError, "channel_axis must be"),
    ],
)
def test_bad_input_is_named(image, options, error, message):
    with pytest.raises(error, match=message):
        denoise(image, **options)


@pytest.mark.parametrize("dtype", [np.longlong, np.ulonglong])
def test_both_spellings_of_64_bit_integers_work(dtype):
    image = noisy_photo(side=32).clip(0).astype(dtype)
    result = denoise(image)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, denoise(image.astype(np.int64)).clip(np.iinfo(dtype).min))


def test_dask_arrays_with_a_mask_or_an_unknown_size_are_refused():
    da = pytest.importorskip("dask.array")
    image = da.from_array(noisy_photo(1, 32), 16)
    with pytest.raises(TypeError, match="masked"):
        denoise(da.ma.masked_less(image, 50))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        denoise(image[image[:, 0] > 0])
